"""Samples in, a PNG out. It never touches pyplot, whose figures belong to the user's cells."""

import io
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

from xla_magics.base.figures import GIB, KIB, MIB
from xla_magics.watch.timeline import Sample, thin

# On a transparent ground, these stand out from both a white and a near-black page.
_INK = "#7b7b7b"
_RED = "#e5534b"
# Okabe and Ito's colours, which the colour-blind tell apart; each core has its own marker too.
CORE_COLOURS = ("#0a84d0", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#b3a400", _INK)
_MARKERS = "os^Dv<>P"
_EVENTS = {
    "cell": (_INK, "|", "cell start"),
    "compile": ("#e69f00", "v", "compilation"),
    "oom": (_RED, "X", "OOM"),
}
_MOST_POINTS = 300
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
    temporaries: tuple[int, str] | None


class Chart:
    def __init__(self) -> None:
        self._frame: _Frame | None = None
        self._figure = Figure(figsize=(9, 4.2), dpi=100, facecolor="none")
        self._canvas: Any = FigureCanvasAgg(self._figure)
        self._lines: dict[Any, Line2D] = {}
        self._background: Any = None

    def draw(
        self,
        samples: Sequence[Sample],
        window: float | None = None,
        temporaries: tuple[int, str] | None = None,
        opaque: bool = False,
    ) -> bytes:
        points = thin(list(samples), _MOST_POINTS)
        frame = _frame_for(points, window, temporaries)
        if frame != self._frame:
            self._frame = frame
            self._draw_axes(frame)
        self._canvas.restore_region(self._background)
        self._set_data(points, frame)
        for line in self._lines.values():
            self._figure.draw_artist(line)
        image = Image.fromarray(numpy.asarray(self._canvas.buffer_rgba()))
        if opaque:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        file = io.BytesIO()
        # A palette makes the file a quarter of the size, and quicker to compress.
        image.quantize(255, Image.Quantize.FASTOCTREE).save(file, "png", compress_level=3)
        return file.getvalue()

    def _draw_axes(self, frame: _Frame) -> None:
        self._figure.clear()
        self._lines = {}
        device = self._axes(
            (0.07, 0.56, 0.78, 0.36), _TITLES[frame.source], frame.span, frame.device_top
        )
        ram = self._axes(
            (0.07, 0.11, 0.56, 0.26), "Host RAM (measured)", frame.span, frame.host_top
        )
        cpu = self._axes((0.70, 0.11, 0.27, 0.26), "Host CPU, %", frame.span, None)
        for index, rank in enumerate(frame.ranks):
            style = {"color": CORE_COLOURS[rank % 8], "marker": _MARKERS[rank % 8]}
            # Equal cores coincide: their dashes and markers take turns, so each stays in sight.
            dashes = (6 * index, (6, 6 * (len(frame.ranks) - 1))) if len(frame.ranks) > 1 else "-"
            self._line(("solid", rank), device, color=style["color"], linewidth=0.7)
            self._line(rank, device, label=f"core {rank}", linestyle=dashes, markersize=5, **style)
        if frame.temporaries:
            style = {"color": _INK, "linestyle": "-.", "label": "+ temporaries\n(compiler)"}
            self._line("temporaries", device, linewidth=1.2, **style)
        self._line("ram", ram, color=CORE_COLOURS[0])
        self._line("cpu", cpu, color=CORE_COLOURS[2], linewidth=1.2)
        for axes, limit in ((device, frame.device_limit), (ram, frame.host_limit)):
            if limit:
                axes.axhline(limit, color=_RED, linestyle="--", linewidth=1)
                place = axes.get_yaxis_transform()
                axes.text(0.005, limit, "limit", color=_RED, fontsize=8, va="top", transform=place)
        along_top = {"linestyle": "", "markersize": 7, "transform": device.get_xaxis_transform()}
        marks = [
            self._line(event, device, color=colour, marker=marker, label=label, **along_top)
            for event, (colour, marker, label) in _EVENTS.items()
        ]
        cores = [line for key, line in self._lines.items() if key in (*frame.ranks, "temporaries")]
        self._legend(cores, loc="upper left", bbox_to_anchor=(0.86, 0.97))
        self._legend(marks, loc="upper right", bbox_to_anchor=(0.86, 0.51), ncols=3)
        self._canvas.draw()
        self._background = self._canvas.copy_from_bbox(self._figure.bbox)

    def _axes(self, box: Any, title: str, span: float, top: float | None) -> Any:
        axes = self._figure.add_axes(box, facecolor="none")
        if top is None:
            axes.set_ylim(0, 104)
            axes.set_yticks([0, 50, 100])
        else:
            unit, name = next(
                (u, n) for u, n in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")) if top >= u
            )
            step = _round_up(top / unit / 5) * unit
            ticks = numpy.arange(0, top + 1, step)
            axes.set_yticks(ticks, [f"{tick / unit:g}" for tick in ticks])
            axes.set_ylim(0, top)
            axes.set_ylabel(name, color=_INK, fontsize=9)
        unit, name = (3600, "h") if span > 7200 else (60, "min") if span > 120 else (1, "s")
        ticks = numpy.linspace(-span, 0, 3 if top is None else 6)
        axes.set_xticks(ticks, [f"{tick / unit:.3g} {name}" if tick else "now" for tick in ticks])
        axes.set_xlim(-span, 0)
        axes.set_title(title, color=_INK, fontsize=10, loc="left", fontweight="bold")
        axes.tick_params(colors=_INK, labelsize=9)
        axes.grid(True, color=_INK, alpha=0.2, linewidth=0.6)
        for side, spine in axes.spines.items():
            spine.set(color=_INK, visible=side in ("left", "bottom"))
        return axes

    def _line(self, key: Any, axes: Any, **style: Any) -> Line2D:
        [self._lines[key]] = axes.plot(
            [], [], **{"linewidth": 2, "clip_on": False, **style}, animated=True
        )
        return self._lines[key]

    def _legend(self, lines: list[Line2D], **place: Any) -> None:
        handles = [Line2D([], [], markersize=5, label=line.get_label()) for line in lines]
        for handle, line in zip(handles, lines, strict=True):
            dashes = "-." if line.get_marker() == "None" else ""
            handle.set(color=line.get_color(), marker=line.get_marker(), linestyle=dashes)
        if handles:
            place.update(frameon=False, labelcolor=_INK, fontsize=9, labelspacing=0.3)
            self._figure.legend(handles=handles, **place)

    def _set_data(self, points: list[Sample], frame: _Frame) -> None:
        times = [point.time - points[-1].time for point in points]
        spacing = max(1, round(len(points) * frame.span / max(-times[0], 1e-9) / 40))
        for index, rank in enumerate(frame.ranks):
            sizes = [p.cores[rank].used if rank in p.cores else math.nan for p in points]
            self._lines["solid", rank].set_data(times, sizes)
            self._lines[rank].set_data(times, sizes)
            stride = min(spacing, max(1, len(points) // len(frame.ranks)))
            newest = len(points) - 1 - index * stride
            self._lines[rank].set_markevery(list(range(newest, -1, -stride * len(frame.ranks))))
        if frame.temporaries:
            fullest = (max((m.used for m in p.cores.values()), default=math.nan) for p in points)
            self._lines["temporaries"].set_data(times, [s + frame.temporaries[0] for s in fullest])
        self._lines["ram"].set_data(times, [point.host_used for point in points])
        busy = [math.nan if p.cpu_percent is None else p.cpu_percent for p in points]
        self._lines["cpu"].set_data(times, busy)
        for event in _EVENTS:
            when = [t for t, point in zip(times, points, strict=True) if event in point.events]
            self._lines[event].set_data(when, [0.97] * len(when))


def _frame_for(
    points: list[Sample], window: float | None, temporaries: tuple[int, str] | None
) -> _Frame:
    readings = [memory for point in points for memory in point.cores.values()]
    limit = max((memory.limit or 0 for memory in readings), default=0)
    most = max((memory.used for memory in readings), default=0)
    most += temporaries[0] if temporaries and readings else 0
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
        temporaries=temporaries if readings else None,
    )


def _round_up(value: float) -> float:
    """To 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= value)


def _round_up_bytes(size: float) -> float:
    unit = next(unit for unit in (GIB, MIB, KIB) if size >= unit)
    return _round_up(size / unit) * unit
