"""A graph's time on one core: its arithmetic, its bytes in HBM and its bytes between chips.

They are added, which is a roofline's upper bound, since no chip keeps up its published rates.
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
_READ_A_PART = {"slice", "dynamic-slice", "gather"}
_FUSIONS = FUSIBLE | FUSING
_NO_WORK = {"parameter", "opt-barrier"}
_UNCOUNTED = {
    **dict.fromkeys(RANDOM, "random numbers (dropout)"),
    **dict.fromkeys(["sort", "topk", "TopK"], "sorting"),
    "while": "the repeats of a loop in the graph",
}


class Cost(NamedTuple):
    seconds: float
    origin: int | None
    is_collective: bool = False


class Roofline(NamedTuple):
    costs: list[Cost]
    uncounted: set[str]  # in words, the work that we have no rate for

    @property
    def seconds(self) -> float:
        return sum(cost.seconds for cost in self.costs)


@dataclass(eq=False)
class _Kernel:
    """What runs in one go. It streams through each value that it reads, once."""

    root: GraphNode
    depth: int  # of the longest chain of kernels that it waits for
    reads: dict[GraphNode, float] = field(default_factory=dict)  # the share of each
    writes: list[GraphNode] = field(default_factory=list)


def roofline(proto: bytes, target: Target) -> Roofline:
    """`proto` is an HloModuleProto for one core."""
    program = module.read(proto)
    return _roofline(program, program.entry, target)


def _roofline(program: module.Module, computation: int, target: Target) -> Roofline:
    flat = merging.flatten(program, computation)
    fusion, rates = Fusion(flat), target.rates
    layouts, found = Layouts(flat, fusion), Roofline([], set())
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
    for kernel in _kernels(flat, fusion):
        read = sum(layouts.stored(each)[1] * share for each, share in kernel.reads.items())
        written = sum(layouts.stored(each)[1] for each in kernel.writes)
        rounds = _ROUNDS.get(kernel.root.opcode, 0)
        sent = rounds * max(read, written) * (1 - 1 / target.chips) / 2  # half goes each way
        seconds = (read + written) / rates.hbm_bytes + sent / rates.link_bytes
        found.costs.append(Cost(seconds, kernel.root.instruction.origin, rounds > 0))
    return found


def _kernels(flat: FlatGraph, fusion: Fusion) -> list[_Kernel]:
    writers: dict[GraphNode, _Kernel] = {}
    for node, reads in _reads(flat, fusion).items():
        depth = max((writers[each].depth for each in reads), default=0)
        latest = [each for each in reads if writers[each].depth == depth]
        if len({writers[each] for each in latest}) == 1 and all(
            _joins(node, each, writers[each], fusion) for each in latest
        ):
            kernel = writers[node] = writers[latest[0]]
        else:
            kernel = writers[node] = _Kernel(node, depth + (node.opcode != "parameter"))
        kernel.writes.append(node)
        for source, share in reads.items():
            if writers[source] is not kernel:
                kernel.reads[source] = max(share, kernel.reads.get(source, 0))
    return [each for each in dict.fromkeys(writers.values()) if each.root.opcode not in _NO_WORK]


def _joins(node: GraphNode, value: GraphNode, writer: _Kernel, fusion: Fusion) -> bool:
    """XLA's multi-output fusion: a sum of a value, or more arithmetic on it, joins its writer."""
    if node.opcode == "part":
        return True
    if value.opcode == "reduce" or writer.root.opcode not in _FUSIONS:
        return False
    if node.opcode == "reduce":
        return value.array.elements == node.inputs[0].array.elements
    is_plain = node.opcode in FUSIBLE and node not in fusion.epilogues
    return is_plain and value.array.elements == node.array.elements


def _reads(flat: FlatGraph, fusion: Fusion) -> dict[GraphNode, dict[GraphNode, float]]:
    """For each stored value, the share of each other one that goes into it."""
    stored, shares = fusion.stored, dict[GraphNode, dict[GraphNode, float]]()
    for node in flat.nodes:
        own = shares[node] = defaultdict(float)
        for number, each in enumerate(node.inputs):
            is_cut = node.opcode in _READ_A_PART and number == 0
            part = node.array.elements / max(each.array.elements, 1) if is_cut else 1
            for source, share in ({each: 1.0} if each in stored else shares[each]).items():
                own[source] = min(1, own[source] + share * part)
    return {node: shares[node] for node in stored}
