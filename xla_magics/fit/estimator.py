"""Judge one graph by our own estimate of its memory, which needs no libtpu."""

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
_MOST_RECOMPUTED = 2.1  # the largest need that recomputing may still fit, in capacities


def with_estimate(
    candidate: Candidate,
    graph: Graph,
    capacity: int,
    labels: Mapping[str, str],
    partitioner: Partitioner | None,
) -> Candidate:
    """Return the candidate with the estimate's verdict on this graph.

    It fits only if it still would were the estimate as far under as our worst on record.
    `partitioner` is given only for a graph under SPMD.
    """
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
    """Whether the compiler might fit a step that the estimate refuses, by recomputing values."""
    if judged.source != "estimate":
        return False
    needed = judged.needed_bytes or 0
    temporaries = (judged.split.temporaries or 0) if judged.split else 0
    # Only temporaries can be recomputed, so all the rest must fit as it is.
    return capacity < needed <= _MOST_RECOMPUTED * capacity and needed - temporaries < capacity
