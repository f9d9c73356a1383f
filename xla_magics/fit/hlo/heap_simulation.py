"""When each buffer is alive under one order, as in XLA's heap simulator."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from xla_magics.fit.hlo.live_ranges import LiveRange, totals
from xla_magics.fit.hlo.order import Stored, Task


class HeapSimulation(NamedTuple):
    lives: list[LiveRange]  # in the order of their starts
    temporaries: int  # the most that is alive outside the results' own buffers


def simulate(order: Sequence[Task]) -> HeapSimulation:
    ends = {value: time for time, task in enumerate(order) for value in task.reads}
    successors: dict[Stored, Stored] = {}
    for time, task in enumerate(order):
        if task.in_place:
            dying = [value for value in task.reads if ends[value] == time and not value.is_result]
            successors |= _take_over(dying, task.writes)

    lives: list[LiveRange] = []
    temporary: list[LiveRange] = []
    in_results: set[Stored] = set()  # their place is a result's, which is set aside all along
    for time in reversed(range(len(order))):
        task = order[time]
        for value in (each for each in task.writes if each.size):
            end = len(order) if value.is_result else ends.get(value, time) - (value in successors)
            lives.append(LiveRange(time, end, value.buffer))
            if value.is_result or successors.get(value) in in_results:
                in_results.add(value)
            else:
                temporary.append(lives[-1])
        if task.scratch:
            lives.append(
                LiveRange(time, time, replace(task.writes[0].buffer, size=task.scratch, shape=""))
            )
            temporary.append(lives[-1])
    return HeapSimulation(lives[::-1], max(totals(temporary), default=0))


def _take_over(dying: list[Stored], written: list[Stored]) -> dict[Stored, Stored]:
    """A result can replace, element by element, an operand that is no smaller."""
    free: dict[int, list[Stored]] = defaultdict(list)
    for value in sorted(dying, key=lambda each: each.size):
        free[value.elements].append(value)
    taken = {}
    for value in sorted(written, key=lambda each: -each.size):
        alike = free[value.elements]
        if alike and 0 < value.size <= alike[-1].size:
            taken[alike.pop()] = value
    return taken
