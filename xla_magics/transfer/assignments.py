"""Makes a cell's assignments visible: `best = 0` run again leaves no other trace."""

import ast
import builtins
from collections.abc import Callable, Collection, Sequence
from typing import Any

MARKER = "__xla_magics_assigns__"


def listen(notice: Callable[[str], None] | None) -> None:
    """With None the marker stays, for the functions that were defined with it."""

    def assigns(value: Any, *names: str) -> Any:
        for name in names if notice else ():
            notice(name)  # type: ignore[misc]
        return value

    setattr(builtins, MARKER, assigns)


class Marking(ast.NodeTransformer):
    """Leaves alone all classes, and the functions that run no cell magic."""

    def __init__(self, owned: Collection[str]) -> None:
        self._owned = owned

    def visit_Module(self, node: ast.Module) -> ast.AST:
        """`x = f()` seldom gives the same object, and unmarked it keeps its traceback's detail."""
        for index, part in enumerate(node.body):
            is_call = isinstance(part, ast.Assign) and isinstance(part.value, ast.Call)
            if not is_call or any(name in self._owned for name in _stored([part])):
                node.body[index] = self.visit(part)
        return node

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign) -> ast.AST:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        if node.value and (names := _stored(targets)):
            node.value = _marked(node.value, names)
        return node

    visit_AnnAssign = visit_Assign

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        """The cores' `f` has a cache of its own, which goes when they are sent a new `f`."""
        match node.value:
            case ast.Call(ast.Attribute(ast.Name(name), "cache_clear")):
                node.value = _marked(node.value, [name])
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        return _marking_first(node, _stored([node.target]))

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if not any(getattr(part, "attr", "") == "run_cell_magic" for part in ast.walk(node)):
            return node
        self.generic_visit(node)
        return _marking_first(node, [a.arg for a in ast.walk(node.args) if isinstance(a, ast.arg)])

    def visit_ClassDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef


def _stored(targets: Sequence[ast.AST]) -> list[str]:
    parts = (part for target in targets for part in ast.walk(target))
    return [p.id for p in parts if isinstance(p, ast.Name) and isinstance(p.ctx, ast.Store)]


def _marked(value: ast.expr, names: list[str]) -> ast.expr:
    call = ast.Call(ast.Name(MARKER, ast.Load()), [value, *map(ast.Constant, names)], [])
    return ast.fix_missing_locations(ast.copy_location(call, value))


def _marking_first(node: ast.For | ast.FunctionDef, names: list[str]) -> ast.AST:
    if names:
        first = node.body[0]
        call = _marked(ast.copy_location(ast.Constant(None), first), names)
        has_docstring = isinstance(node, ast.FunctionDef) and ast.get_docstring(node) is not None
        node.body.insert(has_docstring, ast.copy_location(ast.Expr(call), first))
    return node
