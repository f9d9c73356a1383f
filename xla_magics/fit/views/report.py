"""A fit as text and as HTML: the verdict, what fills the core, the candidates, what to paste."""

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
from xla_magics.fit.result import FitResult
from xla_magics.fit.views.picture import picture_html, picture_text
from xla_magics.fit.views.table import COLOURS, Table, make_table, need_in_words, verdict_of
from xla_magics.fit.views.timing import timing_words

_VERDICTS = {"tight": "Only just fits"}
_PHASE_VERDICTS = {True: "", False: "does not fit", None: "not judged"}


@dataclasses.dataclass(frozen=True)
class _Part:
    name: str
    size: int
    colour: str


def fit_text(result: FitResult) -> str:
    blocks = [[_headline(result), *wrap(_figures(result), "  ")]]
    if parts := _parts(result):
        listed = ", ".join(f"{part.name} {format_bytes(part.size)}" for part in parts)
        blocks[0] += wrap(f"{listed[0].upper()}{listed[1:]}.", "  ")
    if result.picture and not result.candidates[1:]:
        blocks.append(picture_text(result.picture))
    if phases := _phases(result):
        width = max(len(name) for name, _ in phases)
        blocks.append([f"  {name.ljust(width)}  {need}" for name, need in phases])
    if words := timing_words(result):
        rows = [f"  {what:8}{time:>8}  {source}" for what, time, source in words.rows]
        lines = [*wrap("\n".join(words.forecast)), *rows, *wrap("\n".join(words.remarks))]
        blocks.append(section("Time", lines))
    if result.not_reached:
        blocks.append(["Not reached, so not judged:", *wrap("\n".join(result.not_reached), "  ")])
    blocks.append(section("But", wrap("\n".join(result.caveats))))
    if diagnosis := _diagnosis(result):
        blocks.append(diagnosis_text(diagnosis).splitlines())
    if len(result.candidates) > 1:
        blocks.append(make_table(result.candidates, result.batch_name).lines())
    blocks.append(section("Note", wrap("\n".join([*result.notes, _provenance(result)]))))
    for number, recommendation in enumerate(result.recommendations):
        code = textwrap.indent(recommendation.code, "    ").splitlines()
        if recommendation.loop and number == 0:
            code += [
                "The flags as plain code, for a script:",
                *textwrap.indent(recommendation.loop, "    ").splitlines(),
            ]
        blocks.append(section("Or" if number else "Paste", [*wrap(recommendation.text), *code]))
    return join_blocks(blocks)


def fit_html(result: FitResult) -> str:
    table = make_table(result.candidates, result.batch_name) if result.candidates[1:] else None
    diagnosis, picture = _diagnosis(result), result.picture
    return render(
        "fit/views/fit.html",
        result=result,
        colours=COLOURS,
        accent=COLOURS[verdict_of(result.candidates[0])],
        headline=_headline(result),
        figures=_figures(result),
        parts=_parts(result),
        picture=Markup(picture_html(picture, result.capacity_bytes)) if picture else None,
        phases=_phases(result),
        timing=timing_words(result),
        scale=max(result.capacity_bytes, result.needed_bytes or 0),
        diagnosis=Markup(diagnosis_html(diagnosis, not result.recommendations))
        if diagnosis
        else None,
        table=table,
        chart=_chart(result, table) if table else None,
        provenance=_provenance(result),
    )


def _headline(result: FitResult) -> str:
    written = result.candidates[0]
    verdict = verdict_of(written)
    text = f"{_VERDICTS.get(verdict, verdict.capitalize())} on a {result.target}"
    text += ", sharded" * result.spmd + ", each core alone" * result.independent
    if result.batch_name:
        text += f" with `{result.batch_name}` = {written.batch}"
    if result.not_reached and result.fits:
        text += ", as far as it was traced"
    if written.unknown_operations:
        text += f", with no rule for {join_names(written.unknown_operations)}"
    if result.is_best_at_cap:
        text += f"; the largest is at least {result.best_batch}, where a search ends"
    elif result.best_batch not in (None, written.batch):
        text += f"; the largest with room to spare is {result.best_batch}"
    return text


def _figures(result: FitResult) -> str:
    needed, capacity = result.needed_bytes, result.capacity_bytes
    if needed is None:
        return "The compiler ran out of a memory other than HBM."
    gap = f"{format_gap(capacity, needed)} {'to spare' if needed <= capacity else 'over'}"
    need = need_in_words(result.candidates[0])
    source = "rough estimate" if result.spmd and result.source == "estimate" else result.source
    return f"Needs {need} per core, has {format_bytes(capacity)}: {gap} ({source})"


def _phases(result: FitResult) -> list[tuple[str, str]]:
    rows = []
    for phase in result.phases if result.phases[1:] else ():
        need = format_bytes(phase.needed_bytes) if phase.needed_bytes is not None else ""
        rows.append((phase.name, ", ".join(filter(None, [need, _PHASE_VERDICTS[phase.fits]]))))
    return rows


def _parts(result: FitResult) -> list[_Part]:
    if (split := result.split) is None:
        return []
    inputs = "inputs"
    if split.prefetched_batches:
        inputs += f" ({split.prefetched_batches} batches prefetched)"
    parts = [
        _Part("weights", split.weights, "#4c8dd6"),
        _Part("optimizer state", split.optimizer, "#8a6fd1"),
        _Part(inputs, split.inputs, "#2aa6a0"),
        _Part("temporaries", split.temporaries or 0, "#e08a3c"),
        _Part("gradients and other results", split.other, "#8a8f98"),
    ]
    return [part for part in parts if part.size]


def _diagnosis(result: FitResult) -> Diagnosis | None:
    """Without what the lines around it already say, with fuller figures."""
    if (diagnosis := result.diagnosis) is None:
        return None
    written = result.candidates[0]
    subject = (
        f"the {written.worst_phase.name}" if written.worst_phase and written.phases[1:] else "it"
    )
    covered = ("batch", "accumulation") if result.recommendations else ()
    name = (diagnosis.facts and diagnosis.facts.batch_name) or "NAME"
    return dataclasses.replace(
        diagnosis,
        headline=f"Why {subject} does not fit" if result.needed_bytes else diagnosis.headline,
        message=diagnosis.message if written.is_final else "",
        advice=tuple(advice for advice in diagnosis.advice if advice.action not in covered),
        check=diagnosis.check and f"To size these, add `--batch {name}` or `--try NAME=a,b`.",
        used_bytes=None,
        capacity_bytes=None,
        exceeded_bytes=None,
        requested_bytes=None,
    )


def _chart(result: FitResult, table: Table) -> str:
    # Loading the extension must not load matplotlib.
    from xla_magics.fit.views.charts import chart_png

    return base64.b64encode(chart_png(table, result.capacity_bytes, result.margin)).decode()


def _provenance(result: FitResult) -> str:
    cores, took = plural(result.cores, "core"), format_seconds(result.seconds)
    compiled = [each for each in result.candidates if each.source == "compiler"]
    if not compiled:
        usual = "Sharded steps have needed up to twice its temporaries"
        if not result.spmd:
            usual = f"On recorded steps it was at most {WORST_UNDERESTIMATE:.1%} under"
        return (
            f"Estimated from the traced graph for {cores}, not compiled or run: {took}. {usual}. "
            "On-chip (vmem) limits were not checked."
        )
    work = plural(result.compile_count, "compile") if result.compile_count else "all from the cache"
    text = f"Compiled by libtpu {result.libtpu} for {cores}, not run: {work}, {took}."
    if not all(each.is_final for each in compiled):
        text += (
            " Compiles were stopped once their memory was known, so on-chip (vmem) limits were "
            "not checked; `--finish` does that."
        )
    return text
