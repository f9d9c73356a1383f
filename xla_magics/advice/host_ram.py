"""The changes that cure a lack of host RAM, which no change to HBM does."""

from xla_magics.advice import snippets
from xla_magics.diagnose.case import Case
from xla_magics.diagnose.host_causes import is_one_large_request
from xla_magics.diagnose.model import Advice


def host_advice(case: Case) -> tuple[Advice, ...]:
    """Return the changes for a failure in host RAM, the best first."""
    report = case.report
    confirm = Advice(
        "confirm",
        "To tell, look for an earlier error above this one, and check the count of OOM kills.",
        "If the count rises with each failure, it was memory. `%hbm_watch` shows host RAM filling.",
        snippets.COUNT_OOM_KILLS,
    )
    load_once = Advice(
        "load_once",
        "Load the model and the data once, before the cores start, not on each core.",
        "The cores then share one copy.",
        snippets.LOAD_ONCE,
    )
    memory_map = Advice(
        "data",
        "Leave large arrays on disk, and read samples as they are needed.",
        "A memory-mapped array is shared by all processes; a list or a DataFrame is copied.",
        snippets.MEMORY_MAP,
    )
    in_pieces = Advice(
        "tensor",
        "Check the shape on the failing line; build that array in pieces or in a smaller type.",
        "An unintended broadcast ([n, 1] with [n]) or a whole data set in one array is usual.",
    )
    enlarge = Advice(
        "shared_memory",
        "In your own container, enlarge it: `docker run --shm-size=8g`.",
        "`df -h /dev/shm` shows its size.",
    )
    ranked: tuple[Advice | None, ...]
    if report.form == "shared_memory":
        ranked = (_fewer_workers(case), enlarge)
    elif report.form == "offload":
        ranked = (Advice("offload", "Offload less; if it is activations, use a smaller batch."),)
    elif report.form == "xla_cpu":
        effect = "`%%tpu_fit` tells whether the real one fits a TPU, and does not run it."
        ranked = (Advice("rehearsal", "Rehearse with a smaller batch.", effect), in_pieces)
    elif is_one_large_request(case):
        ranked = (in_pieces, memory_map, _fewer_workers(case))
    elif not case.uses_torch:
        ranked = (memory_map,)
    elif report.form.startswith("worker"):
        ranked = (_fewer_workers(case), memory_map, load_once)
    else:
        ranked = (load_once, _fewer_workers(case), memory_map)
    if report.ambiguous:
        ranked = (confirm, *ranked)
    return tuple(advice for advice in ranked if advice)


def _fewer_workers(case: Case) -> Advice | None:
    present = case.facts.loader_workers
    if present == 0 or not case.uses_torch:
        return None
    if present:
        workers = present // 4
    elif case.report.form == "shared_memory":
        workers = 0  # only workers use it
    else:
        workers = 1
    instead = f", not {present}" if present else ""
    return Advice(
        "workers",
        f"Use fewer DataLoader workers: `num_workers={workers}`{instead}.",
        "The number is per core, and each worker holds two batches and a copy of the data set.",
        snippets.loader_workers(case, workers),
    )
