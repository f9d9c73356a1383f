"""The values that a cell logs, from the call until they are numbers on the host."""

import array
import collections
import contextlib
import math
import numbers
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xla_magics.errors import XlaMagicsError
from xla_magics.sharing.values.arrays import is_tensor
from xla_magics.training.events import Activity, LoggedPoint

_READ_SECONDS = 0.25


@dataclass(slots=True)
class LoggedEntry:
    """A logged tensor that has not been read from its device yet."""

    name: str
    step: int
    value: Any


class LoggedHistory:
    """The values that were logged during one `Checkpoint`'s run, in all kernels together."""

    def __init__(self, first_step: int) -> None:
        """Begin a history. `first_step` is the cell's count of steps at this run's step 0.

        That is above zero where earlier folds have run in the same cell.
        """
        self.first_step = first_step
        self.is_muted = False  # while lines run again whose values were saved
        self.series: dict[str, tuple[array.array[int], array.array[float]]] = {}
        self.with_own_steps: set[str] = set()  # the names that were logged with `step=`

    def add(self, point: LoggedPoint) -> None:
        if point.name not in self.series:
            self.series[point.name] = array.array("q"), array.array("d")
        steps, values = self.series[point.name]
        steps.append(point.step)
        values.append(point.value)

    def record(self) -> dict[str, Any]:
        """Return the history as plain values, for a checkpoint to save."""
        series = {
            name: (steps.tobytes(), values.tobytes())
            for name, (steps, values) in self.series.copy().items()
        }
        return {"first step": self.first_step, "series": series, "own": {*self.with_own_steps}}

    def points_in(self, record: Mapping[str, Any]) -> Iterator[LoggedPoint]:
        """Yield the points of an earlier `record`, by this cell's count of steps."""
        self.with_own_steps |= record.get("own", set())
        for name, (steps, values) in record.get("series", {}).items():
            shift = 0 if name in self.with_own_steps else self.first_step - record["first step"]
            for step, value in zip(array.array("q", steps), array.array("d", values), strict=False):
                yield LoggedPoint(name, step + shift, value)


class LoggedValues:
    """The values that one run logs. Those on a device are read together, a few times a second."""

    def __init__(self, activity: Activity) -> None:
        self._activity = activity
        self._waiting: collections.deque[LoggedEntry] = collections.deque()
        self._points: collections.deque[LoggedPoint] = collections.deque()
        self._next_read = 0.0
        self._histories: list[LoggedHistory] = []

    @contextlib.contextmanager
    def keeping(self, first_step: int, saved: Mapping[str, Any]) -> Iterator[LoggedHistory]:
        """Give a history that gets every value meanwhile.

        Those in `saved` are logged again first.
        """
        self.read_all()
        history = LoggedHistory(first_step)
        for point in history.points_in(saved):
            history.add(point)
            self._points.append(point)
        self._histories = [*self._histories, history]
        try:
            yield history
        finally:
            self._histories = [each for each in self._histories if each is not history]

    def add(self, values: Mapping[str, Any], step: int | None, may_wait: bool = False) -> None:
        """Log these values. A tensor on a device is read later, unless the caller `may_wait`.

        That is for any thread but the cell's, which must leave the cell's thread nothing to read.
        """
        for history in self._histories:
            if history.is_muted:
                return
            if step is not None:
                history.with_own_steps.update(values)
        step = self._activity.step_number if step is None else int(step)
        for name, value in values.items():
            if is_tensor(value) and not (value.is_cpu or may_wait):
                self._hold(name, step, value)
            else:
                self._put(name, step, value)

    def take(self) -> list[LoggedPoint]:
        """Return the points that are new since the last call. Any thread may call it."""
        return [self._points.popleft() for _ in range(len(self._points))]

    def read_all(self) -> None:
        self._read(len(self._waiting))

    def _hold(self, name: str, step: int, tensor: Any) -> None:
        """Keep a tensor on a device until it is read."""
        self._waiting.append(LoggedEntry(name, step, tensor.detach().clone()))
        if self._is_time_to_read():
            self.read_all()

    def _is_time_to_read(self) -> bool:
        """Whether to read the waiting values now. If so, the next read is put off."""
        is_time = bool(self._waiting) and time.monotonic() >= self._next_read
        if is_time:
            self._next_read = time.monotonic() + _READ_SECONDS
        return is_time

    def _read(self, count: int) -> None:
        """Read the oldest `count` of the waiting values."""
        entries = [self._waiting.popleft() for _ in range(count)]
        for entry, value in zip(entries, self._to_host([e.value for e in entries]), strict=True):
            self._put(entry.name, entry.step, value)

    def _to_host(self, tensors: list[Any]) -> Sequence[Any]:
        return tensors

    def _put(self, name: str, step: int, value: Any) -> None:
        """Record a value as a number."""
        point = LoggedPoint(name, step, float(value.item() if hasattr(value, "item") else value))
        self._points.append(point)
        for history in self._histories:
            history.add(point)
        if not math.isfinite(point.value):
            self._activity.not_finite = self._activity.not_finite or point


def check(values: Mapping[str, Any], step: object) -> None:
    """Refuse a call of `log` whose step is not whole, or whose values are not single numbers."""
    if not (step is None or isinstance(step, numbers.Integral)):
        raise XlaMagicsError(f"log takes a whole number as `step`, not a {type(step).__name__}.")
    for name, value in values.items():
        shape = getattr(value, "shape", None)
        is_one_number = isinstance(value, numbers.Real) if shape is None else math.prod(shape) == 1
        if not is_one_number:
            what = f"is a {type(value).__name__}" if shape is None else f"has shape {list(shape)}"
            raise XlaMagicsError(f"log takes one number under each name, and `{name}` {what}.")
