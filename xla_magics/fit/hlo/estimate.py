"""A step's memory on a TPU, estimated from its graph alone.

Each module states one thing that the compiler does: merge, fuse, lay out, order, keep alive.
"""

from collections import Counter

from xla_magics.fit.hlo import (
    heap_simulation,
    layout,
    live_ranges,
    merging,
    module,
    operations,
    order,
)
from xla_magics.fit.hlo.fusion import Fusion
from xla_magics.fit.hlo.live_ranges import Assignment, Buffer, Memory
from xla_magics.fit.hlo.merging import GraphNode
from xla_magics.fit.hlo.order import Stored, Task

# From the tables of docs/benchmarks.md.
WORST_UNDERESTIMATE = 0.085  # of the true need
WORST_SHARDED_RATIO = 2.1  # of the true temporaries to ours, under SPMD


def estimate(proto: bytes) -> Assignment:
    """`proto` is an HloModuleProto for one core."""
    program = module.read(proto)
    return _estimate(program, program.entry)


def _estimate(program: module.Module, computation: int) -> Assignment:
    flat = merging.flatten(program, computation)
    fusion, results = Fusion(flat), set(flat.results)
    aliased = _aliased(flat, program.donors if computation == program.entry else None)
    layouts = layout.Layouts(flat, fusion)
    unknown = {node.opcode for node in flat.nodes} - operations.KNOWN

    values: dict[GraphNode, Stored] = {}
    tasks: list[Task] = []
    for node, sources in fusion.stored.items():
        if node.opcode == "part":
            task = values[node.inputs[0]].writer
        else:
            called = node.instruction.called if node.opcode in operations.WITH_BODIES else ()
            bodies = [_estimate(program, each) for each in called]
            unknown.update(*(body.unknown for body in bodies))
            scratch = max((body.memory.temporaries for body in bodies), default=0)
            is_loop_fusion = node.opcode in operations.FUSIBLE and node not in fusion.epilogues
            in_place = is_loop_fusion or node.opcode in operations.IN_PLACE
            tasks.append(task := Task([values[each] for each in sources], in_place, scratch))
        array, size = layouts.stored(node)
        if node.opcode == "parameter" or node in aliased:
            size = 0
        buffer = Buffer(size, str(array), None, node.opcode, node.instruction.origin)
        values[node] = Stored(buffer, array.elements, task, node in results)
        task.writes.append(values[node])

    best = min(
        map(heap_simulation.simulate, order.orders(tasks)), key=lambda each: each.temporaries
    )
    arguments, outputs, taken = (
        sum(layout.padded_bytes(node.array) for node in nodes)
        for nodes in (flat.parameters, results, aliased)
    )
    return Assignment(
        Memory(0, arguments, outputs, taken, best.temporaries),
        live_ranges.at_the_peak(best.lives),
        live_ranges.course(best.lives),
        unknown=tuple(sorted(unknown)),
    )


def _aliased(flat: merging.FlatGraph, donors: frozenset[int] | None) -> set[GraphNode]:
    """The results that take over a donated argument of their size. A loop's body donates all."""
    given = (
        each for each in flat.parameters if donors is None or each.instruction.number in donors
    )
    free = Counter(layout.padded_bytes(node.array) for node in given)
    aliased = set()
    for node in flat.results:
        if free[size := layout.padded_bytes(node.array)]:
            free[size] -= 1
            aliased.add(node)
    return aliased
