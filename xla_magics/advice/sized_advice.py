"""The changes that a trace of the step has sized. Those that do not help are left out."""

from collections.abc import Iterator
from dataclasses import replace

from xla_magics.advice import snippets
from xla_magics.advice.batch_advice import accumulating_loop, smaller_batch
from xla_magics.diagnose.case import Case
from xla_magics.diagnose.facts import SizedChange
from xla_magics.diagnose.model import Advice


def sized_advice(case: Case, fits: bool) -> Iterator[Advice]:
    """Those that fit alone, or the others. The ones that change the training least come first."""
    for action in ("gradients", "batch", "precision", "checkpointing", "size"):
        change = case.sized(action)
        if not change or change.fits != fits:
            continue
        if action == "batch":
            yield from filter(
                None, [smaller_batch(case), accumulating_loop(case) if fits else None]
            )
        elif change.helps:
            yield _with_figure(case, change, _advice(case, action, change))


def _advice(case: Case, action: str, change: SizedChange) -> Advice:
    if action == "gradients":
        cost = "Training stays the same. In place of `barrier=True`, sync after this line."
        return Advice(action, "Drop the gradients before the sync.", cost, change.code)
    if action == "checkpointing":
        text = "Recompute activations with gradient checkpointing."
        return Advice(action, text, "It costs a second forward pass.", change.code)
    if action == "precision":
        line = snippets.step_line(case.facts.step_line, "--bf16")
        plain = snippets.mixed_precision(case) if case.dialect == "torch_xla" else None
        return Advice(action, "Compute in bfloat16.", step_line=line, plain_code=plain)
    spelling = case.facts.size_spelling
    assert spelling
    code, sizes = spelling.set_to(change.value), f"from {spelling.value:,} to {change.value:,}"
    if len(case.facts.input_shapes[0]) == 4:
        return Advice("image_size", f"Shrink the images {sizes}.", "It may cost accuracy.", code)
    return Advice(
        "sequence_length", f"Shorten the sequences {sizes}.", "Longer ones get cut.", code
    )


def _with_figure(case: Case, change: SizedChange, advice: Advice) -> Advice:
    effect = f"{case.describe_need(change)} {advice.effect}".strip()
    advice = replace(advice, effect=effect, source="estimate", needed_bytes=change.needed_bytes)
    least = case.sized("batch")
    if advice.action == "gradients" or not least or least.fits or not (base := smaller_batch(case)):
        return advice
    # No batch fits alone, so it was sized with the smallest.
    line = base.step_line or advice.step_line
    return replace(
        advice,
        text=f"{advice.text} {base.text}",
        code="\n".join(filter(None, (base.code, advice.code))),
        step_line=snippets.step_line(line, "--bf16") if advice.step_line else line,
        plain_code=None,
        batch=base.batch,
        accumulation=base.accumulation,
    )
