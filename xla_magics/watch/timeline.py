"""Keeps the watch's samples in bounded memory, by merging old ones without losing their peaks."""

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
_NEARLY_FULL = 0.9  # of the host's RAM
_FILLING_SECONDS = 300  # a rise is worth a warning if it would fill the RAM within this time
_TREND_SECONDS = 30  # how far back a rise is measured
_LEAST_TREND_SAMPLES = 6


@dataclass(frozen=True)
class Sample:
    """One reading of the cores' memory, the host's load and the training's progress.

    Sizes are in bytes.
    """

    time: float  # seconds since the epoch
    cores: dict[int, DeviceMemory]  # a core with no reading is absent
    host_used: int
    host_limit: int
    host_shares: HostShares | None = None
    cpu_percent: float | None = None
    events: tuple[Event, ...] = ()  # since the sample before
    duty_percent: float | None = None  # the chips' mean, from libtpu's metrics service
    # Whether the watch was off before this sample.
    follows_a_stop: bool = field(default=False, compare=False)
    # The number of the run that was under way since the sample before.
    run: int | None = field(default=None, compare=False)
    pace: Pace | None = None
    metrics: dict[str, Series] = field(default_factory=dict)  # logged since the sample before

    def temporaries(self, known: Temporaries) -> tuple[int, str] | None:
        """Return the estimated temporaries of this sample's run, and the TPU that they are for."""
        return known.get(self.run) if self.run else None


class Timeline:
    """The samples so far, and the curves of their logged values. Any thread may use it.

    When it is full, its older half is thinned.
    """

    def __init__(self) -> None:
        self._samples: list[Sample] = []
        self._curves = Curves()
        self._lock = threading.Lock()

    def add(self, sample: Sample) -> None:
        """Add a sample. Its logged values go to the curves, and it keeps the last of each name."""
        latest = {name: series[-1:] for name, series in sample.metrics.items()}
        with self._lock:
            self._curves.add(sample.metrics, "cell" in sample.events)
            self._samples.append(dataclasses.replace(sample, metrics=latest) if latest else sample)
            if len(self._samples) > _MOST_SAMPLES:
                half = len(self._samples) // 2
                self._samples[:half] = thin(self._samples[:half], half // 2)

    def curves(self) -> dict[str, list[tuple[float, float]]]:
        """Return the steps and values to plot for each logged name."""
        with self._lock:
            return {name: curve.points() for name, curve in sorted(self._curves.by_name.items())}

    def latest_values(self) -> dict[str, float]:
        """Return the last value that was logged under each name."""
        with self._lock:
            return {name: curve.last_value for name, curve in sorted(self._curves.by_name.items())}

    def samples(self, window: float | None = None) -> list[Sample]:
        """Return all samples, oldest first, or only those within `window` seconds of the newest."""
        with self._lock:
            if window is None or not self._samples:
                return list(self._samples)
            oldest = self._samples[-1].time - window
            return [sample for sample in self._samples if sample.time >= oldest]


def thin(samples: list[Sample], count: int) -> list[Sample]:
    """Merge samples into at most `count`, evenly spread in time, that keep the peaks of memory."""
    if len(samples) <= count:
        return samples
    start = samples[0].time
    span = max(samples[-1].time - start, 1e-9)
    groups: dict[int, list[Sample]] = {}
    for sample in samples:
        slot = min(count - 1, max(0, int((sample.time - start) / span * count)))
        groups.setdefault(slot, []).append(sample)
    return [_merge(group) for group in groups.values()]


def _merge(group: list[Sample]) -> Sample:
    """Return one sample with the group's highest reading of each memory, and all its events."""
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
    """Return a warning if the host's RAM is nearly full, or will be soon at its present rate."""
    if not samples:
        return None
    last = samples[-1]
    share = last.host_used / last.host_limit
    if share >= _NEARLY_FULL:
        return f"Host RAM is {share:.0%} full. At the limit, the system kills a core or the kernel."
    rate = _host_growth_rate(samples)
    if rate is None or rate <= 0:
        return None
    seconds = (last.host_limit - last.host_used) / rate
    if seconds > _FILLING_SECONDS:
        return None
    when = f"about {round(seconds / 60)} min" if seconds >= 60 else "under a minute"
    return f"Host RAM keeps rising: at this rate it is full in {when}."


def _host_growth_rate(samples: list[Sample]) -> float | None:
    """Return the bytes a second by which host RAM has lately grown, or None if it is too soon.

    The slowest third of the period decides, so that loading one big array is not a trend.
    """
    now = samples[-1].time
    recent = [sample for sample in samples if sample.time >= now - _TREND_SECONDS]
    if len(recent) < _LEAST_TREND_SAMPLES or now - recent[0].time < _TREND_SECONDS / 3:
        return None
    ends_of_thirds = [recent[(len(recent) - 1) * third // 3] for third in range(4)]
    return min(
        (end.host_used - start.host_used) / max(end.time - start.time, 1e-9)
        for start, end in itertools.pairwise(ends_of_thirds)
    )
