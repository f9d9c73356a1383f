"""Notices changes that the running cores cannot see without a restart."""

import os
from collections.abc import Mapping

from xla_magics.base.environment import start_up_variables
from xla_magics.base.figures import join_names

_MOST_NAMES = 5


class StartupState:
    """What a process reads only once: some environment variables, and its modules' files."""

    def __init__(self) -> None:
        self._variables = start_up_variables(os.environ)
        self._files: dict[str, tuple[str, float]] = {}

    def note_modules(self, files: Mapping[str, tuple[str, float]]) -> None:
        """Records each module's path and modification time, unless it is known already."""
        self._files = {**files, **self._files}

    def describe_changes(self) -> str | None:
        """Returns a sentence that names what has changed since, or None if nothing has."""
        differences = start_up_variables(os.environ).items() ^ self._variables.items()
        changed = sorted({name for name, _ in differences})
        for name, (path, modified) in self._files.items():
            try:
                if os.stat(path).st_mtime != modified:
                    changed.append(name)
            except OSError:
                changed.append(name)
        if not changed:
            return None
        return f"{join_names(changed[:_MOST_NAMES])} changed after the cores started."
