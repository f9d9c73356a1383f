"""The advice to use a smaller batch, and the accumulation that keeps the global one."""

from dataclasses import replace

from xla_magics.advice import snippets
from xla_magics.base.figures import format_bytes
from xla_magics.diagnose import batch_memory
from xla_magics.diagnose.case import Case
from xla_magics.diagnose.causes import attention_scores
from xla_magics.diagnose.facts import lines_to_paste
from xla_magics.diagnose.model import Advice


def smaller_batch(case: Case) -> Advice | None:
    """Return the advice to cut the batch, or None if no smaller one would fit.

    It includes the accumulation that keeps the global batch, where a flag or a setting gives that.
    """
    size = batch_memory.size_batch(case.report, case.facts, case.batch)
    if not size:
        return None
    advice = _batch_alone(case, size)
    accumulation = _accumulation(case, size)
    if not accumulation or _needs_a_new_loop(case):
        return advice
    steps, effect = accumulation
    advice = replace(
        advice,
        text=f"{advice.text.removesuffix('.')}, and update once in {steps} batches.",
        effect=f"{advice.effect} {effect}",
        accumulation=steps,
    )
    setting = case.facts.accumulation_setting
    if not setting:
        plain = snippets.accumulate(case, size.batch, steps)
        line = snippets.step_line(case.facts.step_line, "--accumulate", steps)
        return replace(advice, step_line=line, plain_code=plain)
    if case.facts.batch_spelling and size.batch:
        changes = {setting: steps, case.facts.batch_spelling: size.batch}
        return replace(advice, code=lines_to_paste(changes))
    return replace(advice, code=f"{advice.code}\n{setting.set_to(steps)}")


def accumulating_loop(case: Case) -> Advice | None:
    """Return the advice to accumulate, where that takes code beside the smaller batch."""
    size = batch_memory.size_batch(case.report, case.facts, case.batch)
    if not size or not _needs_a_new_loop(case):
        return None
    accumulation = _accumulation(case, size)
    if not accumulation:
        return None
    steps, effect = accumulation
    setting = f": `{case.framework.accumulation_keyword}={steps}`" if case.framework else ""
    return Advice(
        "accumulation",
        f"With that batch, accumulate gradients over {steps} steps{setting}.",
        effect,
        snippets.accumulate(case, size.batch, steps),
        batch=size.batch,
        accumulation=steps,
    )


def _batch_alone(case: Case, size: batch_memory.BatchSizing) -> Advice:
    """Return the advice to cut the batch, with no word of accumulation."""
    if size.batch is None:
        text = f"Divide the {case.batch_noun} by {size.divisor}."
        effect = "For the exact number, pass your batch: `%tpu_explain --batch N`."
    else:
        name = case.facts.batch_name or case.framework_batch_keyword
        subject = f"`{name}`, the {case.batch_noun}," if name else f"the {case.batch_noun}"
        text = f"Set {subject} to {size.batch}."
        effect = _describe_need(case, size)
    return Advice(
        "batch",
        text,
        effect,
        code=snippets.set_batch(case, size.batch, size.divisor),
        source=size.source,
        batch=size.batch,
        needed_bytes=size.needed_bytes,
    )


def _describe_need(case: Case, size: batch_memory.BatchSizing) -> str:
    """Return a sentence on what the smaller batch needs, and how sure that is."""
    if change := case.sized("batch"):
        return case.describe_need(change)
    if size.needed_bytes is None:
        text = "A rule of thumb: the message gives no total to work from."
    elif size.is_judged:
        text = f"Fits: needs {format_bytes(size.needed_bytes)} ({size.source})."
    else:
        text = f"Needs about {format_bytes(size.needed_bytes)} (estimate)."
        if size.needed_bytes > (case.report.capacity_bytes or size.needed_bytes):
            text += " That is still too much: add the changes below."
    if size.is_padded:
        text += " A smaller cut saves little: these tensors' batch is padded to 128."
    return text


def _needs_a_new_loop(case: Case) -> bool:
    """Whether accumulating takes new code, since neither the flag nor a setting can give it."""
    if change := case.sized("batch"):
        return not change.accumulates
    facts = case.facts
    accumulates_by_hand = (facts.accumulation or 1) != 1 and not facts.accumulates_by_flag
    flag_will_do = case.takes_flags and not accumulates_by_hand
    return not (flag_will_do or facts.accumulation_setting)


def _accumulation(case: Case, size: batch_memory.BatchSizing) -> tuple[int, str] | None:
    """Return the number of batches for each update, and the text on what that does.

    It is None where the number stays as it is, or the step does not train.
    """
    facts, setting = case.facts, case.facts.accumulation_setting
    before = facts.accumulation or (setting.value if setting else 1)
    steps = size.divisor * before
    effect = "Keeps the global batch, so the learning rate can stay."
    if case.batch and size.batch:
        cores = 1 if facts.spmd else facts.world_size
        steps, new = batch_memory.keep_global_batch(case.batch, before, size.batch, cores or 1)
        old = case.batch * before * (cores or 1)
        if old != new:
            noun = "global batch" if cores else "batch of an update"
            effect = f"The {noun} goes from {old:,} to {new:,}."
        elif cores:
            effect = f"Keeps the global batch of {old:,}, so the learning rate can stay."
    if steps == before or not case.trains:
        return None
    if size.is_judged and before == 1 and facts.parameter_bytes:
        effect += f" Its sums add up to {format_bytes(facts.parameter_bytes)} (estimate)."
    if facts.has_batch_norm:
        effect += " Batch normalisation will see only the smaller batch."
    elif facts.has_batch_norm is None and not attention_scores(case.report.allocations):
        effect += " Batch normalisation, if you use it, sees only the smaller batch."
    return steps, effect
