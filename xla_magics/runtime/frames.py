"""Where in the user's cell a thread stands."""

import sys
from collections.abc import Iterator
from types import FrameType


def notebook_frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """Innermost first."""
    frame = frame or sys._getframe()
    while frame:
        if frame.f_globals.get("__name__") == "__main__":
            yield frame
        frame = frame.f_back


def cell_line(filename: str, frame: FrameType | None = None) -> int | None:
    frames = (f for f in notebook_frames(frame) if f.f_code.co_filename == filename)
    return next((f.f_lineno for f in frames), None)
