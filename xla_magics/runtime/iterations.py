"""Sees a loop that is running now go round again: the one place between two of its iterations."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any


class LoopWatch:
    """By Python's line tracing, which is slow: it is on only while a cell is being stopped."""

    def __init__(self, on_turn: Callable[[], None]) -> None:
        self._on_turn = on_turn
        self._is_open = True

    def watch(self, frames: Iterable[FrameType]) -> None:
        for frame in frames:
            self._trace(frame, frame.f_lasti)

    def close(self) -> None:
        self._is_open = False
        if sys.gettrace() is _skip_new_frames:
            sys.settrace(None)

    def _trace(self, frame: FrameType, position: int) -> None:
        if self._is_open:
            sys.settrace(_skip_new_frames)
            frame.f_trace, frame.f_trace_lines = functools.partial(self._on_event, position), True

    def _on_event(self, position: int, frame: FrameType, event: str, _: Any) -> None:
        if not (self._is_open and event == "line" and frame.f_lasti <= position):
            return
        try:
            self._on_turn()
        except BaseException:
            # Python drops a trace function that raises, and an outer loop may catch the error.
            weakref.finalize(frame.f_trace, self._trace, frame, position)
            raise


def _skip_new_frames(*_: Any) -> None:
    return None
