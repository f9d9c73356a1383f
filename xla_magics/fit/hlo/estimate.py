"""Estimates a step's memory on a TPU from its graph alone.

It follows the compiler, with a module for each thing that the compiler does:

- `merging` simplifies the graph.
- `fusion` decides which values are stored.
- `layout` gives their sizes, with padding.
- `order` proposes orders for the work.
- `heap_simulation` finds what is alive at each moment of an order.
"""

from collections import Counter
from collections.abc import Iterable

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

# The estimate's largest errors on recorded steps, from the tables of docs/benchmarks.md.
WORST_UNDERESTIMATE = 0.085  # of the true need
WORST_SHARDED_RATIO = 2.1  # of the true temporaries to ours, under SPMD


def estimate(proto: bytes) -> Assignment:
    """Return the memory that one core needs to run an encoded HloModuleProto."""
    program = module.read(proto)
    return _estimate(program, program.entry)


def _estimate(program: module.Module, computation: int) -> Assignment:
    """Return the memory of one computation: the main one, a loop's body or a branch."""
    flat = merging.flatten(program, computation)
    aliased = _aliased(flat, program.donors if computation == program.entry else None)
    tasks, unknown_in_bodies = _make_tasks(program, flat, aliased)
    unknown = {node.opcode for node in flat.nodes} - operations.KNOWN

    simulations = (heap_simulation.simulate(each) for each in order.orders(tasks))
    best = min(simulations, key=lambda simulation: simulation.temporaries)
    memory = Memory(
        code=0,
        arguments=_total_bytes(flat.parameters),
        outputs=_total_bytes(flat.results),
        aliased=_total_bytes(aliased),
        temporaries=best.temporaries,
    )
    return Assignment(
        memory,
        peak=live_ranges.at_the_peak(best.lives),
        course=live_ranges.course(best.lives),
        unknown=tuple(sorted(unknown | unknown_in_bodies)),
    )


def _make_tasks(
    program: module.Module, flat: merging.FlatGraph, aliased: set[GraphNode]
) -> tuple[list[Task], set[str]]:
    """Return the tasks that write a graph's stored values, each after those that it reads from.

    Also return the opcodes in its loops and branches that the estimate has no rule for.
    """
    fusion = Fusion(flat)
    layouts = layout.Layouts(flat, fusion)
    results = set(flat.results)
    values: dict[GraphNode, Stored] = {}
    tasks: list[Task] = []
    unknown: set[str] = set()
    for node, sources in fusion.stored.items():
        if node.opcode == "part":  # written by the operation that it is a result of
            task = values[node.inputs[0]].writer
        else:
            scratch = 0
            if node.opcode in operations.WITH_BODIES:
                for called in node.instruction.called:
                    body = _estimate(program, called)
                    scratch = max(scratch, body.memory.temporaries)
                    unknown.update(body.unknown)
            is_loop_fusion = node.opcode in operations.FUSIBLE and node not in fusion.epilogues
            in_place = is_loop_fusion or node.opcode in operations.IN_PLACE
            task = Task([values[source] for source in sources], in_place, scratch)
            tasks.append(task)
        array, size = layouts.stored(node)
        if node.opcode == "parameter" or node in aliased:
            size = 0  # it is counted among the arguments
        buffer = Buffer(
            size,
            shape=str(array),
            layout=None,
            instruction=node.opcode,
            origin=node.instruction.origin,
        )
        values[node] = Stored(buffer, array.elements, writer=task, is_result=node in results)
        task.writes.append(values[node])
    return tasks, unknown


def _total_bytes(nodes: Iterable[GraphNode]) -> int:
    return sum(layout.padded_bytes(node.array) for node in nodes)


def _aliased(flat: merging.FlatGraph, donors: frozenset[int] | None) -> set[GraphNode]:
    """Return the results that take over the buffer of a donated argument of their size.

    `donors` is None for a loop's body or a branch, which donates all its arguments.
    """
    donated = (
        each for each in flat.parameters if donors is None or each.instruction.number in donors
    )
    free = Counter(layout.padded_bytes(node.array) for node in donated)
    aliased = set()
    for node in flat.results:
        size = layout.padded_bytes(node.array)
        if free[size]:
            free[size] -= 1
            aliased.add(node)
    return aliased
