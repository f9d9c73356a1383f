"""Memory at some of the steps, with the lengths of the lists that might explain its growth."""

import collections
from collections.abc import Callable
from typing import Any

import psutil

from xla_magics.base.frames import function_locals, notebook_frames
from xla_magics.training.events import Activity, Growth
from xla_magics.xla.memory import MemoryMeter

_FIRST_STEP = 3
_FIRST_STRIDE = 2  # steps between two readings
_LONGEST_STRIDE = 256
_READINGS_AT_EACH_STRIDE = 8
_MOST_READINGS = 32  # then every other one is dropped
_SMALL_DICT = 32


class GrowthProbe:
    """Adds to `Activity.growth`, at steps that lie further and further apart."""

    def __init__(
        self, activity: Activity, meter: MemoryMeter, queued_bytes: Callable[[], int]
    ) -> None:
        self._activity = activity
        self._meter = meter
        self._queued_bytes = queued_bytes
        self._next_step = _FIRST_STEP
        self._stride = _FIRST_STRIDE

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
        growth.append(
            Growth(
                step=activity.steps,
                compilations=activity.compiles.count,
                device_bytes=device.used if device else None,
                host_bytes=host.rss - host.shared,
                queued_bytes=self._queued_bytes(),
                lengths=lengths,
            )
        )
        if len(growth) % _READINGS_AT_EACH_STRIDE == 0:
            self._stride = min(2 * self._stride, _LONGEST_STRIDE)
        if len(growth) == _MOST_READINGS:
            del growth[1::2]
        self._next_step = activity.steps + self._stride


def _length(container: Any) -> int:
    """Return a container's length. A small dict's lists count too, as in `history["loss"]`."""
    length = len(container)
    if isinstance(container, dict) and length < _SMALL_DICT:
        length += sum(len(value) for value in container.values() if type(value) is list)
    return length
