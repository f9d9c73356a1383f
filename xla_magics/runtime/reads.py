"""Copies from the device to the host: how many there were, and which code asks for them."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch_xla.debug.metrics as metrics

from xla_magics.runtime.frames import cell_line, notebook_frames

_MACHINERY = {"torch", "torch_xla", "xla_magics", *sys.stdlib_module_names}


def counter(name: str) -> int:
    return metrics.counter_value(name) or 0


def count_reads() -> int:
    """`.item()` and fallbacks, then `.cpu()` and printing."""
    return counter("xla::_to_cpu") + counter("xla::_to_copy") - counter("xla::_copy_from")


class ReadFinder:
    """Follows the cell's lines and all calls up to the next read. Too slow for more than a step."""

    def __init__(self, filename: str, found: Callable[[int | None, str | None], None]) -> None:
        """`found` gets the cell's line, and the function that read unless the notebook's did."""
        self._filename, self._found = filename, found
        self._is_on = False
        self.is_paused = False

    def start(self) -> None:
        if sys.gettrace() is None:
            self._is_on, self._line, self._reads = True, cell_line(self._filename), count_reads()
            sys.settrace(self._trace)
            for frame in notebook_frames():
                frame.f_trace = self._trace

    def stop(self) -> None:
        if self._is_on:
            self._is_on = False
            sys.settrace(None)

    def _trace(self, frame: FrameType, event: str, _: Any) -> Any:
        if not self._is_on:
            return None
        reads = count_reads()
        if reads > self._reads and not self.is_paused:
            self._found(self._line, _library_function(frame.f_back if event == "call" else frame))
            self.stop()
            return None
        self._reads = reads
        frame.f_trace_lines = frame.f_code.co_filename == self._filename
        if frame.f_trace_lines:
            self._line = frame.f_lineno
        return self._trace


def _library_function(frame: FrameType | None) -> str | None:
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module == "__main__":
            return None
        if module.partition(".")[0] not in _MACHINERY:
            return f"{module}.{frame.f_code.co_name}"
        frame = frame.f_back
    return None
