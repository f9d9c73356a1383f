"""Shows a fit as text and as HTML: its verdict, memory, candidates and code to paste."""

import base64
import dataclasses
import textwrap

from markupsafe import Markup

from xla_magics.base.display.html import render
from xla_magics.base.display.text import join_blocks, section, wrap
from xla_magics.base.figures import format_bytes, format_gap, format_seconds, join_names, plural
from xla_magics.diagnose.model import Diagnosis
from xla_magics.diagnose.view import diagnosis_html, diagnosis_text
from xla_magics.fit.hlo.estimate import WORST_UNDERESTIMATE
from xla_magics.fit.result import FitResult, Recommendation
from xla_magics.fit.views.picture import picture_html, picture_text
from xla_magics.fit.views.table import COLOURS, Table, make_table, need_in_words, verdict_of
from xla_magics.fit.views.timing import timing_words

_HEADLINE_VERDICTS = {"tight": "Only just fits"}


class DisplayableFitResult(FitResult):
    """A fit's result that shows itself: as HTML in a notebook, and as text anywhere else.

    Every result is made as one of these, so that the record need not import its view.
    """

    def __repr__(self) -> str:
        return fit_text(self)

    def _repr_html_(self) -> str:
        return fit_html(self)


@dataclasses.dataclass(frozen=True)
class _NeedPart:
    """One part of the need, such as the weights, with its colour in the bar."""

    name: str
    size: int
    colour: str


def fit_text(result: FitResult) -> str:
    """Return the whole report as plain text."""
    has_alternatives = len(result.candidates) > 1
    blocks = [_summary_lines(result)]
    if result.picture and not has_alternatives:
        blocks.append(picture_text(result.picture))
    blocks.append(_phase_lines(result))
    blocks.append(_timing_lines(result))
    if result.not_reached:
        blocks.append(["Not reached, so not judged:", *wrap("\n".join(result.not_reached), "  ")])
    blocks.append(section("But", wrap("\n".join(result.caveats))))
    if diagnosis := _diagnosis(result):
        blocks.append(diagnosis_text(diagnosis).splitlines())
    if has_alternatives:
        blocks.append(make_table(result.candidates, result.batch_name).lines())
    blocks.append(section("Note", wrap("\n".join([*result.notes, _provenance(result)]))))
    for number, recommendation in enumerate(result.recommendations):
        blocks.append(_recommendation_lines(recommendation, is_first=number == 0))
    return join_blocks(blocks)


def fit_html(result: FitResult) -> str:
    """Return the whole report as HTML."""
    table = None
    if len(result.candidates) > 1:
        table = make_table(result.candidates, result.batch_name)
    picture = None
    if result.picture:
        picture = Markup(picture_html(result.picture, result.capacity_bytes))
    explanation = None
    if diagnosis := _diagnosis(result):
        explanation = Markup(diagnosis_html(diagnosis, not result.recommendations))
    return render(
        "fit/views/fit.html",
        result=result,
        colours=COLOURS,
        accent=COLOURS[verdict_of(result.candidates[0])],
        headline=_headline(result),
        figures=_need_and_capacity(result),
        parts=_need_parts(result),
        picture=picture,
        phases=_phase_rows(result),
        timing=timing_words(result),
        scale=max(result.capacity_bytes, result.needed_bytes or 0),
        diagnosis=explanation,
        table=table,
        chart=_base64_chart(result, table) if table else None,
        provenance=_provenance(result),
    )


def _summary_lines(result: FitResult) -> list[str]:
    """Return the text's first block: the verdict, the need, and the parts of the need."""
    lines = [_headline(result), *wrap(_need_and_capacity(result), "  ")]
    if parts := _need_parts(result):
        listed = ", ".join(f"{part.name} {format_bytes(part.size)}" for part in parts)
        lines += wrap(f"{listed[0].upper()}{listed[1:]}.", "  ")
    return lines


def _phase_lines(result: FitResult) -> list[str]:
    rows = _phase_rows(result)
    width = max((len(name) for name, _ in rows), default=0)
    return [f"  {name.ljust(width)}  {need}" for name, need in rows]


def _timing_lines(result: FitResult) -> list[str]:
    words = timing_words(result)
    if words is None:
        return []
    rows = [f"  {what:8}{time:>8}  {source}" for what, time, source in words.rows]
    lines = [*wrap("\n".join(words.forecast)), *rows, *wrap("\n".join(words.remarks))]
    return section("Time", lines)


def _recommendation_lines(recommendation: Recommendation, is_first: bool) -> list[str]:
    """Return a recommendation with its code. Only the first also has the code for a script."""
    lines = wrap(recommendation.text)
    lines += textwrap.indent(recommendation.code, "    ").splitlines()
    if recommendation.loop and is_first:
        lines.append("The flags as plain code, for a script:")
        lines += textwrap.indent(recommendation.loop, "    ").splitlines()
    return section("Paste" if is_first else "Or", lines)


def _headline(result: FitResult) -> str:
    """Return the first line: the verdict on the cell as written, and any better batch size."""
    as_written = result.candidates[0]
    verdict = verdict_of(as_written)
    text = f"{_HEADLINE_VERDICTS.get(verdict, verdict.capitalize())} on a {result.target}"
    if result.spmd:
        text += ", sharded"
    if result.independent:
        text += ", each core alone"
    if result.batch_name:
        text += f" with `{result.batch_name}` = {as_written.batch}"
    if result.not_reached and result.fits:
        text += ", as far as it was traced"
    if as_written.unknown_operations:
        text += f", with no rule for {join_names(as_written.unknown_operations)}"
    if result.is_best_at_cap:
        text += f"; the largest is at least {result.best_batch}, where a search ends"
    elif result.best_batch not in (None, as_written.batch):
        text += f"; the largest with room to spare is {result.best_batch}"
    return text


def _need_and_capacity(result: FitResult) -> str:
    """Return the sentence that sets the need against a core's capacity, with its source."""
    needed = result.needed_bytes
    capacity = result.capacity_bytes
    if needed is None:
        return "The compiler ran out of a memory other than HBM."
    gap = f"{format_gap(capacity, needed)} {'to spare' if needed <= capacity else 'over'}"
    need = need_in_words(result.candidates[0])
    source = "rough estimate" if result.spmd and result.source == "estimate" else result.source
    return f"Needs {need} per core, has {format_bytes(capacity)}: {gap} ({source})"


def _phase_rows(result: FitResult) -> list[tuple[str, str]]:
    """Return each phase's name and its need in words, or nothing if the cell has only one."""
    if len(result.phases) < 2:
        return []
    rows = []
    for phase in result.phases:
        words = []
        if phase.needed_bytes is not None:
            words.append(format_bytes(phase.needed_bytes))
        if phase.fits is None:
            words.append("not judged")
        elif not phase.fits:
            words.append("does not fit")
        rows.append((phase.name, ", ".join(words)))
    return rows


def _need_parts(result: FitResult) -> list[_NeedPart]:
    """Return the parts of the need that are not empty."""
    split = result.split
    if split is None:
        return []
    inputs = "inputs"
    if split.prefetched_batches:
        inputs += f" ({split.prefetched_batches} batches prefetched)"
    parts = [
        _NeedPart("weights", split.weights, "#4c8dd6"),
        _NeedPart("optimizer state", split.optimizer, "#8a6fd1"),
        _NeedPart(inputs, split.inputs, "#2aa6a0"),
        _NeedPart("temporaries", split.temporaries or 0, "#e08a3c"),
        _NeedPart("gradients and other results", split.other, "#8a8f98"),
    ]
    return [part for part in parts if part.size]


def _diagnosis(result: FitResult) -> Diagnosis | None:
    """Return the fit's diagnosis, less the figures and advice that the report gives more fully."""
    diagnosis = result.diagnosis
    if diagnosis is None:
        return None
    as_written = result.candidates[0]
    subject = "it"
    if as_written.worst_phase and len(as_written.phases) > 1:
        subject = f"the {as_written.worst_phase.name}"
    covered = ("batch", "accumulation") if result.recommendations else ()
    check = diagnosis.check
    if check:
        batch_name = diagnosis.facts.batch_name if diagnosis.facts else None
        check = f"To size these, add `--batch {batch_name or 'NAME'}` or `--try NAME=a,b`."
    return dataclasses.replace(
        diagnosis,
        headline=f"Why {subject} does not fit" if result.needed_bytes else diagnosis.headline,
        message=diagnosis.message if as_written.is_final else "",
        advice=tuple(advice for advice in diagnosis.advice if advice.action not in covered),
        check=check,
        used_bytes=None,
        capacity_bytes=None,
        exceeded_bytes=None,
        requested_bytes=None,
    )


def _base64_chart(result: FitResult, table: Table) -> str:
    # Loading the extension must not load matplotlib.
    from xla_magics.fit.views.charts import chart_png

    return base64.b64encode(chart_png(table, result.capacity_bytes, result.margin)).decode()


def _provenance(result: FitResult) -> str:
    """Return the note on how the figures were found, and on what was not checked."""
    cores = plural(result.cores, "core")
    took = format_seconds(result.seconds)
    compiled = [each for each in result.candidates if each.source == "compiler"]
    if not compiled:
        if result.spmd:
            accuracy = "Sharded steps have needed up to twice its temporaries"
        else:
            accuracy = f"On recorded steps it was at most {WORST_UNDERESTIMATE:.1%} under"
        return (
            f"Estimated from the traced graph for {cores}, not compiled or run: {took}. "
            f"{accuracy}. On-chip (vmem) limits were not checked."
        )
    work = plural(result.compile_count, "compile") if result.compile_count else "all from the cache"
    text = f"Compiled by libtpu {result.libtpu} for {cores}, not run: {work}, {took}."
    if not all(each.is_final for each in compiled):
        text += (
            " Compiles were stopped once their memory was known, so on-chip (vmem) limits were "
            "not checked; `--finish` does that."
        )
    return text
