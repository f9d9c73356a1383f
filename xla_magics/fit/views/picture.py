"""Shows where a step's memory goes, cut down to one screen, as text and as HTML."""

import base64
import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xla_magics.base.display.html import render
from xla_magics.base.figures import format_bytes
from xla_magics.fit.picture import MemoryPicture, Share, add_up
from xla_magics.fit.views.modules import group_modules

_MOST_LINES = 3  # of the user's code that get a row of their own
_LEAST_REMARKED_SHARE = 0.05  # of a row, for its padding or recomputation to be mentioned
_TEXT_COLUMNS = 64
_BARS = "▁▂▃▄▅▆▇█"


@dataclass(frozen=True)
class _Row:
    """One row of a table of sizes."""

    words: str  # with `code` in backticks
    size: int
    remark: str = ""


def picture_text(picture: MemoryPicture) -> list[str]:
    """Return the picture as lines of text: a title, a sparkline and two tables."""
    lines = [f"{_title(picture)}:", *(f"  {line}" for line in _sparkline(picture))]
    for title, rows in _tables(picture).items():
        lines.append(f"{title}:")
        for row in rows:
            remark = f" ({row.remark})" if row.remark else ""
            lines.append(f"  {format_bytes(row.size):>9}  {row.words}{remark}")
    return lines


def picture_html(picture: MemoryPicture, capacity: int) -> str:
    """Return the picture as HTML: a title, a chart and two tables."""
    # Loading the extension must not load matplotlib.
    from xla_magics.fit.views.charts import course_png

    chart = base64.b64encode(course_png(picture, capacity)).decode()
    return render(
        "fit/views/picture.html", title=_title(picture), chart=chart, tables=_tables(picture)
    )


def _title(picture: MemoryPicture) -> str:
    stage = picture.course[picture.peak_index].stage
    where = "update" if stage == "update" else f"{stage} pass"
    return f"Memory peaks at {format_bytes(picture.peak_bytes)}, in the {where} ({picture.source})"


def _tables(picture: MemoryPicture) -> dict[str, list[_Row]]:
    """Return the rows by module and the rows by line, each under their title."""
    need = [
        _Row("weights, optimizer state and other held tensors", picture.held_bytes),
        *_module_rows(picture.by_module),
        _Row("reserved, but idle at the peak", picture.reserved_bytes),
    ]
    tables = {
        "The need, by module": need,
        "What the step made, by line": _line_rows(picture.by_line),
    }
    least = picture.needed_bytes / 2000  # a smaller row is lost in the others' rounding
    return {title: [row for row in rows if row.size > least] for title, rows in tables.items()}


def _module_rows(shares: Sequence[Share]) -> list[_Row]:
    by_name = {share.name: share for share in shares}
    groups = group_modules({share.name: share.size_bytes for share in shares})
    rows = []
    for words, names in groups.items():
        rows += _summed_row(words, [by_name[name] for name in names])
    return rows


def _line_rows(shares: Sequence[Share]) -> list[_Row]:
    """Return a row for each of the user's lines that made the most, and one for the rest."""
    largest = [share for share in shares if share.name][:_MOST_LINES]
    others = [share for share in shares if share not in largest]
    return [*(_row(share.name, share) for share in largest), *_summed_row("elsewhere", others)]


def _summed_row(words: str, shares: Sequence[Share]) -> list[_Row]:
    """Return a list of one row that adds up the shares, or an empty list if there are none."""
    return [_row(words, total) for total in add_up(replace(each, name="") for each in shares)]


def _row(words: str, share: Share) -> _Row:
    parts = {"padding": share.padding_bytes, "recomputed": share.recomputed_bytes}
    remarks = (
        f"{size / share.size_bytes:.0%} {name}"
        for name, size in parts.items()
        if size > _LEAST_REMARKED_SHARE * share.size_bytes
    )
    return _Row(words, share.size_bytes, ", ".join(remarks))


def _sparkline(picture: MemoryPicture) -> list[str]:
    """Return two lines of text: bars for the memory over the step, and each bar's stage."""
    points = picture.course
    bars = ""
    initials = ""
    for column in range(_TEXT_COLUMNS):
        start = column * len(points) // _TEXT_COLUMNS
        end = (column + 1) * len(points) // _TEXT_COLUMNS
        covered = points[start : max(end, start + 1)]
        height = max(point.used_bytes for point in covered) / max(picture.peak_bytes, 1)
        bars += _BARS[max(math.ceil(height * len(_BARS)) - 1, 0)]
        [(main_stage, _)] = collections.Counter(point.stage for point in covered).most_common(1)
        initials += main_stage[0]
    return [bars, f"{initials}  (forward, backward, update)"]
