"""Records of what a program's memory holds and when, which our estimate and libtpu both give.

Time is counted in instructions, in the order in which they run.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

_MOST_MOMENTS = 240


@dataclass(frozen=True)
class Memory:
    """The bytes that one program needs on one core."""

    code: int  # only a finished compile knows it
    arguments: int
    outputs: int
    aliased: int  # outputs that take over a donated argument
    temporaries: int

    @property
    def total(self) -> int:
        return self.arguments + self.outputs - self.aliased + self.temporaries + self.code


@dataclass(frozen=True)
class Buffer:
    """The memory of one array that a program makes."""

    size: int  # in bytes, with padding
    shape: str  # as XLA prints it
    layout: str | None  # only the compiler gives one
    instruction: str  # that makes it: the compiler's name for that, or an estimate's opcode
    origin: int | None  # an index into the graph's `origins`


@dataclass(frozen=True)
class Moment:
    """One point in a chart of memory over the step. It covers some consecutive instructions."""

    size: int  # the most that is alive during it, without the arguments
    origin: int | None  # of the largest buffer that it makes, among those that have one


@dataclass(frozen=True)
class LiveRange:
    """A buffer, with the first and the last instruction during which it is alive."""

    start: int
    end: int
    buffer: Buffer


@dataclass(frozen=True)
class Assignment:
    """A program's memory: its totals, the buffers at its peak, and its course over the step.

    The name is XLA's, whose buffer assignment gives each array its place.
    """

    memory: Memory
    peak: tuple[Buffer, ...]  # the largest first, without the arguments
    course: tuple[Moment, ...]
    summary: str = ""  # in libtpu's words
    unknown: tuple[str, ...] = ()  # operations that an estimate had no rule for


def at_the_peak(lives: Sequence[LiveRange]) -> tuple[Buffer, ...]:
    """Return the buffers that are alive at the last moment of greatest use, the largest first."""
    sizes = totals(lives)
    peak = max(reversed(range(len(sizes))), key=sizes.__getitem__, default=0)
    alive = (life.buffer for life in lives if life.start <= peak <= life.end)
    return tuple(sorted(alive, key=lambda buffer: -buffer.size))


def course(lives: Sequence[LiveRange]) -> tuple[Moment, ...]:
    """Return the memory over the step, as a limited number of moments.

    `lives` must be in the order of their starts.
    """
    sizes = totals(lives)
    count = min(len(lives), _MOST_MOMENTS)
    moments = []
    for number in range(count):
        covered = lives[number * len(lives) // count : (number + 1) * len(lives) // count]
        named = (life.buffer for life in covered if life.buffer.origin is not None)
        largest = max(named, key=lambda buffer: buffer.size, default=None)
        size = max(sizes[life.start] for life in covered)
        moments.append(Moment(size, largest.origin if largest else None))
    return tuple(moments)


def totals(lives: Sequence[LiveRange]) -> list[int]:
    """Return the bytes that are alive at each instruction."""
    changes = [0] * max((life.end + 2 for life in lives), default=0)
    for life in lives:
        changes[life.start] += life.buffer.size
        changes[life.end + 1] -= life.buffer.size
    return list(itertools.accumulate(changes))
