"""Proposes orders in which a graph's work may run, since the order decides the peak of memory.

XLA's hlo_memory_scheduler.cc likewise tries a few orders, and keeps the best.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from xla_magics.fit.hlo.live_ranges import Buffer


@dataclass(eq=False, repr=False, slots=True)
class Stored:
    """A value that is stored in HBM, with the task that writes it."""

    buffer: Buffer  # of size 0 for an argument, and for a result that takes over one
    elements: int
    writer: "Task"
    is_result: bool

    @property
    def size(self) -> int:
        return self.buffer.size


@dataclass(eq=False, repr=False, slots=True)
class Task:
    """A unit of work to be ordered: a fusion, or an operation that runs alone."""

    reads: list[Stored]
    in_place: bool  # it may write over a value that it is the last to read
    scratch: int  # the bytes that its loop body or its branch needs while it runs
    writes: list[Stored] = field(default_factory=list)

    @property
    def predecessors(self) -> list["Task"]:
        """The tasks that write what this one reads."""
        return list(dict.fromkeys(value.writer for value in self.reads))


def orders(tasks: Sequence[Task]) -> list[list[Task]]:
    """Return two orders for the tasks, each of which must be given after its predecessors."""
    followers: dict[Task, list[Task]] = {task: [] for task in tasks}
    for task in tasks:
        for earlier in task.predecessors:
            followers[earlier].append(task)
    remaining: dict[Task, int] = {}  # the longest chain of tasks that waits for each
    for task in reversed(tasks):
        remaining[task] = 1 + max((remaining[each] for each in followers[task]), default=0)

    def frees_most(task: Task, gain: int) -> tuple[int, int]:
        """Rank a task as XLA's list scheduler does, by the bytes that it frees."""
        return gain, len(followers[task])

    def just_in_time(task: Task, gain: int) -> tuple[int, int]:
        """Rank a task like XLA's depth-first schedulers: it takes memory only once it must."""
        return gain >= 0, remaining[task]

    return [_schedule(followers, priority) for priority in (frees_most, just_in_time)]


def _schedule(
    followers: Mapping[Task, list[Task]], priority: Callable[[Task, int], tuple[int, int]]
) -> list[Task]:
    """Return the order that always runs, of the tasks that are ready, the highest in priority.

    `priority` gets a task and its gain: the bytes that it would free, less those that it writes.
    A gain only ever rises. So a task is simply queued again then, and its old entry is skipped.
    """
    readers: dict[Stored, list[Task]] = defaultdict(list)
    for task in followers:
        for value in task.reads:
            readers[value].append(task)
    reads_left = {value: len(tasks) for value, tasks in readers.items()}
    predecessors_left = {task: len(task.predecessors) for task in followers}
    gains = {task: -sum(value.size for value in task.writes) for task in followers}
    for value, tasks in readers.items():
        if len(tasks) == 1 and not value.is_result:  # a result is never freed
            gains[tasks[0]] += value.size

    ready: list[tuple[int, int, int, Task]] = []  # a heap; of equals, the latest comes first
    arrivals = itertools.count()
    order: dict[Task, None] = {}

    def queue_if_ready(task: Task) -> None:
        if not predecessors_left[task]:
            first, second = priority(task, gains[task])
            heapq.heappush(ready, (-first, -second, -next(arrivals), task))

    for task in followers:
        queue_if_ready(task)
    while ready:
        task = heapq.heappop(ready)[-1]
        if task in order:
            continue
        order[task] = None
        for value in task.reads:
            reads_left[value] -= 1
            if reads_left[value] == 1 and not value.is_result:
                last_reader = next(reader for reader in readers[value] if reader not in order)
                gains[last_reader] += value.size
                queue_if_ready(last_reader)
        for follower in followers[task]:
            predecessors_left[follower] -= 1
            queue_if_ready(follower)
    return list(order)
