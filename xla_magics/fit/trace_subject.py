"""Gather from the notebook all that a trace of the requested cell needs, and check the request."""

import ast
import difflib
import pickle
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from xla_magics.base.figures import join_names
from xla_magics.diagnose.facts import respell
from xla_magics.errors import XlaMagicsError
from xla_magics.fit.request import OnCores, Request
from xla_magics.fit.trace_jobs import TraceSubject
from xla_magics.sharing.kernel.snapshot import Snapshot
from xla_magics.sharing.values.placeholders import without_placeholders
from xla_magics.source.cell import Cell
from xla_magics.source.named_variable import Variable

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


def make_trace_subject(
    shell: "InteractiveShell", request: Request, on_cores: OnCores
) -> TraceSubject:
    """Return the cell with a snapshot of what it reads, and the earlier cells that it needs."""
    cell, _ = Cell.parse(request.source)
    variables = _variables_of(request)
    namespace = without_placeholders(shell.user_ns)
    # A variable that the cell does not read may still have sized a loader that it does. Naming it
    # on a line of its own brings it into the snapshot.
    known = {*namespace, *on_cores.makers}
    roots = [variable.root for variable in variables if variable.root in known]
    own_source = "\n".join([*roots, request.source])
    pulled = {name: pickle.dumps(each.value) for name, each in request.literals.items()}
    earlier = _earlier_sources(shell, own_source, on_cores, seen=[request.source], pulled=pulled)
    source = "\n".join([*earlier, own_source])
    for variable in variables:
        if variable.root not in pulled:
            _check_exists(variable, namespace, ast.parse(source))
    snapshot = Snapshot.take(shell, source, on_cores.shared_state)
    snapshot.sources = tuple(
        replace(each, text=_name_literals(each.text, request)) for each in snapshot.sources
    )
    return TraceSubject(
        snapshot=snapshot,
        cell=replace(cell, source=_name_literals(cell.text, request).removeprefix("\n")),
        earlier_cells=tuple(Cell.parse(each)[0] for each in earlier),
        from_cores=pulled,
        cores=request.cores,
        flags=request.flags,
        batch=request.batch,
        variables=variables,
    )


def _variables_of(request: Request) -> tuple[Variable, ...]:
    """Return the variables of `--batch` and of each `--try`, which must all differ."""
    variables = [trial.variable for trial in request.trials]
    if request.batch:
        variables.insert(0, request.batch)
    if len({(variable.root, variable.steps) for variable in variables}) < len(variables):
        raise XlaMagicsError("A variable can be given only once, to `--batch` or to one `--try`.")
    return tuple(variables)


def _name_literals(text: str, request: Request) -> str:
    """Return the code with variables in place of the numbers that are to change."""
    lines = text.split("\n")
    names = {spelling: name for name, spelling in request.literals.items()}
    for old, new in respell(names).items():
        if lines[old.number - 1 : old.number] == [old.line]:  # or else it is in another file
            lines[old.number - 1] = new
    return "\n".join(lines)


def _earlier_sources(
    shell: "InteractiveShell",
    source: str,
    on_cores: OnCores,
    seen: list[str],
    pulled: dict[str, bytes],
) -> list[str]:
    """Return the cells to replay before `source`, each after those that it needs itself.

    They make the names that only the cores hold. A plain value needs no replay: it is fetched from
    the cores, and added to `pulled`.
    """
    if not on_cores.makers:
        return []
    _, names = Cell.parse(source)
    wanted = {*Snapshot.take(shell, source, on_cores.shared_state).reads, *names.reads}
    ordered = []
    for name, maker in on_cores.makers.items():
        if name not in wanted or name in pulled:
            continue
        value = on_cores.pull(name)
        if value is not None:
            pulled[name] = value
        elif maker not in seen:
            seen.append(maker)
            ordered += [*_earlier_sources(shell, maker, on_cores, seen, pulled), maker]
    return ordered


def _check_exists(variable: Variable, namespace: Mapping[str, Any], tree: ast.Module) -> None:
    """Raise, with the nearest names, unless the notebook has the variable or the code sets it."""
    if variable.exists(namespace) or variable.is_assigned_in(tree):
        return
    known = _possible_spellings(variable, namespace, tree)
    by_lower_case = {name.lower(): name for name in known if name != variable.spelling}
    near = difflib.get_close_matches(variable.spelling.lower(), by_lower_case, n=2)
    hint = f" Nearest: {join_names(by_lower_case[name] for name in near)}." if near else ""
    raise XlaMagicsError(f"`{variable.spelling}` is not in the notebook or in the cell.{hint}")


def _possible_spellings(
    variable: Variable, namespace: Mapping[str, Any], tree: ast.Module
) -> list[str]:
    """Return what the user may have meant: the owner's keys or attributes, or else any name."""
    if variable.root in namespace and len(variable.steps) == 1:
        owner = namespace[variable.root]
        if isinstance(owner, Mapping) and owner:
            return [f"{variable.root}[{key!r}]" for key in owner]
        return [f"{variable.root}.{name}" for name in dir(owner)]
    return [*namespace, *(node.id for node in ast.walk(tree) if isinstance(node, ast.Name))]
