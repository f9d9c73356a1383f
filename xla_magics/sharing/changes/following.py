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
from xla_magics.source.names import FirstRead, NameUsage, globals_read, nested_code

GIVEN = frozenset({"device", "rank", "world_size"})  # the names that each core provides
UNNAMED = "(unnamed)"  # stands for what a cell may use without a name: see `SharedState.plan`
IPYTHON_OWN = frozenset({"In", "Out", "get_ipython", "exit", "quit", "_ih", "_oh", "_dh"})
_LOOKUPS = ("eval", "exec", "globals", "vars", "locals")  # these can read a name from a string


@dataclass(frozen=True)
class NameUse:
    """Where and how a cell comes to read a name."""

    read: FirstRead
    user: str | None = None  # the name whose code reads it
    is_guess: bool = False  # it may not be read at all

    @property
    def place(self) -> str:
        """Where it is read, in words for a message."""
        line = f"cell line {self.read.line}"
        return f"used by `{self.user}`, {line}" if self.user else line


@dataclass
class Followed:
    """The names that a cell may read, and the objects and the code that they lead to."""

    uses: dict[str, NameUse] = field(default_factory=dict)
    boxes: dict[str, Node] = field(default_factory=dict)  # of the names from the notebook
    code: list[CodeType] = field(default_factory=list)  # of the functions in those boxes
    linked: list[Node] = field(default_factory=list)  # shared objects in the cores' own names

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
    names: NameUsage,
    guesses: Iterable[str],
    given: Collection[str],
    scope: Mapping[str, Any],
    scan: ChangeScan,
    source_of: Callable[[str], Node | Links | None],
) -> Followed:
    """Find the names that a cell may read, and scan the objects that they hold.

    It starts from the cell's own reads and from `guesses`, and goes on to the globals of each
    function that it meets. The `given` names are skipped. `source_of` returns a name's box, or the
    links of its value if only the cores have that.
    """
    found = Followed()
    anywhere = NameUse(FirstRead(line=1, assigned_before=frozenset()), is_guess=True)
    waiting = [(name, NameUse(read)) for name, read in names.reads.items()]
    guessed = [(name, anywhere) for name in guesses if name in scope]
    while waiting or guessed:
        name, use = waiting.pop(0) if waiting else guessed.pop(0)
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
        if isinstance(source, Node):
            held = scan.visit_all([source])
            code = [node.value.__code__ for node in held if node.kind is FUNCTION]
            # Pickle finds a class by its name, as in `torch.save(model)`.
            for node in (node for node in held if node.kind in (CLASS, FUNCTION)):
                if scope.get(own := node.value.__qualname__) is node.value:
                    guessed.append((own, NameUse(use.read, name, is_guess=True)))
            found.boxes[name] = source
            found.code += code
            needs = {each for function in code for each in globals_read(function)}
        else:
            found.linked += scan.heap.find(source.keys)
            needs = set(source.reads)
        further = NameUse(use.read, name, use.is_guess)
        waiting += [(need, further) for need in sorted(needs - use.read.assigned_before)]
    return found


def loaded_submodules(modules: Iterable[str], attributes: Collection[str]) -> set[str]:
    """Returns the imported submodules of these modules that code with these attributes may use.

    `import a.b` binds only `a`, so a core would not know that it must import `a.b` too.
    """
    found: set[str] = set()
    waiting = list(modules)
    while waiting:
        parent = waiting.pop()
        children = {f"{parent}.{name}" for name in attributes} & sys.modules.keys()
        waiting += children - found
        found |= children
    return found


def _is_builtin_stand_in(name: str, value: object) -> bool:
    """Whether a name holds the built-in of that name, or a wrapper such as IPython's `open`."""
    builtin = getattr(builtins, name, None)
    return builtin is not None and builtin is getattr(value, "__wrapped__", value)
