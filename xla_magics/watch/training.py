"""One run's training as the kernel hears of it: the logged values, and its pace."""

import collections
import math
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from xla_magics.training.events import Activity, LoggedPoint

Series = list[tuple[int, float]]
Key = tuple[int, int]  # a step, and how often the name was logged at it before

_PACE_SECONDS = 10.0
_FIRST_ANSWER_SECONDS, _LAST_ANSWER_SECONDS = 1.0, 10.0  # for the other ranks' values


@dataclass(frozen=True)
class Pace:
    step: int
    steps_per_second: float | None = None
    batch: int | None = None  # of the loader's pass, as are the next two
    batches: int | None = None
    seconds_left: float | None = None


class _Mark(NamedTuple):
    time: float
    compilations: int
    steps: int
    batches: int


class _Metric:
    def __init__(self) -> None:
        self.sums: dict[Key, tuple[float, int]] = {}
        self.latest: dict[int, Key] = {}  # by rank
        self.untaken: collections.deque[tuple[float, Key]] = collections.deque()

    def add(self, rank: int, step: int, value: float, now: float) -> None:
        before, repeats = self.latest.get(rank, (None, 0))
        self.latest[rank] = key = step, repeats + 1 if before == step else 0
        total, count = self.sums.get(key, (0.0, 0))
        self.sums[key] = total + value, count + 1
        if not count:
            self.untaken.append((now, key))

    def series(self, keys: list[Key], has_steps: bool) -> Series:
        """A run with no optimizer has only the calls to count."""
        steps = (step if step or has_steps else repeats for step, repeats in keys)
        means = (total / count for total, count in map(self.sums.__getitem__, keys))
        return [*zip(steps, means, strict=True)]

    def take(self, now: float) -> list[Key]:
        taken = []
        while self.untaken:
            arrival, key = self.untaken[0]
            is_whole = self.sums[key][1] >= len(self.latest)
            if now - arrival < (_FIRST_ANSWER_SECONDS if is_whole else _LAST_ANSWER_SECONDS):
                break
            taken.append(self.untaken.popleft()[1])
        return taken


class Training:
    """The cell's thread adds, and the watch's thread takes."""

    def __init__(self, keeps_ranks_apart: bool = False) -> None:
        self._keeps_ranks_apart = keeps_ranks_apart
        self._metrics = collections.defaultdict[str, _Metric](_Metric)
        self._marks: collections.deque[_Mark] = collections.deque()
        self._lock = threading.Lock()
        self.activity = Activity()

    def add(self, rank: int, points: Iterable[LoggedPoint]) -> None:
        now, suffix = time.monotonic(), f"/rank{rank}" * self._keeps_ranks_apart
        with self._lock:
            for name, step, value in points:
                self._metrics[name + suffix].add(rank, step, value, now)

    def metrics(self) -> dict[str, Series]:
        return self._series(lambda metric: sorted(metric.sums))

    def take(self, has_ended: bool) -> dict[str, Series]:
        """The values that are new, once every rank's has had time to come."""
        now = math.inf if has_ended else time.monotonic()
        return self._series(lambda metric: metric.take(now))

    def note(self, activity: Activity) -> None:
        """The pace is that of the last seconds, and since the last compile."""
        counts = activity.compiles.count, activity.steps, activity.loading.taken
        new, marks = _Mark(time.monotonic(), *counts), self._marks
        with self._lock:
            if marks and (marks[-1].compilations != new.compilations or not marks[-1].steps):
                marks.clear()
            if not marks or marks[-1][1:] != new[1:]:
                marks.append(new)
            while len(marks) > 2 and marks[1].time < new.time - _PACE_SECONDS:
                marks.popleft()
            self.activity = activity

    def pace(self, has_ended: bool) -> Pace | None:
        with self._lock:
            activity, marks = self.activity, [*self._marks]
        if not activity.steps:
            return None
        step, loading = activity.resumed_steps + activity.steps, activity.loading
        if has_ended or len(marks) < 2:
            return Pace(step)
        first, last = marks[0], marks[-1]
        seconds = last.time - first.time
        seconds += max(0, time.monotonic() - last.time - _PACE_SECONDS)  # it has stalled
        rate = max(0, last.steps - first.steps) / seconds
        if not (loading.in_pass and last.batches > first.batches):
            return Pace(step, rate)
        done, length = loading.in_pass
        left = max(0, length - done) * seconds / (last.batches - first.batches)
        return Pace(step, rate, done, length, left)

    def _series(self, choose: Callable[[_Metric], list[Key]]) -> dict[str, Series]:
        with self._lock:
            has_steps = self.activity.step_number > 0
            chosen = ((name, each, choose(each)) for name, each in self._metrics.items())
            return {name: each.series(keys, has_steps) for name, each, keys in chosen if keys}
