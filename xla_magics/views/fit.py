"""A fit as text and as HTML: the verdict, what fills the core, the candidates, what to paste."""

import base64
import dataclasses
import textwrap

from markupsafe import Markup

from xla_magics.base.figures import format_bytes, format_seconds, plural
from xla_magics.diagnose import Diagnosis
from xla_magics.fit.result import FitResult
from xla_magics.views.diagnosis import diagnosis_html, diagnosis_text
from xla_magics.views.fit_table import COLOURS, Table, make_table, need_in_words, verdict_of
from xla_magics.views.html import render
from xla_magics.views.text import join_blocks, section, wrap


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
                "A loop that accumulates:",
                *textwrap.indent(recommendation.loop, "    ").splitlines(),
            ]
        blocks.append(section("Or" if number else "Paste", [*wrap(recommendation.text), *code]))
    return join_blocks(blocks)


def fit_html(result: FitResult) -> str:
    table = make_table(result.candidates, result.batch_name) if result.candidates[1:] else None
    diagnosis = _diagnosis(result)
    return render(
        "fit.html",
        result=result,
        colours=COLOURS,
        accent=COLOURS[verdict_of(result.candidates[0])],
        headline=_headline(result),
        figures=_figures(result),
        parts=_parts(result),
        scale=max(result.capacity_bytes, result.needed_bytes or 0),
        diagnosis=Markup(diagnosis_html(diagnosis)) if diagnosis else None,
        table=table,
        chart=_chart(result, table) if table else None,
        provenance=_provenance(result),
    )


def _headline(result: FitResult) -> str:
    written = result.candidates[0]
    verdict = {"fits": "Fits", "tight": "Only just fits"}.get(verdict_of(written), "Does not fit")
    text = f"{verdict} on a {result.target}" + (", sharded" if result.spmd else "")
    if result.batch_name:
        text += f" with `{result.batch_name}` = {written.batch}"
        if result.best_batch not in (None, written.batch):
            text += f"; the largest with {result.margin:.0%} to spare is {result.best_batch}"
    return text


def _figures(result: FitResult) -> str:
    needed, capacity = result.needed_bytes, result.capacity_bytes
    if needed is None:
        return "The compiler ran out of a memory other than HBM."
    gap = f"{format_bytes(abs(capacity - needed))} {'to spare' if result.fits else 'over'}"
    need = need_in_words(result.candidates[0])
    return f"Needs {need} per core, has {format_bytes(capacity)}: {gap} (compiler)"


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
    covered = ("batch", "accumulation") if result.recommendations else ()
    return dataclasses.replace(
        diagnosis,
        headline="Why it does not fit" if result.needed_bytes else diagnosis.headline,
        advice=tuple(advice for advice in diagnosis.advice if advice.action not in covered),
        check=diagnosis.check and "To compile these, add `--batch NAME` or `--try NAME=a,b`.",
        used_bytes=None,
        capacity_bytes=None,
        exceeded_bytes=None,
        requested_bytes=None,
    )


def _chart(result: FitResult, table: Table) -> str:
    # Loading the extension must not load matplotlib.
    from xla_magics.views.fit_chart import chart_png

    return base64.b64encode(chart_png(table, result.capacity_bytes, result.margin)).decode()


def _provenance(result: FitResult) -> str:
    work = plural(result.compile_count, "compile") if result.compile_count else "all from the cache"
    return (
        f"Compiled by libtpu {result.libtpu} for {plural(result.cores, 'core')}, not run: {work}, "
        f"{format_seconds(result.seconds)}. Weights, optimizer state and inputs are counted from "
        "their shapes."
    )
