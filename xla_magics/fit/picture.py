"""Where a step's memory goes: over the step, and at its peak by module and by line."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from xla_magics.base.figures import Source
from xla_magics.diagnose.shapes import Shape
from xla_magics.fit.hlo.live_ranges import Assignment, Buffer
from xla_magics.fit.trace_records import FORWARD, Graph, Origin

_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")  # the 3 of `encoder.layer.3.attention`


@dataclass(frozen=True)
class Share:
    """One module's or one line's part of what a step has made and still holds at its peak."""

    name: str  # empty for what belongs to no module, or to no line of the user's
    size_bytes: int
    padding_bytes: int = 0
    recomputed_bytes: int = 0  # by the compiler, or by gradient checkpointing


@dataclass(frozen=True)
class MemoryPoint:
    """The memory in use at one point of a step."""

    stage: str  # forward, backward or update
    used_bytes: int


@dataclass(frozen=True)
class MemoryPicture:
    """How a step's memory rises and falls, and what takes it at the peak.

    `held_bytes`, `reserved_bytes` and either list of shares add up to `needed_bytes`.
    """

    needed_bytes: int
    held_bytes: int  # all through the step: weights, optimizer state, inputs and other tensors
    course: tuple[MemoryPoint, ...]  # in the order of the work, which is not a clock
    by_module: tuple[Share, ...]
    by_line: tuple[Share, ...]
    source: Source = "estimate"

    @property
    def peak_bytes(self) -> int:
        return self.held_bytes + sum(share.size_bytes for share in self.by_module)

    @property
    def peak_index(self) -> int:
        """The place of the peak in `course`: the last, if it is reached more than once."""
        return max(reversed(range(len(self.course))), key=lambda n: self.course[n].used_bytes)

    @property
    def reserved_bytes(self) -> int:
        """What is idle at the peak: gaps between buffers, room for later results, the program."""
        return self.needed_bytes - self.peak_bytes

    def for_need(self, needed: int | None) -> "MemoryPicture | None":
        """Return this picture with another need, or None if its parts add up to more than that."""
        if not needed or needed < self.peak_bytes:
            return None
        return replace(self, needed_bytes=needed)


def make_picture(
    assignment: Assignment, graph: Graph, labels: Mapping[str, str], source: Source
) -> MemoryPicture | None:
    """Return the picture of a graph's buffers, or None if their live ranges are not known."""
    if not assignment.course:
        return None
    held = assignment.memory.arguments + graph.holdings.untouched
    points = []
    stage = FORWARD  # what the compiler added belongs to the stage before it
    for moment in assignment.course:
        if moment.origin is not None:
            stage = graph.origins[moment.origin].stage
        points.append(MemoryPoint(stage, held + moment.size))
    made = [(graph.origin(buffer.origin), buffer) for buffer in assignment.peak]

    def shares_by(name: Callable[[Origin], str]) -> tuple[Share, ...]:
        return add_up(_share(name(origin), origin, buffer) for origin, buffer in made)

    def line_name(origin: Origin) -> str:
        file = labels.get(origin.file) or os.path.basename(origin.file)
        return f"{file}, line {origin.line}" if file else ""

    picture = MemoryPicture(
        needed_bytes=0,
        held_bytes=held,
        course=tuple(points),
        by_module=shares_by(lambda origin: folded(origin.module)),
        by_line=shares_by(line_name),
        source=source,
    )
    return picture.for_need(assignment.memory.total + graph.holdings.untouched)


def folded(module: str) -> str:
    """Return a module's path with `*` for its numbers, so that a stack's layers share a name."""
    return _LAYER_NUMBER.sub("*", module)


def add_up(shares: Iterable[Share]) -> tuple[Share, ...]:
    """Add up the shares that have the same name, and return the totals, the largest first."""
    totals: dict[str, Share] = {}
    for share in shares:
        so_far = totals.get(share.name, Share(share.name, 0))
        totals[share.name] = Share(
            share.name,
            so_far.size_bytes + share.size_bytes,
            so_far.padding_bytes + share.padding_bytes,
            so_far.recomputed_bytes + share.recomputed_bytes,
        )
    return tuple(sorted(totals.values(), key=lambda share: -share.size_bytes))


def _share(name: str, origin: Origin, buffer: Buffer) -> Share:
    shape = Shape.parse(buffer.shape)
    padding = max(0, buffer.size - shape.size_bytes) if shape else 0
    is_recomputed = origin.is_recomputed or ".remat" in buffer.instruction
    recomputed = buffer.size if is_recomputed else 0
    return Share(name, buffer.size, padding_bytes=padding, recomputed_bytes=recomputed)
