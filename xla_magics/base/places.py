"""Tell the user's code from that of libraries, in a file name or on a thread's stack."""

import functools
import os
import sys
import sysconfig
from collections.abc import Iterator
from types import FrameType
from typing import Any

OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


@functools.cache
def is_users_file(name: str) -> bool:
    installed = "site-packages" in name or "dist-packages" in name
    others = ("<frozen", "<string", "<eval_with_key", OUR_FOLDER, sysconfig.get_path("stdlib"))
    return not (installed or name.startswith(others))


def frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """Innermost first, from `frame` or else from whoever iterates."""
    frame = frame or sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def notebook_frames() -> Iterator[FrameType]:
    return (frame for frame in frames() if package_of(frame) == "__main__")


def function_locals(frame: FrameType) -> list[tuple[str, Any]]:
    if frame.f_code.co_name == "<module>":
        return []
    snapshot = frame.f_locals
    items = list(snapshot.items())
    if type(snapshot) is dict:  # before Python 3.13 this copy would keep the step's tensors alive
        snapshot.clear()
    return items


def cell_lines(filename: str, frame: FrameType | None = None) -> Iterator[int]:
    """Innermost first."""
    return (f.f_lineno for f in frames(frame) if f.f_code.co_filename == filename)


def cell_line(filename: str, frame: FrameType | None = None) -> int | None:
    return next(cell_lines(filename, frame), None)
