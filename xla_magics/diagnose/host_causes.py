"""The rules that tell why the host ran out of RAM."""

from xla_magics.base.figures import GIB, format_bytes
from xla_magics.diagnose.case import Case
from xla_magics.diagnose.model import Cause

_COPIES = (
    "Each core's process, and each of its DataLoader workers, holds its own copy of what it "
    "loads: on 8 cores, eight copies of the model and the data."
)
# The forms of message that make a lack of RAM likely, and do not prove it.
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
    """Return why host RAM ran out, or probably did."""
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
    if is_one_large_request(case):
        size = format_bytes(report.requested_bytes or 0)
        return Cause("one_tensor", f"One large array. The host could not spare {size} for it.")
    if case.facts.killed_for_memory:
        return Cause("host_copies", f"Linux killed a process for lack of host RAM. {_COPIES}")
    return Cause("host_copies", f"Host RAM is full, not the TPU's memory. {_COPIES}")


def is_one_large_request(case: Case) -> bool:
    """Whether the allocation that failed is large enough to be the cause by itself."""
    return (case.report.requested_bytes or 0) >= GIB
