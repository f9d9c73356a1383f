"""Reads from a cell's code which of its names only hold the items of its loops."""

import ast

from xla_magics.source.names import stored_in

_CONVERSIONS = (
    *("to", "cuda", "cpu", "float", "double", "half", "bfloat16", "long", "int"),
    *("squeeze", "unsqueeze", "view", "reshape"),
)
_OWN_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.comprehension


def loop_variables(tree: ast.Module) -> set[str]:
    """The names that a `for` loop gives its items to, and that nothing outside it assigns."""
    variables, others = set[str](), set[str]()
    waiting: list[tuple[ast.AST, set[str]]] = [(tree, set())]
    for node, of_the_loops_around in waiting:
        if isinstance(node, ast.For):
            of_the_loops_around = of_the_loops_around.union(stored_in(node.target))
            add_unpacked(node.body, of_the_loops_around)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            (variables if node.id in of_the_loops_around else others).add(node.id)
        if not isinstance(node, _OWN_SCOPES):
            waiting += [(child, of_the_loops_around) for child in ast.iter_child_nodes(node)]
    return variables - others


def add_unpacked(body: list[ast.stmt], names: set[str]) -> None:
    """Adds the variables into which a loop takes its batch apart, as in `x, y = batch`."""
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
