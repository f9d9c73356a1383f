"""Before a run: what was asked for, and whether the running cores can do it."""

import ast
import dis
import os
from types import FunctionType
from typing import Any

from xla_magics.base.environment import BFLOAT16_SWITCHES
from xla_magics.base.figures import did_you_mean, join_names
from xla_magics.base.hardware import Layout
from xla_magics.cores.failures import describe_loss
from xla_magics.errors import XlaMagicsError
from xla_magics.notebook.session import Session
from xla_magics.transfer.cell import Cell
from xla_magics.transfer.names import Names, Read, nested_code


def check_out_name(
    name: str, cell: Cell, names: Names, notebook: dict[str, Any], on_cores: set[str]
) -> None:
    known = {*names.stores, *on_cores}
    if name in notebook and name not in names.stores:  # say, a list that a function fills
        names.reads.setdefault(name, Read(1, frozenset()))
    elif name not in known and name not in _assigned_by_functions(cell, notebook):
        raise XlaMagicsError(
            f"--out {name}: the cell does not assign `{name}`, and the cores do not hold "
            f"it.{did_you_mean(name, known)} Nothing was run."
        )


def _assigned_by_functions(cell: Cell, notebook: dict[str, Any]) -> set[str]:
    own = [f for f in notebook.values() if type(f) is FunctionType and f.__globals__ is notebook]
    return {
        step.argval
        for code in (cell.compile(), *(function.__code__ for function in own))
        for inner in nested_code(code)
        for step in dis.get_instructions(inner)
        if step.opname == "STORE_GLOBAL"
    }


def remarks_on_older_code(cell: Cell, names: Names) -> list[str]:
    if not names.attributes & {"environ", "putenv"}:
        return []
    constants = {getattr(node, "value", None) for node in ast.walk(ast.parse(cell.source))}
    return [
        f"{switch} is read when a core starts, so setting it here does nothing. "
        'Wrap the forward pass instead: with torch.autocast("xla", dtype=torch.bfloat16):'
        for switch in BFLOAT16_SWITCHES
        if switch in constants and switch not in os.environ
    ]


def restart_if_needed(session: Session, layout: Layout, names: Names, fresh: bool) -> str | None:
    """Returns what the user is to be told."""
    pool, ledger = session.pool, session.ledger
    if fresh:
        return describe_loss(lost) if (lost := pool.close()) else None
    if reason := pool.reason_to_restart(layout):
        owned = ledger.owned_by_cores()
        needed = [name for name in names.reads if name in owned and ledger.holdings[name].trained]
        if needed and pool.layout != layout:
            raise XlaMagicsError(
                f"{reason} That needs a restart, and the trained {join_names(needed)} would be "
                f"lost. Use the same flags as before, or `%tpu_pull {needed[0]}` and add --fresh."
            )
        return f"{reason} {describe_loss(pool.stop_cores())}"
    if not (pool.layout and (change := pool.outdated())):
        return None
    if ledger.losable_names():
        return f"{change} They need --fresh to see that, which empties them."
    pool.close()
    return f"{change} They held nothing of their own, and were restarted."
