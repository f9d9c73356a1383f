"""Finds the statements that change an installed library, which hold on one side only.

It goes by how the user's code is spelled, and never looks inside a library.
"""

import ast
import contextlib
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from xla_magics.base.figures import join_names
from xla_magics.sharing.values import kinds, switches
from xla_magics.sharing.values.identity import is_users_module
from xla_magics.sharing.values.placeholders import Placeholder
from xla_magics.source.names import outside_functions

# The names of the functions that are taken to change a library.
_CHANGES = re.compile(
    r"(set|use|enable|disable|patch|apply|install)(_\w+|[A-Z]\w*)?|\w*register\w*|update|rc"
    r"|set(err|context|recursionlimit)|add_safe_globals|field_size_limit|pandas"
)
# These follow the notebook, or mean nothing on the cores.
_HARMLESS = re.compile(
    r"^(os\.environ|sys\.(path|argv|stdout|stderr)|warnings|atexit|IPython|xla_magics)\b|logging\."
    r"|seed|rng|random\.|cuda|cudnn|use_spmd|use_deterministic_algorithms|"
    + "|".join(setter for _, setter in switches.GETTERS)
)
_LONGEST = 60  # characters of a statement in a note

_Found = dict[str, list[str]]  # each statement, with the dotted path that it changes


class LibraryStatements:
    """Remembers each side's changes to libraries, to say when the cores run without one."""

    def __init__(self, namespace: Mapping[str, Any], earlier_cells: Iterable[str] = ()) -> None:
        self._namespace = namespace
        self._imported: dict[str, str] = {}  # each name's dotted path
        self._in_notebook: _Found = {}
        self._on_cores: _Found = {}
        self._said: set[str] = set()
        for source in earlier_cells:
            with contextlib.suppress(SyntaxError, RecursionError):  # then it never ran
                self.notice(ast.parse(source))

    def notice(self, tree: ast.Module) -> None:
        """Note the changes in code that the notebook is about to run."""
        self._in_notebook |= self._find_changes(tree)

    def before_step(self, source: str, setup: str, are_cores_new: bool) -> Iterator[str]:
        """Yields a note on the changes that the cores lack. `setup` is the setup cell's source."""
        in_setup = self._find_changes(ast.parse(setup))
        in_cell = self._find_changes(ast.parse(source))
        found = self._in_notebook
        self._in_notebook = {}
        if missed := self._of_libraries(found, [*self._said, *in_setup, *in_cell]):
            self._said.update(missed)
            yield (
                f"The cores run without {_quote(missed)}: a change to an installed library stays "
                "in the notebook. Put it in the `%%tpu_setup` cell, which runs on the cores too."
            )
        if are_cores_new:
            found = self._on_cores
            self._on_cores = {}
            if lost := self._of_libraries(found, [*in_setup, *in_cell]):
                yield (
                    f"These cores start without an earlier step's {_quote(lost)}. Put it in the "
                    "`%%tpu_setup` cell, which runs again after each restart."
                )
        self._on_cores |= in_cell

    def _find_changes(self, tree: ast.Module) -> _Found:
        """Returns the statements that are spelled like changes, and notes the code's imports."""
        found: _Found = {}
        for node in outside_functions(tree):
            match node:
                case ast.Import(aliases):
                    for alias in aliases:
                        if alias.asname:
                            self._imported[alias.asname] = alias.name
                        else:  # `import a.b` binds only `a`
                            package = alias.name.partition(".")[0]
                            self._imported[package] = package
                case ast.ImportFrom(str(module), aliases):
                    self._imported |= {a.asname or a.name: f"{module}.{a.name}" for a in aliases}
                case ast.FunctionDef(decorator_list=calls) | ast.ClassDef(decorator_list=calls):
                    paths = {f"@{ast.unparse(c)}": _path(getattr(c, "func", c)) for c in calls}
                    found |= {
                        text: path for text, path in paths.items() if "register" in text and path
                    }
                case ast.stmt() if path := _changed_by(node):
                    found[ast.unparse(node)] = path
        own = {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and type(n.ctx) is ast.Store}
        rebound = own & self._imported.keys()
        return {text: path for text, path in found.items() if path[0] not in rebound}

    def _of_libraries(self, found: _Found, known: list[str]) -> list[str]:
        """Returns the statements that do change a library, without those that are `known`."""
        paths = {
            text: self._library_path(path) for text, path in found.items() if text not in known
        }
        return [text for text, path in paths.items() if path and not _HARMLESS.search(path)]

    def _library_path(self, path: list[str]) -> str | None:
        """Returns a path spelled from its library's name, or None if it is the user's own."""
        module = self._imported.get(path[0], "__main__")
        parent, _, last = module.rpartition(".")
        name = ""
        value = self._namespace.get(path[0])
        if type(value) is Placeholder:  # a step has assigned it
            value = None
        if issubclass(type(value), types.ModuleType | type | types.FunctionType):
            module, name = kinds.place_of(value)
        elif value is not None and getattr(sys.modules.get(parent), last, None) is not value:
            return None  # as after `models = {}`
        if module == "__main__" or any(
            is_users_module(sys.modules.get(x)) for x in (module, parent)
        ):
            return None
        return ".".join(filter(None, [module, name, *path[1:]]))


def _changed_by(node: ast.stmt) -> list[str]:
    """Returns the dotted path that a statement seems to change, or an empty list."""
    match node:
        case ast.Assign([target, *_]) | ast.AugAssign(target) | ast.Delete([target, *_]) if (
            isinstance(target, ast.Attribute | ast.Subscript)
        ):
            return _path(target)
        case ast.Expr(ast.Call(ast.Name("setattr" | "delattr"), [owner, *_])):
            return _path(owner)
        case ast.Expr(ast.Call(callee, args)) | ast.Assign(value=ast.Call(callee, args)):
            path = _path(callee)
            name = path[-1] if path else ""
            # As `set_peft_model_state_dict(model, weights)` does: that change travels by itself.
            acts_on_an_object = len(args) > 1 and not isinstance(args[0], ast.Constant)
            if _CHANGES.fullmatch(name) and ("register" in name or not acts_on_an_object):
                return path
    return []


def _path(node: ast.expr) -> list[str]:
    """Returns the names along an expression such as `a.b["key"].c`.

    It is empty if there is anything else on the way: `read(file).set_index(…)` sets no library.
    """
    match node:
        case ast.Name(name):
            return [name]
        case ast.Attribute(owner, name):
            path = _path(owner)
            return [*path, name] if path else []
        case ast.Subscript(owner):
            return _path(owner)
    return []


def _quote(statements: list[str]) -> str:
    return join_names([s if len(s) <= _LONGEST else f"{s[: _LONGEST - 1]}…" for s in statements])
