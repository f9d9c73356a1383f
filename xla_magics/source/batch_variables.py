"""Finds the names to which a cell binds a loader's batches, by watching its loops run."""

import ast
import collections
import copy
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from xla_magics.source.loop_variables import add_unpacked
from xla_magics.source.names import stored_in

WATCH = "__xla_magics_batches__"

_MOST_LOADERS = 8  # that one `zip` takes from
_Batches = collections.deque[Any]


class BatchVariables(ast.NodeTransformer):
    """Rewrites a cell's own `for` lines and calls of `next`, and is called by the result."""

    def __init__(
        self, namespace: dict[str, Any], listen: Callable[[_Batches | None], None]
    ) -> None:
        """`listen` names a list that gets each batch which a loader gives, until it is None."""
        self._namespace, self._listen = namespace, listen
        self._statements: list[tuple[list[ast.expr], list[ast.stmt]]] = []  # targets, and a body
        self._values: dict[str, Callable[[], Any]] = {}  # of the variables, when their loops ended
        self._just_taken: set[str] = set()
        namespace[WATCH] = self

    def close(self) -> frozenset[str]:
        """Returns the names that no later statement has given another value."""
        self._namespace.pop(WATCH, None)
        values = self._values.items()
        return frozenset(n for n, value in values if self._namespace.get(n, self) is value())

    def visit_For(self, node: ast.For) -> ast.AST:
        number = self._number([node.target], node.body)
        self.generic_visit(node)
        node.iter = _call("loop", node.iter, number, node.iter)
        return node

    def visit_Assign(self, node: ast.Assign) -> Any:
        match node.value:
            case ast.Call(func=ast.Name("next") as take):
                node.value.func = _call("taking", take, self._number(node.targets, []), take)
                return [node, ast.copy_location(ast.Expr(_call("taken", take)), node)]
        return node

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node  # its variables are not the cell's

    visit_AsyncFunctionDef = visit_ClassDef = visit_FunctionDef

    def loop(self, number: int, iterable: Iterable[Any]) -> Iterable[Any]:
        """Stands in for what a `for` line iterates over."""
        is_plain = type(iterable) in (range, list, tuple)
        return iterable if is_plain else self._items(number, iter(iterable))

    def taking(self, number: int, take: Callable[..., Any]) -> Callable[..., Any]:
        """Stands in for `next`."""
        self._just_taken = names = set[str]()
        return lambda *arguments: self._take(number, names, take, *arguments)

    def taken(self) -> None:
        self._note(self._just_taken)

    def _items(self, number: int, iterator: Iterator[Any]) -> Iterator[Any]:
        """It holds on to no item, and ends when the loop does, also by `break` or an error."""
        names = set[str]()
        try:
            yield self._take(number, names, next, iterator)
            while True:
                yield next(iterator)
        except StopIteration:
            return
        finally:
            self._note(names)

    def _take(self, number: int, names: set[str], take: Callable[..., Any], *arguments: Any) -> Any:
        """Takes an item, and adds to `names` those that it will give a part of a batch."""
        batches = _Batches(maxlen=_MOST_LOADERS)
        self._listen(batches)
        try:
            item = take(*arguments)
        finally:
            self._listen(None)
        targets, body = self._statements[number]
        names.update(name for target in targets for name in _bound_to(target, item, batches))
        if names:
            add_unpacked(body, names)
        return item

    def _note(self, names: set[str]) -> None:
        for name in names & self._namespace.keys():
            value = self._namespace[name]
            try:  # a tensor must not outlive its name
                self._values[name] = weakref.ref(value)
            except TypeError:
                self._values[name] = lambda value=value: value  # type: ignore[misc]

    def _number(self, targets: list[ast.expr], body: list[ast.stmt]) -> ast.Constant:
        self._statements.append((targets, copy.deepcopy(body)))  # as the user wrote it
        return ast.Constant(len(self._statements) - 1)


def _call(method: str, place: ast.expr, *arguments: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(WATCH, ast.Load()), method, ast.Load())
    return ast.fix_missing_locations(ast.copy_location(ast.Call(function, [*arguments], []), place))


def _bound_to(target: ast.expr, item: Any, batches: _Batches) -> Iterator[str]:
    """The names in a target that get a batch or a part of one, and not `enumerate`'s count."""
    if any(item is batch for batch in batches):
        yield from stored_in(target)
    elif isinstance(target, ast.Tuple | ast.List) and type(item) is tuple:
        for inner, part in zip(target.elts, item, strict=False):
            yield from _bound_to(inner, part, batches)
