"""What a process reads only once: some variables of the environment, and its modules' files."""

import os
from collections.abc import Mapping

from xla_magics.base.environment import start_up_variables
from xla_magics.base.figures import join_names


class StartupState:
    def __init__(self) -> None:
        self._variables = start_up_variables(os.environ)
        self._files: dict[str, tuple[str, float]] = {}

    def note_modules(self, files: Mapping[str, tuple[str, float]]) -> None:
        self._files = {**files, **self._files}

    def describe_changes(self) -> str | None:
        differences = start_up_variables(os.environ).items() ^ self._variables.items()
        changed = sorted({name for name, _ in differences})
        for name, (path, modified) in self._files.items():
            try:
                if os.stat(path).st_mtime != modified:
                    changed.append(name)
            except OSError:
                changed.append(name)
        return f"{join_names(changed[:5])} changed after the cores started." if changed else None
