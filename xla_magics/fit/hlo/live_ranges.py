"""What a program's memory holds, and when: the records that our estimate and libtpu both give."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

_MOST_MOMENTS = 240


@dataclass(frozen=True)
class Memory:
    """One program's bytes on one core."""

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
    size: int
    shape: str
    layout: str | None
    instruction: str
    origin: int | None  # an index into the graph's `origins`


@dataclass(frozen=True)
class Moment:
    """A run of instructions that make buffers."""

    size: int  # the most that is alive during it, without the arguments
    origin: int | None  # of the largest buffer that it makes, among those that have one


@dataclass(frozen=True)
class LiveRange:
    start: int
    end: int  # the last instruction that it is alive for
    buffer: Buffer


@dataclass(frozen=True)
class Assignment:
    memory: Memory
    peak: tuple[Buffer, ...]  # the largest first, without the arguments
    course: tuple[Moment, ...]
    summary: str = ""  # in libtpu's words
    unknown: tuple[str, ...] = ()  # operations that an estimate had no rule for


def at_the_peak(lives: Sequence[LiveRange]) -> tuple[Buffer, ...]:
    sizes = totals(lives)
    peak = max(reversed(range(len(sizes))), key=sizes.__getitem__, default=0)
    alive = (life.buffer for life in lives if life.start <= peak <= life.end)
    return tuple(sorted(alive, key=lambda buffer: -buffer.size))


def course(lives: Sequence[LiveRange]) -> tuple[Moment, ...]:
    """`lives` are in the order of their starts."""
    sizes = totals(lives)
    count = min(len(lives), _MOST_MOMENTS)
    moments = []
    for number in range(count):
        run = lives[number * len(lives) // count : (number + 1) * len(lives) // count]
        named = (life.buffer for life in run if life.buffer.origin is not None)
        largest = max(named, key=lambda buffer: buffer.size, default=None)
        size = max(sizes[life.start] for life in run)
        moments.append(Moment(size, largest.origin if largest else None))
    return tuple(moments)


def totals(lives: Sequence[LiveRange]) -> list[int]:
    """The bytes that are alive at each instruction."""
    changes = [0] * max((life.end + 2 for life in lives), default=0)
    for life in lives:
        changes[life.start] += life.buffer.size
        changes[life.end + 1] -= life.buffer.size
    return list(itertools.accumulate(changes))
