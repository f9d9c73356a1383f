"""Finds the names to which a cell binds a loader's batches, by watching its loops run.

They are observed, not guessed from the code: a loop's first item must be the very object that a
loader gave. Only the cell is rewritten, so those of a script under `%run` are ordinary names.
"""

import ast
import collections
import copy
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from xla_magics.source.loop_variables import add_unpacked
from xla_magics.source.names import stored_in

WATCH = "__xla_magics_batches__"  # the name under which a rewritten cell finds its `BatchVariables`

_MOST_LOADERS = 8  # that one `zip` takes from
_Batches = collections.deque[Any]


class BatchVariables(ast.NodeTransformer):
    """Rewrites a cell's own `for` lines and calls of `next`, and is called by the result."""

    def __init__(
        self, namespace: dict[str, Any], listen: Callable[[_Batches | None], None]
    ) -> None:
        """Put this object among the cell's names.

        `listen` is given a list, to which each batch of any loader must be added until it is given
        None.
        """
        self._namespace = namespace
        self._listen = listen
        # The targets and the body of each rewritten statement, by its number.
        self._statements: list[tuple[list[ast.expr], list[ast.stmt]]] = []
        # For each batch variable, a function that gives the value it had when its loop ended.
        self._values: dict[str, Callable[[], object]] = {}
        self._just_taken: set[str] = set()
        namespace[WATCH] = self

    def close(self) -> frozenset[str]:
        """Stop watching. Returns the batch variables that no later statement has assigned."""
        namespace = self._namespace
        namespace.pop(WATCH, None)
        return frozenset(
            name
            for name, last_value in self._values.items()
            if name in namespace and namespace[name] is last_value()
        )

    def visit_For(self, node: ast.For) -> ast.AST:
        number = self._register([node.target], node.body)
        self.generic_visit(node)
        node.iter = _watcher_call("loop", node.iter, number, node.iter)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST | list[ast.AST]:
        match node.value:
            case ast.Call(func=ast.Name("next") as take):
                node.value.func = _watcher_call(
                    "taking", take, self._register(node.targets, []), take
                )
                return [node, ast.copy_location(ast.Expr(_watcher_call("taken", take)), node)]
        return node

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node  # its variables are not the cell's

    visit_AsyncFunctionDef = visit_ClassDef = visit_FunctionDef

    def loop(self, number: int, iterable: Iterable[Any]) -> Iterable[Any]:
        """What a rewritten `for` line iterates over, in place of `iterable`."""
        is_plain = type(iterable) in (range, list, tuple)
        return iterable if is_plain else self._items(number, iter(iterable))

    def taking(self, number: int, take: Callable[..., Any]) -> Callable[..., Any]:
        """The function that a rewritten assignment calls, in place of `next`."""
        self._just_taken = names = set[str]()
        return lambda *arguments: self._take(number, names, take, *arguments)

    def taken(self) -> None:
        """Note the values that the assignment from `next` has just bound."""
        self._note_values(self._just_taken)

    def _items(self, number: int, iterator: Iterator[Any]) -> Iterator[Any]:
        """The iterator's items, of which the first is checked for a batch.

        It holds on to no item, and ends when the loop does, also by `break` or an error.
        """
        names = set[str]()
        try:
            yield self._take(number, names, next, iterator)
            while True:
                yield next(iterator)
        except StopIteration:
            return
        finally:
            self._note_values(names)

    def _take(self, number: int, names: set[str], take: Callable[..., Any], *arguments: Any) -> Any:
        """Take an item, and add to `names` the variables that will get a batch or a part of one."""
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

    def _note_values(self, names: set[str]) -> None:
        for name in names & self._namespace.keys():
            value = self._namespace[name]
            try:  # a tensor must not outlive its name
                self._values[name] = weakref.ref(value)
            except TypeError:
                self._values[name] = lambda value=value: value  # type: ignore[misc]

    def _register(self, targets: list[ast.expr], body: list[ast.stmt]) -> ast.Constant:
        """Keep a statement's targets and body, and return its number as a node."""
        self._statements.append((targets, copy.deepcopy(body)))  # as the user wrote it
        return ast.Constant(len(self._statements) - 1)


def _watcher_call(method: str, place: ast.expr, *arguments: ast.expr) -> ast.expr:
    """A call of a `BatchVariables` method, at the position of the node `place`."""
    function = ast.Attribute(ast.Name(WATCH, ast.Load()), method, ast.Load())
    return ast.fix_missing_locations(ast.copy_location(ast.Call(function, [*arguments], []), place))


def _bound_to(target: ast.expr, item: object, batches: _Batches) -> Iterator[str]:
    """The names in a target that get a batch or a part of one, and not `enumerate`'s count."""
    if any(item is batch for batch in batches):
        yield from stored_in(target)
    elif isinstance(target, ast.Tuple | ast.List) and type(item) is tuple:
        for inner, part in zip(target.elts, item, strict=False):
            yield from _bound_to(inner, part, batches)
