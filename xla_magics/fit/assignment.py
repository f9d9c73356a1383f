"""Read libtpu's buffer assignment, which it dumps long before it has generated any code."""

import collections
import re
from dataclasses import dataclass
from pathlib import Path

from xla_magics.fit import lifetimes
from xla_magics.fit.lifetimes import Buffer, Moment

_SUMMARY_LINES = 26

_ALLOCATION = re.compile(r"^allocation \d+: size (\d+)(.*)\n((?: value: .*\n)*)", re.MULTILINE)


@dataclass(frozen=True)
class Memory:
    """The compiler's analysis of one program, in bytes on one core."""

    code: int  # only a finished compile knows it
    arguments: int
    outputs: int
    aliased: int  # outputs that take over a donated argument
    temporaries: int

    @property
    def total(self) -> int:
        return self.arguments + self.outputs - self.aliased + self.temporaries + self.code


@dataclass(frozen=True)
class Assignment:
    memory: Memory
    peak: tuple[Buffer, ...]  # the largest first, without the arguments
    course: tuple[Moment, ...]
    summary: str  # in libtpu's words


def is_dumped(folder: Path) -> bool:
    """This file is begun after those that we read are whole."""
    return any(folder.glob("*after_buffer_assignment.txt"))


def read(folder: Path) -> Assignment | None:
    """None if the files are missing, or are not as libtpu 0.0.17 and 0.0.21 write them."""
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
    """From XLA's dumps of the assignment, the optimized module and the memory usage report."""
    allocations = _ALLOCATION.findall(text)
    stated = re.search(r"^Total bytes used: (\d+)", text, re.MULTILINE)
    # If ours do not add up to libtpu's own total, the format has changed.
    counted = sum(int(size) for size, kind, _ in allocations if "thread-local" not in kind)
    everything = sum(int(size) for size, _, _ in allocations)
    if not stated or not counted <= int(stated[1]) <= everything:
        return None
    in_hbm = [each for each in allocations if not re.search("color|thread-local", each[1])]
    made = (lines for _, kind, lines in in_hbm if ", parameter " not in kind)
    lives = lifetimes.read_lives(made, text.partition("BufferLiveRange")[2], module)
    return Assignment(
        _add_up(in_hbm),
        lifetimes.at_the_peak(lives),
        lifetimes.course(lives),
        "\n".join(line[:200] for line in summary.splitlines()[:_SUMMARY_LINES]),
    )


def _add_up(allocations: list[tuple[str, str, str]]) -> Memory:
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
