"""Copies from the device to the host: how often a step makes one, and which code asks for it."""

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from xla_magics.base.frames import MACHINERY, cell_line, frames, is_users_file, package_of
from xla_magics.training.events import HostReads
from xla_magics.xla.probes import counters

_TRACE_AFTER_READS = 3


class ReadProbe:
    """Counts the training graphs that had a read, and traces one step to find its line.

    Reads have no hook on a core, so it goes by torch_xla's counters.
    """

    def __init__(self, found: HostReads, filename: str) -> None:
        self._found = found
        self._filename = filename
        self._excused = counters.reads()  # those of earlier graphs, and the uncounted ones
        self._is_tracing = self._is_paused = False

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        """Count the reads meanwhile as none of the loop's."""
        reads = counters.reads()
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused
            self._excused += counters.reads() - reads

    def boundary(self, is_training: bool) -> None:
        """Note whether the graph that has just ended had a read."""
        found = self._found
        reads = counters.reads()
        has_read = reads > self._excused
        self._excused = reads
        if not is_training:
            return
        found.training_graphs += 1
        self.stop_tracing()
        if not has_read:
            return
        found.reading_graphs += 1
        if found.reading_graphs == _TRACE_AFTER_READS:
            self._fallbacks = counters.fallbacks()
            self._start_tracing()
        elif found.reading_graphs == 2 * _TRACE_AFTER_READS:
            found.fallback_operators = tuple(
                name
                for name, count in counters.fallbacks().items()
                if count - self._fallbacks.get(name, 0) >= _TRACE_AFTER_READS
            )

    def stop_tracing(self) -> None:
        self._is_tracing = False
        if sys.gettrace() == self._trace:  # a stop may have taken its place
            sys.settrace(None)

    def _start_tracing(self) -> None:
        """Follow the user's lines and all calls up to the next read. Too slow for many steps."""
        if sys.gettrace() is None:
            self._is_tracing = True
            self._reads = counters.reads()
            self._line = cell_line(self._filename)
            sys.settrace(self._trace)
            for frame in frames():
                if is_users_file(frame.f_code.co_filename):
                    frame.f_trace = self._trace

    def _trace(self, frame: FrameType, event: str, _: object) -> Any:
        """Blame the previous line if the count of reads has risen. This is the trace function."""
        if not self._is_tracing:
            return None
        reads = counters.reads()
        if reads > self._reads and not self._is_paused:
            self._found.line = self._line
            self._found.function = _library_function(frame.f_back if event == "call" else frame)
            self.stop_tracing()
            return None
        self._reads = reads
        frame.f_trace_lines = is_users_file(frame.f_code.co_filename)
        if frame.f_trace_lines:
            self._line = cell_line(self._filename, frame)
        return self._trace


def _library_function(innermost: FrameType | None) -> str | None:
    """Return the name of the library's function that made a read, or None for the notebook's."""
    frame = next((f for f in frames(innermost) if package_of(f) not in MACHINERY), None)
    if frame is None or package_of(frame) == "__main__":
        return None
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
