"""Reads from a cell's code which of its names only hold the items of its loops."""

import ast

from xla_magics.source.names import stored_in

# After one of these methods, a batch still counts as the loop's item.
_MOVES = ("to", "cuda", "cpu")
_CASTS = ("float", "double", "half", "bfloat16", "long", "int")
_RESHAPES = ("squeeze", "unsqueeze", "view", "reshape")
_CONVERSIONS = _MOVES + _CASTS + _RESHAPES
_OWN_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.comprehension


def loop_variables(tree: ast.Module) -> set[str]:
    """The names that a `for` loop gives its items to, and that nothing outside it assigns."""
    variables: set[str] = set()
    others: set[str] = set()
    # Each node, with the variables of the loops around it.
    waiting: list[tuple[ast.AST, set[str]]] = [(tree, set())]
    for node, item_names in waiting:
        if isinstance(node, ast.For):
            item_names = item_names.union(stored_in(node.target))
            add_unpacked(node.body, item_names)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            if node.id in item_names:
                variables.add(node.id)
            else:
                others.add(node.id)
        if not isinstance(node, _OWN_SCOPES):
            waiting += [(child, item_names) for child in ast.iter_child_nodes(node)]
    return variables - others


def add_unpacked(body: list[ast.stmt], names: set[str]) -> None:
    """Add to `names` the variables into which a loop takes them apart, as in `x, y = batch`."""
    for statement in body:
        match statement:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                for target, value in zip(targets, values, strict=False):
                    names.update(_unpacked_into(target, value, names))
            case ast.Assign([target], value):
                names.update(_unpacked_into(target, value, names))
            case ast.With(body=inner):
                add_unpacked(inner, names)


def _unpacked_into(target: ast.expr, value: ast.expr, names: set[str]) -> list[str]:
    """The target's names if the assignment takes one of `names` apart, and else none."""
    is_taken_apart = isinstance(target, ast.Tuple | ast.List)
    while True:
        match value:
            case ast.Call(ast.Attribute(inner, method)) if method in _CONVERSIONS:
                value = inner
            case ast.Subscript(inner, ast.Constant()):
                value, is_taken_apart = inner, True
            case ast.ListComp(generators=[loop]) | ast.GeneratorExp(generators=[loop]):
                value = loop.iter
            case ast.Name(name) if name in names and is_taken_apart:
                return stored_in(target)
            case _:
                return []
