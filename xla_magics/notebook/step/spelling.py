"""Find where the user's code sets a number that the run has seen, such as its batch."""

import ast
import contextlib
import numbers
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from xla_magics.base.places import is_users_file
from xla_magics.diagnose.facts import Spelling
from xla_magics.transfer.names import callee

_DEEPEST = 6  # of assignments and calls that a value is followed through
_EVALUATION = re.compile(r"(?i)(?<![a-z])(?:val|valid|validation|eval|test|infer|predict)(?![a-z])")
_ARITHMETIC = {ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv, ast.Add: operator.add}
_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Setting:
    keywords: re.Pattern[str]  # of the arguments that take it
    positions: Mapping[str, tuple[int, ...]]  # where these functions take it without a keyword
    names: re.Pattern[str]  # of the variables that hold it, where no such call is found
    afterwards: str


BATCH = Setting(
    re.compile(r"(?:\w+_)?batch_size|bs"),
    {"DataLoader": (1,), "BatchSampler": (1,), "split": (0,)},
    re.compile(r"(?i)(?:^|_)(?:batch_?(?:size|sz)?|bs|bsz)(?:$|_)"),
    "then rebuild the loader",
)
SIZE = Setting(
    re.compile(r"max_(?:seq_)?len(?:gth)?|seq_len|block_size|(?:img_|image_)?size|height|width"),
    dict.fromkeys(("Resize", "RandomResizedCrop", "RandomCrop", "CenterCrop"), (0, 1)),
    re.compile(r"(?i)len(?:gth)?$|block_size|^(?:im(?:g|age)_?)?size$|resolution"),
    "then rebuild the data set and the loader",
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


class Speller:
    def __init__(self, cells: Sequence[tuple[str, str]], namespace: Mapping[str, Any]) -> None:
        """`cells` has each one's text and label: the step's own first, then the latest."""
        self._sources: list[Source] = []
        for text, label in cells:
            with contextlib.suppress(SyntaxError, ValueError, RecursionError):
                self._sources.append(Source(text, label))
        self._namespace = namespace

    def find(self, setting: Setting, value: int, trains: bool = True) -> Spelling | None:
        self._setting, self._value = setting, value
        found = [
            (spelling.name or source.lines[call.lineno - 1], spelling)
            for source, call in self._calls()
            for argument in self._arguments(call)
            for spelling in self._follow(source, argument, ast.unparse(argument), 0)
        ] or [(name, self._named(name)) for name in self._candidates()]
        # Training and evaluation often have equal batches under two names.
        found.sort(key=lambda each: bool(_EVALUATION.search(each[0])) == trains)
        return found[0][1] if found else None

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
        return isinstance(found, numbers.Integral) and found == self._value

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
        tree = self._sources[0].tree
        owner, _, field = text.rpartition(".")
        classes = [n for n in tree.body if isinstance(n, ast.ClassDef) and n.name == owner]
        values = [*(v for each in classes for v in _assigned(each, field)), *_assigned(tree, text)]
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
        remark = self._setting.afterwards
        if own := self._in_the_step(name):
            remark = f"at {self._sources[0].label} line {own.lineno}"
        return Spelling(self._value, name, (f"{name} = ", ""), remark)

    def _quoted(self, source: Source, node: ast.expr) -> Spelling:
        """Their own line. Both sides of `Resize((512, 512))` change."""
        call = next((each for each in source.around(node) if isinstance(each, ast.Call)), None)
        others = self._arguments(call) if call and self._setting is SIZE else ()
        same = [n for n in others if (n.lineno, ast.dump(n)) == (node.lineno, ast.dump(node))]
        spans = sorted({(each.col_offset, each.end_col_offset) for each in (node, *same)})
        line = source.lines[node.lineno - 1].encode()  # the offsets count bytes
        cuts = [0, *(edge for span in spans for edge in span), len(line)]
        pieces = [
            line[start:end].decode() for start, end in zip(cuts[::2], cuts[1::2], strict=True)
        ]
        pieces[0] = pieces[0].lstrip()
        return Spelling(self._value, None, tuple(pieces), f"{source.label} line {node.lineno}")


def _root(node: ast.AST) -> ast.Name | None:
    """Of `CFG.train['batch']`, the name. None for anything but a variable."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node if isinstance(node, ast.Name) else None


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
