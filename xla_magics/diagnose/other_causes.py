"""The causes that a message cannot show: how to tell each, and its cure."""

from collections.abc import Iterator

from xla_magics.diagnose.case import Case
from xla_magics.diagnose.model import Cause

# The causes that are only our best guess when a message lists no tensors.
_UNPROVEN = ("activations", "resident", "kept_tensors", "fragmentation")


def other_causes(case: Case, cause: Cause) -> Iterator[str]:
    """Yield a symptom and its cure for each other cause that the evidence leaves open."""
    report, facts = case.report, case.facts
    if cause.name not in _UNPROVEN or not report.kind.startswith("hbm") or report.allocations:
        return
    is_watched = facts.world_size is not None  # a run sees its syncs, its growth and its loop
    if report.kind == "hbm_runtime":
        if not is_watched:
            yield (
                "It ran for a while, and a smaller batch only fails later? Results pile up, as in "
                "evaluation. Move each to the host; in a `Trainer`, `eval_accumulation_steps=1`."
            )
        yield (
            "It came with a second fold, run or load? The earlier model or optimizer is still "
            "alive. `del model, optimizer` and `gc.collect()` before you build the next."
        )
    elif not is_watched:
        if case.dialect == "torch_xla":
            yield (
                "A batch of 1 fails too, after a long compile? The whole loop is one graph. End "
                "each iteration with `torch_xla.sync()`."
            )
        if case.trains:
            yield (
                "A smaller batch needs just as much? It is copies of the weights, such as the sums "
                "that accumulating keeps. If you accumulate, try without."
            )
    if facts.spmd or not (is_watched or report.form == "program"):
        text = "One core needs what all should share? A batch or a weight has lost its sharding."
        if case.uses_torch:
            text += " `%tpu_fit --spmd` names those that are left whole."
        yield text
