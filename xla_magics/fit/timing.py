"""How long a step would take: the chip's time by estimate, beside the host's as it was measured."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from xla_magics.errors import XlaMagicsError
from xla_magics.fit.hlo.roofline import Roofline, roofline
from xla_magics.fit.partitioner import Partitioner
from xla_magics.fit.picture import folded
from xla_magics.fit.request import Request
from xla_magics.fit.result import Timing
from xla_magics.fit.trace_records import UPDATE, Capture, Graph, TimedStep


class _Turn(NamedTuple):
    host: float  # seconds before it launches
    chip: float
    waits: bool


def forecast(capture: Capture, request: Request, partitioner: Partitioner | None) -> Timing:
    if not (laps := capture.laps):
        raise XlaMagicsError("The cell has no optimizer step and calls no module on `device`.")
    steps, target = sum(lap.steps for lap in laps), replace(request.target, cores=request.cores)
    launches = [launch for lap in laps for launch in lap.launches]
    graphs = [launch.graph for launch in launches if launch.graph]
    found = {
        hlo: roofline(partitioner.one_core(hlo) if partitioner else hlo, target)
        for hlo in {graph.hlo for graph in graphs}
    }
    on_chip = {hlo: each.seconds for hlo, each in found.items()}
    modules, update, collectives = _parts(graphs, found, steps)

    batches = [each for lap in laps for each in lap.batches]
    loading = sum((each.seconds or 0) / max(each.workers, 1) for each in batches)
    workers = min((each.workers for each in batches), default=0)
    tracing = sum(launch.host_seconds for launch in launches) if laps[0].is_timed else None
    # With no workers, the loop's own process does the loading.
    before_each = 0 if workers else loading / len(graphs)
    turns, unread = [], []
    for launch in launches:
        host, chip = launch.host_seconds * laps[0].is_timed, 0.0
        if launch.graph:
            host, chip = host + before_each, on_chip[launch.graph.hlo]
        turns.append(_Turn(host, chip, launch.waits))
        is_repeated = launch.waits and capture.optimizer_name  # by the step's own graph
        unread.append(_Turn(host, 0 if is_repeated else chip, False))
    paced, unhindered = (max(loading, _pace(each)) / steps for each in (turns, unread))
    samples, steps_in_a_pass = _sizes(laps[0], capture.accumulation)
    return Timing(
        chip_seconds=sum(turn.chip for turn in turns) / steps,
        by_module=modules,
        update_seconds=update,
        collective_seconds=collectives,
        tracing_seconds=tracing and tracing / steps,
        loading_seconds=loading / steps or None,
        workers=workers,
        read_seconds=paced - unhindered,
        seconds=paced,
        samples=samples and samples * request.replicas,
        steps_in_a_pass=steps_in_a_pass,
        uncounted=tuple(sorted({words for each in found.values() for words in each.uncounted})),
    )


def _parts(
    launched: Sequence[Graph], found: Mapping[bytes, Roofline], steps: int
) -> tuple[dict[str, float], float, float]:
    """A step's seconds in each module, the largest first; in the update; and in collectives."""
    modules, update, collectives = collections.defaultdict[str, float](float), 0.0, 0.0
    counts = collections.Counter(map(id, launched))
    for graph in {id(each): each for each in launched}.values():
        for cost in found[graph.hlo].costs:
            origin, seconds = graph.origin(cost.origin), cost.seconds * counts[id(graph)] / steps
            if cost.is_collective:
                collectives += seconds
            elif origin.stage == UPDATE and not origin.module:
                update += seconds
            else:
                modules[folded(origin.module)] += seconds
    return dict(sorted(modules.items(), key=lambda pair: -pair[1])), update, collectives


def _sizes(lap: TimedStep, accumulation: int) -> tuple[int | None, float | None]:
    """One core's samples in a step, and the steps in a pass. The first loader counts."""
    if not lap.batches:
        return lap.rows and lap.rows * accumulation, None
    loader = lap.batches[0]
    rows, in_a_step = loader.rows or lap.rows, lap.batches.count(loader) / lap.steps
    return rows and round(rows * in_a_step), loader.batches and loader.batches / in_a_step


def _pace(turns: Sequence[_Turn]) -> float:
    """Their time once they repeat. The host runs ahead of the chip, until it reads from it."""
    host = chip = began = 0.0
    for _ in range(3):
        began = max(host, chip)
        for turn in turns:
            host += turn.host
            chip = max(chip, host) + turn.chip
            host = chip if turn.waits else host
    return max(host, chip) - began
