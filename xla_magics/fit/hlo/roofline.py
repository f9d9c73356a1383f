"""Estimates a graph's time on one core, from its arithmetic and the bytes that it moves.

The times for arithmetic, for HBM and for the links between chips are added. That is a roofline
model's upper bound, which suits because no chip keeps up its published rates.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from xla_magics.base.targets import Target
from xla_magics.fit.hlo import merging, module, products
from xla_magics.fit.hlo.fusion import Fusion
from xla_magics.fit.hlo.layout import Layouts
from xla_magics.fit.hlo.merging import FlatGraph, GraphNode
from xla_magics.fit.hlo.operations import (
    FUSIBLE,
    FUSING,
    KNOWN,
    MATRIX_PRODUCTS,
    RANDOM,
    WITH_BODIES,
)

# A real step's time over ours, at the least and at the most: from docs/benchmarks.md.
RANGE = 0.8, 2.0

# How many times a collective's largest array goes round the ring of chips.
_ROUNDS = dict.fromkeys(["all-gather", "reduce-scatter", "all-to-all", "collective-permute"], 1)
_ROUNDS["all-reduce"] = 2
_READS_A_PART = {"slice", "dynamic-slice", "gather"}
_FUSIONS = FUSIBLE | FUSING
_NO_WORK = {"parameter", "opt-barrier"}
_UNCOUNTED = {
    **dict.fromkeys(RANDOM, "random numbers (dropout)"),
    **dict.fromkeys(["sort", "topk", "TopK"], "sorting"),
    "while": "the repeats of a loop in the graph",
}


class Cost(NamedTuple):
    """The time of one piece of a graph's work, and the number of the origin that it belongs to."""

    seconds: float
    origin: int | None
    is_collective: bool = False


class Roofline(NamedTuple):
    """A graph's estimated time, as the costs of its pieces."""

    costs: list[Cost]
    uncounted: set[str]  # in words, the work that we have no rate for

    @property
    def seconds(self) -> float:
        return sum(cost.seconds for cost in self.costs)


@dataclass(eq=False)
class _Pass:
    """Work that the chip does in one go. It streams once through each value that it reads."""

    root: GraphNode  # the first value that it writes
    depth: int  # the length of the longest chain of passes that it waits for
    reads: dict[GraphNode, float] = field(default_factory=dict)  # the share that it reads of each
    writes: list[GraphNode] = field(default_factory=list)


def roofline(proto: bytes, target: Target) -> Roofline:
    """Return the time that one core of the target takes to run an encoded HloModuleProto."""
    program = module.read(proto)
    return _roofline(program, program.entry, target)


def _roofline(program: module.Module, computation: int, target: Target) -> Roofline:
    """Return the time of one computation. A loop's body, and each branch, is counted once."""
    flat = merging.flatten(program, computation)
    fusion = Fusion(flat)
    layouts = Layouts(flat, fusion)
    rates = target.rates
    found = Roofline(costs=[], uncounted=set())
    for node in flat.nodes:
        if node.opcode in MATRIX_PRODUCTS:
            seconds = products.operations(node, rates.matrix_side) / rates.operations
            found.costs.append(Cost(seconds, node.instruction.origin))
        elif node.opcode in WITH_BODIES:
            for body in (_roofline(program, each, target) for each in node.instruction.called):
                found.costs.extend(body.costs)
                found.uncounted.update(body.uncounted)
        if node.opcode in _UNCOUNTED or node.opcode not in KNOWN:
            found.uncounted.add(_UNCOUNTED.get(node.opcode, f"`{node.opcode}`"))
    found.costs.extend(_traffic_cost(work, layouts, target) for work in _passes(flat, fusion))
    return found


def _traffic_cost(work: _Pass, layouts: Layouts, target: Target) -> Cost:
    """Return the time that a pass spends on moving bytes, in HBM and between chips."""
    read = sum(layouts.stored(node).size * share for node, share in work.reads.items())
    written = sum(layouts.stored(node).size for node in work.writes)
    rounds = _ROUNDS.get(work.root.opcode, 0)
    sent = rounds * max(read, written) * (1 - 1 / target.chips) / 2  # half goes each way
    rates = target.rates
    seconds = (read + written) / rates.hbm_bytes + sent / rates.link_bytes
    return Cost(seconds, work.root.instruction.origin, is_collective=rounds > 0)


def _passes(flat: FlatGraph, fusion: Fusion) -> list[_Pass]:
    """Group the stored values into the passes that write them.

    A value joins an earlier pass if that one pass writes all of its latest inputs, and XLA would
    fuse the two.
    """
    writers: dict[GraphNode, _Pass] = {}
    for node, reads in _shares_read(flat, fusion).items():
        depth = max((writers[each].depth for each in reads), default=0)
        latest = [each for each in reads if writers[each].depth == depth]
        waits_for_one = len({writers[each] for each in latest}) == 1
        if waits_for_one and all(_joins(node, each, writers[each], fusion) for each in latest):
            work = writers[latest[0]]
        elif node.opcode == "parameter":
            work = _Pass(node, depth)
        else:
            work = _Pass(node, depth + 1)
        writers[node] = work
        work.writes.append(node)
        for source, share in reads.items():
            if writers[source] is not work:
                work.reads[source] = max(share, work.reads.get(source, 0))
    return [each for each in dict.fromkeys(writers.values()) if each.root.opcode not in _NO_WORK]


def _joins(node: GraphNode, value: GraphNode, writer: _Pass, fusion: Fusion) -> bool:
    """Whether `node` can be computed in the pass that writes `value`, which it reads.

    This is XLA's multi-output fusion: a sum of a value, or more arithmetic on it, joins its writer.
    """
    if node.opcode == "part":
        return True
    if value.opcode == "reduce" or writer.root.opcode not in _FUSIONS:
        return False
    if node.opcode == "reduce":
        return value.array.elements == node.inputs[0].array.elements
    is_plain = node.opcode in FUSIBLE and node not in fusion.epilogues
    return is_plain and value.array.elements == node.array.elements


def _shares_read(flat: FlatGraph, fusion: Fusion) -> dict[GraphNode, dict[GraphNode, float]]:
    """Return, for each stored value, the share of each other stored value that goes into it."""
    stored = fusion.stored
    shares: dict[GraphNode, dict[GraphNode, float]] = {}
    for node in flat.nodes:
        own: dict[GraphNode, float] = defaultdict(float)
        for number, operand in enumerate(node.inputs):
            is_cut = node.opcode in _READS_A_PART and number == 0
            part = node.array.elements / max(operand.array.elements, 1) if is_cut else 1
            sources = {operand: 1.0} if operand in stored else shares[operand]
            for source, share in sources.items():
                own[source] = min(1, own[source] + share * part)
        shares[node] = own
    return {node: shares[node] for node in stored}
