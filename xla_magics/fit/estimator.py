"""Our own answer about one graph."""

from collections.abc import Mapping
from dataclasses import replace

from xla_magics.fit.hlo import estimate
from xla_magics.fit.need import with_need
from xla_magics.fit.partitioner import Partitioner
from xla_magics.fit.result import Candidate
from xla_magics.fit.trace_records import Graph

MAY_RECOMPUTE = (
    "The compiler may still fit it, by recomputing values at a cost in speed. It has done so at "
    "twice the capacity, and has failed to at 5% over."
)


def with_estimate(
    candidate: Candidate,
    graph: Graph,
    capacity: int,
    labels: Mapping[str, str],
    partitioner: Partitioner | None,
) -> Candidate:
    """`partitioner` is for a graph under SPMD."""
    found = estimate.estimate(partitioner.one_core(graph.hlo)) if partitioner else graph.estimate
    candidate = replace(candidate, source="estimate", unknown_operations=found.unknown)
    judged = with_need(candidate, graph, found.memory, found, capacity, labels)
    assert judged.needed_bytes is not None
    at_worst = judged.needed_bytes / (1 - estimate.WORST_UNDERESTIMATE)
    if partitioner:
        missed = found.memory.temporaries * (estimate.WORST_SHARDED_RATIO - 1)
        at_worst = max(at_worst, judged.needed_bytes + missed)
    judged = replace(judged, at_worst_bytes=round(at_worst))
    if judged.fits and at_worst > capacity:
        return replace(judged, fits=False, is_too_close=True)
    return judged


def may_be_recomputed(judged: Candidate, capacity: int) -> bool:
    """Only temporaries can be."""
    needed, temporaries = judged.needed_bytes or 0, judged.split and judged.split.temporaries
    is_near = capacity < needed <= 2.1 * capacity and needed - (temporaries or 0) < capacity
    return judged.source == "estimate" and is_near
