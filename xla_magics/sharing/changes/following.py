"""Every name that a cell may read, also through the functions that it uses."""

import builtins
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from xla_magics.sharing.changes.change_scan import ChangeScan
from xla_magics.sharing.changes.heap import Node
from xla_magics.sharing.changes.offers import Links
from xla_magics.sharing.values.identity import CLASS, FUNCTION, is_code
from xla_magics.source.names import Names, Read, globals_read, nested_code

GIVEN = frozenset({"device", "rank", "world_size"})
UNNAMED = "(unnamed)"  # stands for what a cell may use without a name: see `Ledger.plan`
IPYTHON_OWN = frozenset({"In", "Out", "get_ipython", "exit", "quit", "_ih", "_oh", "_dh"})
_LOOKUPS = ("eval", "exec", "globals", "vars", "locals")


@dataclass(frozen=True)
class NameUse:
    read: Read
    user: str | None = None  # the name whose code reads it
    is_guess: bool = False  # it may not be read at all

    @property
    def place(self) -> str:
        return f"used by `{self.user}`, " * bool(self.user) + f"cell line {self.read.line}"


@dataclass
class Followed:
    uses: dict[str, NameUse] = field(default_factory=dict)
    boxes: dict[str, Node] = field(default_factory=dict)  # of those that the notebook provides
    code: list[CodeType] = field(default_factory=list)
    linked: list[Node] = field(default_factory=list)  # held by those that the cores provide

    @property
    def globals(self) -> set[str]:
        return {name for code in self.code for name in globals_read(code)}

    @property
    def filenames(self) -> set[str]:
        return {code.co_filename for code in self.code}

    @property
    def attributes(self) -> set[str]:
        return {name for code in self.code for c in nested_code(code) for name in c.co_names}


def follow(
    names: Names,
    guesses: Iterable[str],
    given: Collection[str],
    scope: Mapping[str, Any],
    scan: ChangeScan,
    source_of: Callable[[str], Node | Links | None],
) -> Followed:
    """`source_of` gives a name's box, or else the links of the cores' own value."""
    found, anywhere = Followed(), NameUse(Read(1, frozenset()), is_guess=True)
    waiting = [(name, NameUse(read)) for name, read in names.reads.items()]
    guessed = [(name, anywhere) for name in guesses if name in scope]
    while waiting or guessed:
        name, use = (waiting or guessed).pop(0)
        if name in found.uses or name in given or name in IPYTHON_OWN or name.startswith("__"):
            continue
        if name in scope and _is_builtin_stand_in(name, scope[name]):
            continue
        found.uses[name] = use
        if name in _LOOKUPS:  # `globals()[CFG.model]` may name any definition
            guessed += [(word, anywhere) for word in sorted(names.words) if word in scope]
            if name in ("eval", "globals"):
                guessed += [(each, anywhere) for each, value in scope.items() if is_code(value)]
        source = source_of(name) or Links()
        if isinstance(box := source, Node):
            held = scan.visit_all([box])
            code = [node.value.__code__ for node in held if node.kind is FUNCTION]
            # Pickle finds a class by its name, as in `torch.save(model)`.
            for node in (node for node in held if node.kind in (CLASS, FUNCTION)):
                if scope.get(own := node.value.__qualname__) is node.value:
                    guessed.append((own, NameUse(use.read, name, is_guess=True)))
            found.boxes[name], found.code = box, found.code + code
            needs = {each for function in code for each in globals_read(function)}
        else:
            assert isinstance(source, Links)
            found.linked += scan.heap.find(source.keys)
            needs = set(source.reads)
        further = NameUse(use.read, name, use.is_guess)
        waiting += [(need, further) for need in sorted(needs - use.read.assigned_before)]
    return found


def loaded_submodules(modules: Iterable[str], attributes: Collection[str]) -> set[str]:
    """`import a.b` binds only `a`, so follow the attributes that the code uses."""
    found, waiting = set[str](), list(modules)
    while waiting:
        parent = waiting.pop()
        children = {f"{parent}.{name}" for name in attributes} & sys.modules.keys()
        waiting += children - found
        found |= children
    return found


def _is_builtin_stand_in(name: str, value: Any) -> bool:
    """IPython puts an `open` of its own among the user's names."""
    builtin = getattr(builtins, name, None)
    return builtin is not None and builtin is getattr(value, "__wrapped__", value)
