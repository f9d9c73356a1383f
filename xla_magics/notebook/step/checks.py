"""Before a run: what was asked for, and whether the running cores can do it."""

import ast
import dis
import os
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from xla_magics.base.environment import BFLOAT16_SWITCHES
from xla_magics.base.figures import did_you_mean, join_names
from xla_magics.base.hardware import Layout
from xla_magics.cluster.kernel.failures import describe_loss
from xla_magics.errors import XlaMagicsError
from xla_magics.notebook.session import Session
from xla_magics.sharing.kernel.shared_state import Plan
from xla_magics.source.cell import Cell
from xla_magics.source.names import Names, Read, globals_read, nested_code
from xla_magics.source.scripts import RUNNER


def check_out_name(
    name: str, cell: Cell, names: Names, notebook: dict[str, Any], on_cores: set[str]
) -> None:
    known = {*names.stores, *on_cores}
    if name in notebook and name not in names.stores:  # say, a list that a function fills
        names.reads.setdefault(name, Read(1, frozenset()))
    elif RUNNER in names.reads:  # the script may
        return
    elif name not in known and name not in _assigned_by_functions(cell, notebook):
        raise XlaMagicsError(
            f"--out {name}: the cell does not assign `{name}`, and the cores do not hold "
            f"it.{did_you_mean(name, known)} Nothing was run."
        )


def _assigned_by_functions(cell: Cell, notebook: dict[str, Any]) -> set[str]:
    own = [f for f in notebook.values() if type(f) is FunctionType and f.__module__ == "__main__"]
    return {
        step.argval
        for code in (cell.compile(), *(function.__code__ for function in own))
        for inner in nested_code(code)
        for step in dis.get_instructions(inner)
        if step.opname == "STORE_GLOBAL"
    }


def asks_the_time(cell: Cell, notebook: Mapping[str, Any]) -> bool:
    """Whether the cell names `time_is_up`, or a function of the notebook's that does."""
    codes, seen = [cell.compile()], set[str]()
    for code in codes:
        new = globals_read(code) - seen
        seen |= new
        codes += [f.__code__ for f in map(notebook.get, new) if type(f) is FunctionType]
    return any("time_is_up" in inner.co_names for code in codes for inner in nested_code(code))


def remarks_on_shadowing(
    plan: Plan, local: Mapping[str, Any], notebook: dict[str, Any]
) -> list[str]:
    """The cores have one namespace, for the cell and for the functions that it calls."""
    both = sorted(plan.sending.found.globals & local.keys() & notebook.keys())
    if shadowed := [name for name in both if local[name] is not notebook[name]]:
        return [
            f"On the cores, the notebook's functions see this function's {join_names(shadowed)}, "
            "not the global of that name. Rename one of the two."
        ]
    return []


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
    pool, shared_state = session.pool, session.shared_state
    if fresh:
        return describe_loss(lost) if (lost := pool.close(rewinds=True)) else None
    reason, is_asked_for = pool.reason_to_restart(layout), pool.layout != layout
    undo = "Use the same flags as before"
    old, new = shared_state.setup_on_cores, shared_state.setup
    if not reason and old and new and not (old is new or old.is_like(new)):
        reason, is_asked_for = "The `%%tpu_setup` cell has changed.", True
        undo = "Run it as it was before"
    if reason:
        losable = [name for name in shared_state.losable_names() if name in shared_state.holdings]
        needed = [
            name for name in losable if name in names.reads and shared_state.holdings[name].trained
        ]
        if needed and is_asked_for:
            raise XlaMagicsError(
                f"{reason} That needs a restart, and the trained {join_names(needed)} would be "
                f"lost. {undo}, or `%tpu_pull {needed[0]}` and add --fresh."
            )
        return f"{reason} {describe_loss(pool.stop_cores())}"
    if not (pool.layout and (change := pool.outdated())):
        return None
    if shared_state.losable_names():
        return f"{change} They need --fresh to see that, which empties them."
    pool.close()
    return f"{change} They held nothing of their own, and were restarted."
