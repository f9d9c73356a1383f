"""The graphs that a trace has recorded, and those of them that are worth sizing."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from xla_magics.base.frames import is_users_file
from xla_magics.fit.hlo import traced_module
from xla_magics.fit.trace_records import Graph
from xla_magics.training.events import Shapes
from xla_magics.xla.graph_records import Holdings

# An opening step gives way to a later one only if it is no more than this many times as large.
_RESIDENT_SLACK = 1.05
_GRAPH_SLACK = 1.5


@dataclass(eq=False)
class TracedStep:
    """One distinct graph that a trace recorded, with what the device held when it ran."""

    traced: bytes  # the HloModuleProto, as torch_xla gave it
    donors: list[int]  # the numbers of the arguments whose buffers a result may take over
    holdings: Holdings
    resident_bytes: int  # its arguments, and all else that is on the device as it starts
    input_shapes: Shapes
    reads_data: bool  # a graph that only builds or converts the model does not
    phase: str
    backward_passes: int
    work: frozenset[object]  # the lines that called backward(), and the optimizers that stepped
    is_opening: bool  # its phase's state, such as the optimizer's, did not exist yet
    precision: str
    idle_bytes: int = 0  # what it left untouched, the last time that it ran
    adds_weights: bool = (
        False  # the last time, the weights had changed in size since the step before
    )
    result_shardings: tuple[str, ...] | None = None  # once the partitioner has been asked

    @functools.cached_property
    def prepared(self) -> Graph:
        """The graph in the form that is sized, which is made only once."""
        return traced_module.prepare(self.traced, self.donors, is_users_file)

    @property
    def graph(self) -> Graph:
        """The record of this step that is sent to the kernel."""
        return replace(
            self.prepared, holdings=self.holdings, phase=self.phase, input_shapes=self.input_shapes
        )

    def pile_up(self, size: int) -> None:
        """Add the bytes that a loop's skipped passes would have left on the device."""
        if self.idle_bytes + size > self.holdings.untouched:
            self.holdings = replace(self.holdings, untouched=self.idle_bytes + size, piled_up=size)

    def gives_way_to(self, later: "TracedStep") -> bool:
        """Whether this is an opening step that a later, steady one makes needless to judge.

        A first step lacks the optimizer's state, and a first micro-batch lacks the gradients.
        """
        return (
            self.is_opening
            and (self.phase, self.work) == (later.phase, later.work)
            and total_elements(self.input_shapes) <= total_elements(later.input_shapes)
            and self.resident_bytes <= _RESIDENT_SLACK * later.resident_bytes
            and len(self.traced) <= _GRAPH_SLACK * len(later.traced)
        )


def worth_judging(recorded: Iterable[TracedStep]) -> list[TracedStep]:
    """Return the steps that may need most memory, in the order in which they were recorded."""
    steps = list(recorded)
    kept = [
        step
        for index, step in enumerate(steps)
        if not any(step.gives_way_to(later) for later in steps[index + 1 :])
    ]
    # Where the same operations ran on several shapes, the largest and the longest stand for all.
    alike: dict[object, list[TracedStep]] = {}
    for step in kept:
        alike.setdefault((step.phase, step.work, step.prepared.operators), []).append(step)
    chosen = set()
    for group in alike.values():
        largest = max(group, key=lambda step: step.prepared.unfused_bytes + step.holdings.untouched)
        # The largest comes first, so that it wins a tie.
        longest = max([largest, *group], key=lambda step: largest_sample(step.input_shapes))
        chosen |= {largest, longest}
    return [step for step in kept if step in chosen]


def largest_sample(shapes: Shapes) -> int:
    """Return the most elements that one row of any of these shapes has."""
    return max((math.prod(shape[1:]) for shape in shapes), default=0)


def total_elements(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))
