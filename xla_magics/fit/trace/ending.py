"""End a trace before its cell does, when the cell goes where a trace cannot or need not follow."""

import contextlib
import math
import signal
import time
from collections.abc import Iterator
from types import FrameType
from typing import NoReturn

from xla_magics.fit.trace.places import Places

# A cell may go this long without a step, or this many times its longest gap so far if that is more.
_IDLE_SECONDS = 30
_IDLE_GAPS = 3
_REPEAT_SECONDS = 1  # the alarm rings again, in case the cell has caught the first


class Ended(BaseException):
    """Raised inside the cell to end its trace.

    It is not an `Exception`, so that the cell's `except Exception` lets it through.
    """


class TraceEnding:
    """Ends a trace on request, or when the cell goes long without a step, and keeps the reason."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self.forget()

    def forget(self) -> None:
        """Start afresh, for the next cell."""
        self.remark: str | None = None  # what was not reached, and why; once set, the trace ends
        self._resumed_at = math.inf  # the end of the latest pause
        self._longest_gap = 0.0  # in seconds, from one pause to the next
        self.stop_timing()

    def halt(self, reason: str) -> NoReturn:
        """End the trace at the cell's present line. The first reason that is given is kept."""
        self.remark = self.remark or f"All from {self._places.here()} on: {reason}."
        raise Ended

    def check(self) -> None:
        """Raise `Ended` if the trace should have ended.

        The cell can still be running: in a `finally` block, or because it caught `Ended`.
        """
        if self.remark:
            raise Ended

    def start_timing(self) -> None:
        """From here on, end the trace if the cell goes long without a step.

        What follows a loop, such as fitting trees to its predictions, may take hours.
        """
        self._is_timed = True
        signal.signal(signal.SIGALRM, self._on_idle)
        self._set_alarm()

    def stop_timing(self) -> None:
        self._is_timed = False
        signal.setitimer(signal.ITIMER_REAL, 0)

    @contextlib.contextmanager
    def pausing(self) -> Iterator[None]:
        """Hold off the alarm during our own work, and then start its wait again."""
        signal.setitimer(signal.ITIMER_REAL, 0)
        self._longest_gap = max(self._longest_gap, time.monotonic() - self._resumed_at)
        try:
            yield
        finally:
            self._resumed_at = time.monotonic()
            self._set_alarm()

    @property
    def _idle_limit(self) -> float:
        return max(_IDLE_SECONDS, _IDLE_GAPS * self._longest_gap)

    def _set_alarm(self) -> None:
        if self._is_timed:
            signal.setitimer(signal.ITIMER_REAL, self._idle_limit, _REPEAT_SECONDS)

    def _on_idle(self, number: int, frame: FrameType | None) -> None:
        self.halt(f"it ran for {self._idle_limit:.0f} s there without a step")
