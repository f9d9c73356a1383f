"""The kernel's record of one run's training: the values that it logged, and its pace."""

import collections
import math
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from xla_magics.training.events import Activity, LoggedPoint

Series = list[tuple[int, float]]  # the steps and values that were logged under one name
Key = tuple[int, int]  # a step, and how often the name was logged at it before

_PACE_SECONDS = 10.0  # how far back the pace is measured
# How long a value waits for the other ranks' values. It waits a little even when it seems to have
# them all, because a rank may not have been heard from yet.
_SHORTEST_WAIT_SECONDS = 1.0
_LONGEST_WAIT_SECONDS = 10.0


@dataclass(frozen=True)
class Pace:
    """How far a run has come and how fast it goes. What is not known yet is None."""

    step: int
    steps_per_second: float | None = None
    batch: int | None = None  # how many the loader has given in this pass
    batches: int | None = None  # how many a whole pass has
    seconds_left: float | None = None  # in this pass


class _Counts(NamedTuple):
    """What a run had done at one time."""

    time: float
    compilations: int
    steps: int
    batches: int

    def differs_from(self, other: "_Counts") -> bool:
        """Whether any count differs, whatever the times are."""
        return self._replace(time=other.time) != other


class _Metric:
    """The values that were logged under one name, summed over the ranks."""

    def __init__(self) -> None:
        self.sums: dict[Key, tuple[float, int]] = {}  # each with the count of ranks in it
        self.latest: dict[int, Key] = {}  # by rank
        # The keys that `take` has yet to return, each after the time at which it first came.
        self.untaken: collections.deque[tuple[float, Key]] = collections.deque()

    def add(self, rank: int, step: int, value: float, now: float) -> None:
        last_step, repeats = self.latest.get(rank, (None, 0))
        key = (step, repeats + 1) if step == last_step else (step, 0)
        self.latest[rank] = key
        total, count = self.sums.get(key, (0.0, 0))
        self.sums[key] = total + value, count + 1
        if not count:
            self.untaken.append((now, key))

    def series(self, keys: list[Key], has_steps: bool) -> Series:
        """Return the step of each key, with the mean of the ranks' values.

        A run with no optimizer stays at step 0, so its values are numbered by call instead.
        """
        series = []
        for key in keys:
            step, repeats = key
            total, count = self.sums[key]
            position = step if step or has_steps else repeats
            series.append((position, total / count))
        return series

    def take(self, now: float) -> list[Key]:
        """Return, each only once, the keys that have waited long enough for all ranks' values."""
        taken = []
        while self.untaken:
            arrival, key = self.untaken[0]
            _, count = self.sums[key]
            has_every_rank = count >= len(self.latest)
            wait = _SHORTEST_WAIT_SECONDS if has_every_rank else _LONGEST_WAIT_SECONDS
            if now - arrival < wait:
                break
            self.untaken.popleft()
            taken.append(key)
        return taken


class TrainingRecord:
    """Collects a run's logged values and measures its pace.

    The cell's thread adds to it, and the watch's thread takes from it. The ranks' values are
    averaged, unless `keeps_ranks_apart` gives each a name of its own, such as `loss/rank3`.
    """

    def __init__(self, keeps_ranks_apart: bool = False) -> None:
        self._keeps_ranks_apart = keeps_ranks_apart
        self._metrics = collections.defaultdict[str, _Metric](_Metric)
        self._history: collections.deque[_Counts] = collections.deque()
        self._lock = threading.Lock()
        self.activity = Activity()

    def add(self, rank: int, points: Iterable[LoggedPoint]) -> None:
        """Record values that one rank has logged."""
        now = time.monotonic()
        suffix = f"/rank{rank}" if self._keeps_ranks_apart else ""
        with self._lock:
            for name, step, value in points:
                self._metrics[name + suffix].add(rank, step, value, now)

    def metrics(self) -> dict[str, Series]:
        """Return all the logged values, by name and in the order of their steps."""
        return self._series(lambda metric: sorted(metric.sums))

    def take(self, has_ended: bool) -> dict[str, Series]:
        """Return the values not yet taken, once every rank's has had time to come."""
        now = math.inf if has_ended else time.monotonic()
        return self._series(lambda metric: metric.take(now))

    def note(self, activity: Activity) -> None:
        """Record a core's latest report, from which the pace is measured.

        The history covers only the last seconds, and begins again at each compilation.
        """
        new = _Counts(
            time=time.monotonic(),
            compilations=activity.compiles.count,
            steps=activity.steps,
            batches=activity.loading.taken,
        )
        history = self._history
        with self._lock:
            if history and (history[-1].compilations != new.compilations or not history[-1].steps):
                history.clear()
            if not history or new.differs_from(history[-1]):
                history.append(new)
            while len(history) > 2 and history[1].time < new.time - _PACE_SECONDS:
                history.popleft()
            self.activity = activity

    def pace(self, has_ended: bool) -> Pace | None:
        """Return the run's pace, or None before its first step."""
        with self._lock:
            activity = self.activity
            history = list(self._history)
        if not activity.steps:
            return None
        step = activity.resumed_steps + activity.steps
        if has_ended or len(history) < 2:
            return Pace(step)

        first, last = history[0], history[-1]
        stalled_seconds = max(0, time.monotonic() - last.time - _PACE_SECONDS)
        seconds = last.time - first.time + stalled_seconds
        rate = max(0, last.steps - first.steps) / seconds
        if not (activity.loading.in_pass and last.batches > first.batches):
            return Pace(step, rate)

        batch, batches = activity.loading.in_pass
        seconds_left = max(0, batches - batch) * seconds / (last.batches - first.batches)
        return Pace(step, rate, batch=batch, batches=batches, seconds_left=seconds_left)

    def _series(self, choose_keys: Callable[[_Metric], list[Key]]) -> dict[str, Series]:
        """Return the chosen values of each name that has any."""
        with self._lock:
            has_steps = self.activity.step_number > 0
            chosen = {}
            for name, metric in self._metrics.items():
                if keys := choose_keys(metric):
                    chosen[name] = metric.series(keys, has_steps)
            return chosen
