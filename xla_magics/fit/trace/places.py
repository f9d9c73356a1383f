"""Name a place in the user's code, as a fit's result does."""

import os
from collections.abc import Mapping

from xla_magics.base.frames import frames, is_users_file


class Places:
    def __init__(self, cell_file: str, labels: Mapping[str, str]) -> None:
        self.cell_file, self._labels = cell_file, labels

    def name(self, file: str, line: int) -> str:
        if file == self.cell_file:
            return f"cell line {line}"
        return f"{self._labels.get(file) or os.path.basename(file)}, line {line}"

    def here(self) -> str:
        """The cell's line, and the function of the user's that it has reached."""
        own = [frame for frame in frames() if is_users_file(frame.f_code.co_filename)]
        if not own:
            return "the end of the cell"
        names = (frame.f_code.co_name for frame in own)
        function = next((name for name in names if not name.startswith("<")), None)
        place = self.name(own[-1].f_code.co_filename, own[-1].f_lineno)
        return f"{place}, in `{function}`" if function else place
