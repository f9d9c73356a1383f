"""In which order the work runs. XLA's hlo_memory_scheduler.cc tries a few, and keeps the best."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from xla_magics.fit.hlo.live_ranges import Buffer


@dataclass(eq=False, repr=False, slots=True)
class Stored:
    """A value in HBM."""

    buffer: Buffer  # of size 0 for an argument, and for a result that takes over one
    elements: int
    writer: "Task"
    is_result: bool

    @property
    def size(self) -> int:
        return self.buffer.size


@dataclass(eq=False, repr=False, slots=True)
class Task:
    """A fusion, or an operation that runs alone."""

    reads: list[Stored]
    in_place: bool  # it may write over a value that it is the last to read
    scratch: int  # what its loop body or its branch needs while it runs
    writes: list[Stored] = field(default_factory=list)

    @property
    def after(self) -> list["Task"]:
        return list(dict.fromkeys(value.writer for value in self.reads))


def orders(tasks: Sequence[Task]) -> list[list[Task]]:
    """`tasks` has each one after those that it reads from."""
    followers: dict[Task, list[Task]] = {task: [] for task in tasks}
    for task in tasks:
        for earlier in task.after:
            followers[earlier].append(task)
    remaining: dict[Task, int] = {}  # the longest chain of tasks that waits for each
    for task in reversed(tasks):
        remaining[task] = 1 + max((remaining[each] for each in followers[task]), default=0)

    def frees_most(task: Task, gain: int) -> tuple[int, int]:
        """XLA's list scheduler."""
        return gain, len(followers[task])

    def just_in_time(task: Task, gain: int) -> tuple[int, int]:
        """As its depth-first schedulers, nothing takes memory before the step waits for it."""
        return gain >= 0, remaining[task]

    return [_schedule(followers, priority) for priority in (frees_most, just_in_time)]


def _schedule(
    followers: Mapping[Task, list[Task]], priority: Callable[[Task, int], tuple[int, int]]
) -> list[Task]:
    """A task's gain is what it would free, less what it writes. It only ever rises."""
    readers: dict[Stored, list[Task]] = defaultdict(list)
    for task in followers:
        for value in task.reads:
            readers[value].append(task)
    unread = {value: len(each) + value.is_result for value, each in readers.items()}
    waits = {task: len(task.after) for task in followers}
    gains = {task: -sum(value.size for value in task.writes) for task in followers}
    for value, count in unread.items():
        gains[readers[value][0]] += value.size * (count == 1)
    ready: list[tuple[int, int, int, Task]] = []
    turns, order = itertools.count(), dict[Task, None]()

    def offer(task: Task) -> None:
        if not waits[task]:
            first, second = priority(task, gains[task])
            heapq.heappush(ready, (-first, -second, -next(turns), task))

    for task in followers:
        offer(task)
    while ready:
        if (task := heapq.heappop(ready)[-1]) in order:
            continue
        order[task] = None
        for value in task.reads:
            unread[value] -= 1
            if unread[value] == 1 and not value.is_result:
                last = next(each for each in readers[value] if each not in order)
                gains[last] += value.size
                offer(last)
        for follower in followers[task]:
            waits[follower] -= 1
            offer(follower)
    return list(order)
