"""What the kernel asks of the scratch process."""

from dataclasses import dataclass
from typing import Any

from xla_magics.protocol.variables import Variable
from xla_magics.transfer.cell import Cell
from xla_magics.transfer.snapshot import Snapshot


@dataclass(frozen=True)
class Subject:
    """A cell, and all that it needs to run."""

    snapshot: Snapshot
    cell: Cell
    earlier_cells: tuple[Cell, ...]  # they made the names that only the live cores hold
    cores: int
    spmd: bool
    batch: Variable | None
    variables: tuple[Variable, ...]  # all that some setting changes, the batch included


@dataclass(frozen=True)
class Setting:
    """How one run differs from the cell as written."""

    values: tuple[tuple[Variable, Any], ...] = ()
    autocast: bool = False
