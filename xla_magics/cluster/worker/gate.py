"""The places where a running cell can stop with the same weights on every core."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from xla_magics.training.events import Phase, Progress, StopOrder, Stopped

_HOLD_SECONDS = 3.0  # a core whose kernel has gone quiet carries on


class Gate:
    """Counts what one core begins, and keeps to the kernel's latest order."""

    def __init__(
        self,
        clock: Callable[[], float] = time.monotonic,
        on_stop: Callable[[], None] = lambda: None,
    ) -> None:
        self.progress = Progress()
        self.phase: Phase = "idle"
        self.stops = 0
        self.is_stopping = self.is_over_budget = False
        self.has_gradients = False  # that no update has used yet
        self.is_updating = False
        self.protection = 0  # above zero, an interrupt would leave our own work half done
        self._order = self._spent_order = StopOrder()
        self._clock, self._on_stop, self._held_until = clock, on_stop, 0.0
        self._changed = threading.Condition()

    def hold(self) -> None:
        """Keep the counts still, so that the kernel can name a place that no core has passed."""
        with self._changed:
            self._held_until = self._clock() + _HOLD_SECONDS

    def give(self, order: StopOrder) -> None:
        with self._changed:
            if order.again or not self.stops:  # a handler that saves needs its collectives
                self._order = order
            self.is_stopping = True
            self.is_over_budget |= order.is_budget
            self.release()

    def release(self) -> None:
        with self._changed:
            self._held_until = 0.0
            self._changed.notify_all()

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """For a count that is kept elsewhere."""
        with self._changed:
            self._wait()
            yield

    def before_collective(self) -> None:
        with self._changed:
            self._wait()
            self._stop_at(self._order.max_collectives, self.progress.collectives)
            self.progress = Progress(self.progress.collectives + 1, self.progress.updates)

    def before_update(self) -> None:
        with self._changed:
            self._wait()
            self._stop_at(self._order.max_updates, self.progress.updates)
            self.progress = Progress(self.progress.collectives, self.progress.updates + 1)
            self.is_updating = True

    def after_update(self) -> None:
        self.is_updating = self.has_gradients = False

    def after_boundary(self) -> None:
        with self._changed:
            self._wait()
            self.progress = self.progress._replace(boundaries=self.progress.boundaries + 1)
            if self._has_caught_up():
                self.stop()

    @property
    def is_parking(self) -> bool:
        return self._order.park_at is not None

    @property
    def is_due_to_stop(self) -> bool:
        return self._order.now

    @property
    def must_park(self) -> bool:
        """Asked between two iterations. Those of an accumulation are not the end of a step."""
        level, is_mid_step = self._order.park_at, self.has_gradients and self.progress.updates
        return level is not None and self.progress >= level and not is_mid_step

    def between_iterations(self) -> None:
        """Wait here until all stand level and are stopped, or another core has gone further."""
        with self._changed:
            with self.during("parked"):
                self._changed.wait_for(lambda: not self.must_park)
            if self._has_caught_up():
                self.stop()

    def park(self) -> None:
        """At a place that was named for all. Wait here until they are stopped."""
        with self._changed:
            with self.during("parked"):
                self._changed.wait_for(lambda: self._order.now)
            if self._has_caught_up():
                self.stop()

    def claim_interrupt(self) -> bool:
        """True if the core is to be interrupted where it stands. The order is then spent."""
        is_safe = self.phase in ("running", "data") and not self.is_updating
        is_possible = self._order.is_forced and self.phase in ("running", "saving")
        if self.protection or not (self._has_caught_up() and (is_safe or is_possible)):
            return False
        self._spend_order()
        return True

    def stop(self) -> None:
        self._spend_order()
        raise Stopped

    def take_back_stop(self) -> None:
        """The latest stop never reached the cell, so its order stands again."""
        if self.stops:
            self._order = self._spent_order
            self.stops -= 1

    @contextlib.contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        outer = self.phase
        if outer == "running":
            self.phase = phase
        try:
            yield
        finally:
            self.phase = outer

    def _stop_at(self, most: int | None, count: int) -> None:
        if most is not None and count >= most:
            self.stop()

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

    def _spend_order(self) -> None:
        self._spent_order, self._order, self.is_updating = self._order, StopOrder(), False
        self.stops += 1
        self._on_stop()
