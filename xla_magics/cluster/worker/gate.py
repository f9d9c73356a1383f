"""The places where a running cell can stop with the same weights on every core.

Every collective passes the gate, which counts it as it is traced. The nth collective is the same
point of the program on every core, and so is the nth update, which is how the cores stop at the
same step.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from xla_magics.training.events import Phase, Progress, StopOrder, Stopped

_HOLD_SECONDS = 3.0  # a core whose kernel has gone quiet carries on


class Gate:
    """Counts the collectives and updates that one core begins, and obeys the kernel's latest order.

    The core's thread passes the gate. The listening thread holds it, and gives it orders.
    """

    def __init__(
        self,
        clock: Callable[[], float] = time.monotonic,
        on_stop: Callable[[], None] = lambda: None,
    ) -> None:
        self.progress = Progress()
        self.phase: Phase = "idle"
        self.stops = 0  # how often `Stopped` has been raised in this run
        self.is_stopping = False
        self.is_over_budget = False
        self.has_gradients = False  # that no update has used yet
        self.is_updating = False
        self.protection = 0  # above zero, an interrupt would leave our own work half done
        self._order = self._spent_order = StopOrder()
        self._clock = clock
        self._on_stop = on_stop
        self._held_until = 0.0
        self._changed = threading.Condition()

    def hold(self) -> None:
        """Keep the counts still, so that the kernel can name a place that no core has passed."""
        with self._changed:
            self._held_until = self._clock() + _HOLD_SECONDS

    def give(self, order: StopOrder) -> None:
        """Take an order to stop, and end a hold."""
        with self._changed:
            # A cell that has caught a stop is left alone: its handler may need collectives to save.
            if order.again or not self.stops:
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
        """Wait out a hold, and keep off a new one meanwhile, for a count that is kept elsewhere."""
        with self._changed:
            self._wait_out_hold()
            yield

    def before_collective(self) -> None:
        with self._changed:
            self._wait_out_hold()
            self._stop_at(self._order.max_collectives, self.progress.collectives)
            self.progress = Progress(self.progress.collectives + 1, self.progress.updates)

    def before_update(self) -> None:
        with self._changed:
            self._wait_out_hold()
            self._stop_at(self._order.max_updates, self.progress.updates)
            self.progress = Progress(self.progress.collectives, self.progress.updates + 1)
            self.is_updating = True

    def after_update(self) -> None:
        self.is_updating = self.has_gradients = False

    def after_boundary(self) -> None:
        """Count the end of a step, and stop there if that is the order."""
        with self._changed:
            self._wait_out_hold()
            self.progress = self.progress._replace(boundaries=self.progress.boundaries + 1)
            if self._has_caught_up():
                self.stop()

    @property
    def is_parking(self) -> bool:
        """Whether the core has been ordered to wait between two iterations."""
        return self._order.park_at is not None

    @property
    def is_due_to_stop(self) -> bool:
        """Whether the core has been ordered to stop wherever it stands."""
        return self._order.now

    @property
    def must_park(self) -> bool:
        """Whether to wait now, between two iterations. Not while gradients are accumulating."""
        level = self._order.park_at
        is_mid_step = self.has_gradients and self.progress.updates > 0
        return level is not None and self.progress >= level and not is_mid_step

    def between_iterations(self) -> None:
        """Wait here until all stand level and are stopped, or another core has gone further."""
        with self._changed:
            with self.during("parked"):
                self._changed.wait_for(lambda: not self.must_park)
            if self._has_caught_up():
                self.stop()

    def park(self) -> None:
        """Wait at a place that was named for all cores, until they are stopped."""
        with self._changed:
            with self.during("parked"):
                self._changed.wait_for(lambda: self._order.now)
            if self._has_caught_up():
                self.stop()

    def claim_interrupt(self) -> bool:
        """Whether the core is to be interrupted where it stands. If so, the order is spent."""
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
        """Let the latest order stand again, since its stop never reached the cell."""
        if self.stops:
            self._order = self._spent_order
            self.stops -= 1

    @contextlib.contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        """Report this phase meanwhile. Within any phase but "running", that one stays."""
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
        """Whether the order is to stop now, and this core has come as far as it says."""
        order = self._order
        return (
            order.now
            and self.progress.collectives >= (order.max_collectives or 0)
            and self.progress.updates >= (order.max_updates or 0)
        )

    def _wait_out_hold(self) -> None:
        while (left := self._held_until - self._clock()) > 0:
            self._changed.wait(left)

    def _spend_order(self) -> None:
        self._spent_order, self._order = self._order, StopOrder()
        self.is_updating = False
        self.stops += 1
        self._on_stop()
