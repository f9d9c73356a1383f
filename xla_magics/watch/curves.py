"""The latest run's logged values for the chart, in bounded memory."""

import math
from collections.abc import Mapping

from xla_magics.watch.training import Series

_MOST_POINTS = 400


class Curve:
    """Each point is the mean of `_stride` values. One that is not finite leaves a gap."""

    def __init__(self) -> None:
        self._sums: list[tuple[float, float, int]] = []  # of steps and of values, and their count
        self._stride = 1
        self.last = 0, math.nan

    def add(self, step: int, value: float) -> None:
        self.last, sums = (step, value), self._sums
        if sums and sums[-1][2] < self._stride:
            sums[-1] = sums[-1][0] + step, sums[-1][1] + value, sums[-1][2] + 1
            return
        if len(sums) == _MOST_POINTS:
            pairs = zip(sums[::2], sums[1::2], strict=True)
            self._sums = [(a[0] + b[0], a[1] + b[1], a[2] + b[2]) for a, b in pairs]
            self._stride *= 2
        self._sums.append((step, value, 1))

    def points(self) -> list[tuple[float, float]]:
        return [(steps / count, values / count) for steps, values, count in self._sums]


class Curves:
    def __init__(self) -> None:
        self.by_name: dict[str, Curve] = {}
        self._is_outdated = False

    def add(self, metrics: Mapping[str, Series], follows_a_cell: bool) -> None:
        """An earlier cell's curves stay until another logs."""
        self._is_outdated |= follows_a_cell
        if metrics and self._is_outdated:
            self.by_name, self._is_outdated = {}, False
        for name, series in metrics.items():
            for step, value in series:
                if name not in self.by_name or step < self.by_name[name].last[0]:
                    self.by_name[name] = Curve()
                self.by_name[name].add(step, value)
