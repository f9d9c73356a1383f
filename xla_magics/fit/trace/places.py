"""Name a place in the user's code, as a fit's result does."""

import os
from collections.abc import Mapping

from xla_magics.base.frames import frames, is_users_file


class Places:
    """Words a file and a line, or where the cell stands, such as "cell line 9, in `train`"."""

    def __init__(self, cell_file: str, labels: Mapping[str, str]) -> None:
        self.cell_file = cell_file
        self._labels = labels

    def name(self, file: str, line: int) -> str:
        if file == self.cell_file:
            return f"cell line {line}"
        return f"{self._labels.get(file) or os.path.basename(file)}, line {line}"

    def here(self) -> str:
        """Return the cell's present line, and the innermost function of the user's under it."""
        users_frames = [frame for frame in frames() if is_users_file(frame.f_code.co_filename)]
        if not users_frames:
            return "the end of the cell"
        outermost = users_frames[-1]
        place = self.name(outermost.f_code.co_filename, outermost.f_lineno)
        for frame in users_frames:
            function = frame.f_code.co_name
            if not function.startswith("<"):  # as `<module>` and `<lambda>` do
                return f"{place}, in `{function}`"
        return place
