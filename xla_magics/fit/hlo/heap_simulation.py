"""Finds when each buffer is alive under one order of the work, as XLA's heap simulator does."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from xla_magics.fit.hlo.live_ranges import LiveRange, totals
from xla_magics.fit.hlo.order import Stored, Task


class HeapSimulation(NamedTuple):
    """The live ranges of a program's buffers under one order, and the room that they need."""

    lives: list[LiveRange]  # in the order of their starts
    temporaries: int  # the most that is alive outside the results' own buffers


def simulate(order: Sequence[Task]) -> HeapSimulation:
    """Return what is alive, and when, if the tasks run in this order."""
    last_reads = {value: time for time, task in enumerate(order) for value in task.reads}
    successors = _successors(order, last_reads)

    lives: list[LiveRange] = []
    temporary_lives: list[LiveRange] = []
    # The values that lie in a result's buffer, which is set aside for the whole step anyway.
    in_results: set[Stored] = set()
    for time in reversed(range(len(order))):  # backwards, to meet each value's successor first
        task = order[time]
        for value in task.writes:
            if not value.size:
                continue
            if value.is_result:
                end = len(order)
            elif value in successors:
                end = last_reads[value] - 1  # from there on, its bytes count as the successor's
            else:
                end = last_reads.get(value, time)
            life = LiveRange(time, end, value.buffer)
            lives.append(life)
            if value.is_result or successors.get(value) in in_results:
                in_results.add(value)
            else:
                temporary_lives.append(life)
        if task.scratch:
            scratch = replace(task.writes[0].buffer, size=task.scratch, shape="")
            life = LiveRange(time, time, scratch)
            lives.append(life)
            temporary_lives.append(life)
    return HeapSimulation(lives[::-1], temporaries=max(totals(temporary_lives), default=0))


def _successors(order: Sequence[Task], last_reads: Mapping[Stored, int]) -> dict[Stored, Stored]:
    """Return, for each value that its last reader writes over, the value that takes its place."""
    successors: dict[Stored, Stored] = {}
    for time, task in enumerate(order):
        if task.in_place:
            dying = [
                value for value in task.reads if last_reads[value] == time and not value.is_result
            ]
            successors |= _take_over(dying, task.writes)
    return successors


def _take_over(dying: list[Stored], written: list[Stored]) -> dict[Stored, Stored]:
    """Pair operands that a task reads for the last time with the values that it writes over them.

    A value can replace an operand element by element, if that has as many elements and is no
    smaller.
    """
    free: dict[int, list[Stored]] = defaultdict(list)
    for value in sorted(dying, key=lambda each: each.size):
        free[value.elements].append(value)
    taken = {}
    for value in sorted(written, key=lambda each: -each.size):
        alike = free[value.elements]
        if alike and 0 < value.size <= alike[-1].size:
            taken[alike.pop()] = value
    return taken
