"""The candidates as bars against a core's capacity."""

import io

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from xla_magics.base.figures import GIB, format_bytes
from xla_magics.fit.result import Candidate
from xla_magics.views.fit_table import COLOURS, Table, need_in_words

_INK = "#808690"  # legible on a light theme and on a dark one
_WIDEST = 1.6  # of the capacity: a bar far beyond it would flatten the rest


def chart_png(table: Table, capacity: int, margin: float) -> bytes:
    rows = [row for row in table.rows if row.candidate.needed_bytes]
    limit = capacity / GIB
    figure = Figure(figsize=(7.2, 0.7 + 0.22 * len(rows)), layout="constrained")
    FigureCanvasAgg(figure)
    axes = figure.add_subplot()
    sizes = [min((row.candidate.needed_bytes or 0) / GIB, _WIDEST * limit) for row in rows]
    axes.barh(range(len(rows)), sizes, height=0.7, color=[COLOURS[row.verdict] for row in rows])
    right = max([*sizes, limit])
    for position, row in enumerate(rows):
        words = need_in_words(row.candidate)
        axes.text(right * 1.02, position, words, va="center", fontsize=8, color=_INK)
    axes.axvspan(limit * (1 - margin), limit, color=_INK, alpha=0.25, linewidth=0)
    axes.axvline(limit, color=_INK, linewidth=1.2)
    axes.set_yticks(range(len(rows)), [_label(row.candidate) for row in rows], parse_math=False)
    axes.set(xlim=(0, right * 1.22), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel(
        f"GiB per core (compiler). Line: {format_bytes(capacity)}; band: {margin:.0%} margin",
        fontsize=8,
        color=_INK,
    )
    axes.tick_params(colors=_INK, labelsize=8, length=0)
    axes.grid(False)
    axes.set_frame_on(False)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=150, transparent=True)
    return image.getvalue()


def _label(candidate: Candidate) -> str:
    parts = [f"{value!s:.24}" for value in candidate.values.values()]
    batch = [f"batch {candidate.batch}"] if candidate.batch else []
    return ", ".join([*parts, candidate.precision, *batch])
