"""Turns a fit's candidates into rows of words, for the text, the HTML and the chart alike."""

from collections.abc import Sequence
from dataclasses import dataclass

from xla_magics.base.figures import format_bytes
from xla_magics.fit.result import Candidate

COLOURS = {  # by verdict
    "fits": "#2f9e63",
    "tight": "#d4920b",
    "too close to call": "#d4920b",
    "does not fit": "#e5534b",
    "not judged": "#8a8f98",
}


@dataclass(frozen=True)
class Row:
    """One candidate in the table, with its text for each column."""

    candidate: Candidate
    cells: list[str]
    verdict: str
    remark: str  # after the verdict, such as "(as written)"


@dataclass(frozen=True)
class Table:
    """The candidates of a fit. `titles` names the columns that come before the verdict."""

    titles: list[str]
    rows: list[Row]

    def lines(self) -> list[str]:
        """Return the table as lines of text, with its columns aligned."""
        grid = [[*self.titles, "Verdict"]]
        grid += [[*row.cells, f"{row.verdict}  {row.remark}"] for row in self.rows]
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in grid]


def verdict_of(candidate: Candidate) -> str:
    """Return a candidate's verdict in words, which is a key of `COLOURS`."""
    if candidate.fits is None:
        return "not judged"
    if candidate.is_too_close:
        return "too close to call"
    if candidate.within_margin:
        return "fits"
    return "tight" if candidate.fits else "does not fit"


def need_in_words(candidate: Candidate) -> str:
    """Return a candidate's need, such as "at least 15.7 GiB", or "" if it is not known."""
    if candidate.needed_bytes is None:
        return ""
    size = format_bytes(candidate.needed_bytes)
    return f"at least {size}" if candidate.is_lower_bound else size


def make_table(
    candidates: Sequence[Candidate], batch_name: str | None, final: bool = True
) -> Table:
    """Return the table of candidates. Those that differ only in their batch stand together.

    The group of the cell as written comes first. Once a search for the batch is `final`, each
    group's largest batch within the margin is marked.
    """
    groups: dict[str, list[Candidate]] = {}
    for candidate in sorted(candidates, key=lambda each: not each.as_written):
        groups.setdefault(repr((candidate.values, candidate.precision)), []).append(candidate)
    rows = []
    for group in groups.values():
        group.sort(key=lambda each: each.batch or 0)
        fitting = [each for each in group if each.within_margin]
        largest = fitting[-1] if fitting and final and batch_name else None
        rows += [_row(candidate, is_largest=candidate == largest) for candidate in group]
    titles = [*candidates[0].values, "Precision"]
    if batch_name:
        titles += [batch_name, "Accumulate", "Global batch"]
    return Table([*titles, "Need", "Source"], rows)


def _row(candidate: Candidate, is_largest: bool) -> Row:
    remarks = []
    if candidate.as_written:
        remarks.append("as written")
    if is_largest:
        remarks.append("largest")
    remark = f"({', '.join(remarks)})" if remarks else ""
    return Row(candidate, _cells(candidate), verdict_of(candidate), remark)


def _cells(candidate: Candidate) -> list[str]:
    cells = [*map(repr, candidate.values.values()), candidate.precision]
    if candidate.batch is not None:
        cells += [str(candidate.batch), str(candidate.accumulation), f"{candidate.global_batch:,}"]
    return [*cells, need_in_words(candidate), "" if candidate.fits is None else candidate.source]
