"""A step's memory picture, cut down to one screen, as text and as HTML."""

import base64
import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xla_magics.base.display.html import render
from xla_magics.base.figures import format_bytes
from xla_magics.fit.picture import MemoryPicture, Share, add_up
from xla_magics.fit.views.modules import group_modules

_MOST_LINES = 3
_TEXT_COLUMNS = 64
_BARS = "▁▂▃▄▅▆▇█"


@dataclass(frozen=True)
class _Row:
    words: str  # with `code` in backticks
    size: int
    remark: str = ""


def picture_text(picture: MemoryPicture) -> list[str]:
    lines = [f"{_title(picture)}:", *(f"  {line}" for line in _sparkline(picture))]
    for title, rows in _tables(picture).items():
        lines.append(f"{title}:")
        for row in rows:
            remark = f" ({row.remark})" if row.remark else ""
            lines.append(f"  {format_bytes(row.size):>9}  {row.words}{remark}")
    return lines


def picture_html(picture: MemoryPicture, capacity: int) -> str:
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
    need = [
        _Row("weights, optimizer state and other held tensors", picture.held_bytes),
        *_module_rows(picture.by_module),
        _Row("reserved, but idle at the peak", picture.reserved_bytes),
    ]
    tables = {
        "The need, by module": need,
        "What the step made, by line": _line_rows(picture.by_line),
    }
    least = picture.needed_bytes / 2000  # less is lost in the rounding of the other rows
    return {title: [row for row in rows if row.size > least] for title, rows in tables.items()}


def _module_rows(shares: Sequence[Share]) -> list[_Row]:
    by_name = {share.name: share for share in shares}
    groups = group_modules({share.name: share.size_bytes for share in shares}).items()
    return [
        row
        for words, names in groups
        for row in _together(words, [*map(by_name.__getitem__, names)])
    ]


def _line_rows(shares: Sequence[Share]) -> list[_Row]:
    largest = [share for share in shares if share.name][:_MOST_LINES]
    others = [share for share in shares if share not in largest]
    return [*(_row(share.name, share) for share in largest), *_together("elsewhere", others)]


def _together(words: str, shares: Sequence[Share]) -> list[_Row]:
    return [_row(words, total) for total in add_up(replace(each, name="") for each in shares)]


def _row(words: str, share: Share) -> _Row:
    parts = {"padding": share.padding_bytes, "recomputed": share.recomputed_bytes}
    remarks = (
        f"{size / share.size_bytes:.0%} {name}"
        for name, size in parts.items()
        if size > 0.05 * share.size_bytes
    )
    return _Row(words, share.size_bytes, ", ".join(remarks))


def _sparkline(picture: MemoryPicture) -> list[str]:
    points, bars, stages = picture.course, "", []
    for column in range(_TEXT_COLUMNS):
        start, end = (n * len(points) // _TEXT_COLUMNS for n in (column, column + 1))
        run = points[start : max(end, start + 1)]
        height = max(point.used_bytes for point in run) / max(picture.peak_bytes, 1)
        bars += _BARS[max(math.ceil(height * len(_BARS)) - 1, 0)]
        stages.append(collections.Counter(point.stage for point in run).most_common(1)[0][0])
    return [bars, "".join(stage[0] for stage in stages) + "  (forward, backward, update)"]
