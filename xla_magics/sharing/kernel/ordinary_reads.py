"""What a piece of ordinary code is about to read, also through the notebook's functions."""

import ast
import inspect
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType
from typing import Any

from xla_magics.base.frames import function_locals
from xla_magics.sharing.changes.following import IPYTHON_OWN
from xla_magics.sharing.changes.heap import held_by
from xla_magics.sharing.values.paths import Path, follow_path
from xla_magics.sharing.values.placeholders import UNBOUND
from xla_magics.source.accesses import Access, Usage, usage_of
from xla_magics.source.names import analyse, outside_functions

_EVALUATORS = ("eval", "exec", "globals")  # these read a global by the text of its name
_EXPANDED = re.compile(r"\$(\w+)|\{([^{}]*)\}")  # `$name` or `{code}` in a magic's line
_NAME = re.compile(r"""(?<![\w.'"-])[^\W\d]\w*""")
_MAGICS_OF_CODE = ("prun", "debug", "store")  # IPython shows its transformers none of it
_EXPANDING_CALLS = ("run_line_magic", "run_cell_magic", "system", "getoutput")


@dataclass(frozen=True)
class PartUse:
    """One use of a name, or of a part of its value."""

    access: Access
    path: Path
    is_certain: bool  # False where the code only holds something that would read it


@dataclass
class OrdinaryReads:
    """The names and parts that a piece of code uses, in order, found without running it.

    A use is certain or only possible. A read in a method that no code names, such as `forward`, is
    only possible: it brings a name home, but refuses nothing.
    """

    namespace: dict[str, Any]
    skipped: Collection[str]  # the names that the code pulls itself
    uses: list[PartUse] = field(default_factory=list)
    parts: dict[int, Any] = field(default_factory=dict)  # all that the uses hold, by id
    words: set[str] = field(default_factory=set)  # the attributes and texts in the certain code
    _defined: dict[str, list[CodeType]] = field(default_factory=dict)  # by the cell, by name
    _seen: set[tuple[Any, bool]] = field(default_factory=set)
    _methods: list[tuple[CodeType, frozenset[str]]] = field(default_factory=list)  # not yet named
    _follows_a_step: bool = False  # the code has run a step of its own by this point

    @classmethod
    def of_cell(cls, tree: ast.Module, namespace: dict[str, Any]) -> "OrdinaryReads":
        """Returns the reads of a cell that is about to run."""
        reading = cls(namespace, skipped=_pulled(tree))
        names = analyse(tree)
        usage = usage_of(_compile(tree))
        for node in outside_functions(tree):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                lines = range(_first_line(node), (node.end_lineno or 0) + 1)
                inside = [each for each in usage.definitions if each.co_firstlineno in lines]
                reading._defined.setdefault(node.name, []).extend(inside)
        made = frozenset(names.stores.keys() - names.reads.keys())
        reading._add_words(usage.words)
        for access in (access for access in usage.accesses if not access.is_local):
            read = names.reads.get(access.name)
            reading._add(access, is_certain=True, assigned=read.assigned_before if read else made)
            reading._note_step(access, usage)
        for name in _in_magic_lines(tree):
            reading._add(_read_of_name(name), is_certain=True, assigned=made)
        return reading._finished(made)

    @classmethod
    def after_a_step(
        cls, tree: ast.Module, stack: Iterable[FrameType], namespace: dict[str, Any]
    ) -> "OrdinaryReads":
        """Returns the reads of code that has called a step's magic, and goes on from `stack`."""
        reading = cls(namespace, _pulled(tree))
        for frame in stack:
            is_cell = not frame.f_code.co_flags & inspect.CO_OPTIMIZED
            usage = usage_of(_compile(tree) if is_cell else frame.f_code)
            local = dict(function_locals(frame))
            assigned: set[str] = set()
            reading._add_words(usage.words)
            for access in usage.accesses:
                is_later = access.line > frame.f_lineno  # a loop may return to the earlier ones
                if is_later and access.is_store and not access.steps:
                    assigned.add(access.name)
                elif not access.is_local or access.name in local:
                    is_certain = is_later and access.name not in assigned
                    reading._add(
                        access, is_certain, frozenset(), local if access.is_local else None
                    )
                if is_later:
                    reading._note_step(access, usage)
        return reading._finished(frozenset())

    def _add(
        self,
        access: Access,
        is_certain: bool,
        assigned: frozenset[str],
        local: Mapping[str, Any] | None = None,
    ) -> None:
        """Add a use, and the uses of each function that its value holds.

        `assigned` has the names that the cell has given a value of its own by then.
        """
        name = access.name
        is_certain = is_certain and not self._follows_a_step
        if name in self.skipped or name in IPYTHON_OWN or (access.is_store and not access.steps):
            return
        if not self._is_new((name, access.steps, access.is_store, access.is_local), is_certain):
            return
        for code in self._defined.get(name, ()):
            self._add_function(code, code.co_name != name, is_certain, assigned)
        if name in assigned:
            return
        path = follow_path(name, (local or self.namespace).get(name, UNBOUND), access)
        self.uses.append(PartUse(access, path, is_certain))
        self.parts.update((id(holder), holder) for _, (holder, _, _) in path.passed)
        if path.value is not UNBOUND:
            self._add_parts(path.value, is_certain, assigned)
        if name in _EVALUATORS or name in ("vars", "locals"):
            for word in set(_NAME.findall(" ".join(self.words))):
                self._add(_read_of_name(word), is_certain and name in _EVALUATORS, assigned)
        if is_certain and type(path.value) is str:  # it may serve as a key
            self._add_words({path.value})

    def _add_parts(self, value: object, is_certain: bool, assigned: frozenset[str]) -> None:
        """Note all that a value holds, and add the uses of the notebook's code in it."""
        for part in held_by([value]):
            self.parts[id(part)] = part
            if type(part) is FunctionType and part.__globals__ is self.namespace:
                self._add_function(part.__code__, _is_method(part), is_certain, assigned)
            elif issubclass(type(part), type) and part.__module__ == "__main__":
                # Pickle finds a class by its name, as in `torch.save(model)`.
                self._add(_read_of_name(part.__qualname__), is_certain=False, assigned=assigned)

    def _add_function(
        self, code: CodeType, is_method: bool, is_certain: bool, assigned: frozenset[str]
    ) -> None:
        """Add a function's uses of globals. A method waits until some code names it."""
        is_named = code.co_name in self.words or code.co_name == "__init__"
        if is_method and is_certain and not is_named:
            self._methods.append((code, assigned))
            return
        if not self._is_new(code, is_certain):
            return
        usage = usage_of(code)
        stored: set[str] = set()
        if is_certain:
            self._add_words(usage.words)
        for access in (access for access in usage.accesses if not access.is_local):
            if access.is_store and not access.steps:
                stored.add(access.name)
            self._add(access, is_certain and access.name not in stored, assigned)
            if is_certain:
                self._note_step(access, usage)

    def _note_step(self, access: Access, usage: Usage) -> None:
        """Note if the code runs a step here. Its later reads are judged once that has run."""
        words = (access.name, *(step.label for step in access.steps))
        calls_a_magic = "get_ipython" in words or "run_cell_magic" in words
        self._follows_a_step |= calls_a_magic and "tpu_step" in usage.words

    def _add_words(self, words: Collection[str]) -> None:
        """Note the attributes and texts that the code has, and add the methods that they name."""
        self.words.update(words)
        named = [each for each in self._methods if each[0].co_name in words]
        self._methods = [each for each in self._methods if each[0].co_name not in words]
        for code, assigned in named:
            self._add_function(code, is_method=False, is_certain=True, assigned=assigned)

    def _finished(self, made: frozenset[str]) -> "OrdinaryReads":
        """Add what a library may read for the code: `@fold` in a query, or `forward`'s names."""
        if "query" in self.words or "eval" in self.words:
            for name in re.findall(r"@(\w+)", " ".join(self.words)):
                self._add(_read_of_name(name), is_certain=False, assigned=made)
        methods, self._methods = self._methods, []
        for code, assigned in methods:
            self._add_function(code, is_method=False, is_certain=False, assigned=assigned)
        return self

    def _is_new(self, key: Any, is_certain: bool) -> bool:
        """Record a use or a function, and return whether it is new, or newly certain."""
        is_new = self._seen.isdisjoint([(key, True), (key, is_certain)])
        self._seen.add((key, is_certain))
        return is_new


def _read_of_name(name: str) -> Access:
    """Returns a read of a global name's whole value."""
    return Access(name, (), 0, is_store=False, is_local=False)


def _compile(tree: ast.Module) -> CodeType:
    code: CodeType = compile(tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    return code


def _first_line(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> int:
    return min(each.lineno for each in (node, *node.decorator_list))


def _is_method(function: FunctionType) -> bool:
    owner = function.__qualname__.rpartition(".")[0]
    return bool(owner) and not (owner.endswith("<locals>") or function.__name__ == "<lambda>")


def _magic_calls(tree: ast.Module) -> Iterable[list[str]]:
    """Yields the texts that each magic or shell command is called with, but a cell's body."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _EXPANDING_CALLS:
            yield [str(getattr(argument, "value", "")) for argument in node.args[:2]]


def _pulled(tree: ast.Module) -> set[str]:
    """Returns the names in the code's `%tpu_pull` lines."""
    lines = (texts[1] for texts in _magic_calls(tree) if texts[:-1] == ["tpu_pull"])
    return {name for line in lines for name in re.findall(r"\w+", line.partition("#")[0])}


def _in_magic_lines(tree: ast.Module) -> set[str]:
    """Returns the names that IPython evaluates in a line: `$name`, `{name}`, `%prun f()`."""
    expressions: list[str] = []
    for *magic, line in filter(None, _magic_calls(tree)):
        line = line.partition(" #")[0]
        if magic and magic[0] in _MAGICS_OF_CODE:
            expressions.append(line)
        else:
            expressions += (name or code for name, code in _EXPANDED.findall(line))
    return {name for text in expressions for name in _NAME.findall(text)}
