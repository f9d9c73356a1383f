"""Which of the names that ordinary code reads lag behind the cores."""

import ast
import dis
import re
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from xla_magics.base.figures import join_names
from xla_magics.transfer.following import IPYTHON_OWN
from xla_magics.transfer.heap import Node, held_by, reach
from xla_magics.transfer.kinds import Part
from xla_magics.transfer.ledger import Ledger
from xla_magics.transfer.look import Why
from xla_magics.transfer.names import analyse, globals_read
from xla_magics.transfer.sorting import MAPPING

_BEHIND = "the cores have assigned or trained their own"


def warnings_for(ledger: Ledger, tree: ast.Module) -> Iterator[str]:
    home, namespace = ledger.home, ledger.home.namespace
    pulled, behind, stale = _pulled(tree), [], dict[str, set[Node]]()
    reads = [name for name in analyse(tree).reads if name not in pulled | IPYTHON_OWN]
    direct = set(reads)
    for name in filter(namespace.__contains__, reads):  # which grows
        values = _parts_read(tree, name, namespace[name]) if name in direct else None
        roots = [namespace[name]] if values is None else [*values.values()]
        parts = list(held_by(roots)) if home.stale or ledger.is_ahead else []
        for part in parts:
            if type(part) is FunctionType and part.__globals__ is namespace:
                reads += sorted(globals_read(part.__code__).difference(reads, pulled, IPYTHON_OWN))
        nodes = reach(home.nodes_of(parts)).keys() & home.stale.keys() if home.stale else set()
        owner = home.by_id.get(id(namespace[name]))
        if values and owner and home.stale.get(owner, {}).keys() & {*values, Part.ALL}:
            nodes.add(owner)
        if nodes:
            stale[name] = nodes
        elif ledger.take_warning(name):
            behind.append(name)
    if behind:
        yield _warning(behind, _BEHIND, behind)
    if stale:
        yield _describe_stale(ledger, list(stale), set().union(*stale.values()))
    if any(holding.trained for holding in ledger.holdings.values()) and _uses_gradients(tree):
        yield "Gradients stay on the cores: this cell neither sees nor clears theirs."


def warnings_after_a_step(
    ledger: Ledger, tree: ast.Module, caller: CodeType | None
) -> Iterator[str]:
    """For code that runs a step through `run_cell_magic`, and goes on."""
    loads = {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and type(n.ctx) is ast.Load}
    for step in dis.get_instructions(caller) if caller else ():
        if step.opname.startswith(("LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF")):
            loads.update(step.argval if type(step.argval) is tuple else [step.argval])
    loads = (loads & ledger.holdings.keys()) - _pulled(tree)
    if stale := sorted(loads & ledger.stale_names().keys()) if loads else []:
        nodes = reach(ledger.bound[name] for name in stale)
        yield _describe_stale(ledger, stale, nodes.keys() & ledger.home.stale.keys())
    if behind := [name for name in sorted(loads) if ledger.take_warning(name)]:
        yield _warning(behind, _BEHIND, behind)


def _describe_stale(ledger: Ledger, names: list[str], nodes: set[Node]) -> str:
    """In the cores' names, which are the ones to pull."""
    home, found = ledger.home, dict[str, tuple[str, Why]]()
    for name, box in ledger.bound.items():
        paths = _paths(name, box)
        for node in filter(nodes.__contains__, paths):
            for label, why in home.stale[node].items():
                found.setdefault(_step(paths[node], node, label), (name, why))
    if not found:
        return _warning(names, "the cores have changed their own", [])
    (path, (_, why)), *others = found.items()
    theirs = list(dict.fromkeys(name for name, _ in found.values()))
    part = f"`{path}`" + f" (and {len(others)} more)" * bool(others)
    warning = _warning(names, f"{part} {why.value}", [n for n in names if n in theirs] or theirs)
    return f"{warning}\nAn edit here may not reach them. A new value does."


def _paths(name: str, box: Node) -> dict[Node, str]:
    paths = dict.fromkeys([box, *box.children], name)
    for node in (node for node in reach([box]) if node.children):
        fields = node.value if node.kind is MAPPING else getattr(node.value, "__dict__", {})
        labels = {id(value): label for label, value in fields.items()}
        for child in node.children:
            paths.setdefault(child, _step(paths[node], node, labels.get(id(child.value))))
    return paths


def _step(path: str, node: Node, label: Any) -> str:
    if type(label) not in (str, int):
        return path
    owner, _, last = path.rpartition(".")
    if last in ("_modules", "_parameters", "_buffers"):
        return f"{owner}[{label}]" if str(label).isdigit() else f"{owner}.{label}"
    return f"{path}[{label!r}]" if node.kind is MAPPING else f"{path}.{label}"


def _warning(names: list[str], reason: str, to_pull: list[str]) -> str:
    advice = f" Bring theirs here with: %tpu_pull {' '.join(to_pull)}" * bool(to_pull)
    return f"This cell reads the notebook's stale copy of {join_names(names)}: {reason}.{advice}"


def _uses_gradients(tree: ast.Module) -> bool:
    run = (node for node in tree.body if not isinstance(node, ast.FunctionDef | ast.ClassDef))
    used = {getattr(part, "attr", None) for node in run for part in ast.walk(node)}
    return "backward" not in used and not used.isdisjoint(("grad", "zero_grad"))


def _pulled(tree: ast.Module) -> set[str]:
    calls = (node.args for node in ast.walk(tree) if isinstance(node, ast.Call))
    lines = ([getattr(argument, "value", None) for argument in each] for each in calls)
    pulls = (str(line[1]) for line in lines if len(line) == 2 and line[0] == "tpu_pull")
    return {name for line in pulls for name in re.findall(r"\w+", line.partition("#")[0])}


def _parts_read(tree: ast.Module, name: str, value: Any) -> dict[str, Any] | None:
    """For code that only reads `CFG.lr`, where `CFG.rank` may differ. None for any other use."""
    uses = [node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id == name]
    attributes = [
        n.attr for n in ast.walk(tree) if isinstance(n, ast.Attribute) and n.value in uses
    ]
    own = getattr(value, "__dict__", {}) if len(attributes) == len(uses) else {}
    if attributes and all(each in own and not callable(own[each]) for each in attributes):
        parts = {each: own[each] for each in attributes}
        return None if any(hasattr(type(part), "__get__") for part in parts.values()) else parts
    return None
