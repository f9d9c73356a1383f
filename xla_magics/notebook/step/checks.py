"""Reads a cell before it runs, for mistakes to refuse or remark on and for `time_is_up`."""

import ast
import dis
import os
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from xla_magics.base.environment import BFLOAT16_SWITCHES
from xla_magics.base.figures import did_you_mean, join_names
from xla_magics.errors import XlaMagicsError
from xla_magics.sharing.kernel.shared_state import Plan
from xla_magics.source.cell import Cell
from xla_magics.source.names import FirstRead, NameUsage, globals_read, nested_code
from xla_magics.source.scripts import RUNNER


def check_out_name(
    name: str, cell: Cell, names: NameUsage, notebook: dict[str, Any], on_cores: set[str]
) -> None:
    """Raises if nothing could give this `--out` name a value.

    A name that only the notebook has is added to the cell's reads, so that it goes to the cores.
    """
    known = {*names.stores, *on_cores}
    if name in notebook and name not in names.stores:  # say, a list that a function fills
        names.reads.setdefault(name, FirstRead(1, frozenset()))
    elif RUNNER in names.reads:  # the cell runs a script, which may assign it
        return
    elif name not in known and name not in _assigned_by_functions(cell, notebook):
        raise XlaMagicsError(
            f"--out {name}: the cell does not assign `{name}`, and the cores do not hold "
            f"it.{did_you_mean(name, known)} Nothing was run."
        )


def _assigned_by_functions(cell: Cell, notebook: dict[str, Any]) -> set[str]:
    """Returns the globals that the cell or any of the notebook's functions may assign."""
    functions = [value for value in notebook.values() if type(value) is FunctionType]
    own = [function for function in functions if function.__module__ == "__main__"]
    return {
        instruction.argval
        for code in (cell.compile(), *(function.__code__ for function in own))
        for inner in nested_code(code)
        for instruction in dis.get_instructions(inner)
        if instruction.opname == "STORE_GLOBAL"
    }


def asks_the_time(cell: Cell, notebook: Mapping[str, Any]) -> bool:
    """Whether the cell names `time_is_up`, or a function of the notebook's that does."""
    codes = [cell.compile()]
    seen: set[str] = set()
    for code in codes:  # the list grows as functions are found
        new = globals_read(code) - seen
        seen |= new
        values = [notebook.get(name) for name in new]
        codes += [value.__code__ for value in values if type(value) is FunctionType]
    return any("time_is_up" in inner.co_names for code in codes for inner in nested_code(code))


def remarks_on_shadowing(
    plan: Plan, local: Mapping[str, Any], notebook: dict[str, Any]
) -> list[str]:
    """Returns a note if a variable of the calling function hides a global that is also used.

    The cores have one namespace, for the cell and for the functions that it calls.
    """
    both = sorted(plan.sending.found.globals & local.keys() & notebook.keys())
    if shadowed := [name for name in both if local[name] is not notebook[name]]:
        return [
            f"On the cores, the notebook's functions see this function's {join_names(shadowed)}, "
            "not the global of that name. Rename one of the two."
        ]
    return []


def remarks_on_older_code(cell: Cell, names: NameUsage) -> list[str]:
    """Returns a note for each bfloat16 environment variable that the cell sets too late."""
    if not names.attributes & {"environ", "putenv"}:
        return []
    constants = {getattr(node, "value", None) for node in ast.walk(ast.parse(cell.source))}
    return [
        f"{switch} is read when a core starts, so setting it here does nothing. "
        'Wrap the forward pass instead: with torch.autocast("xla", dtype=torch.bfloat16):'
        for switch in BFLOAT16_SWITCHES
        if switch in constants and switch not in os.environ
    ]
