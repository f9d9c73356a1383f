"""Reads libtpu's buffer assignment, which it dumps long before it has generated any code.

An assignment lists allocations, which are blocks of memory, and the values that lie in each.
"""

import collections
import re
from collections.abc import Iterable
from pathlib import Path

from xla_magics.fit.hlo.live_ranges import (
    Assignment,
    Buffer,
    LiveRange,
    Memory,
    at_the_peak,
    course,
)

_SUMMARY_LINES = 26

# An allocation's size, the words that say what kind it is, and the lines of its values.
_ALLOCATION = re.compile(r"^allocation \d+: size (\d+)(.*)\n((?: value: .*\n)*)", re.MULTILINE)
# A value's instruction, its index in a tuple, and its size, offset, shape and layout.
_VALUE = re.compile(
    r"<\d+ ([\w.-]+)(\{[\d,]*\})?[^>]*> \(size=(\d+),offset=(\d+)\): (\w+\[[\d,]*\])(\{.*\})?"
)
_LIVE_RANGE = re.compile(r"^ +([\w.-]+\{[\d,]*\}):(\d+)-(\d+)$", re.MULTILINE)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%([\w.-]+) = (.*)", re.MULTILINE)
_ORIGIN = re.compile(r'op_name="origin(\d+)')
_OPERAND = re.compile(r"%([\w.-]+)")


def is_dumped(folder: Path) -> bool:
    """Whether the files that `read` needs are complete, as a later file's existence shows."""
    return any(folder.glob("*after_buffer_assignment.txt"))


def read(folder: Path) -> Assignment | None:
    """Return the assignment that was dumped in a folder.

    It is None if the files are missing, or are not as libtpu 0.0.17 and 0.0.21 write them.
    """
    paths = sorted(folder.glob("*after_optimizations-buffer-assignment.txt"))
    if not (paths and is_dumped(folder)):
        return None
    stem = str(paths[0]).removesuffix("-buffer-assignment.txt")
    try:
        text = paths[0].read_text(errors="replace")
        module = Path(f"{stem}.txt").read_text(errors="replace")
        summary = Path(f"{stem}-memory-usage-report.txt").read_text(errors="replace")
    except OSError:
        return None
    return parse(text, module, summary)


def parse(text: str, module: str, summary: str) -> Assignment | None:
    """Return the assignment in XLA's dumps, or None if their format is not the one that we know.

    The arguments are the dumps of the assignment, the optimized module and the memory usage report.
    """
    allocations = _ALLOCATION.findall(text)
    stated_total = re.search(r"^Total bytes used: (\d+)", text, re.MULTILINE)
    # If the sizes that we read do not add up to libtpu's own total, the format has changed.
    without_thread_local = sum(
        int(size) for size, kind, _ in allocations if "thread-local" not in kind
    )
    everything = sum(int(size) for size, _, _ in allocations)
    if not stated_total or not without_thread_local <= int(stated_total[1]) <= everything:
        return None
    in_hbm = [each for each in allocations if not re.search("color|thread-local", each[1])]
    made = (lines for _, kind, lines in in_hbm if ", parameter " not in kind)
    lives = _live_ranges(made, text.partition("BufferLiveRange")[2], module)
    return Assignment(
        _add_up(in_hbm),
        # libtpu's own list for the peak counts on-chip memory, and can miss the largest buffers.
        at_the_peak(lives),
        course(lives),
        "\n".join(line[:200] for line in summary.splitlines()[:_SUMMARY_LINES]),
    )


def _add_up(allocations: list[tuple[str, str, str]]) -> Memory:
    """Return the totals of the allocations, by whether each is an argument, an output or both."""
    # Each key says whether an allocation is an argument, and whether it is an output.
    sizes: collections.Counter[tuple[bool, bool]] = collections.Counter()
    for size, kind, _ in allocations:
        sizes[", parameter " in kind, "maybe-live-out" in kind] += int(size)
    aliased = sizes[True, True]
    return Memory(
        code=0,
        arguments=sizes[True, False] + aliased,
        outputs=sizes[False, True] + aliased,
        aliased=aliased,
        temporaries=sizes[False, False],
    )


def _live_ranges(allocations: Iterable[str], listing: str, module: str) -> list[LiveRange]:
    """Return the live range of each value, in the order of their starts.

    Each of `allocations` is the lines of one allocation's values. `listing` is the dump's table of
    live ranges.
    """
    ranges = {name: (int(start), int(end)) for name, start, end in _LIVE_RANGE.findall(listing)}
    origins = _origins(module)
    values = sorted(
        (ranges[key], (number, offset), name, int(size), shape, layout)
        for number, lines in enumerate(allocations)
        for name, index, size, offset, shape, layout in _VALUE.findall(lines)
        if (key := name + (index or "{}")) in ranges
    )
    lives = []
    free_from: dict[tuple[int, str], int] = {}  # by allocation and offset
    for (start, end), place, name, size, shape, layout in values:
        start = max(start, free_from.get(place, 0))  # a result may take over its operand's place
        if start <= end:
            free_from[place] = end + 1
            buffer = Buffer(size, shape, layout or None, name, origins.get(name))
            lives.append(LiveRange(start, end, buffer))
    return sorted(lives, key=lambda life: life.start)


def _origins(module: str) -> dict[str, int]:
    """Return the number of each instruction's origin, by the instruction's name.

    One that the compiler added, such as a copy in another layout, takes the origin of its operand.
    """
    origins: dict[str, int] = {}
    for name, rest in _INSTRUCTION.findall(module):
        if own := _ORIGIN.search(rest):
            origins[name] = int(own[1])
        elif known := [origins[each] for each in _OPERAND.findall(rest) if each in origins]:
            origins[name] = max(known)  # numbers follow the graph, so this is the latest
    return origins
