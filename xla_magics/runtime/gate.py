"""The places where a running cell can stop with the same weights on every core."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from xla_magics.protocol.events import Phase, Progress, StopOrder, Stopped

_HOLD_SECONDS = 3.0  # a core whose kernel has gone quiet carries on


class Gate:
    """Counts what one core begins. The kernel holds all gates, reads them, then gives an order."""

    def __init__(
        self,
        clock: Callable[[], float] = time.monotonic,
        lines: Callable[[], tuple[int, ...]] = tuple,
    ) -> None:
        self.progress = Progress()
        self.phase: Phase = "idle"
        self.was_stopped = self.is_over_budget = False
        self.stopped_in: tuple[int, ...] = ()  # the cell's lines on the stack, innermost first
        self.protection = 0  # above zero, an interrupt would leave something half done
        self._order = StopOrder()
        self._clock, self._lines, self._held_until = clock, lines, 0.0
        self._changed = threading.Condition()

    def hold(self) -> None:
        with self._changed:
            self._held_until = self._clock() + _HOLD_SECONDS

    def give(self, order: StopOrder) -> None:
        with self._changed:
            self._order, self._held_until = order, 0.0
            self.is_over_budget |= order.is_budget
            self._changed.notify_all()

    def before_collective(self) -> None:
        self._begin("collectives")

    def before_update(self) -> None:
        self._begin("updates")

    def after_boundary(self) -> None:
        with self._changed:
            self._wait()
            collectives, updates, boundaries = self.progress
            self.progress = Progress(collectives, updates, boundaries + 1)
            order = self._order
            self._stop_if(
                (order.after_collective is not None and collectives > order.after_collective)
                or (order.at_boundary is not None and boundaries + 1 >= order.at_boundary)
                or self._has_caught_up()
            )

    def claim_interrupt(self) -> bool:
        """True if the core is to be interrupted where it stands. The order is then spent."""
        if self.protection or self.phase not in ("running", "data") or not self._has_caught_up():
            return False
        self._spend_order()
        return True

    @contextlib.contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        outer = self.phase
        if outer == "running":
            self.phase = phase
        try:
            yield
        finally:
            self.phase = outer

    def _begin(self, what: str) -> None:
        with self._changed:
            self._wait()
            count, most = getattr(self.progress, what), getattr(self._order, f"max_{what}")
            self._stop_if(most is not None and count >= most)
            collectives, updates, boundaries = self.progress
            is_update = what == "updates"
            self.progress = Progress(collectives + 1 - is_update, updates + is_update, boundaries)

    def _has_caught_up(self) -> bool:
        order = self._order
        return (
            order.now
            and self.progress.collectives >= (order.max_collectives or 0)
            and self.progress.updates >= (order.max_updates or 0)
        )

    def _wait(self) -> None:
        while (left := self._held_until - self._clock()) > 0:
            self._changed.wait(left)

    def _stop_if(self, condition: bool) -> None:
        if condition:
            self._spend_order()
            raise Stopped

    def _spend_order(self) -> None:
        """Once only: a handler that saves a checkpoint needs its collectives."""
        self._order, self.was_stopped, self.stopped_in = StopOrder(), True, self._lines()
