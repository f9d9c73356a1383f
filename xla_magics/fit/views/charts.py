"""Draws a fit's two charts against a core's capacity: the candidates, and memory over one step."""

import io

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from xla_magics.base.display.chart_style import INK
from xla_magics.base.figures import GIB, MIB, format_bytes
from xla_magics.fit.picture import MemoryPicture
from xla_magics.fit.result import Candidate
from xla_magics.fit.trace_records import BACKWARD, FORWARD, UPDATE
from xla_magics.fit.views.table import COLOURS, Table, need_in_words

# A bar is cut at this multiple of the capacity, since a far longer one would dwarf the rest.
_WIDEST = 1.6
# A step that needs less of the capacity gets no line for it, which would flatten the step.
_LEAST_SHARE = 0.25
_STAGE_COLOURS = {FORWARD: "#56b4e9", BACKWARD: "#e69f00", UPDATE: "#009e73"}


def chart_png(table: Table, capacity: int, margin: float) -> bytes:
    """Return a PNG with a bar for each candidate's need, beside the capacity and its margin."""
    rows = [row for row in table.rows if row.candidate.needed_bytes]
    limit = capacity / GIB
    figure = Figure(figsize=(7.2, 0.7 + 0.22 * len(rows)), layout="constrained")
    FigureCanvasAgg(figure)
    axes = figure.add_subplot()
    sizes = [min((row.candidate.needed_bytes or 0) / GIB, _WIDEST * limit) for row in rows]
    axes.barh(range(len(rows)), sizes, height=0.7, color=[COLOURS[row.verdict] for row in rows])
    right = max([*sizes, limit])
    for position, row in enumerate(rows):
        words = f"{need_in_words(row.candidate)} ({row.candidate.source})"
        if (row.candidate.needed_bytes or 0) / GIB > sizes[position]:
            words += ", bar cut"
            cut = [sizes[position] * share for share in (0.92, 0.94)]
            axes.plot(cut, [position + 0.45, position - 0.45], color="white", linewidth=4)
        axes.text(right * 1.02, position, words, va="center", fontsize=8, color=INK)
    axes.axvspan(limit * (1 - margin), limit, color=INK, alpha=0.25, linewidth=0)
    axes.axvline(limit, color=INK, linewidth=1.2)
    axes.set_yticks(range(len(rows)), [_label(row.candidate) for row in rows], parse_math=False)
    axes.set(xlim=(0, right * 1.55), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel(
        f"GiB per core. Line: {format_bytes(capacity)}; band: {margin:.0%} margin",
        fontsize=8,
        color=INK,
    )
    axes.tick_params(colors=INK, labelsize=8, length=0)
    axes.grid(False)
    axes.set_frame_on(False)
    return _png(figure)


def course_png(picture: MemoryPicture, capacity: int) -> bytes:
    """Return a PNG of the memory in use over one step, coloured by stage."""
    shows_capacity = picture.peak_bytes >= _LEAST_SHARE * capacity
    top = max(picture.peak_bytes, capacity) if shows_capacity else picture.peak_bytes
    unit, unit_name = (GIB, "GiB") if top >= GIB else (MIB, "MiB")
    figure = Figure(figsize=(3.3, 2.0), layout="constrained")
    FigureCanvasAgg(figure)
    axes = figure.add_subplot()
    points = picture.course
    held = picture.held_bytes / unit
    axes.axhspan(0, held, color="#c4c7cc", linewidth=0, label="held")
    for stage, colour in _STAGE_COLOURS.items():
        if any(point.stage == stage for point in points):
            sizes = [each.used_bytes / unit if each.stage == stage else held for each in points]
            axes.stairs(sizes, baseline=held, fill=True, color=colour, label=stage)
    axes.plot(picture.peak_index + 0.5, picture.peak_bytes / unit, "v", color=INK, markersize=6)
    if shows_capacity:
        axes.axhline(capacity / unit, color=COLOURS["does not fit"], linewidth=1.2)
    where = "Line: a core's" if shows_capacity else "A core has"
    axes.set_title(f"\u25bc peak. {where} {format_bytes(capacity)}", fontsize=8, color=INK)
    axes.set(xlim=(0, len(points)), ylim=(0, 1.08 * top / unit), xticks=[])
    axes.set_ylabel(f"{unit_name} per core", fontsize=8, color=INK)
    axes.tick_params(colors=INK, labelsize=8, length=0)
    axes.grid(False)
    axes.set_frame_on(False)
    spacing = {"handlelength": 0.8, "handletextpad": 0.4, "columnspacing": 1}
    figure.legend(
        loc="outside lower center", ncols=4, fontsize=8, frameon=False, labelcolor=INK, **spacing
    )
    return _png(figure)


def _png(figure: Figure) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=150, facecolor="white")
    return image.getvalue()


def _label(candidate: Candidate) -> str:
    """Return the label of a candidate's bar, with long `--try` values cut short."""
    parts = [f"{value!s:.24}" for value in candidate.values.values()]
    parts.append(candidate.precision)
    if candidate.batch:
        parts.append(f"batch {candidate.batch}")
    return ", ".join(parts)
