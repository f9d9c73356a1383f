"""What a cell that its budget cuts short leaves behind: no earlier run's results."""

import ast
import collections
import dataclasses
from typing import Any

from xla_magics.protocol.messages import Cut, Finished
from xla_magics.transfer.cell import Cell
from xla_magics.transfer.names import results_from


class Assignments(collections.ChainMap[str, Any]):
    """The namespace as a cell's locals, to see even a name that is given its old value again."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        super().__init__(namespace)
        self.names: set[str] = set()

    def __setitem__(self, name: str, value: Any) -> None:
        self.names.add(name)
        super().__setitem__(name, value)


def cut_short(
    report: Finished,
    cell: Cell,
    lines: tuple[int, ...],
    namespace: dict[str, Any],
    assigned: set[str],
) -> Finished:
    """`lines` are the cell's on the stack when it was stopped, innermost first."""
    if (inventory := report.inventory) is None:
        return report
    unset = results_from(ast.parse(cell.text), lines[-1] if lines else 0) - assigned
    unset -= {name for name, holding in inventory.holdings.items() if holding.updated}
    for name in unset:
        namespace.pop(name, None)
    holdings = {name: holding for name, holding in inventory.holdings.items() if name not in unset}
    return dataclasses.replace(
        report,
        inventory=dataclasses.replace(inventory, holdings=holdings),
        cut=Cut(lines[0] if lines else None, frozenset(unset)),
    )
