"""What step cells have set in libraries, by their spelling: new cores start without it."""

import ast
import re
import sys
from collections.abc import Iterator, Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any

from xla_magics.base.figures import join_names
from xla_magics.notebook.edited_spots import REGISTERING, SWITCHING, place_of, spelled_targets
from xla_magics.transfer.options import SETTERS
from xla_magics.transfer.sorting import is_users_module

_VERBS = (*SWITCHING, REGISTERING, "use_")
_RANDOM_STATE = re.compile("seed|rng|random")  # it comes home


class CoreEdits:
    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self._namespace = namespace
        self._imported: dict[str, str] = {}  # by step cells: the module that each name is from
        self._held: set[str] = set()
        self._last: tuple[str, set[str]] = "", set()  # a rerun need not be parsed again

    def begin_run(self, source: str, are_cores_new: bool) -> list[str]:
        """Returns what the user is to be told."""
        if source != self._last[0]:
            tree = ast.parse(source)
            self._imported.update(_imports(tree))
            self._last = source, set(self._spelled(tree))
        lost, edits = set[str](), self._last[1]
        if are_cores_new:
            lost, self._held = self._held - edits, set()
        self._held |= edits
        if not lost:
            return []
        return [
            "These cores start without what an earlier `%%tpu_step` set: "
            f"{join_names(sorted(lost))}. Run that code again if this cell needs it."
        ]

    def _spelled(self, tree: ast.Module) -> Iterator[str]:
        for path, name, is_key in spelled_targets(tree):
            if self._is_of_a_library(path[0]):
                yield ".".join(path) + (f"[{name!r}]" if is_key else f".{name}")
        for node in ast.walk(tree):
            match node:
                # Under `with`, it does not last.
                case ast.Expr(ast.Call() as call) | ast.Assign(value=ast.Call() as call):
                    path = tuple(ast.unparse(call.func).split("."))
                    is_global = _is_a_setter(path) and not _acts_on_an_object(call)
                    if is_global and self._is_of_a_library(path[0]):
                        yield ".".join(path)

    def _is_of_a_library(self, name: str) -> bool:
        """What is set in the notebook's own classes and modules comes home."""
        if type(value := self._namespace.get(name)) in (FunctionType, BuiltinFunctionType):
            module = value.__module__
        else:
            module = place[0] if (place := place_of(value)) else self._imported.get(name)
        return module not in (None, "__main__") and not is_users_module(sys.modules.get(module))


def _is_a_setter(path: tuple[str, ...]) -> bool:
    """In `pd.read_csv(file).set_index(…)`, what is set is no library."""
    is_named_so = path[-1] in SETTERS or path[-1].startswith(_VERBS)
    return (
        is_named_so
        and all(map(str.isidentifier, path))
        and not _RANDOM_STATE.search(".".join(path))
    )


def _acts_on_an_object(call: ast.Call) -> bool:
    """As `set_peft_model_state_dict(model, weights)` does. That comes home: no need to redo it."""
    return len(call.args) > 1 and not isinstance(call.args[0], ast.Constant)


def _imports(tree: ast.Module) -> Iterator[tuple[str, str]]:
    for node in ast.walk(tree):
        match node:
            case ast.Import(aliases):
                yield from ((a.asname or a.name.partition(".")[0], a.name) for a in aliases)
            case ast.ImportFrom(str(module), aliases):
                yield from ((a.asname or a.name, module) for a in aliases)
