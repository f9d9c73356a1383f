"""The places where a running cell can stop with the same weights on every core."""

import contextlib
import threading
from collections.abc import Iterator

from xla_magics.events import Phase, Progress, StopOrder

_HOLD_SECONDS = 3.0  # a core whose kernel has gone quiet carries on


class Stopped(KeyboardInterrupt):
    """Users' own ``except KeyboardInterrupt`` clauses work on the cores as well."""


class Gate:
    """Counts what one core begins. The kernel holds all gates, reads them, then gives an order."""

    def __init__(self) -> None:
        self.progress = Progress()
        self.phase: Phase = "idle"
        self.was_stopped = False
        self.protection = 0  # above zero, an interrupt would leave something half done
        self._order = StopOrder()
        self._held = False
        self._changed = threading.Condition()

    def hold(self) -> None:
        with self._changed:
            self._held = True

    def give(self, order: StopOrder) -> None:
        with self._changed:
            self._order, self._held = order, False
            self._changed.notify_all()

    def before_collective(self) -> None:
        with self._changed:
            self._wait()
            collectives, updates, boundaries = self.progress
            if self._order.max_collectives is not None:
                self._stop_if(collectives >= self._order.max_collectives)
            self.progress = Progress(collectives + 1, updates, boundaries)

    def before_update(self) -> None:
        with self._changed:
            self._wait()
            collectives, updates, boundaries = self.progress
            if self._order.max_updates is not None:
                self._stop_if(updates >= self._order.max_updates)
            self.progress = Progress(collectives, updates + 1, boundaries)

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
        self._order, self.was_stopped = StopOrder(), True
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

    def _has_caught_up(self) -> bool:
        order = self._order
        return (
            order.now
            and self.progress.collectives >= (order.max_collectives or 0)
            and self.progress.updates >= (order.max_updates or 0)
        )

    def _wait(self) -> None:
        if self._held and not self._changed.wait_for(lambda: not self._held, _HOLD_SECONDS):
            self._held = False

    def _stop_if(self, condition: bool) -> None:
        if condition:
            # Once only: a handler that saves a checkpoint needs its collectives.
            self._order, self.was_stopped = StopOrder(), True
            raise Stopped
