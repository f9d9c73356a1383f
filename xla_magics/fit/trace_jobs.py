"""What the kernel asks of the scratch process."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from xla_magics.base.flags import RunFlags
from xla_magics.sharing.kernel.snapshot import Snapshot
from xla_magics.source.cell import Cell
from xla_magics.source.named_variable import Variable

Remedy = Literal["gradients", "checkpointing"]
Tick = Literal["update", "call"]  # what counts as a step: an optimizer's, or a model's
LONGEST_GROUP = 3  # its first, a middle and its last batch are all the graphs of any longer one


@dataclass(frozen=True)
class TraceSubject:
    """A cell, and all that it needs to run."""

    snapshot: Snapshot
    cell: Cell
    earlier_cells: tuple[Cell, ...]  # they made the names that only the live cores hold
    from_cores: dict[str, bytes]  # plain values that the cores assigned, pickled
    cores: int  # the target's, unless the flags ask for fewer
    flags: RunFlags
    batch: Variable | None
    variables: tuple[Variable, ...]  # all that some setting changes, the batch included

    @property
    def labels(self) -> dict[str, str]:
        """What a result calls each of the files."""
        labels = {source.filename: source.label for source in self.snapshot.sources}
        labels |= {cell.filename: "earlier %%tpu_step cell" for cell in self.earlier_cells}
        return labels | {self.cell.filename: "cell"}


@dataclass(frozen=True)
class TraceSetting:
    """How one run differs from the cell as written."""

    values: tuple[tuple[Variable, Any], ...] = ()
    autocast: bool = False  # as with --bf16
    explores: bool = True  # reads each loader ahead, and runs passes from all over each loop
    accumulate: int | None = None  # in place of the subject's
    remedy: Remedy | None = None
    timed_by: Tick | None = None


@dataclass(frozen=True)
class ShardingQuestion:
    """From a trace under SPMD: how does XLA shard this graph's results?"""

    hlo: bytes


@dataclass(frozen=True)
class TraceServices:
    """What a trace needs from the process that runs it."""

    ask: Callable[[ShardingQuestion], tuple[str, ...]]
    close_off: Callable[[Callable[[str], NoReturn]], None]  # it gets the call that ends the trace
