"""Failures in the host's RAM, which no change to HBM cures."""

from xla_magics.advice import snippets
from xla_magics.base.figures import GIB, format_bytes
from xla_magics.diagnose.case import Case
from xla_magics.diagnose.model import Advice, Cause

_COPIES = (
    "Each core's process, and each of its DataLoader workers, holds its own copy of what it "
    "loads: on 8 cores, eight copies of the model and the data."
)
_UNPROVEN = {
    "killed": "A process was killed (signal 9). That is what Linux does when host RAM runs out, "
    "but the message does not prove it.",
    "worker_killed": "A DataLoader worker was killed (signal 9). That is what Linux does when "
    "host RAM runs out, but the message does not prove it.",
    "worker_died": "A DataLoader worker died, and the message does not say why. Running out of "
    "host RAM is likely; a crash in the data set's code looks the same.",
    "died": "A process died, and the message does not say why. Running out of host RAM is "
    "likely; a crash in native code looks the same.",
}


def host_cause(case: Case) -> Cause:
    report = case.report
    if report.form == "shared_memory":
        return Cause(
            "shared_memory",
            "Shared memory. DataLoader workers hand over their batches through `/dev/shm`, "
            "a part of host RAM that is often small, and it filled up.",
        )
    if report.form == "offload":
        return Cause(
            "offload",
            "Offloaded tensors. The step keeps weights, optimizer state or activations in the "
            "host's RAM, and needs more there than the compiler allows.",
        )
    if report.form == "xla_cpu":
        return Cause(
            "one_tensor",
            "The step ran on XLA's CPU device, whose memory is host RAM, and asked for more than "
            "the host could give. This is not a TPU's verdict.",
        )
    if report.ambiguous:
        text = _UNPROVEN[report.form]
        if case.facts.killed_for_memory is False:
            return Cause("killed", f"{text} The system recorded no kill for lack of memory.")
        return Cause("killed", f"{text} {_COPIES}")
    if _is_one_request(case):
        size = format_bytes(report.requested_bytes or 0)
        return Cause("one_tensor", f"One large array. The host could not spare {size} for it.")
    if case.facts.killed_for_memory:
        return Cause("host_copies", f"Linux killed a process for lack of host RAM. {_COPIES}")
    return Cause("host_copies", f"Host RAM is full, not the TPU's memory. {_COPIES}")


def host_advice(case: Case) -> tuple[Advice, ...]:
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
    elif _is_one_request(case):
        ranked = (in_pieces, memory_map, _fewer_workers(case))
    elif not case.uses_torch:
        ranked = (memory_map,)
    elif report.form.startswith("worker"):
        ranked = (_fewer_workers(case), memory_map, load_once)
    else:
        ranked = (load_once, _fewer_workers(case), memory_map)
    return tuple(filter(None, (confirm if report.ambiguous else None, *ranked)))


def _is_one_request(case: Case) -> bool:
    return (case.report.requested_bytes or 0) >= GIB


def _fewer_workers(case: Case) -> Advice | None:
    present = case.facts.loader_workers
    if present == 0 or not case.uses_torch:
        return None
    workers = present // 4 if present else 0 if case.report.form == "shared_memory" else 1
    return Advice(
        "workers",
        f"Use fewer DataLoader workers: `num_workers={workers}`"
        + (f", not {present}." if present else "."),
        "The number is per core, and each worker holds two batches and a copy of the data set.",
        snippets.loader_workers(case, workers),
    )
