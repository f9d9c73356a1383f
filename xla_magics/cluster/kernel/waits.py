"""Who waits for whom, by the collectives that each core has launched, and what that proves."""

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
    """For each core in a collective, the members that have not launched it."""
    launches, waits = outcome.launches, {}
    for rank, own in enumerate(launches):
        if own.is_waiting and own.last:
            channel, peers = own.last.channel, set(own.last.members) & set(range(outcome.ranks))
            count = own.counts.get(channel, 0)
            waits[rank] = {peer for peer in peers if launches[peer].counts.get(channel, 0) < count}
    return {rank: peers for rank, peers in waits.items() if peers}


def waiting_on_host(outcome: Outcome) -> set[int]:
    """Unlike a wait on the device, theirs can be interrupted."""
    lasts = {rank: outcome.launched(rank).last for rank in awaited(outcome)}
    return {rank for rank, last in lasts.items() if last and last.on_host}


def waiting_for_parked(outcome: Outcome) -> set[int]:
    """The ranks that wait only for parked cores whose devices have nothing left to run."""
    idle = {rank for rank in outcome.parked if not outcome.launched(rank).is_busy}
    return {rank for rank, peers in awaited(outcome).items() if peers <= idle}


def stuck_ranks(outcome: Outcome) -> set[int]:
    """Those that wait for a core that has finished, or that waits for ever itself."""
    waits = awaited(outcome)
    stuck, done = set(waits), outcome.done_launching
    while free := {rank for rank in stuck if waits[rank].isdisjoint(stuck | done)}:
        stuck -= free
    return stuck


def describe_hang(outcome: Outcome, stuck: set[int]) -> str:
    launches = outcome.launches
    mismatched = {rank for rank, own in enumerate(launches) if own.is_mismatched}
    inside = {rank: last for rank in sorted(mismatched or stuck) if (last := launches[rank].last)}
    gone = set() if mismatched else set().union(*awaited(outcome).values()) & outcome.done_launching
    calls = set(inside.values())
    if gone:
        who = format_ranks(gone, outcome.ranks).capitalize()
        headline = f"{who} finished the cell while the others wait in a collective"
        traced = {outcome.progress(rank).collectives for rank in (*inside, *gone)}
        fix = _SYNC_FIRST if len(traced) == 1 and any(c.read_line for c in calls) else _SAME_CALLS
    else:
        headline, fix = "The cores are in different collectives", _SAME_CALLS
        if len({call.is_repeat for call in calls}) > 1:
            fix = _SYNC_FIRST
        elif len({(c.name, c.line) for c in calls}) == 1 < len({c.operands for c in calls}):
            headline, fix = "The cores give a collective different shapes", _SAME_SHAPES
    sides = {rank: _in_collective(call, _difference(call, calls)) for rank, call in inside.items()}
    if not gone and len(set(sides.values())) == 1:
        headline = "The cores have not made the same collective calls before this one"
    for rank in sorted(gone):
        last = launches[rank].last
        before = f", after its {last.name}{_at(last.line)}" if last else ", with no collective"
        sides[rank] = _PLACES["finishing"] + before
    return "\n".join([f"{headline}, which would hang a TPU:", *_by_rank(sides, outcome), fix])


def explain_stall(outcome: Outcome) -> list[str]:
    """What the counts suggest, where they prove nothing."""
    launches = outcome.launches
    reads = [own.early_reads for own in launches]
    if outcome.layout.is_threaded:  # torch_xla counts the graphs of both threads together
        reads = [0]
    if min(reads) < max(reads) and any(own.is_waiting for own in launches):
        readers = format_ranks((r for r, n in enumerate(reads) if n > min(reads)), outcome.ranks)
        return [f"Only {readers} read a value while a collective was pending. {_SYNC_FIRST}"]
    totals = {rank: sum(own.counts.values()) for rank, own in enumerate(launches)}
    if len(set(totals.values())) == 1:
        return []
    counts = {rank: f"launched {plural(total, 'collective')}" for rank, total in totals.items()}
    return ["So far:", *_by_rank(counts, outcome)]


def describe_positions(outcome: Outcome, group: CoreProcesses) -> list[str]:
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
        place = _PLACES["finishing"] + ", and waits for its last step" * (rank not in outcome.over)
    else:
        place = _PLACES[status.phase] + _at(status.line) if status else "not answering"
    step = outcome.last_steps[rank]
    return f"{place.strip()}, after step {step:,}" if step else place.strip()


def _difference(call: Collective, calls: set[Collective]) -> str:
    """What tells it from the others, where its name and its line do not."""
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
    alike: dict[str, list[int]] = {}
    for rank in sorted(texts):
        alike.setdefault(texts[rank], []).append(rank)
    return [
        f"  {format_ranks(ranks, outcome.ranks)}: {_agree(text, len(ranks))}"
        for text, ranks in alike.items()
    ]


def _agree(text: str, subjects: int) -> str:
    return text.replace("waits", "wait").replace("has left", "have left") if subjects > 1 else text
