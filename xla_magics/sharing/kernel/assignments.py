"""Makes a cell's assignments visible, by rewriting each to call a marker function.

`best = 0` run again changes nothing that could be seen, yet it must replace the cores' `best`. So
an IPython AST transformer marks the notebook's assignments. That transformer is also where a cell's
reads are found, since it sees the code under `%%time` too.
"""

import ast
import builtins
import inspect
import sys
from collections.abc import Collection, Hashable
from typing import TYPE_CHECKING, Any

from xla_magics.base import patching
from xla_magics.source.names import stored_in

if TYPE_CHECKING:
    from xla_magics.sharing.kernel.shared_state import SharedState

MARKER = "__xla_magics_assigns__"
_PART_MARKER = "__xla_magics_assigns_part__"


def listen(shared_state: "SharedState | None") -> None:
    """Have the markers report to `shared_state`.

    With None they do nothing, but they stay, for the functions that were defined with them.
    """

    def assigns(value: Any, *names: str, in_function: bool = False) -> Any:
        caller = sys._getframe(1)
        # `%timeit` moves a cell's code into a function, whose variables are not the notebook's.
        is_moved = not in_function and caller.f_code.co_flags & inspect.CO_OPTIMIZED
        if shared_state and not is_moved:
            for name in names:
                shared_state.notice_assignment(name)
        return value

    def assigns_part(holder: Any, label: Hashable) -> Any:
        if shared_state:
            shared_state.heap.notice_assignment(holder, label)
        return holder

    # Neither Python nor IPython has a hook for an assignment. As built-ins, the markers are found
    # from any namespace, and are not among the user's variables.
    patching.add(builtins, **{MARKER: assigns, _PART_MARKER: assigns_part})


class PartAssignmentMarker(ast.NodeTransformer):
    """Marks the assignments to attributes and keys with these labels, outside functions."""

    def __init__(self, labels: Collection[Hashable]) -> None:
        self._labels = labels

    def visit_Attribute(self, node: ast.Attribute | ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        key = ast.Constant(node.attr) if isinstance(node, ast.Attribute) else node.slice
        is_stale = isinstance(key, ast.Constant) and key.value in self._labels
        if is_stale and isinstance(node.ctx, ast.Store):
            call = ast.Call(ast.Name(_PART_MARKER, ast.Load()), [node.value, key], [])
            node.value = ast.fix_missing_locations(ast.copy_location(call, node.value))
        return node

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_Subscript = visit_Attribute
    visit_AsyncFunctionDef = visit_ClassDef = visit_FunctionDef


class AssignmentMarker(ast.NodeTransformer):
    """Marks a cell's assignments to names. `owned` has the names that a step has assigned.

    It leaves alone all classes, and the functions that run no cell magic.
    """

    def __init__(self, owned: Collection[str]) -> None:
        self._owned = owned
        self._function_depth = 0  # how many are around the node that is being visited

    def visit_Module(self, node: ast.Module) -> ast.AST:
        """Mark each statement, except an `x = f()` whose name no step has assigned.

        A call seldom gives the same object again, and unmarked it keeps its traceback's detail.
        """
        for index, part in enumerate(node.body):
            is_call = isinstance(part, ast.Assign) and isinstance(part.value, ast.Call)
            if not is_call or any(name in self._owned for name in stored_in(part)):
                node.body[index] = self.visit(part)
        return node

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign) -> ast.AST:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        if node.value and (names := stored_in(*targets)):
            node.value = self._marked(node.value, names)
        return node

    visit_AnnAssign = visit_Assign

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        """Mark `f.cache_clear()` as an assignment to `f`.

        The cores' `f` has a cache of its own, which goes only when they are sent a new `f`.
        """
        match node.value:
            case ast.Call(ast.Attribute(ast.Name(name), "cache_clear")):
                node.value = self._marked(node.value, [name])
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        return self._marking_first(node, stored_in(node.target))

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if not any(getattr(part, "attr", "") == "run_cell_magic" for part in ast.walk(node)):
            return node
        self._function_depth += 1
        self.generic_visit(node)
        self._marking_first(node, [a.arg for a in ast.walk(node.args) if isinstance(a, ast.arg)])
        self._function_depth -= 1
        return node

    def visit_ClassDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef

    def _marked(self, value: ast.expr, names: list[str]) -> ast.expr:
        """Returns an expression that reports these names as assigned, and gives `value`."""
        keywords = [ast.keyword("in_function", ast.Constant(True))] if self._function_depth else []
        call = ast.Call(ast.Name(MARKER, ast.Load()), [value, *map(ast.Constant, names)], keywords)
        return ast.fix_missing_locations(ast.copy_location(call, value))

    def _marking_first(self, node: ast.For | ast.FunctionDef, names: list[str]) -> ast.AST:
        """Begin a loop's or a function's body with a report of these names."""
        if names:
            first = node.body[0]
            call = self._marked(ast.copy_location(ast.Constant(None), first), names)
            has_docstring = (
                isinstance(node, ast.FunctionDef) and ast.get_docstring(node) is not None
            )
            node.body.insert(1 if has_docstring else 0, ast.copy_location(ast.Expr(call), first))
        return node
