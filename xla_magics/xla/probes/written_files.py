"""Records the files that a cell writes, to tell when several cores have written the same one."""

import builtins
import os
import weakref
from collections.abc import Callable
from typing import IO, Any, Protocol

from xla_magics.base.frames import cell_line
from xla_magics.base.patching import Wrapping
from xla_magics.integrations.registry import INTEGRATIONS
from xla_magics.training.events import Activity

_MOST_FILES = 1000
_NOT_FILES = ("/dev/", "/proc/", "/sys/")


class WritingRun(Protocol):
    """What this probe needs of a run."""

    activity: Activity
    filename: str
    open_files: weakref.WeakSet[IO[Any]]  # a stop reports those that it has cut short


def wrappings(run_here: Callable[[], WritingRun | None]) -> list[Wrapping]:
    """Return what observes `open`, to give to `wrap_everywhere`.

    Python's audit event for `open` comes before the file exists, and does not give its object.
    """

    def open_file(
        original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> Any:
        opened = original(file, mode, *args, **kwargs)
        if "w" in mode:
            note_written(run_here(), file, opened)
        return opened

    return [(builtins, "open", open_file)]


def observe_libraries(run_here: Callable[[], WritingRun | None]) -> None:
    """Observe the libraries that write without `open`."""
    for library in INTEGRATIONS:
        library.patch_file_writers(lambda path: note_written(run_here(), path))


def note_written(run: WritingRun | None, path: object, opened: IO[Any] | None = None) -> None:
    """Record a file with the line that wrote it. Call it on the run's own thread."""
    if run is None or not isinstance(path, str | os.PathLike):
        return
    written, absolute = run.activity.written, str(os.path.abspath(path))
    if len(written) < _MOST_FILES and not absolute.startswith(_NOT_FILES):
        written.setdefault(absolute, cell_line(run.filename))
        if opened is not None:
            run.open_files.add(opened)
