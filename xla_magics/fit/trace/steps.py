"""The graphs that a trace has recorded, and those of them that are worth compiling."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from xla_magics.base.frames import is_users_file
from xla_magics.fit.hlo import traced_module
from xla_magics.fit.trace_records import Graph
from xla_magics.training.events import Shapes
from xla_magics.xla.graph_records import Holdings


@dataclass(eq=False)
class TracedStep:
    traced: bytes
    donors: list[int]
    holdings: Holdings
    resident_bytes: int  # its arguments, and all else that is on the device as it starts
    input_shapes: Shapes
    reads_data: bool  # a graph that only builds or converts the model does not
    phase: str
    backward_passes: int
    work: frozenset[object]  # the lines that called backward(), and the optimizers that stepped
    is_opening: bool  # its phase's state, such as the optimizer's, did not exist yet
    precision: str
    idle_bytes: int = 0  # what it left untouched, the last time
    adds_weights: bool = False  # also the last time
    result_shardings: tuple[str, ...] | None = None  # once the partitioner has been asked

    @functools.cached_property
    def prepared(self) -> Graph:
        return traced_module.prepare(self.traced, self.donors, is_users_file)

    @property
    def graph(self) -> Graph:
        return replace(
            self.prepared, holdings=self.holdings, phase=self.phase, input_shapes=self.input_shapes
        )

    def pile_up(self, size: int) -> None:
        if self.idle_bytes + size > self.holdings.untouched:
            self.holdings = replace(self.holdings, untouched=self.idle_bytes + size, piled_up=size)

    def gives_way_to(self, later: "TracedStep") -> bool:
        """A first step lacks the optimizer's state, and a first micro-batch the gradients."""
        return (
            self.is_opening
            and (self.phase, self.work) == (later.phase, later.work)
            and _elements(self.input_shapes) <= _elements(later.input_shapes)
            and self.resident_bytes <= 1.05 * later.resident_bytes
            and len(self.traced) <= 1.5 * len(later.traced)
        )


def worth_judging(recorded: Iterable[TracedStep]) -> list[TracedStep]:
    steps = list(recorded)
    kept = [s for n, s in enumerate(steps) if not any(map(s.gives_way_to, steps[n + 1 :]))]
    # Where the same operations ran on several shapes, the largest and the longest stand for all.
    alike: dict[object, list[TracedStep]] = {}
    for step in kept:
        alike.setdefault((step.phase, step.work, step.prepared.operators), []).append(step)
    chosen = set()
    for group in alike.values():
        largest = max(group, key=lambda s: s.prepared.unfused_bytes + s.holdings.untouched)
        chosen |= {largest, max([largest, *group], key=lambda s: longest_side(s.input_shapes))}
    return [step for step in kept if step in chosen]


def longest_side(shapes: Shapes) -> int:
    """The elements of the largest sample."""
    return max((math.prod(shape[1:]) for shape in shapes), default=0)


def _elements(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))
