"""When each of a program's buffers is alive, from the live ranges in XLA's buffer assignment."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_MOST_MOMENTS = 240

_VALUE = re.compile(
    r"<\d+ ([\w.-]+)(\{[\d,]*\})?[^>]*> \(size=(\d+),offset=(\d+)\): (\w+\[[\d,]*\])(\{.*\})?"
)
_LIVE_RANGE = re.compile(r"^ +([\w.-]+\{[\d,]*\}):(\d+)-(\d+)$", re.MULTILINE)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%([\w.-]+) = (.*)", re.MULTILINE)
_ORIGIN = re.compile(r'op_name="origin(\d+)')
_OPERAND = re.compile(r"%([\w.-]+)")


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
class Life:
    start: int
    end: int  # the last instruction that it is alive for
    buffer: Buffer


def read_lives(allocations: Iterable[str], listing: str, module: str) -> list[Life]:
    """In the order of their starts. Each of `allocations` is its lines of values."""
    ranges = {name: (int(start), int(end)) for name, start, end in _LIVE_RANGE.findall(listing)}
    origins = _origins(module)
    values = sorted(
        (ranges[key], (number, offset), name, int(size), shape, layout)
        for number, lines in enumerate(allocations)
        for name, index, size, offset, shape, layout in _VALUE.findall(lines)
        if (key := name + (index or "{}")) in ranges
    )
    lives, free_from = [], dict[tuple[int, str], int]()
    for (start, end), place, name, size, shape, layout in values:
        start = max(start, free_from.get(place, 0))  # a result may take over its operand's place
        if start <= end:
            free_from[place] = end + 1
            buffer = Buffer(size, shape, layout or None, name, origins.get(name))
            lives.append(Life(start, end, buffer))
    return sorted(lives, key=lambda life: life.start)


def at_the_peak(lives: Sequence[Life]) -> tuple[Buffer, ...]:
    """libtpu lists a peak of its own, but that counts on-chip memory, and can miss the largest."""
    totals = _totals(lives)
    peak = max(reversed(range(len(totals))), key=totals.__getitem__, default=0)
    alive = (life.buffer for life in lives if life.start <= peak <= life.end)
    return tuple(sorted(alive, key=lambda buffer: -buffer.size))


def course(lives: Sequence[Life]) -> tuple[Moment, ...]:
    totals = _totals(lives)
    count = min(len(lives), _MOST_MOMENTS)
    moments = []
    for number in range(count):
        run = lives[number * len(lives) // count : (number + 1) * len(lives) // count]
        named = (life.buffer for life in run if life.buffer.origin is not None)
        largest = max(named, key=lambda buffer: buffer.size, default=None)
        size = max(totals[life.start] for life in run)
        moments.append(Moment(size, largest.origin if largest else None))
    return tuple(moments)


def _origins(module: str) -> dict[str, int]:
    """What the compiler added, such as a copy in another layout, belongs with its operand."""
    origins: dict[str, int] = {}
    for name, rest in _INSTRUCTION.findall(module):
        if own := _ORIGIN.search(rest):
            origins[name] = int(own[1])
        elif known := [origins[each] for each in _OPERAND.findall(rest) if each in origins]:
            origins[name] = max(known)  # numbers follow the graph, so this is the latest
    return origins


def _totals(lives: Sequence[Life]) -> list[int]:
    """The bytes that are alive at each instruction."""
    changes = [0] * max((life.end + 2 for life in lives), default=0)
    for life in lives:
        changes[life.start] += life.buffer.size
        changes[life.end + 1] -= life.buffer.size
    return list(itertools.accumulate(changes))
