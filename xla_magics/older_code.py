"""Remarks on code from older notebooks that runs, but not as its author would expect."""

import ast
import os

from xla_magics.transfer.cell import Cell
from xla_magics.transfer.names import Names

_BFLOAT16_SWITCHES = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")


def remarks_on_older_code(cell: Cell, names: Names) -> list[str]:
    remarks = []
    if "environ" in names.attributes or "putenv" in names.attributes:
        constants = (
            n.value for n in ast.walk(ast.parse(cell.source)) if isinstance(n, ast.Constant)
        )
        switches = [text for text in constants if text in _BFLOAT16_SWITCHES]
        if switches and switches[0] not in os.environ:
            remarks.append(
                f"{switches[0]!s} is read when a core starts, so setting it here does nothing. "
                'Wrap the forward pass instead: with torch.autocast("xla", dtype=torch.bfloat16):'
            )
    return remarks
