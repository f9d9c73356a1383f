"""The logged values over the steps, as a row of panels above the memory chart."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from xla_magics.base.display.chart_style import CORE_COLOURS, WIDTH, dress, round_up

Points = Sequence[tuple[float, float]]

_ROW, _COLUMNS, _MOST_PANELS = 170, 3, 6
_OF_A_RANK = re.compile(r"(.*?)(?:/rank(\d+))?", re.DOTALL)


class _Panel(NamedTuple):
    """All that its axes depend on. The limits are round, so that they seldom change."""

    title: str
    names: tuple[str, ...]
    steps: tuple[float, float]
    values: tuple[float, float]


class CurveChart:
    def __init__(self) -> None:
        self._panels: list[_Panel] = []
        self._lines: dict[str, Any] = {}
        self._canvas: Any = None

    def draw(self, curves: Mapping[str, Points]) -> Any:
        """Returns its pixels."""
        by_title: dict[str, dict[str, Points]] = {}
        for name, points in curves.items():
            by_title.setdefault(_title_and_rank(name)[0], {})[name] = points
        panels = [_panel_for(*each) for each in [*by_title.items()][:_MOST_PANELS]]
        if panels != self._panels:
            self._panels = panels
            self._draw_axes()
        self._canvas.restore_region(self._background)
        for name, line in self._lines.items():
            line.set_data(*zip(*curves[name], strict=True))
            line.set_marker("o" if len(curves[name]) < 30 else "")
            self._canvas.figure.draw_artist(line)
        return numpy.asarray(self._canvas.buffer_rgba())

    def _draw_axes(self) -> None:
        rows = math.ceil(len(self._panels) / _COLUMNS)
        columns = math.ceil(len(self._panels) / rows)
        figure = Figure(figsize=(WIDTH / 100, rows * _ROW / 100), dpi=100, facecolor="white")
        self._canvas, self._lines = FigureCanvasAgg(figure), {}
        for index, panel in enumerate(self._panels):
            row, column = divmod(index, columns)
            left, bottom = 0.08 + column * 0.97 / columns, (rows - row - 0.84) / rows
            axes = figure.add_axes((left, bottom, 0.97 / columns - 0.09, 0.66 / rows))
            axes.set(xlim=panel.steps, ylim=panel.values)
            axes.xaxis.set_major_locator(MaxNLocator(6 // columns + 1, integer=True))
            axes.yaxis.set_major_locator(MaxNLocator(4))
            axes.yaxis.set_major_formatter(lambda value, _: f"{value:.3g}")
            dress(axes, f"{panel.title[: 54 // columns]} by step")
            for name in panel.names:
                rank = _title_and_rank(name)[1]
                style: Any = {"color": CORE_COLOURS[rank % 8], "linewidth": 1.2, "markersize": 3}
                [self._lines[name]] = axes.plot([], [], animated=True, **style)
        self._canvas.draw()
        self._background = self._canvas.copy_from_bbox(figure.bbox)


def _title_and_rank(name: str) -> tuple[str, int]:
    found = _OF_A_RANK.fullmatch(name)
    assert found
    return found[1], int(found[2] or 0)


def _panel_for(title: str, curves: Mapping[str, Points]) -> _Panel:
    points = [point for each in curves.values() for point in each]
    steps = [step for step, _ in points]
    values = [value for _, value in points if abs(value) < 1e300] or [0.0]
    reach = round_up(max(max(steps) - min(steps), 10))
    first = math.floor(min(steps) * 10 / reach) * reach / 10
    unit = round_up(max(max(values) - min(values), abs(max(values)) / 50, 1e-12) / 4)
    low, high = math.floor(min(values) / unit) * unit, (math.floor(max(values) / unit) + 1) * unit
    return _Panel(title, tuple(curves), (first, first + reach * 1.1), (low - unit / 20, high))
