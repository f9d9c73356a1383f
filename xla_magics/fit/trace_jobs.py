"""What the kernel asks of the scratch process."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from xla_magics.base.flags import RunFlags
from xla_magics.sharing.kernel.snapshot import Snapshot
from xla_magics.source.cell import Cell
from xla_magics.source.named_variable import Variable

# A change to the code that saves memory: drop the gradients before the sync, or checkpoint blocks.
Remedy = Literal["gradients", "checkpointing"]
# What a timed trace counts as a step: an optimizer's update, or a model's call.
Tick = Literal["update", "call"]
# The most batches that a trace accumulates. A first, a middle and a last batch make all the graphs
# that any longer group would.
LONGEST_GROUP = 3


@dataclass(frozen=True)
class TraceSubject:
    """The cell to trace, with all that it needs to run. It is the same for every setting."""

    snapshot: Snapshot  # the notebook's objects that the cell reads
    cell: Cell
    earlier_cells: tuple[Cell, ...]  # traced first, to make the names that only the cores hold
    from_cores: dict[str, bytes]  # plain values that the cores assigned, pickled
    cores: int  # the target's, unless the flags ask for fewer
    flags: RunFlags
    batch: Variable | None
    variables: tuple[Variable, ...]  # all that some setting changes, the batch included

    @property
    def labels(self) -> dict[str, str]:
        """What a result calls each of the notebook's files, by file name."""
        labels = {source.filename: source.label for source in self.snapshot.sources}
        labels |= {cell.filename: "earlier %%tpu_step cell" for cell in self.earlier_cells}
        return labels | {self.cell.filename: "cell"}


@dataclass(frozen=True)
class TraceSetting:
    """How one trace differs from the cell as written."""

    values: tuple[tuple[Variable, Any], ...] = ()
    autocast: bool = False  # as with --bf16
    explores: bool = True  # reads each loader ahead, and runs passes from all over each loop
    accumulate: int | None = None  # in place of the `--accumulate` flag
    remedy: Remedy | None = None
    timed_by: Tick | None = None  # set for the trace that `--time` makes


@dataclass(frozen=True)
class ShardingQuestion:
    """A question from a trace under SPMD to the kernel: how does XLA shard these results?"""

    hlo: bytes


@dataclass(frozen=True)
class TraceServices:
    """What a trace needs from the process that runs it."""

    ask: Callable[[ShardingQuestion], tuple[str, ...]]
    # Lets nothing more leave the process. It is given the function that ends the trace.
    close_off: Callable[[Callable[[str], NoReturn]], None]
