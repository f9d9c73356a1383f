"""Time per step. The host runs up to 32 steps ahead, so a step ends when the device has run it."""

import bisect
import collections
import time
from typing import NamedTuple

from xla_magics.xla.probes import counters

_MOST_WAITING = 128  # torch_xla keeps the times of 1,024 graphs
_FIRST_SETTLE = 4  # steps


class _Step(NamedTuple):
    """A step that the host has launched, and that the device may not have run yet."""

    sync_began: float | None  # None if the sync launched nothing
    sync_ended: float
    is_training: bool
    updates: int  # 0 for a micro-batch
    is_timed: bool


class StepTimer:
    """Times the steps from torch_xla's record of when each graph ran, and never waits for one."""

    def __init__(self) -> None:
        self._waiting: collections.deque[_Step] = collections.deque()
        # Totals, by whether the steps trained.
        self._seconds = {True: 0.0, False: 0.0}
        self._steps = {True: 0, False: 0}
        self._last_end = time.time()
        self._boundaries = 0
        self._next_settle = _FIRST_SETTLE
        self.before_sync()

    def before_sync(self) -> None:
        self._began, self._launches = time.time(), counters.launches()

    def after_sync(self, is_training: bool, updates: int, is_timed: bool) -> None:
        began = self._began if counters.launches() > self._launches else None
        self._waiting.append(_Step(began, time.time(), is_training, updates, is_timed))
        self._boundaries += 1
        if self._boundaries >= self._next_settle:
            self._next_settle += min(self._boundaries, _MOST_WAITING)
            self.settle()

    def settle(self) -> None:
        """Add up the steps that the device has run."""
        runs = counters.latest_runs() if self._waiting else []
        while self._waiting:
            step = self._waiting[0]
            end = max(step.sync_ended, self._last_end)
            if step.sync_began is not None:
                index = bisect.bisect_left(runs, (step.sync_began,))
                if index == len(runs):
                    return
                if runs[index][0] < step.sync_ended + 1:  # else its time was dropped
                    end = max(end, runs[index][1])
            if step.is_timed:
                self._seconds[step.is_training] += end - self._last_end
                self._steps[step.is_training] += step.updates
            self._last_end = end
            self._waiting.popleft()

    def seconds_per_step(self, is_training: bool) -> float | None:
        steps = self._steps[is_training]
        return self._seconds[is_training] / steps if steps else None
