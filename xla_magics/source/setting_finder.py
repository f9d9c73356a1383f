"""Find where the user's code sets a number that the run has seen, such as its batch."""

import ast
import contextlib
import numbers
import operator
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from xla_magics.base.frames import is_users_file
from xla_magics.diagnose.facts import Spelling
from xla_magics.integrations.interface import Framework
from xla_magics.integrations.registry import FRAMEWORKS
from xla_magics.source.names import callee

_DEEPEST = 6  # of assignments and calls that a value is followed through
_EVALUATION = re.compile(r"(?i)(?<![a-z])(?:val|valid|validation|eval|test|infer|predict)(?![a-z])")
_ARITHMETIC = {ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv, ast.Add: operator.add}
_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class SettingPattern:
    keywords: re.Pattern[str]  # of the arguments that take it
    positions: Mapping[str, tuple[int, ...]]  # where these functions take it without a keyword
    names: re.Pattern[str]  # of the variables that hold it, where no such call is found
    afterwards: str


BATCH = SettingPattern(
    re.compile(r"(?:\w+_)?batch_size|bs"),
    {"DataLoader": (1,), "BatchSampler": (1,), "split": (0,)},
    re.compile(r"(?i)(?:^|_)(?:batch_?(?:size|sz)?|bs|bsz)(?:$|_)"),
    "run this first, and rebuild any loader made with it",
)
SIZE = SettingPattern(
    re.compile(r"max_(?:seq_)?len(?:gth)?|seq_len|block_size|(?:img_|image_)?size|height|width"),
    dict.fromkeys(("Resize", "RandomResizedCrop", "RandomCrop", "CenterCrop"), (0, 1)),
    re.compile(r"(?i)len(?:gth)?$|block_size|^(?:im(?:g|age)_?)?size$|resolution"),
    "run this first, and rebuild any data set made with it",
)
_ACCUMULATION = SettingPattern(
    re.compile("|".join(each.accumulation_keyword for each in FRAMEWORKS.values())),
    {},
    re.compile(r"(?i)accum|grad_?acc"),
    "run this first",
)


class Source:
    def __init__(self, text: str, label: str) -> None:
        self.lines, self.label, self.tree = text.split("\n"), label, ast.parse(text)
        self.parents = {
            child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)
        }

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def function_of(self, node: ast.AST) -> _Function | None:
        return next((each for each in self.around(node) if isinstance(each, _Function)), None)


class SettingFinder:
    def __init__(self, cells: Sequence[tuple[str, str]], namespace: Mapping[str, Any]) -> None:
        """`cells` has each one's text and label: the step's own first, then the latest."""
        self._sources: list[Source] = []
        for text, label in cells:
            with contextlib.suppress(SyntaxError, ValueError, RecursionError):
                self._sources.append(Source(text, label))
        self._namespace = namespace
        self._value: int | None = None  # that is looked for

    def find(self, setting: SettingPattern, value: int, trains: bool = True) -> Spelling | None:
        self._setting, self._value = setting, value
        found = self._in_calls() or [(name, self._named(name)) for name in self._candidates()]
        # Training and evaluation often have equal batches under two names.
        found.sort(key=lambda each: bool(_EVALUATION.search(each[0])) == trains)
        if not found or setting is not BATCH:
            return found[0][1] if found else None
        return self._with_rebuilds(found[0][1])

    def find_accumulation(self, framework: Framework | None, seen: int | None) -> Spelling | None:
        """At best with the value that the run has `seen`. A `Trainer` without one gets one."""
        self._setting, self._value = _ACCUMULATION, None
        found = [spelling for _, spelling in self._in_calls()]
        terms = FRAMEWORKS.get(framework or "")
        if terms and terms.runs_the_loop:
            calls = (
                (s, call)
                for s, call in self._calls()
                if callee(call).endswith(terms.settings_class)
            )
            found += (self._inserted(*each, terms.accumulation_keyword) for each in calls)
            return next(iter(found), None)
        found += map(self._named, self._candidates())
        return min(found, key=lambda each: each.value != seen, default=None)

    def _in_calls(self) -> list[tuple[str, Spelling]]:
        return [
            (spelling.name or source.lines[call.lineno - 1], spelling)
            for source, call in self._calls()
            for argument in self._arguments(call)
            for spelling in self._follow(source, argument, ast.unparse(argument), 0)
        ]

    def _with_rebuilds(self, spelling: Spelling) -> Spelling:
        """A loader that the notebook has built keeps its old batch."""
        kind = getattr(sys.modules.get("torch.utils.data"), "DataLoader", ())
        loaders = {n: v for n, v in self._namespace.items() if issubclass(type(v), kind)}
        stale = {name for name, each in loaders.items() if each.batch_size == spelling.value}
        stale &= _names_in(self._sources[0].tree)
        statements, parts = list[str](), set[str]()
        for source in self._sources:
            is_rerun = source is self._sources[0] or spelling.remark.startswith(source.label)
            for node in (n for n in reversed(source.tree.body) if isinstance(n, ast.Assign)):
                names = _names_in(*node.targets)
                is_part = names & parts and spelling.name in [
                    *map(ast.unparse, ast.walk(node.value))
                ]
                if (names & stale or is_part) and not is_rerun:
                    statements.insert(0, "\n".join(source.lines[node.lineno - 1 : node.end_lineno]))
                    parts |= _names_in(node.value)
                stale, parts = stale - names, parts - names
        remark = "run these lines first" if statements and not spelling.number else spelling.remark
        return replace(spelling, remark=remark, rebuilds=tuple(statements))

    def _calls(self) -> Iterator[tuple[Source, ast.Call]]:
        for source in self._sources:
            yield from ((source, n) for n in ast.walk(source.tree) if isinstance(n, ast.Call))

    def _arguments(self, call: ast.Call) -> Iterator[ast.expr]:
        places = self._setting.positions.get(callee(call), ())
        given = [argument for place, argument in enumerate(call.args) if place in places]
        given += [k.value for k in call.keywords if self._setting.keywords.fullmatch(k.arg or "")]
        for argument in given:
            yield from argument.elts if isinstance(argument, ast.Tuple | ast.List) else [argument]

    def _follow(self, source: Source, node: ast.expr, text: str, depth: int) -> Iterator[Spelling]:
        """`text` is the node, or a part of it that is meant: `cfg.size` of `cfg`."""
        expression = ast.parse(text, mode="eval").body
        root = _root(expression)
        if root is None:
            is_whole = text == ast.unparse(node) and node.lineno == node.end_lineno
            if is_whole and self._is_the_value(expression):
                yield self._quoted(source, node)
            return
        origins = list(self._origins(source, node, root.id)) if depth < _DEEPEST else []
        is_local = self._is_local(source, node, root.id)
        if not is_local and self._is_the_value(expression):
            # The step assigns it anew in each run, so a change in another cell would be lost.
            assigned = [(s, n) for s, n in origins if s is self._sources[0] and _root(n)]
            if not assigned:
                yield self._named(text)
                return
        for other, origin in origins:
            if not (rest := text[len(root.id) :]) or _root(origin):
                yield from self._follow(other, origin, ast.unparse(origin) + rest, depth + 1)

    def _is_local(self, source: Source, node: ast.AST, name: str) -> bool:
        function = source.function_of(node)
        return function is not None and (
            name in _parameters(function) or any(_assigned(function, name))
        )

    def _origins(
        self, source: Source, node: ast.AST, name: str
    ) -> Iterator[tuple[Source, ast.expr]]:
        """What the name was given: by an assignment, by a caller, or as a default."""
        function = source.function_of(node)
        if function is None or not self._is_local(source, node, name):
            yield from ((self._sources[0], each) for each in _assigned(self._sources[0].tree, name))
            return
        yield from ((source, each) for each in _assigned(function, name))
        if name not in (parameters := _parameters(function)):
            return
        owner = source.parents[function]
        is_method = isinstance(owner, ast.ClassDef)
        called = getattr(owner, "name", "") if function.name == "__init__" else function.name
        place = list(parameters).index(name) - is_method
        for other, call in self._calls():
            if callee(call) == called and place >= 0:
                given = [
                    *call.args[place : place + 1],
                    *(k.value for k in call.keywords if k.arg == name),
                ]
                if given:
                    yield other, given[0]
                elif default := parameters[name]:
                    yield source, default

    def _is_the_value(self, node: ast.AST) -> bool:
        found = self._evaluate(node)
        is_count = isinstance(found, numbers.Integral) and not isinstance(found, bool)
        return is_count and int(found) > 0 and self._value in (None, found)

    def _evaluate(self, node: ast.AST, depth: int = 0) -> Any:
        """Without calling anything. What the step's cell assigns is on the cores, so it is read."""
        if isinstance(node, ast.Constant):
            return node.value if type(node.value) in (int, str) else None
        if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
            left, right = (self._evaluate(side, depth) for side in (node.left, node.right))
            is_plain = type(left) is type(right) is int and right
            return _ARITHMETIC[type(node.op)](left, right) if is_plain else None
        if _root(node) is None or depth > _DEEPEST:
            return None
        if own := self._in_the_step(ast.unparse(node)):
            return self._evaluate(own, depth + 1)
        with contextlib.suppress(Exception):  # a property of the user's may raise anything
            if isinstance(node, ast.Name):
                return self._namespace[node.id]
            if isinstance(node, ast.Attribute):
                return getattr(self._evaluate(node.value, depth), node.attr)
            if isinstance(node, ast.Subscript):
                return self._evaluate(node.value, depth)[self._evaluate(node.slice)]
        return None

    def _in_the_step(self, text: str) -> ast.expr | None:
        """What the step's cell gives a variable: also in a class, a dict or a call's keywords."""
        tree, node = self._sources[0].tree, ast.parse(text, mode="eval").body
        values: list[ast.expr] = []
        if isinstance(node, ast.Attribute | ast.Subscript):
            owner = ast.unparse(node.value)
            field = node.attr if isinstance(node, ast.Attribute) else self._evaluate(node.slice)
            made = self._in_the_step(owner)
            owner = callee(made) if isinstance(made, ast.Call) else owner
            classes = [n for n in tree.body if isinstance(n, ast.ClassDef) and n.name == owner]
            values += (value for each in classes for value in _assigned(each, field))
            values += (each.value for each in getattr(made, "keywords", ()) if each.arg == field)
            items = zip(made.keys, made.values, strict=True) if isinstance(made, ast.Dict) else ()
            values += (value for key, value in items if getattr(key, "value", None) == field)
        values += _assigned(tree, text)
        return values[-1] if values else None

    def _candidates(self) -> Iterator[str]:
        """Variables with a fitting name and the value, also in a class or a dict of settings."""
        tree = self._sources[0].tree
        stored = [
            n for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
        ]
        for name in dict.fromkeys([*(node.id for node in stored), *self._namespace]):
            value = self._namespace.get(name)
            parts = {name: name}
            if isinstance(value, dict) and len(value) < 500:
                parts |= {f"{name}[{key!r}]": key for key in value if isinstance(key, str)}
            elif _holds_settings(value):
                parts |= {f"{name}.{key}": key for key in dir(value) if key.isidentifier()}
            for text, last in parts.items() if name.isidentifier() and name[0] != "_" else ():
                is_named = self._setting.names.search(last)
                if is_named and self._is_the_value(ast.parse(text, mode="eval").body):
                    yield text

    def _named(self, name: str) -> Spelling:
        own = self._in_the_step(name)
        if own and own.lineno == own.end_lineno:
            return replace(self._quoted(self._sources[0], own), name=name)
        value, line = int(self._evaluate(ast.parse(name, mode="eval").body)), f"{name} = "
        remark = f"after cell line {own.end_lineno}" if own else self._setting.afterwards
        return Spelling(value, name, line, ((len(line), len(line)),), remark)

    def _quoted(self, source: Source, node: ast.expr) -> Spelling:
        """Their own line. Both sides of `Resize((512, 512))` change."""
        call = next((each for each in source.around(node) if isinstance(each, ast.Call)), None)
        others = self._arguments(call) if call and self._setting is SIZE else ()
        same = [n for n in others if (n.lineno, ast.dump(n)) == (node.lineno, ast.dump(node))]
        spans = {(each.col_offset, each.end_col_offset or 0) for each in (node, *same)}
        return self._in_line(source, node.lineno, sorted(spans), int(self._evaluate(node)))

    def _inserted(self, source: Source, call: ast.Call, keyword: str) -> Spelling:
        if call.keywords:
            number, column, form = call.keywords[0].lineno, call.keywords[0].col_offset, "{}, "
        else:
            last = call.args[-1] if call.args else call
            number, column = last.end_lineno or 0, (last.end_col_offset or 0) - (not call.args)
            form = ", {}" if call.args else "{}"
        spelling = self._in_line(source, number, [(column, column)], 1)
        return replace(spelling, form=form.format(f"{keyword}={{}}"))

    def _in_line(
        self, source: Source, number: int, spans: list[tuple[int, int]], value: int
    ) -> Spelling:
        line = source.lines[number - 1]
        head = line.encode()  # the offsets count bytes
        places = tuple((len(head[:a].decode()), len(head[:b].decode())) for a, b in spans)
        remark = f"{source.label} line {number}" + ", then rerun that cell" * (
            source.label != "cell"
        )
        return Spelling(value, None, line, places, remark, number)


def _root(node: ast.AST) -> ast.Name | None:
    """Of `CFG.train['batch']`, the name. None for anything but a variable."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node if isinstance(node, ast.Name) else None


def _names_in(*trees: ast.AST) -> set[str]:
    return {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _parameters(function: _Function) -> dict[str, ast.expr | None]:
    """With their defaults."""
    given = function.args
    names = [each.arg for each in (*given.posonlyargs, *given.args, *given.kwonlyargs)]
    defaults = [*given.defaults, *given.kw_defaults]
    return dict(zip(names, [None] * (len(names) - len(defaults)) + defaults, strict=True))


def _assigned(scope: ast.AST, target: str) -> Iterator[ast.expr]:
    """The values that a scope's own statements give to a variable."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            for each in node.targets if isinstance(node, ast.Assign) else [node.target]:
                names, values = getattr(each, "elts", [each]), [node.value]
                values = getattr(node.value, "elts", []) if names != [each] else values
                pairs = zip(names, values, strict=False)
                yield from (value for name, value in pairs if ast.unparse(name) == target)
        elif isinstance(node, ast.stmt) and not isinstance(node, _Function | ast.ClassDef):
            yield from _assigned(node, target)


def _holds_settings(value: object) -> bool:
    """Not a loader or a model, whose `batch_size` cannot be set."""
    kind = value if isinstance(value, type) else type(value)
    if isinstance(value, ModuleType):
        return is_users_file(getattr(value, "__file__", None) or "<frozen>")
    is_simple = kind.__name__ in ("Namespace", "SimpleNamespace")
    is_named = re.search(r"(?i)cfg|conf|args|param|setting|flags", kind.__name__)
    return bool(is_simple or is_named)
