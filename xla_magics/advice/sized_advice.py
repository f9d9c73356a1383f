"""The changes that a trace of the step has sized. Those that do not help are left out."""

from collections.abc import Iterator
from dataclasses import replace

from xla_magics.advice import snippets
from xla_magics.advice.batch_advice import accumulating_loop, smaller_batch
from xla_magics.diagnose.case import Case
from xla_magics.diagnose.facts import SizedChange
from xla_magics.diagnose.model import Advice

# Those that change the training least come first.
_ACTIONS = ("gradients", "batch", "precision", "checkpointing", "size")


def sized_advice(case: Case, fits: bool) -> Iterator[Advice]:
    """Yield the advice for the sized changes that fit alone, or else for those that do not."""
    for action in _ACTIONS:
        change = case.sized(action)
        if not change or change.fits != fits:
            continue
        if action == "batch":
            if batch := smaller_batch(case):
                yield batch
            if fits and (loop := accumulating_loop(case)):
                yield loop
        elif change.helps:
            advice = _with_figure(case, change, _advice_for(case, action, change))
            yield advice if action == "gradients" else _with_smallest_batch(case, advice)


def _advice_for(case: Case, action: str, change: SizedChange) -> Advice:
    """Return the words and the code for a sized change other than the batch."""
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
    code = spelling.set_to(change.value)
    sizes = f"from {spelling.value:,} to {change.value:,}"
    if len(case.facts.input_shapes[0]) == 4:
        return Advice("image_size", f"Shrink the images {sizes}.", "It may cost accuracy.", code)
    return Advice(
        "sequence_length", f"Shorten the sequences {sizes}.", "Longer ones get cut.", code
    )


def _with_figure(case: Case, change: SizedChange, advice: Advice) -> Advice:
    """Return the advice with what the step needs after the change."""
    effect = f"{case.describe_need(change)} {advice.effect}".strip()
    return replace(advice, effect=effect, source="estimate", needed_bytes=change.needed_bytes)


def _with_smallest_batch(case: Case, advice: Advice) -> Advice:
    """Return the advice joined with the smallest batch, if it was sized with that.

    It was, where no batch fits alone.
    """
    sized_batch = case.sized("batch")
    if not sized_batch or sized_batch.fits:
        return advice
    batch = smaller_batch(case)
    if not batch:
        return advice
    line = batch.step_line or advice.step_line
    if advice.action == "precision":
        line = snippets.step_line(line, "--bf16")
    return replace(
        advice,
        text=f"{advice.text} {batch.text}",
        code="\n".join(code for code in (batch.code, advice.code) if code),
        step_line=line,
        plain_code=None,
        batch=batch.batch,
        accumulation=batch.accumulation,
    )
