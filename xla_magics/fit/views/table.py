"""Candidates as rows of words, for the text, the HTML and the chart alike."""

from collections.abc import Sequence
from dataclasses import dataclass

from xla_magics.base.figures import format_bytes
from xla_magics.fit.result import Candidate

COLOURS = {
    "fits": "#2f9e63",
    "tight": "#d4920b",
    "too close to call": "#d4920b",
    "does not fit": "#e5534b",
    "not judged": "#8a8f98",
}


@dataclass(frozen=True)
class Row:
    candidate: Candidate
    cells: list[str]
    verdict: str
    remark: str


@dataclass(frozen=True)
class Table:
    titles: list[str]
    rows: list[Row]

    def lines(self) -> list[str]:
        grid = [[*self.titles, "Verdict"]]
        grid += [[*row.cells, f"{row.verdict}  {row.remark}"] for row in self.rows]
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in grid]


def verdict_of(candidate: Candidate) -> str:
    if candidate.fits is None:
        return "not judged"
    if candidate.is_too_close:
        return "too close to call"
    return "fits" if candidate.within_margin else "tight" if candidate.fits else "does not fit"


def need_in_words(candidate: Candidate) -> str:
    if candidate.needed_bytes is None:
        return ""
    return ("at least " if candidate.is_lower_bound else "") + format_bytes(candidate.needed_bytes)


def make_table(
    candidates: Sequence[Candidate], batch_name: str | None, final: bool = True
) -> Table:
    tracks: dict[str, list[Candidate]] = {}
    for candidate in sorted(candidates, key=lambda each: not each.as_written):
        tracks.setdefault(repr((candidate.values, candidate.precision)), []).append(candidate)
    rows = []
    for track in tracks.values():
        track.sort(key=lambda each: each.batch or 0)
        best = [each for each in track if each.within_margin][-1:] if final and batch_name else []
        for candidate in track:
            remarks = {"as written": candidate.as_written, "largest": candidate in best}
            remark = ", ".join(words for words, applies in remarks.items() if applies)
            rows.append(
                Row(candidate, _cells(candidate), verdict_of(candidate), remark and f"({remark})")
            )
    titles = [*candidates[0].values, "Precision"]
    titles += [batch_name, "Accumulate", "Global batch"] if batch_name else []
    return Table([*titles, "Need", "Source"], rows)


def _cells(candidate: Candidate) -> list[str]:
    cells = [*map(repr, candidate.values.values()), candidate.precision]
    if candidate.batch is not None:
        cells += [str(candidate.batch), str(candidate.accumulation), f"{candidate.global_batch:,}"]
    return [*cells, need_in_words(candidate), "" if candidate.fits is None else candidate.source]
