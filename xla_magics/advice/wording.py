"""The headline and the notes around a cause and its advice."""

from collections.abc import Iterator, Sequence

from xla_magics.advice.snippets import placeholders_in
from xla_magics.base.figures import format_bytes, format_ranks, join_names
from xla_magics.diagnose.case import Case
from xla_magics.diagnose.facts import RunFacts
from xla_magics.diagnose.model import Advice, Report
from xla_magics.diagnose.setup_errors import SETUP_ERRORS


def headline(case: Case) -> str:
    """Return a diagnosis's first line: which memory ran out, where and when."""
    report, facts = case.report, case.facts
    if report.earlier_error:
        return "Not out of memory: a process died of an earlier error"
    if report.kind == "none":
        return "No out-of-memory error found"
    if report.kind == "setup":
        return f"Not out of memory: {SETUP_ERRORS[report.form].title}"
    memory = _memory_name(report)
    if report.is_estimate:
        where = "" if case.trains else ", in evaluation"
        return f"Would run out of {memory}{where}" + _at_line(facts.cell_line)
    text = f"{'Likely out' if report.ambiguous else 'Out'} of {memory}"
    if facts.failed_ranks and (facts.world_size or 0) > 1:
        text += f" on {format_ranks(facts.failed_ranks, facts.world_size or 0)}"
    return text + _when(case) + _at_line(facts.cell_line)


def _memory_name(report: Report) -> str:
    if report.kind == "vmem":
        return f"on-chip memory ({report.space or 'vmem'})"
    if report.kind == "host_ram":
        return "shared memory in host RAM" if report.form == "shared_memory" else "host RAM"
    return "GPU memory" if report.kind == "gpu" else "TPU memory (HBM)"


def _when(case: Case) -> str:
    """Return the headline's clause on when memory ran out, with its leading comma."""
    report = case.report
    step = f" step {case.facts.step:,}" if case.facts.step else ""
    if not case.trains and report.kind != "host_ram":
        return f", in evaluation after{step}" if step else ", in evaluation"
    if report.kind in ("hbm_compile", "vmem"):
        return f", while compiling{step}"
    if report.form == "program":
        return f", while loading{step or ' the compiled step'}"
    if step:
        return f", in{step}"
    return ", at run time" if report.kind == "hbm_runtime" else ""


def _at_line(line: int | None) -> str:
    return f" (cell line {line})" if line else ""


def fit_check(case: Case, ran_in_step: bool) -> str | None:
    """Return the offer to size the advice with `%tpu_fit`, unless it is sized or cannot be."""
    is_sized = case.facts.compiled or case.sized("batch")
    if not case.report.kind.startswith("hbm") or not case.uses_torch or is_sized:
        return None
    command = f"tpu_fit --batch {case.batch_name}"
    name = "" if case.facts.batch_name else ", with a variable of yours in place of `BATCH`"
    if ran_in_step:
        return f"Size it from the step itself: `%{command}`{name}."
    return f"Size it from the step itself, no TPU needed: put `%%{command}` above your loop{name}."


def notes(case: Case, batch_inferred: bool, advice: Sequence[Advice]) -> Iterator[str]:
    """Yield the remarks that follow the advice."""
    report, facts = case.report, case.facts
    if facts.sized:
        yield from facts.sized.remarks
    if batch_inferred:
        yield (
            f"The batch of {case.batch} was inferred from the shapes. If it is wrong, run "
            "`%tpu_explain --batch N`."
        )
    if report.kind.startswith("hbm"):
        yield _note_on_cores(case)
    if report.kind == "host_ram" and facts.host_used_bytes and facts.host_limit_bytes:
        used, limit = format_bytes(facts.host_used_bytes), format_bytes(facts.host_limit_bytes)
        yield f"Host RAM reached {used} of {limit} (measured)."
    if lacking := _lacking_names(facts, advice):
        known = "" if facts.names is None else ", which this notebook does not have"
        yield f"Put your own names in the code for {join_names(lacking)}{known}."
    yield from report.gaps
    if facts.lost_names:
        verb = "is" if len(facts.lost_names) == 1 else "are"
        lost = f"{join_names(facts.lost_names)} {verb} gone"
        yield f"The cores were restarted: {lost}. Make the change, and rerun the cell."
    elif facts.restarted:
        yield "The cores were restarted, so a rerun has all their memory."


def _lacking_names(facts: RunFacts, advice: Sequence[Advice]) -> list[str]:
    """Return the names that the advice's code assumes, and the notebook is not known to have."""
    assumed: list[str] = []
    for each in advice:
        # Sized code is in the user's own names, and so is a batch whose spelling was found.
        is_sized = facts.sized and each.needed_bytes
        is_spelled = facts.batch_spelling and each.action == "batch"
        if each.code and not is_sized and not is_spelled:
            assumed += placeholders_in(each.code)
    return [name for name in dict.fromkeys(assumed) if name not in (facts.names or ())]


def _note_on_cores(case: Case) -> str:
    """Return the note on how the batch and the memory are divided among the cores."""
    if case.facts.spmd:
        return "With `--spmd` the batch is the global one, split over the cores if you shard it."
    if not case.uses_torch:
        return (
            "The limit is per core: the cores' memory is not pooled. Unless you shard it, each "
            "holds a whole copy of the model, and more cores do not make that fit."
        )
    subject = f"`{case.facts.batch_name}`" if case.facts.batch_name else "The batch"
    samples = f"{case.batch} samples" if (case.batch or 0) > 1 else "batch"
    return (
        f"{subject} is per core: each core holds its own {samples} and a whole copy of the "
        "model. More cores do not make it fit."
    )
