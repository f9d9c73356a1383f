"""Finds where the notebook has edited libraries: by its code's spelling, and by looking."""

import ast
import collections
import contextlib
import dis
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from xla_magics.transfer.kinds import find
from xla_magics.transfer.library_edits import SAFE_GLOBALS, Spot, is_made_in_notebook, read_edits
from xla_magics.transfer.sorting import ATOMS, is_importable, is_users_module

# A core has streams and hooks of its own.
_THE_KERNEL_S = ("sys", "IPython", "ipykernel", "xla_magics", "__main__", "__mp_main__")
_CODE = frozenset({FunctionType, classmethod, staticmethod, property})
REGISTERING, SWITCHING = "register", ("set_", "enable_", "disable_", "add_safe_")


class EditedSpots:
    def __init__(self, namespace: dict[str, Any], earlier_cells: Iterable[str] = ()) -> None:
        self._namespace = namespace
        self._targets: set[tuple[tuple[str, ...], str, bool]] = set()  # owner, name, is it a key
        self._calls: set[tuple[str, ...]] = set()
        self._spots: set[Spot] = set()
        self.statements = collections.Counter[str]()  # how often each function was called as one
        self._has_run_code = self._is_running_code = True
        for source in earlier_cells:
            with contextlib.suppress(SyntaxError, RecursionError):
                self.notice(ast.parse(source))

    def notice(self, tree: ast.Module) -> None:
        """Code that the notebook is about to run."""
        self._targets.update(spelled_targets(tree))
        self._calls.update(_spelled_calls(tree))
        self.statements.update(_called_as_statements(tree))
        self._is_running_code = not _is_one_magic(tree)
        self._has_run_code |= self._is_running_code

    def read(self) -> dict[Spot, Any]:
        if self._has_run_code:  # looking would double the time of a rerun
            self._spots.update(
                self._spelled(), self._left_by_calls(), _holding_the_notebook_s_code()
            )
            self._has_run_code = self._is_running_code
        edits = read_edits(self._spots).items()
        return {spot: value for spot, value in edits if _follows(spot, value)}

    def _spelled(self) -> Iterator[Spot]:
        keys: dict[int, set[str]] = {}  # by the id of the table
        for path, name, is_key in self._targets:
            owner = self._named(path)
            if is_key and issubclass(type(owner), Mapping):
                keys.setdefault(id(owner), set()).add(name)
            elif not is_key and (place := place_of(owner)):
                yield Spot(*place, name)
        for module, names in _modules() if keys else ():
            if not keys.keys().isdisjoint(map(id, names.values())):
                for name, table in names.items():
                    yield from (Spot(module, name, key, True) for key in keys.pop(id(table), ()))

    def _left_by_calls(self) -> Iterator[Spot]:
        for path in self._calls:
            function = self._named(path)
            is_python = type(function) is FunctionType
            home = sys.modules.get(function.__globals__.get("__name__")) if is_python else None
            if path[-1] == "add_safe_globals":
                yield SAFE_GLOBALS
            elif path[-1].startswith(REGISTERING):
                yield from _in_tables_of(home)
                yield from _in_tables_of(self._named(path[:-1]))
            elif home:
                yield from _switches_of(function, home)

    def _named(self, path: tuple[str, ...]) -> Any:
        owner = self._namespace.get(path[0]) if path else None
        for step in path[1:]:
            owner = vars(owner).get(step) if issubclass(type(owner), ModuleType | type) else None
        return owner


def _spelled_calls(tree: ast.Module) -> Iterator[tuple[str, ...]]:
    """Those whose names say that they change a library. A decorator is only a name."""
    # A function may run only on the cores, where the notebook's default would undo its setting.
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda))
    in_functions = {node for function in functions for node in ast.walk(function)}
    for node in ast.walk(tree):
        match node:
            case ast.Name(name) | ast.Attribute(attr=name):
                is_switch = name.startswith(SWITCHING) and node not in in_functions
                if is_switch or name.startswith(REGISTERING):
                    yield tuple(ast.unparse(node).split("."))


def _called_as_statements(tree: ast.Module) -> Iterator[str]:
    """Only those that are sure to run."""
    for node in tree.body:
        match node:
            case ast.Expr(ast.Call(ast.Name(name) | ast.Attribute(attr=name))):
                yield name


def _in_tables_of(owner: Any) -> Iterator[Spot]:
    """What `@register_model` or `AttentionInterface.register` took of the notebook's code."""
    if (place := place_of(owner)) is None or place[0] in _THE_KERNEL_S:
        return
    for name, table in list(vars(owner).items()):
        if issubclass(type(table), dict) and not name.startswith("__"):
            keys = (key for key in _made_in_notebook(dict.copy(table)) if type(key) is str)
            yield from (Spot(place[0], f"{place[1]}.{name}".lstrip("."), key, True) for key in keys)


def _switches_of(function: FunctionType, home: ModuleType) -> Iterator[Spot]:
    """The globals that it assigns, as `torch.hub.set_dir` does, if all are plain values."""
    names = {
        step.argval for step in dis.get_instructions(function) if step.opname == "STORE_GLOBAL"
    }
    if home.__name__ not in _THE_KERNEL_S and all(type(vars(home).get(n)) in ATOMS for n in names):
        yield from (Spot(home.__name__, "", name) for name in names)


def spelled_targets(tree: ast.Module) -> Iterator[tuple[tuple[str, ...], str, bool]]:
    for node in ast.walk(tree):
        match node:
            case (
                ast.Attribute(owner, name, ast.Store())
                | ast.Subscript(owner, ast.Constant(str(name)), ast.Store())
                | ast.Call(ast.Name("setattr"), [owner, ast.Constant(str(name)), _])
            ):
                yield tuple(ast.unparse(owner).split(".")), name, type(node) is ast.Subscript


def _is_one_magic(tree: ast.Module) -> bool:
    match tree.body:
        case [ast.Expr(ast.Call(ast.Attribute(attr="run_cell_magic")))]:
            return True
    return False


def _holding_the_notebook_s_code() -> Iterator[Spot]:
    """However it got there: from a loop, a function or `mock.patch`."""
    for module, names in _modules():
        yield from (Spot(module, "", name) for name in _made_in_notebook(names))
    classes, seen = [object], set[int]()
    for cls in classes:
        fresh = [each for each in type.__subclasses__(cls) if id(each) not in seen]
        seen.update(map(id, fresh))
        classes += fresh
        if (found := _made_in_notebook(vars(cls))) and (place := place_of(cls)):
            yield from (Spot(*place, name) for name in found)


def _made_in_notebook(names: Mapping[str, Any]) -> list[str]:
    return [
        name
        for name, value in list(names.items())
        if (type(value) in _CODE or issubclass(type(value), type))
        and is_made_in_notebook(value)
        and name != "_"
    ]


def _modules() -> Iterator[tuple[str, dict[str, Any]]]:
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and name.partition(".")[0] not in _THE_KERNEL_S:
            yield name, object.__getattribute__(module, "__dict__").copy()  # a lazy one stays so


def place_of(owner: Any) -> tuple[str, str] | None:
    if issubclass(type(owner), ModuleType):
        return owner.__name__, ""
    is_class = issubclass(type(owner), type) and is_importable(owner)
    return (owner.__module__, owner.__qualname__) if is_class else None


def _follows(spot: Spot, value: Any) -> bool:
    if spot.is_key:
        is_plain = type(value) in ATOMS and type(find(spot.module, spot.path)) is dict  # no environ
        return (is_plain or callable(value)) and not is_users_module(sys.modules[spot.module])
    if is_users_module(sys.modules[spot.module]):  # all but its methods are shared objects
        return bool(spot.path) and hasattr(type(value), "__get__")
    return spot.module.partition(".")[0] not in _THE_KERNEL_S or type(value) in ATOMS
