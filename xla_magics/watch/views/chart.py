"""Draws the watch's samples as a PNG: the cores' memory above the host's RAM and CPU.

It never touches pyplot, whose figures belong to the user's cells.
"""

import functools
import io
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

from xla_magics.base.display.chart_style import (
    CORE_COLOURS,
    DPI,
    INK,
    WIDTH,
    core_colour,
    round_up,
    style_axes,
)
from xla_magics.base.figures import GIB, KIB, MIB
from xla_magics.watch.timeline import Sample, Temporaries, thin
from xla_magics.watch.views.curve_chart import CurveChart, Points

HEIGHT = 430  # pixels, without the curves
_RED = "#e5534b"
_MARKERS = "os^Dv<>P"
_EVENTS = {  # the colour, marker and label of each
    "cell": (INK, "|", "cell start"),
    "compile": ("#e69f00", "v", "compilation"),
    "oom": (_RED, "X", "OOM"),
}
_UNITS = ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB"))
_MOST_POINTS = 300
_MOST_CORES_IN_LEGEND = 8
_MARKERS_ACROSS = 40  # on all the cores' lines together, over the whole axis
_DASH_LENGTH = 6
_EVENT_HEIGHT = 0.97  # as a share of the panel's
# Where each panel stands, in shares of the figure: its left, bottom, width and height.
_DEVICE_BOX = (0.1, 0.6, 0.86, 0.33)
_RAM_BOX = (0.1, 0.07, 0.5, 0.25)
_CPU_BOX = (0.68, 0.07, 0.28, 0.25)
# The time axis has one of these distances between its ticks, and one of these lengths in seconds.
_TICK_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600)
_SPANS = (30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 14400, 28800, 43200)
_TITLES = {
    "measured": "HBM buffers in use per core (measured; may leave out temporaries)",
    "rehearsal": "Live XLA tensors per core (CPU rehearsal, not HBM)",
    None: "Device memory: no reading yet",
}


class _AxesPlan(NamedTuple):
    """All that the axes depend on. They are drawn again only when this changes.

    Drawing the axes costs far more than drawing the lines.
    """

    span: float  # the seconds that are shown
    source: str | None
    ranks: tuple[int, ...]
    device_top: float  # the bytes at the top of the axis
    device_limit: int | None
    host_top: float
    host_limit: int
    has_duty: bool
    has_temporaries: bool


class Chart:
    """Draws the memory chart again and again, reusing the picture of its axes where it can."""

    def __init__(self) -> None:
        self._plan: _AxesPlan | None = None
        self._figure = Figure(figsize=(WIDTH / DPI, HEIGHT / DPI), dpi=DPI, facecolor="white")
        self._canvas: Any = FigureCanvasAgg(self._figure)
        self._lines: dict[Hashable, Line2D] = {}
        self._background: object = None  # the pixels of the axes, without the lines
        self._curve_chart = CurveChart()
        self.height = HEIGHT  # of the latest image

    def draw(
        self,
        samples: Sequence[Sample],
        window: float | None = None,
        temporaries: Temporaries | None = None,
        curves: Mapping[str, Points] | None = None,
    ) -> bytes:
        """Return a PNG of the samples, with the curves of any logged values above them.

        `window` is the most seconds to show.
        """
        points = thin(list(samples), _MOST_POINTS)
        temporaries = temporaries or {}
        plan = _plan_axes(points, window, temporaries)
        if plan != self._plan:
            self._plan = plan
            self._draw_axes(plan)
        self._canvas.restore_region(self._background)
        self._set_data(points, plan, temporaries)
        for line in self._lines.values():
            self._figure.draw_artist(line)
        pixels = numpy.asarray(self._canvas.buffer_rgba())
        if curves:
            pixels = numpy.vstack([self._curve_chart.draw(curves), pixels])
        self.height = len(pixels)
        image = Image.fromarray(pixels).convert("RGB")
        file = io.BytesIO()
        # A palette makes the file a quarter of the size, and quicker to compress.
        image.quantize(255, Image.Quantize.FASTOCTREE).save(file, "png", compress_level=3)
        return file.getvalue()

    def _draw_axes(self, plan: _AxesPlan) -> None:
        """Draw all that stands still and keep its pixels. The lines are made with no data yet."""
        self._figure.clear()
        self._lines = {}
        device = self._add_panel(_DEVICE_BOX, _TITLES[plan.source], plan.span, plan.device_top)
        ram = self._add_panel(_RAM_BOX, "Host RAM (measured)", plan.span, plan.host_top)
        cpu_title = "Host CPU; TPU (dashed), %" if plan.has_duty else "Host CPU, %"
        cpu = self._add_panel(_CPU_BOX, cpu_title, plan.span, top_bytes=None)

        self._add_core_lines(device, plan.ranks)
        if plan.has_temporaries:
            label = "with temporaries (estimate)"
            self._add_line(
                "temporaries", device, color=INK, linewidth=1.2, linestyle="-.", label=label
            )
        self._add_line("ram", ram, color=CORE_COLOURS[0])
        self._add_line("cpu", cpu, color=CORE_COLOURS[2], linewidth=1.2)
        self._add_line("duty", cpu, color=CORE_COLOURS[1], linewidth=1.2, linestyle="--")
        _draw_limit(device, plan.device_limit)
        _draw_limit(ram, plan.host_limit)
        self._add_event_lines(device)

        cores = [self._lines[rank] for rank in plan.ranks[:_MOST_CORES_IN_LEGEND]]
        others = [self._lines[event] for event in _EVENTS]
        if plan.has_temporaries:
            others.append(self._lines["temporaries"])
        self._add_legend(cores, top=0.54)
        self._add_legend(others, top=0.49)
        self._canvas.draw()
        self._background = self._canvas.copy_from_bbox(self._figure.bbox)

    def _add_panel(
        self,
        box: tuple[float, float, float, float],
        title: str,
        span: float,
        top_bytes: float | None,
    ) -> Axes:
        """Add a panel over time. It shows bytes up to `top_bytes`, or else a percentage."""
        axes = self._figure.add_axes(box, facecolor="none")
        if top_bytes is None:
            axes.set_ylim(0, 104)
            axes.set_yticks([0, 50, 100])
            _set_time_axis(axes, span, most_intervals=2)
        else:
            _set_bytes_axis(axes, top_bytes)
            _set_time_axis(axes, span, most_intervals=6)
        style_axes(axes, title)
        return axes

    def _add_core_lines(self, axes: Axes, ranks: Sequence[int]) -> None:
        """Add a thin solid line for each core, and a thick dashed one over it.

        The lines of equal cores coincide. Their dashes and markers take turns, so each is seen.
        """
        gap = _DASH_LENGTH * (len(ranks) - 1)
        for index, rank in enumerate(ranks):
            dashes = (_DASH_LENGTH * index, (_DASH_LENGTH, gap)) if gap else "-"
            self._add_line(("solid", rank), axes, color=core_colour(rank), linewidth=0.7)
            self._add_line(
                rank,
                axes,
                label=f"core {rank}",
                color=core_colour(rank),
                linestyle=dashes,
                marker=_MARKERS[rank % len(_MARKERS)],
                markersize=5,
            )

    def _add_event_lines(self, axes: Axes) -> None:
        """Add a row of markers for each kind of event, along the top of the panel."""
        for event, (colour, marker, label) in _EVENTS.items():
            self._add_line(
                event,
                axes,
                label=label,
                color=colour,
                linestyle="",
                marker=marker,
                markersize=7,
                transform=axes.get_xaxis_transform(),
            )

    def _add_line(self, key: Hashable, axes: Axes, linewidth: float = 2, **style: Any) -> None:
        """Add an empty line. It is `animated`, which leaves it out of the background's pixels."""
        [line] = axes.plot([], [], linewidth=linewidth, clip_on=False, animated=True, **style)
        self._lines[key] = line

    def _add_legend(self, lines: list[Line2D], top: float) -> None:
        """Add one row of legend, which shows each line's marker, or its dashes if it has none."""
        handles = [Line2D([], [], markersize=5, label=line.get_label()) for line in lines]
        for handle, line in zip(handles, lines, strict=True):
            dashes = "-." if line.get_marker() == "None" else ""
            handle.set(color=line.get_color(), marker=line.get_marker(), linestyle=dashes)
        if handles:
            self._figure.legend(
                handles=handles,
                loc="upper left",
                bbox_to_anchor=(0.06, top),
                ncols=len(handles),
                frameon=False,
                labelcolor=INK,
                fontsize=9,
                columnspacing=0.6,
                handletextpad=0.2,
                handlelength=1.4,
            )

    def _set_data(self, samples: list[Sample], plan: _AxesPlan, temporaries: Temporaries) -> None:
        """Give each line its values, against the seconds before the newest sample."""
        points: list[Sample | None] = []  # None breaks the lines where the watch was stopped
        times: list[float] = []
        for sample in samples:
            time = sample.time - samples[-1].time
            if sample.follows_a_stop and points:
                points.append(None)
                times.append(time)
            points.append(sample)
            times.append(time)

        def set_line(key: Hashable, read: Callable[[Sample], float | None]) -> None:
            values = []
            for time, point in zip(times, points, strict=True):
                # Beyond the axes, a line would run over the labels.
                value = read(point) if point and time >= -plan.span else None
                values.append(math.nan if value is None else value)
            self._lines[key].set_data(times, values)

        for rank in plan.ranks:
            for key in (("solid", rank), rank):
                set_line(key, functools.partial(_most_used, ranks=[rank]))
        self._place_markers(plan, times)
        if plan.has_temporaries:
            set_line("temporaries", functools.partial(_with_temporaries, known=temporaries))
        set_line("ram", lambda point: point.host_used)
        set_line("cpu", lambda point: point.cpu_percent)
        set_line("duty", lambda point: point.duty_percent)
        for event in _EVENTS:
            when = [
                time
                for time, point in zip(times, points, strict=True)
                if point and event in point.events
            ]
            self._lines[event].set_data(when, [_EVENT_HEIGHT] * len(when))

    def _place_markers(self, plan: _AxesPlan, times: list[float]) -> None:
        """Choose the points that get a marker. The cores take turns, from the newest point back."""
        elapsed = max(-times[0], 1e-9)
        spacing = max(1, round(len(times) * plan.span / elapsed / _MARKERS_ACROSS))
        for index, rank in enumerate(plan.ranks):
            stride = min(spacing, max(1, len(times) // len(plan.ranks)))
            newest = len(times) - 1 - index * stride
            self._lines[rank].set_markevery(list(range(newest, -1, -stride * len(plan.ranks))))


def _set_bytes_axis(axes: Axes, top: float) -> None:
    """Make the vertical axis run from 0 to `top` bytes, with round ticks in a fitting unit."""
    unit, unit_name = _unit_for(top)
    step = round_up(top / unit / 5) * unit
    ticks = numpy.arange(0, top + 1, step)
    axes.set_yticks(ticks, [f"{tick / unit:g}" for tick in ticks])
    axes.set_ylim(0, top)
    axes.set_ylabel(unit_name, color=INK, fontsize=9)


def _set_time_axis(axes: Axes, span: float, most_intervals: int) -> None:
    """Make the horizontal axis run from `span` seconds ago to now, with round ticks."""
    interval = next(
        (seconds for seconds in _TICK_SECONDS if span <= most_intervals * seconds),
        round_up(span / most_intervals / 3600) * 3600,
    )
    if interval >= 3600:
        unit, unit_name = 3600, "h"
    elif interval >= 60:
        unit, unit_name = 60, "min"
    else:
        unit, unit_name = 1, "s"
    ticks = numpy.arange(0, -span - interval / 1000, -interval)  # with one at the very end
    axes.set_xticks(ticks, [f"{tick / unit:g} {unit_name}" if tick else "now" for tick in ticks])
    axes.set_xlim(-span, 0)


def _draw_limit(axes: Axes, limit: int | None) -> None:
    if not limit:
        return
    axes.axhline(limit, color=_RED, linestyle="--", linewidth=1)
    axes.annotate(
        "limit",
        xy=(0, limit),
        xycoords=axes.get_yaxis_transform(),
        xytext=(3, -10),
        textcoords="offset points",
        color=_RED,
        fontsize=8,
    )


def _most_used(sample: Sample, ranks: Sequence[int]) -> int | None:
    """Return the most bytes in use on any of these cores, or None if none has a reading."""
    return max((sample.cores[rank].used for rank in ranks if rank in sample.cores), default=None)


def _with_temporaries(sample: Sample, known: Temporaries) -> int | None:
    """Return the fullest core's bytes plus its run's estimated temporaries, if both are known."""
    temporaries = sample.temporaries(known)
    used = _most_used(sample, list(sample.cores))
    if temporaries is None or used is None:
        return None
    size, _ = temporaries
    return used + size


def _plan_axes(points: list[Sample], window: float | None, temporaries: Temporaries) -> _AxesPlan:
    """Return axes that hold all these points. Their limits are round, so they seldom change."""
    readings = [memory for point in points for memory in point.cores.values()]
    limit = max((memory.limit or 0 for memory in readings), default=0)
    with_temporaries = [size for point in points if (size := _with_temporaries(point, temporaries))]
    most = max([*with_temporaries, *(memory.used for memory in readings)], default=0)
    elapsed = points[-1].time - points[0].time
    span = next((span for span in _SPANS if span >= elapsed), 3600 * math.ceil(elapsed / 3600))
    return _AxesPlan(
        span=min(span, window or span),
        source=readings[-1].source if readings else None,
        ranks=tuple(sorted({rank for point in points for rank in point.cores})),
        device_top=limit * 1.1 if most < limit else _round_up_bytes(max(most * 1.15, KIB)),
        device_limit=limit or None,
        host_top=points[-1].host_limit * 1.05,
        host_limit=points[-1].host_limit,
        has_duty=any(point.duty_percent is not None for point in points),
        has_temporaries=bool(with_temporaries),
    )


def _round_up_bytes(size: float) -> float:
    unit, _ = _unit_for(size)
    return round_up(size / unit) * unit


def _unit_for(size: float) -> tuple[int, str]:
    """Return the bytes and the name of the largest unit that a size reaches, or else of KiB."""
    for unit, name in _UNITS:
        if size >= unit:
            return unit, name
    return _UNITS[-1]
