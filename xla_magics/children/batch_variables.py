"""Finds the names to which a cell binds a loader's batches, by watching its loops run."""

import ast
import collections
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

WATCH = "__xla_magics_batches__"

_CONVERSIONS = (
    "to",
    "cuda",
    "cpu",
    "float",
    "double",
    "half",
    "long",
    "int",
    "squeeze",
    "unsqueeze",
)
_MOST_LOADERS = 8  # that one `zip` takes from
_Batches = collections.deque[Any]


class BatchVariables(ast.NodeTransformer):
    """Rewrites a cell's own `for` lines and calls of `next`, and is called by the result."""

    def __init__(
        self, namespace: dict[str, Any], listen: Callable[[_Batches | None], None]
    ) -> None:
        """`listen` names a list that gets each batch which a loader gives, until it is None."""
        self._namespace, self._listen = namespace, listen
        self._statements: list[ast.For | ast.Assign] = []
        self._values: dict[str, Callable[[], Any]] = {}  # of the variables, when their loops ended
        self._just_taken: set[str] = set()
        namespace[WATCH] = self

    def close(self) -> frozenset[str]:
        """Returns the names that no later statement has given another value."""
        self._namespace.pop(WATCH, None)
        values = self._values.items()
        return frozenset(n for n, value in values if self._namespace.get(n, self) is value())

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        node.iter = self._call("loop", node, node.iter)
        return node

    def visit_Assign(self, node: ast.Assign) -> Any:
        match node.value:
            case ast.Call(func=ast.Name("next")):
                node.value.func = self._call("taking", node, node.value.func)
                after = ast.Expr(self._call("taken", node, node.value, passes=False))
                return [node, ast.copy_location(after, node)]
        return node

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node  # its variables are not the cell's

    visit_AsyncFunctionDef = visit_ClassDef = visit_FunctionDef

    def loop(self, number: int, iterable: Iterable[Any]) -> Iterator[Any]:
        """Stands in for what a `for` line iterates over. It holds on to no item."""
        iterator, names = iter(iterable), set[str]()
        del iterable
        try:
            yield self._take(number, names, next, iterator)
            while True:
                yield next(iterator)
        except StopIteration:
            return
        finally:
            self._note(names)

    def taking(self, number: int, take: Callable[..., Any]) -> Callable[..., Any]:
        """Stands in for `next`."""
        self._just_taken = names = set[str]()
        return lambda *arguments: self._take(number, names, take, *arguments)

    def taken(self, number: int) -> None:
        self._note(self._just_taken)

    def _take(self, number: int, names: set[str], take: Callable[..., Any], *arguments: Any) -> Any:
        """Takes an item, and adds to `names` those that it will give a part of a batch."""
        batches = _Batches(maxlen=_MOST_LOADERS)
        self._listen(batches)
        try:
            item = take(*arguments)
        finally:
            self._listen(None)
        statement = self._statements[number]
        for target in [statement.target] if isinstance(statement, ast.For) else statement.targets:
            names.update(_bound_to(target, item, batches))
        if names and isinstance(statement, ast.For):
            _add_unpacked(statement.body, names)
        return item

    def _note(self, names: set[str]) -> None:
        for name in names & self._namespace.keys():
            value = self._namespace[name]
            try:  # a tensor must not outlive its name
                self._values[name] = weakref.ref(value)
            except TypeError:
                self._values[name] = lambda value=value: value  # type: ignore[misc]

    def _call(
        self, method: str, statement: ast.For | ast.Assign, around: ast.expr, passes: bool = True
    ) -> ast.expr:
        if statement not in self._statements:
            self._statements.append(statement)
        function = ast.Attribute(ast.Name(WATCH, ast.Load()), method, ast.Load())
        arguments = [ast.Constant(self._statements.index(statement)), *[around] * passes]
        return ast.fix_missing_locations(
            ast.copy_location(ast.Call(function, arguments, []), around)
        )


def _bound_to(target: ast.expr, item: Any, batches: _Batches) -> Iterator[str]:
    """The names in a target that get a batch or a part of one, and not `enumerate`'s count."""
    if any(item is batch for batch in batches):
        yield from _names_in(target)
    elif isinstance(target, ast.Tuple | ast.List) and type(item) is tuple:
        for inner, part in zip(target.elts, item, strict=False):
            yield from _bound_to(inner, part, batches)


def _add_unpacked(body: list[ast.stmt], names: set[str]) -> None:
    """Adds the variables into which a loop takes its batch apart, as in `x, y = batch`."""
    for statement in body:
        match statement:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                for target, value in zip(targets, values, strict=False):
                    names.update(_unpacked_into(target, value, names))
            case ast.Assign([target], value):
                names.update(_unpacked_into(target, value, names))
            case ast.With(body=inner):
                _add_unpacked(inner, names)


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
                return _names_in(target)
            case _:
                return []


def _names_in(target: ast.expr) -> list[str]:
    names = (node for node in ast.walk(target) if isinstance(node, ast.Name))
    return [node.id for node in names if isinstance(node.ctx, ast.Store)]
