"""How a trace ends before its cell does."""

import contextlib
import math
import signal
import time
from collections.abc import Iterator
from typing import Any, NoReturn

from xla_magics.fit.trace.places import Places

_IDLE_SECONDS = 30


class Ended(BaseException):
    """Not an Exception, so that the cell's `except Exception` lets it through."""


class TraceEnding:
    def __init__(self, places: Places) -> None:
        self._places = places
        self.forget()

    def forget(self) -> None:
        self.remark: str | None = None  # what was not reached, and why
        self._since, self._longest = math.inf, 0.0
        self.stop_timing()

    def stop_timing(self) -> None:
        self._is_timed = False
        signal.setitimer(signal.ITIMER_REAL, 0)

    def halt(self, reason: str) -> NoReturn:
        self.remark = self.remark or f"All from {self._places.here()} on: {reason}."
        raise Ended

    def check(self) -> None:
        """A `finally` block may be on its way out, or the cell may have caught `Ended`."""
        if self.remark:
            raise Ended

    def start_timing(self) -> None:
        """What follows a loop, such as fitting trees to its predictions, may take hours."""
        self._is_timed = True
        signal.signal(signal.SIGALRM, self._on_idle)
        self._wind_up()

    @contextlib.contextmanager
    def pausing(self) -> Iterator[None]:
        """For our own work, which also counts as a sign of life."""
        signal.setitimer(signal.ITIMER_REAL, 0)
        self._longest = max(self._longest, time.monotonic() - self._since)
        try:
            yield
        finally:
            self._since = time.monotonic()
            self._wind_up()

    @property
    def _patience(self) -> float:
        return max(_IDLE_SECONDS, 3 * self._longest)

    def _wind_up(self) -> None:
        if self._is_timed:
            signal.setitimer(signal.ITIMER_REAL, self._patience, 1)

    def _on_idle(self, *_: Any) -> None:
        self.halt(f"it ran for {self._patience:.0f} s there without a step")
