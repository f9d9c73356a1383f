"""Samples over time, in bounded memory, with their peaks kept."""

import dataclasses
import itertools
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from xla_magics.training.events import DeviceMemory
from xla_magics.watch.curves import Curves
from xla_magics.watch.host_load import HostShares
from xla_magics.watch.training import Pace, Series

Event = Literal["cell", "compile", "oom"]
Temporaries = Mapping[int, tuple[int, str]]  # by run: the estimated bytes, and for which TPU

_MOST_SAMPLES = 2400
_FILLING_SECONDS = 300
_TREND_SECONDS = 30


@dataclass(frozen=True)
class Sample:
    time: float  # seconds since the epoch
    cores: dict[int, DeviceMemory]  # a core with no reading is absent
    host_used: int
    host_limit: int
    host_shares: HostShares | None = None
    cpu_percent: float | None = None
    events: tuple[Event, ...] = ()  # since the sample before
    duty_percent: float | None = None  # the chips' mean, from libtpu's metrics service
    follows_a_stop: bool = field(default=False, compare=False)  # of the watch
    run: int | None = field(
        default=None, compare=False
    )  # the cell that ran since the sample before
    pace: Pace | None = None
    metrics: dict[str, Series] = field(default_factory=dict)  # logged since the sample before

    def temporaries(self, known: Temporaries) -> tuple[int, str] | None:
        return known.get(self.run) if self.run else None


class Timeline:
    def __init__(self) -> None:
        self._samples: list[Sample] = []
        self._curves = Curves()
        self._lock = threading.Lock()

    def add(self, sample: Sample) -> None:
        """Its logged values go to the curves, and it keeps the last of each."""
        latest = {name: series[-1:] for name, series in sample.metrics.items()}
        with self._lock:
            self._curves.add(sample.metrics, "cell" in sample.events)
            self._samples.append(dataclasses.replace(sample, metrics=latest) if latest else sample)
            if len(self._samples) > _MOST_SAMPLES:
                half = len(self._samples) // 2
                self._samples[:half] = thin(self._samples[:half], half // 2)

    def curves(self) -> dict[str, list[tuple[float, float]]]:
        with self._lock:
            return {name: curve.points() for name, curve in sorted(self._curves.by_name.items())}

    def latest_values(self) -> dict[str, float]:
        with self._lock:
            return {name: curve.last[1] for name, curve in sorted(self._curves.by_name.items())}

    def samples(self, window: float | None = None) -> list[Sample]:
        with self._lock:
            if window is None or not self._samples:
                return list(self._samples)
            oldest = self._samples[-1].time - window
            return [sample for sample in self._samples if sample.time >= oldest]


def thin(samples: list[Sample], count: int) -> list[Sample]:
    """At most `count` samples, evenly spread in time, each with the most that it stands for."""
    if len(samples) <= count:
        return samples
    start, span = samples[0].time, max(samples[-1].time - samples[0].time, 1e-9)
    groups: dict[int, list[Sample]] = {}
    for sample in samples:
        slot = min(count - 1, max(0, int((sample.time - start) / span * count)))
        groups.setdefault(slot, []).append(sample)
    return [_merge(group) for group in groups.values()]


def _merge(group: list[Sample]) -> Sample:
    if len(group) == 1:
        return group[0]
    cores: dict[int, DeviceMemory] = {}
    for sample in group:
        for rank, memory in sample.cores.items():
            if rank not in cores or memory.used >= cores[rank].used:
                cores[rank] = memory
    return dataclasses.replace(
        max(group, key=lambda sample: sample.host_used),
        time=group[-1].time,
        cores=cores,
        run=next((sample.run for sample in reversed(group) if sample.run), None),
        follows_a_stop=any(sample.follows_a_stop for sample in group),
        events=tuple(dict.fromkeys(event for sample in group for event in sample.events)),
    )


def host_warning(samples: list[Sample]) -> str | None:
    if not samples:
        return None
    last = samples[-1]
    share = last.host_used / last.host_limit
    if share >= 0.9:
        return f"Host RAM is {share:.0%} full. At the limit, the system kills a core or the kernel."
    recent = [sample for sample in samples if sample.time >= last.time - _TREND_SECONDS]
    if len(recent) < 6 or last.time - recent[0].time < _TREND_SECONDS / 3:
        return None
    # The slowest third decides, so that loading one big array is no trend.
    marks = [recent[(len(recent) - 1) * part // 3] for part in range(4)]
    rate = min(
        (b.host_used - a.host_used) / max(b.time - a.time, 1e-9)
        for a, b in itertools.pairwise(marks)
    )
    if rate <= 0 or (seconds := (last.host_limit - last.host_used) / rate) > _FILLING_SECONDS:
        return None
    when = f"about {round(seconds / 60)} min" if seconds >= 60 else "under a minute"
    return f"Host RAM keeps rising: at this rate it is full in {when}."
