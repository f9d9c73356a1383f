"""Draws the logged values over the steps, as rows of panels above the memory chart."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from xla_magics.base.display.chart_style import DPI, WIDTH, core_colour, round_up, style_axes

Points = Sequence[tuple[float, float]]  # steps and values

_ROW_HEIGHT = 170  # pixels
_MOST_COLUMNS = 3
_MOST_PANELS = 6
_TITLE_CHARACTERS = 54  # for all the panels of a row
_FEW_POINTS = 30  # a curve with fewer gets a marker on each
_LARGEST_VALUE = 1e300  # a larger one, like NaN, has no say in the axis
_NAME_AND_RANK = re.compile(r"(.*?)(?:/rank(\d+))?", re.DOTALL)


class _Panel(NamedTuple):
    """All that one panel's axes depend on. The limits are round, so that they seldom change."""

    title: str
    names: tuple[str, ...]  # of its curves
    step_limits: tuple[float, float]
    value_limits: tuple[float, float]


class CurveChart:
    """Draws a panel for each logged name, reusing the picture of its axes where it can."""

    def __init__(self) -> None:
        self._panels: list[_Panel] = []
        self._lines: dict[str, Line2D] = {}
        self._canvas: Any = None
        self._background: object = None  # the pixels of the axes, without the lines

    def draw(self, curves: Mapping[str, Points]) -> NDArray[numpy.uint8]:
        """Return the chart as rows of RGBA pixels. The ranks' curves of one name share a panel."""
        by_title: dict[str, dict[str, Points]] = {}
        for name, points in curves.items():
            title, _ = _title_and_rank(name)
            by_title.setdefault(title, {})[name] = points
        titles = list(by_title)[:_MOST_PANELS]
        panels = [_panel_for(title, by_title[title]) for title in titles]
        if panels != self._panels:
            self._panels = panels
            self._draw_axes()
        self._canvas.restore_region(self._background)
        for name, line in self._lines.items():
            steps, values = zip(*curves[name], strict=True)
            line.set_data(steps, values)
            line.set_marker("o" if len(steps) < _FEW_POINTS else "")
            self._canvas.figure.draw_artist(line)
        return numpy.asarray(self._canvas.buffer_rgba())

    def _draw_axes(self) -> None:
        """Draw all that stands still and keep its pixels. The lines are made with no data yet."""
        rows = math.ceil(len(self._panels) / _MOST_COLUMNS)
        columns = math.ceil(len(self._panels) / rows)
        figure = Figure(figsize=(WIDTH / DPI, rows * _ROW_HEIGHT / DPI), dpi=DPI, facecolor="white")
        self._canvas = FigureCanvasAgg(figure)
        self._lines = {}
        for index, panel in enumerate(self._panels):
            row, column = divmod(index, columns)
            # In shares of the figure, leaving room for the title and the ticks' labels.
            left = 0.08 + column * 0.97 / columns
            bottom = (rows - row - 0.84) / rows
            width = 0.97 / columns - 0.09
            height = 0.66 / rows
            axes = figure.add_axes((left, bottom, width, height))
            axes.set(xlim=panel.step_limits, ylim=panel.value_limits)
            axes.xaxis.set_major_locator(MaxNLocator(6 // columns + 1, integer=True))
            axes.yaxis.set_major_locator(MaxNLocator(4))
            axes.yaxis.set_major_formatter(lambda value, _: f"{value:.3g}")
            style_axes(axes, f"{panel.title[: _TITLE_CHARACTERS // columns]} by step")
            for name in panel.names:
                _, rank = _title_and_rank(name)
                [line] = axes.plot(
                    [], [], animated=True, color=core_colour(rank), linewidth=1.2, markersize=3
                )
                self._lines[name] = line
        self._canvas.draw()
        self._background = self._canvas.copy_from_bbox(figure.bbox)


def _title_and_rank(name: str) -> tuple[str, int]:
    """Split a name such as `loss/rank3` into `loss` and 3. A plain name has rank 0."""
    found = _NAME_AND_RANK.fullmatch(name)
    assert found
    return found[1], int(found[2] or 0)


def _panel_for(title: str, curves: Mapping[str, Points]) -> _Panel:
    points = [point for curve in curves.values() for point in curve]
    steps = [step for step, _ in points]
    values = [value for _, value in points if abs(value) < _LARGEST_VALUE] or [0.0]
    return _Panel(title, tuple(curves), _step_limits(steps), _value_limits(values))


def _step_limits(steps: list[float]) -> tuple[float, float]:
    """Return the ends of an axis of round length, which begins at a multiple of a tenth of it."""
    length = round_up(max(max(steps) - min(steps), 10))
    first = math.floor(min(steps) * 10 / length) * length / 10
    return first, first + length * 1.1


def _value_limits(values: list[float]) -> tuple[float, float]:
    """Return round ends for an axis that holds these values, even if they are all equal."""
    least, most = min(values), max(values)
    unit = round_up(max(most - least, abs(most) / 50, 1e-12) / 4)
    low = math.floor(least / unit) * unit
    high = (math.floor(most / unit) + 1) * unit
    return low - unit / 20, high
