"""Works out which cores wait for which, and whether that proves a hang.

It judges by the collectives that each core has launched, and not by those that it has traced, since
a traced collective can run twice or never.
"""

from xla_magics.base.figures import format_ranks, plural
from xla_magics.base.frames import name_line
from xla_magics.cluster.kernel.core_processes import CoreProcesses, Process
from xla_magics.cluster.kernel.outcome import Outcome
from xla_magics.xla.launch_records import Collective

_PLACES = {
    "idle": "receiving the cell",
    "running": "",
    "collective": "waits in a collective",
    "sync": "running a step",
    "data": "waits for data",
    "saving": "saving",
    "parked": "between two steps",
    "waiting": "waits for rank 0's batch norm statistics",
    "finishing": "has left the cell",
}
_SYNC_FIRST = (
    "A read (.item(), print, xm.save) between a collective and the step's sync launches that "
    "collective too. Call torch_xla.sync() before a read that only some ranks make."
)
_SAME_CALLS = (
    "Every core must make the same collective calls. Give each the same number of batches "
    "(DistributedSampler does), and call none under `if rank == 0`."
)
_SAME_SHAPES = "Pad the tensors to one shape, or use xla_magics.gather."


def awaited(outcome: Outcome) -> dict[int, set[int]]:
    """Returns, for each rank that waits in a collective, the members that have not launched it."""
    launches = outcome.launches
    waits: dict[int, set[int]] = {}
    for rank, own in enumerate(launches):
        if own.is_waiting and own.last:
            channel = own.last.channel
            peers = set(own.last.members) & set(range(outcome.ranks))
            count = own.counts.get(channel, 0)
            waits[rank] = {peer for peer in peers if launches[peer].counts.get(channel, 0) < count}
    return {rank: peers for rank, peers in waits.items() if peers}


def waiting_on_host(outcome: Outcome) -> set[int]:
    """Returns the ranks that wait on the host, where a wait can be interrupted."""
    lasts = {rank: outcome.launched(rank).last for rank in awaited(outcome)}
    return {rank for rank, last in lasts.items() if last and last.on_host}


def waiting_for_parked(outcome: Outcome) -> set[int]:
    """Returns the ranks that wait only for parked cores whose devices have nothing to run."""
    idle = {rank for rank in outcome.parked if not outcome.launched(rank).is_busy}
    return {rank for rank, peers in awaited(outcome).items() if peers <= idle}


def stuck_ranks(outcome: Outcome) -> set[int]:
    """Returns the ranks that wait for a core that has finished, or that waits for ever itself."""
    waits = awaited(outcome)
    stuck = set(waits)
    done = outcome.done_launching
    while free := {rank for rank in stuck if waits[rank].isdisjoint(stuck | done)}:
        stuck -= free
    return stuck


def describe_hang(outcome: Outcome, stuck: set[int]) -> str:
    """Returns the message for a proven hang: what is wrong, where each core is, and the fix."""
    launches = outcome.launches
    mismatched = {rank for rank, own in enumerate(launches) if own.is_mismatched}
    inside = {rank: last for rank in sorted(mismatched or stuck) if (last := launches[rank].last)}
    calls = set(inside.values())
    places = {rank: _in_collective(call, _difference(call, calls)) for rank, call in inside.items()}
    gone: set[int] = set()  # the ranks that are waited for, and have finished
    if not mismatched:
        gone = set().union(*awaited(outcome).values()) & outcome.done_launching
    if gone:
        who = format_ranks(gone, outcome.ranks).capitalize()
        headline = f"{who} finished the cell while the others wait in a collective"
        traced = {outcome.progress(rank).collectives for rank in (*inside, *gone)}
        is_launched_by_a_read = len(traced) == 1 and any(call.read_line for call in calls)
        fix = _SYNC_FIRST if is_launched_by_a_read else _SAME_CALLS
    else:
        headline, fix = _explain_mismatch(calls)
        if len(set(places.values())) == 1:
            headline = "The cores have not made the same collective calls before this one"
    for rank in sorted(gone):
        last = launches[rank].last
        before = f", after its {last.name}{_at(last.line)}" if last else ", with no collective"
        places[rank] = _PLACES["finishing"] + before
    return "\n".join([f"{headline}, which would hang a TPU:", *_by_rank(places, outcome), fix])


def _explain_mismatch(calls: set[Collective]) -> tuple[str, str]:
    """Returns the headline and the fix for cores that wait in these different collectives."""
    headline = "The cores are in different collectives"
    if len({call.is_repeat for call in calls}) > 1:
        return headline, _SYNC_FIRST
    is_one_call = len({(call.name, call.line) for call in calls}) == 1
    if is_one_call and len({call.operands for call in calls}) > 1:
        return "The cores give a collective different shapes", _SAME_SHAPES
    return headline, _SAME_CALLS


def explain_stall(outcome: Outcome) -> list[str]:
    """Returns lines on what the counts of collectives suggest, where they prove no hang."""
    launches = outcome.launches
    reads = [own.early_reads for own in launches]
    if outcome.layout.is_threaded:  # torch_xla counts the graphs of both threads together
        reads = [0]
    if min(reads) < max(reads) and any(own.is_waiting for own in launches):
        ranks = [rank for rank, count in enumerate(reads) if count > min(reads)]
        readers = format_ranks(ranks, outcome.ranks)
        return [f"Only {readers} read a value while a collective was pending. {_SYNC_FIRST}"]
    totals = {rank: sum(own.counts.values()) for rank, own in enumerate(launches)}
    if len(set(totals.values())) == 1:
        return []
    counts = {rank: f"launched {plural(total, 'collective')}" for rank, total in totals.items()}
    return ["So far:", *_by_rank(counts, outcome)]


def describe_positions(outcome: Outcome, group: CoreProcesses) -> list[str]:
    """Returns lines that say where each core is, one for each group that is in the same place."""
    waits = awaited(outcome)
    places = {
        rank: _position(outcome, rank, process, rank in waits)
        for process in group.processes
        for rank in process.ranks
    }
    return _by_rank(places, outcome)


def _position(outcome: Outcome, rank: int, process: Process, waits_for_peer: bool) -> str:
    status, launched = outcome.statuses.get(rank), outcome.launched(rank)
    if process.exit_code is not None:
        return "dead"
    if process.unanswered and outcome.dumped_line(process):
        place = "inside a C++ call" + _at(outcome.dumped_line(process))
    elif launched.is_compiling:
        place = "compiling" + _at(status.line if status else None)
    elif waits_for_peer and launched.last:
        place = _in_collective(launched.last)
    elif rank in outcome.left:
        place = _PLACES["finishing"]
        if rank not in outcome.over:
            place += ", and waits for its last step"
    else:
        place = _PLACES[status.phase] + _at(status.line) if status else "not answering"
    step = outcome.last_steps[rank]
    return f"{place.strip()}, after step {step:,}" if step else place.strip()


def _difference(call: Collective, calls: set[Collective]) -> str:
    """Returns words that tell a call from the others, where its name and its line do not."""
    alike = [each for each in calls if (each.name, each.line) == (call.name, call.line)]
    if any(each.operands != call.operands for each in alike):
        return f" of {call.operands:.80}"
    return f" with {call.kind!r}" if any(each.kind != call.kind for each in alike) else ""


def _in_collective(call: Collective, detail: str = "") -> str:
    text = f"{_PLACES['collective']}{_at(call.line)} ({call.name}{detail})"
    if call.read_line in (None, call.line):
        return text
    how = "again because of" if call.is_repeat else "by"
    return f"{text}, launched {how} the read{_at(call.read_line)}"


def _at(line: int | None) -> str:
    return f" at {name_line(line)}" if line else ""


def _by_rank(texts: dict[int, str], outcome: Outcome) -> list[str]:
    """Returns an indented line for each distinct text, which names the ranks that it is about."""
    alike: dict[str, list[int]] = {}
    for rank in sorted(texts):
        alike.setdefault(texts[rank], []).append(rank)
    return [
        f"  {format_ranks(ranks, outcome.ranks)}: {_agree(text, len(ranks))}"
        for text, ranks in alike.items()
    ]


def _agree(text: str, subjects: int) -> str:
    """Makes the verbs plural if there are several subjects."""
    return text.replace("waits", "wait").replace("has left", "have left") if subjects > 1 else text
