"""Keeps the latest run's logged values for the chart, in bounded memory."""

import math
from collections.abc import Mapping

from xla_magics.watch.training import Series

_MOST_POINTS = 400

_Sums = tuple[float, float, int]  # of some steps and of their values, and how many there were


class Curve:
    """The values that were logged under one name, as a limited number of points.

    Each point is the mean of `_stride` values, and the stride doubles when the curve is full.
    A point that is not finite leaves a gap in the chart.
    """

    def __init__(self) -> None:
        self._sums: list[_Sums] = []  # for each point
        self._stride = 1
        self.last_step = 0
        self.last_value = math.nan

    def add(self, step: int, value: float) -> None:
        self.last_step = step
        self.last_value = value
        if self._sums:
            steps, values, count = self._sums[-1]
            if count < self._stride:
                self._sums[-1] = steps + step, values + value, count + 1
                return
        if len(self._sums) == _MOST_POINTS:
            self._merge_pairs()
        self._sums.append((step, value, 1))

    def points(self) -> list[tuple[float, float]]:
        """Return each point's mean step and mean value."""
        return [(steps / count, values / count) for steps, values, count in self._sums]

    def _merge_pairs(self) -> None:
        """Halve the number of points, by adding up the sums of each two neighbours."""
        pairs = zip(self._sums[::2], self._sums[1::2], strict=True)
        self._sums = [
            (steps + next_steps, values + next_values, count + next_count)
            for (steps, values, count), (next_steps, next_values, next_count) in pairs
        ]
        self._stride *= 2


class Curves:
    """A curve for each name that was logged by the latest cell to log anything."""

    def __init__(self) -> None:
        self.by_name: dict[str, Curve] = {}
        self._is_outdated = False  # another cell has begun since these were logged

    def add(self, metrics: Mapping[str, Series], follows_a_cell: bool) -> None:
        """Add one sample's values. `follows_a_cell` says that a cell began since the last sample.

        An earlier cell's curves stay until another cell logs. A curve also begins again when its
        steps go back.
        """
        if follows_a_cell:
            self._is_outdated = True
        if metrics and self._is_outdated:
            self.by_name = {}
            self._is_outdated = False
        for name, series in metrics.items():
            for step, value in series:
                if name not in self.by_name or step < self.by_name[name].last_step:
                    self.by_name[name] = Curve()
                self.by_name[name].add(step, value)
