"""What the rest of a cell would have done, read from its code and that of the functions it uses."""

import ast
import contextlib
import inspect
import textwrap
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from xla_magics.sharing.changes.heap import held_by
from xla_magics.source.cell import Cell
from xla_magics.source.names import callee, outside_functions, results_of, stored_in

WHOLE = object()  # stands for a change to anything but one constant key

# The methods that change a container, and the functions that write a file.
_CHANGING = {"add", "append", "extend", "insert", "setdefault", "update"}
_SAVING = {
    "dump",
    "save",
    "savez",
    "savez_compressed",
    "savetxt",
    "save_checkpoint",
    "save_file",
    "save_model",
    "save_pretrained",
    "save_state",
    "to_csv",
    "to_feather",
    "to_json",
    "to_parquet",
    "to_pickle",
}


class SkippedCode:
    """What a cell would have assigned, changed and saved, from the statement around `line` on."""

    def __init__(self, cell: Cell, line: int, namespace: dict[str, Any]) -> None:
        tree = ast.parse(cell.text)
        rest = ast.Module([node for node in tree.body if (node.end_lineno or 0) >= line], [])
        self.results = results_of(rest)  # the names that it assigns
        self.awaited = _assigned_at(tree, line)  # the names of the assignment that was stopped
        self.changes: dict[str, set[Any]] = {}  # the keys that it sets in each name's value
        self.saves: list[tuple[str, ast.Call]] = []  # each with its file
        self._read_with_functions(cell.filename, rest, namespace)

    def _read_with_functions(
        self, filename: str, tree: ast.Module, namespace: dict[str, Any]
    ) -> None:
        """Read this code, and that of each function of the notebook that it leads to."""
        waiting = [(filename, tree)]
        seen: set[FunctionType] = set()
        for file, code in waiting:
            self._read(file, code, set())
            names = {node.id for node in ast.walk(code) if isinstance(node, ast.Name)}
            for part in held_by(namespace[name] for name in names & namespace.keys()):
                if (
                    type(part) is FunctionType
                    and part.__globals__ is namespace
                    and part not in seen
                ):
                    seen.add(part)
                    waiting += _source_of(part)

    def _read(self, file: str, node: ast.AST, local: set[str]) -> None:
        """Note what a piece of code does. `local` has the names that are a function's own."""
        if isinstance(node, ast.FunctionDef):
            inside = [*ast.walk(node)]
            declared = {name for n in inside if isinstance(n, ast.Global) for name in n.names}
            self.results |= declared & results_of(ast.Module(node.body, []))
            own = (n for n in inside if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
            local = local | {n.id for n in own} | {n.arg for n in inside if isinstance(n, ast.arg)}
            local -= declared
        elif isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
            self._note_change(node, local)
        elif isinstance(node, ast.Call) and callee(node) in _CHANGING:
            self._note_change(node.func, local)
        elif isinstance(node, ast.Call) and callee(node) in _SAVING:
            self.saves.append((file, node))
        for child in ast.iter_child_nodes(node):
            self._read(file, child, local)

    def _note_change(self, target: ast.expr, local: set[str]) -> None:
        """Note the global name and the key that a target such as `scores["a"][0]` changes."""
        while isinstance(target, ast.Subscript | ast.Attribute):
            key = getattr(target, "slice", None)
            target = target.value
            if isinstance(target, ast.Name) and target.id not in local:
                keys = self.changes.setdefault(target.id, set())
                keys.add(key.value if isinstance(key, ast.Constant) else WHOLE)


def _assigned_at(tree: ast.Module, line: int) -> list[str]:
    """Returns the names of the assignment that spans this line, outside functions."""
    for node in outside_functions(tree):
        match node:
            case ast.Assign(targets) if node.lineno <= line <= (node.end_lineno or 0):
                return stored_in(*targets)
            case ast.AnnAssign(target) if node.lineno <= line <= (node.end_lineno or 0):
                return stored_in(target)
    return []


def _source_of(function: FunctionType) -> Iterator[tuple[str, ast.Module]]:
    """Yields a function's file and its syntax tree, unless its source cannot be found."""
    with contextlib.suppress(OSError, SyntaxError):  # made by `exec`, or a lambda in a longer line
        lines, first = inspect.getsourcelines(function.__code__)
        tree = ast.parse(textwrap.dedent("".join(lines)))
        yield function.__code__.co_filename, ast.increment_lineno(tree, first - 1)
