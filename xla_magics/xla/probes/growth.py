"""Memory at some of the steps, with the lengths of the lists that might explain its growth."""

import collections
from collections.abc import Callable
from typing import Any

import psutil

from xla_magics.base.frames import function_locals, notebook_frames
from xla_magics.training.events import Activity, Growth
from xla_magics.xla.memory import MemoryMeter

_MOST_READINGS = 32


class GrowthProbe:
    def __init__(
        self, activity: Activity, meter: MemoryMeter, queued_bytes: Callable[[], int]
    ) -> None:
        self._activity, self._meter, self._queued_bytes = activity, meter, queued_bytes
        self._next_step, self._stride = 3, 2

    def after_step(self) -> None:
        activity, growth = self._activity, self._activity.growth
        if activity.steps < self._next_step:
            return
        lengths = {
            name: _length(value)
            for frame in notebook_frames()
            for name, value in [*frame.f_globals.items(), *function_locals(frame)]
            if type(value) in (list, dict, collections.deque, collections.defaultdict)
        }
        self._meter.wait_for_device()  # steps that are still queued hold their inputs and outputs
        device, host = self._meter.read(), psutil.Process().memory_info()
        sizes = device.used if device else None, host.rss - host.shared, self._queued_bytes()
        growth.append(Growth(activity.steps, activity.compiles.count, *sizes, lengths))
        if len(growth) % 8 == 0:
            self._stride = min(2 * self._stride, 256)
        if len(growth) == _MOST_READINGS:
            del growth[1::2]
        self._next_step = activity.steps + self._stride


def _length(container: Any) -> int:
    """Counts one level down for a small dict of lists, as in `history["loss"]`."""
    inner = container.values() if isinstance(container, dict) and len(container) < 32 else ()
    return len(container) + sum(len(value) for value in inner if type(value) is list)
