"""Forecast a step's time, from an estimate of the chip's part and a measurement of the host's."""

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

_SIMULATED_ROUNDS = 3  # the last is taken as the steady one


class _LaunchTime(NamedTuple):
    host: float  # the host's seconds before it launches
    chip: float  # the chip's seconds to run what it launches
    waits: bool  # the host then waits for the chip


class _ChipParts(NamedTuple):
    """The chip's seconds in one step, by where they go."""

    by_module: dict[str, float]  # the largest first
    update: float
    collectives: float


def forecast(capture: Capture, request: Request, partitioner: Partitioner | None) -> Timing:
    """Return the time of an average step of a timed trace, on the requested TPU."""
    timed_steps = capture.timed_steps
    if not timed_steps:
        raise XlaMagicsError("The cell has no optimizer step and calls no module on `device`.")
    steps = sum(each.steps for each in timed_steps)
    launches = [launch for each in timed_steps for launch in each.launches]
    graphs = [launch.graph for launch in launches if launch.graph]
    target = replace(request.target, cores=request.cores)
    rooflines = {
        hlo: roofline(partitioner.one_core(hlo) if partitioner else hlo, target)
        for hlo in {graph.hlo for graph in graphs}
    }
    parts = _chip_parts(graphs, rooflines, steps)

    batches = [batch for each in timed_steps for batch in each.batches]
    loading = sum((each.seconds or 0) / max(each.workers, 1) for each in batches)
    workers = min((each.workers for each in batches), default=0)
    tracing = None
    if timed_steps[0].is_timed:
        tracing = sum(launch.host_seconds for launch in launches) / steps

    # With no workers, the loop's own process does the loading.
    loading_per_graph = 0 if workers else loading / len(graphs)
    with_reads, without_reads = _launch_times(capture, rooflines, loading_per_graph)
    seconds = max(loading, _steady_seconds(with_reads)) / steps
    seconds_without_reads = max(loading, _steady_seconds(without_reads)) / steps

    samples, steps_in_a_pass = _samples_and_steps(timed_steps[0], capture.accumulation)
    return Timing(
        chip_seconds=sum(each.chip for each in with_reads) / steps,
        by_module=parts.by_module,
        update_seconds=parts.update,
        collective_seconds=parts.collectives,
        tracing_seconds=tracing,
        loading_seconds=loading / steps if loading else None,
        workers=workers,
        read_seconds=seconds - seconds_without_reads,
        seconds=seconds,
        samples=None if samples is None else samples * request.replicas,
        steps_in_a_pass=steps_in_a_pass,
        uncounted=tuple(sorted({words for each in rooflines.values() for words in each.uncounted})),
    )


def _launch_times(
    capture: Capture, rooflines: Mapping[bytes, Roofline], loading_per_graph: float
) -> tuple[list[_LaunchTime], list[_LaunchTime]]:
    """Return the time of each launch as the loop is written, and as if it read no value."""
    is_timed = capture.timed_steps[0].is_timed
    chip_seconds = {hlo: each.seconds for hlo, each in rooflines.items()}
    with_reads = []
    without_reads = []
    for timed_step in capture.timed_steps:
        for launch in timed_step.launches:
            host = launch.host_seconds if is_timed else 0.0
            chip = 0.0
            if launch.graph:
                host += loading_per_graph
                chip = chip_seconds[launch.graph.hlo]
            with_reads.append(_LaunchTime(host, chip, launch.waits))
            # In training, the step's own graph computes again whatever a read has launched.
            is_repeated = launch.waits and capture.optimizer_name
            without_reads.append(_LaunchTime(host, 0 if is_repeated else chip, waits=False))
    return with_reads, without_reads


def _chip_parts(
    launched: Sequence[Graph], rooflines: Mapping[bytes, Roofline], steps: int
) -> _ChipParts:
    modules = collections.defaultdict[str, float](float)
    update = collectives = 0.0
    # A graph that is launched many times is gone through once.
    launch_counts = collections.Counter(id(graph) for graph in launched)
    distinct = {id(graph): graph for graph in launched}
    for graph in distinct.values():
        for cost in rooflines[graph.hlo].costs:
            origin = graph.origin(cost.origin)
            seconds = cost.seconds * launch_counts[id(graph)] / steps
            if cost.is_collective:
                collectives += seconds
            elif origin.stage == UPDATE and not origin.module:
                update += seconds
            else:
                modules[folded(origin.module)] += seconds
    by_module = dict(sorted(modules.items(), key=lambda pair: -pair[1]))
    return _ChipParts(by_module, update, collectives)


def _samples_and_steps(timed: TimedStep, accumulation: int) -> tuple[int | None, float | None]:
    """Return one core's samples in a step, and the steps in a pass over the first loader."""
    if not timed.batches:
        return (None if timed.rows is None else timed.rows * accumulation), None
    loader = timed.batches[0]
    rows = loader.rows or timed.rows
    batches_per_step = timed.batches.count(loader) / timed.steps
    samples = None if rows is None else round(rows * batches_per_step)
    steps_in_a_pass = None if loader.batches is None else loader.batches / batches_per_step
    return samples, steps_in_a_pass


def _steady_seconds(launches: Sequence[_LaunchTime]) -> float:
    """Return how long one round of these launches takes, once they repeat.

    The host and the chip each have a clock. The host runs ahead, until it reads from the chip.
    """
    host = chip = round_began = 0.0
    for _ in range(_SIMULATED_ROUNDS):
        round_began = max(host, chip)
        for launch in launches:
            host += launch.host
            chip = max(chip, host) + launch.chip
            if launch.waits:
                host = chip
    return max(host, chip) - round_began
