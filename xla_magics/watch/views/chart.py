"""Samples in, a PNG out. It never touches pyplot, whose figures belong to the user's cells."""

import functools
import io
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

from xla_magics.base.display.chart_style import CORE_COLOURS, INK, WIDTH, dress, round_up
from xla_magics.base.figures import GIB, KIB, MIB
from xla_magics.watch.timeline import Sample, Temporaries, thin
from xla_magics.watch.views.curve_chart import CurveChart, Points

HEIGHT = 430
_RED = "#e5534b"
_MARKERS = "os^Dv<>P"
_EVENTS = {
    "cell": (INK, "|", "cell start"),
    "compile": ("#e69f00", "v", "compilation"),
    "oom": (_RED, "X", "OOM"),
}
_UNITS = ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB"))
_MOST_POINTS = 300
_TICK_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600)
_SPANS = (30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 14400, 28800, 43200)
_TITLES = {
    "measured": "HBM buffers in use per core (measured; may leave out temporaries)",
    "rehearsal": "Live XLA tensors per core (CPU rehearsal, not HBM)",
    None: "Device memory: no reading yet",
}


class _Frame(NamedTuple):
    """All that the axes depend on. Drawing them costs far more than drawing the lines."""

    span: float
    source: str | None
    ranks: tuple[int, ...]
    device_top: float
    device_limit: int | None
    host_top: float
    host_limit: int
    has_duty: bool
    has_temporaries: bool


class Chart:
    def __init__(self) -> None:
        self._frame: _Frame | None = None
        self._figure = Figure(figsize=(WIDTH / 100, HEIGHT / 100), dpi=100, facecolor="white")
        self._canvas: Any = FigureCanvasAgg(self._figure)
        self._lines: dict[Any, Line2D] = {}
        self._background: Any = None
        self._curves, self.height = CurveChart(), HEIGHT

    def draw(
        self,
        samples: Sequence[Sample],
        window: float | None = None,
        temporaries: Temporaries | None = None,
        curves: Mapping[str, Points] | None = None,
    ) -> bytes:
        points, temporaries = thin(list(samples), _MOST_POINTS), temporaries or {}
        frame = _frame_for(points, window, temporaries)
        if frame != self._frame:
            self._frame = frame
            self._draw_axes(frame)
        self._canvas.restore_region(self._background)
        self._set_data(points, frame, temporaries)
        for line in self._lines.values():
            self._figure.draw_artist(line)
        pixels = numpy.asarray(self._canvas.buffer_rgba())
        pixels = numpy.vstack([self._curves.draw(curves), pixels]) if curves else pixels
        image, self.height = Image.fromarray(pixels).convert("RGB"), len(pixels)
        file = io.BytesIO()
        # A palette makes the file a quarter of the size, and quicker to compress.
        image.quantize(255, Image.Quantize.FASTOCTREE).save(file, "png", compress_level=3)
        return file.getvalue()

    def _draw_axes(self, frame: _Frame) -> None:
        self._figure.clear()
        self._lines = {}
        device = self._axes(
            (0.1, 0.6, 0.86, 0.33), _TITLES[frame.source], frame.span, frame.device_top
        )
        ram = self._axes((0.1, 0.07, 0.5, 0.25), "Host RAM (measured)", frame.span, frame.host_top)
        busy = "Host CPU; TPU (dashed), %" if frame.has_duty else "Host CPU, %"
        cpu = self._axes((0.68, 0.07, 0.28, 0.25), busy, frame.span, None)
        for index, rank in enumerate(frame.ranks):
            style = {"color": CORE_COLOURS[rank % 8], "marker": _MARKERS[rank % 8]}
            # Equal cores coincide: their dashes and markers take turns, so each stays in sight.
            dashes = (6 * index, (6, 6 * (len(frame.ranks) - 1))) if len(frame.ranks) > 1 else "-"
            self._line(("solid", rank), device, color=style["color"], linewidth=0.7)
            self._line(rank, device, label=f"core {rank}", linestyle=dashes, markersize=5, **style)
        if frame.has_temporaries:
            style = {"color": INK, "linestyle": "-.", "label": "with temporaries (estimate)"}
            self._line("temporaries", device, linewidth=1.2, **style)
        self._line("ram", ram, color=CORE_COLOURS[0])
        self._line("cpu", cpu, color=CORE_COLOURS[2], linewidth=1.2)
        self._line("duty", cpu, color=CORE_COLOURS[1], linewidth=1.2, linestyle="--")
        for axes, limit in ((device, frame.device_limit), (ram, frame.host_limit)):
            if limit:
                axes.axhline(limit, color=_RED, linestyle="--", linewidth=1)
                place = axes.get_yaxis_transform(), "offset points"
                axes.annotate("limit", (0, limit), (3, -10), *place, color=_RED, fontsize=8)
        along_top = {"linestyle": "", "markersize": 7, "transform": device.get_xaxis_transform()}
        marks = [
            self._line(event, device, color=colour, marker=marker, label=label, **along_top)
            for event, (colour, marker, label) in _EVENTS.items()
        ]
        marks += [self._lines["temporaries"]] if frame.has_temporaries else []
        self._legend([self._lines[rank] for rank in frame.ranks[:8]], 0.54)
        self._legend(marks, 0.49)
        self._canvas.draw()
        self._background = self._canvas.copy_from_bbox(self._figure.bbox)

    def _axes(self, box: Any, title: str, span: float, top: float | None) -> Any:
        axes = self._figure.add_axes(box, facecolor="none")
        if top is None:
            axes.set_ylim(0, 104)
            axes.set_yticks([0, 50, 100])
        else:
            unit, name = next((each for each in _UNITS if top >= each[0]), _UNITS[-1])
            step = round_up(top / unit / 5) * unit
            ticks = numpy.arange(0, top + 1, step)
            axes.set_yticks(ticks, [f"{tick / unit:g}" for tick in ticks])
            axes.set_ylim(0, top)
            axes.set_ylabel(name, color=INK, fontsize=9)
        most = 2 if top is None else 6
        apart = next(
            (each for each in _TICK_SECONDS if span <= most * each),
            round_up(span / most / 3600) * 3600,
        )
        unit, name = (3600, "h") if apart >= 3600 else (60, "min") if apart >= 60 else (1, "s")
        ticks = numpy.arange(0, -span - apart / 1000, -apart)
        axes.set_xticks(ticks, [f"{tick / unit:g} {name}" if tick else "now" for tick in ticks])
        axes.set_xlim(-span, 0)
        dress(axes, title)
        return axes

    def _line(self, key: Any, axes: Any, **style: Any) -> Line2D:
        [self._lines[key]] = axes.plot(
            [], [], **{"linewidth": 2, "clip_on": False, **style}, animated=True
        )
        return self._lines[key]

    def _legend(self, lines: list[Line2D], top: float) -> None:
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

    def _set_data(self, samples: list[Sample], frame: _Frame, temporaries: Temporaries) -> None:
        points: list[Sample | None] = []  # None breaks the lines where the watch was stopped
        times: list[float] = []
        for sample in samples:
            new = [None, sample] if sample.follows_a_stop and points else [sample]
            points += new
            times += [sample.time - samples[-1].time] * len(new)

        def draw(key: Any, read: Callable[[Sample], float | None]) -> None:
            values = (read(point) if point else None for point in points)
            # Beyond the axes, a line would run over the labels.
            pairs = zip(times, values, strict=True)
            self._lines[key].set_data(
                times, [math.nan if v is None or t < -frame.span else v for t, v in pairs]
            )

        spacing = max(1, round(len(points) * frame.span / max(-times[0], 1e-9) / 40))
        for index, rank in enumerate(frame.ranks):
            for key in (("solid", rank), rank):
                draw(key, functools.partial(_used, ranks=[rank]))
            stride = min(spacing, max(1, len(points) // len(frame.ranks)))
            newest = len(points) - 1 - index * stride
            self._lines[rank].set_markevery(list(range(newest, -1, -stride * len(frame.ranks))))
        if frame.has_temporaries:
            draw("temporaries", functools.partial(_with_temporaries, known=temporaries))
        draw("ram", lambda point: point.host_used)
        draw("cpu", lambda point: point.cpu_percent)
        draw("duty", lambda point: point.duty_percent)
        for event in _EVENTS:
            when = [t for t, p in zip(times, points, strict=True) if p and event in p.events]
            self._lines[event].set_data(when, [0.97] * len(when))


def _used(sample: Sample, ranks: Sequence[int]) -> int | None:
    return max((sample.cores[rank].used for rank in ranks if rank in sample.cores), default=None)


def _with_temporaries(sample: Sample, known: Temporaries) -> int | None:
    temporaries, used = sample.temporaries(known), _used(sample, [*sample.cores])
    return used + temporaries[0] if temporaries and used is not None else None


def _frame_for(points: list[Sample], window: float | None, temporaries: Temporaries) -> _Frame:
    readings = [memory for point in points for memory in point.cores.values()]
    limit = max((memory.limit or 0 for memory in readings), default=0)
    raised = [size for point in points if (size := _with_temporaries(point, temporaries))]
    most = max([*raised, *(memory.used for memory in readings)], default=0)
    elapsed = points[-1].time - points[0].time
    span = next((span for span in _SPANS if span >= elapsed), 3600 * math.ceil(elapsed / 3600))
    return _Frame(
        span=min(span, window or span),
        source=readings[-1].source if readings else None,
        ranks=tuple(sorted({rank for point in points for rank in point.cores})),
        device_top=limit * 1.1 if most < limit else _round_up_bytes(max(most * 1.15, KIB)),
        device_limit=limit or None,
        host_top=points[-1].host_limit * 1.05,
        host_limit=points[-1].host_limit,
        has_duty=any(point.duty_percent is not None for point in points),
        has_temporaries=bool(raised),
    )


def _round_up_bytes(size: float) -> float:
    unit = next(unit for unit in (GIB, MIB, KIB) if size >= unit)
    return round_up(size / unit) * unit
