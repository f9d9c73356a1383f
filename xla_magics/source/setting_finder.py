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

from xla_magics.base.debug_log import Suppressed
from xla_magics.base.frames import is_users_file
from xla_magics.diagnose.facts import Spelling
from xla_magics.integrations.interface import Framework
from xla_magics.integrations.registry import FRAMEWORKS
from xla_magics.source.names import callee

_DEEPEST = 6  # of assignments and calls that a value is followed through
_MOST_KEYS = 500  # a dict with this many holds data, not settings
_EVALUATION = re.compile(r"(?i)(?<![a-z])(?:val|valid|validation|eval|test|infer|predict)(?![a-z])")
_ARITHMETIC = {ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv, ast.Add: operator.add}
_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class SettingPattern:
    """How to recognise one kind of setting, such as the batch size, in the user's code."""

    keywords: re.Pattern[str]  # of the arguments that take it
    positions: Mapping[str, tuple[int, ...]]  # where these functions take it without a keyword
    names: re.Pattern[str]  # of the variables that hold it, where no such call is found
    afterwards: str  # what to tell the user to do with a line that assigns such a variable


BATCH = SettingPattern(
    keywords=re.compile(r"(?:\w+_)?batch_size|bs"),
    positions={"DataLoader": (1,), "BatchSampler": (1,), "split": (0,)},
    names=re.compile(r"(?i)(?:^|_)(?:batch_?(?:size|sz)?|bs|bsz)(?:$|_)"),
    afterwards="run this first, and rebuild any loader made with it",
)
SIZE = SettingPattern(
    keywords=re.compile(
        r"max_(?:seq_)?len(?:gth)?|seq_len|block_size|(?:img_|image_)?size|height|width"
    ),
    positions=dict.fromkeys(("Resize", "RandomResizedCrop", "RandomCrop", "CenterCrop"), (0, 1)),
    names=re.compile(r"(?i)len(?:gth)?$|block_size|^(?:im(?:g|age)_?)?size$|resolution"),
    afterwards="run this first, and rebuild any data set made with it",
)
_ACCUMULATION = SettingPattern(
    keywords=re.compile("|".join(each.accumulation_keyword for each in FRAMEWORKS.values())),
    positions={},
    names=re.compile(r"(?i)accum|grad_?acc"),
    afterwards="run this first",
)


class _ParsedCell:
    """One cell's lines and syntax tree. Its `label` is what a remark calls the cell."""

    def __init__(self, text: str, label: str) -> None:
        self.lines = text.split("\n")
        self.label = label
        self.tree = ast.parse(text)
        self.parents = {
            child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)
        }

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """The nodes that contain this one, innermost first."""
        while node in self.parents:
            node = self.parents[node]
            yield node

    def function_of(self, node: ast.AST) -> _Function | None:
        """The innermost function that contains a node, or None."""
        return next((each for each in self.around(node) if isinstance(each, _Function)), None)


class SettingFinder:
    """Searches a notebook's cells for the variable or the line that sets a number.

    It follows the arguments of the calls that take such a setting back to where they are given.
    Where there is no such call, it looks for a variable with a fitting name.
    """

    def __init__(self, cells: Sequence[tuple[str, str]], namespace: Mapping[str, Any]) -> None:
        """`cells` has each one's text and label: the step's own first, then the latest."""
        self._sources: list[_ParsedCell] = []
        for text, label in cells:
            with contextlib.suppress(SyntaxError, ValueError, RecursionError):  # it is no Python
                self._sources.append(_ParsedCell(text, label))
        self._namespace = namespace
        self._value: int | None = None  # that is looked for; with None, any count will do

    def find(self, setting: SettingPattern, value: int, trains: bool = True) -> Spelling | None:
        """Where the code gives the setting this value, or None if that is not found.

        Training and evaluation often have equal batches under two names, so `trains` chooses.
        """
        self._setting = setting
        self._value = value
        found = self._in_calls() or [
            (name, self._spell_variable(name)) for name in self._candidates()
        ]
        if not found:
            return None
        fitting = [each for text, each in found if bool(_EVALUATION.search(text)) != trains]
        spelling = fitting[0] if fitting else found[0][1]
        return self._with_rebuilds(spelling) if setting is BATCH else spelling

    def find_accumulation(self, framework: Framework | None, seen: int | None) -> Spelling | None:
        """Where the code sets its gradient accumulation, at best to what the run has `seen`.

        For a `Trainer` that is given none, it is the place at which to insert the keyword.
        """
        self._setting = _ACCUMULATION
        self._value = None
        found = [spelling for _, spelling in self._in_calls()]
        terms = FRAMEWORKS.get(framework or "")
        if terms and terms.runs_the_loop:
            for source, call in self._calls():
                if callee(call).endswith(terms.settings_class):
                    found.append(self._spell_new_keyword(source, call, terms.accumulation_keyword))
        else:
            found += [self._spell_variable(name) for name in self._candidates()]
            found.sort(key=lambda each: each.value != seen)
        return found[0] if found else None

    def _in_calls(self) -> list[tuple[str, Spelling]]:
        """The spellings that calls lead to, each after its variable's name or its call's line."""
        return [
            (spelling.name or source.lines[call.lineno - 1], spelling)
            for source, call in self._calls()
            for argument in self._arguments(call)
            for spelling in self._follow(source, argument, ast.unparse(argument), depth=0)
        ]

    def _with_rebuilds(self, spelling: Spelling) -> Spelling:
        """The spelling, with the statements that make the notebook's loaders again.

        A loader that was built in an earlier cell keeps its old batch.
        """
        step = self._sources[0]
        stale = self._loaders_with_batch(spelling.value) & _names_in(step.tree)
        statements: list[str] = []
        ingredients: set[str] = set()  # the names that those statements read, such as a sampler's
        for source in self._sources:
            is_rerun = source is step or spelling.remark.startswith(source.label)
            assignments = [node for node in source.tree.body if isinstance(node, ast.Assign)]
            for node in reversed(assignments):
                names = _names_in(*node.targets)
                is_stale_ingredient = names & ingredients and _mentions(node.value, spelling.name)
                if (names & stale or is_stale_ingredient) and not is_rerun:
                    statements.insert(0, "\n".join(source.lines[node.lineno - 1 : node.end_lineno]))
                    ingredients |= _names_in(node.value)
                stale -= names
                ingredients -= names
        remark = "run these lines first" if statements and not spelling.number else spelling.remark
        return replace(spelling, remark=remark, rebuilds=tuple(statements))

    def _loaders_with_batch(self, size: int) -> set[str]:
        """The names of the notebook's `DataLoader`s that have this batch size."""
        loader_class = getattr(sys.modules.get("torch.utils.data"), "DataLoader", ())
        return {
            name
            for name, value in self._namespace.items()
            if issubclass(type(value), loader_class) and value.batch_size == size
        }

    def _calls(self) -> Iterator[tuple[_ParsedCell, ast.Call]]:
        for source in self._sources:
            for node in ast.walk(source.tree):
                if isinstance(node, ast.Call):
                    yield source, node

    def _arguments(self, call: ast.Call) -> Iterator[ast.expr]:
        """A call's arguments that may hold the setting, with a tuple or a list taken apart."""
        places = self._setting.positions.get(callee(call), ())
        given = [argument for place, argument in enumerate(call.args) if place in places]
        given += [
            each.value for each in call.keywords if self._setting.keywords.fullmatch(each.arg or "")
        ]
        for argument in given:
            yield from argument.elts if isinstance(argument, ast.Tuple | ast.List) else [argument]

    def _follow(
        self, source: _ParsedCell, node: ast.expr, text: str, depth: int
    ) -> Iterator[Spelling]:
        """The places that give an expression the value, following its variable to its origins.

        `text` is the node, or the part of it that is meant, as `cfg.size` is of `cfg`.
        """
        expression = _parse(text)
        root = _root_name(expression)
        if root is None:
            is_whole = text == ast.unparse(node) and node.lineno == node.end_lineno
            if is_whole and self._is_the_value(expression):
                yield self._spell_in_place(source, node)
            return
        origins = list(self._origins(source, node, root.id)) if depth < _DEEPEST else []
        is_local = self._is_local(source, node, root.id)
        if not is_local and self._is_the_value(expression):
            # If the step copies it from another variable in each run, that one is to be changed.
            step = self._sources[0]
            if not any(cell is step and _root_name(origin) for cell, origin in origins):
                yield self._spell_variable(text)
                return
        rest = text[len(root.id) :]  # the attributes and keys after the name
        for other, origin in origins:
            if not rest or _root_name(origin):
                yield from self._follow(other, origin, ast.unparse(origin) + rest, depth + 1)

    def _is_local(self, source: _ParsedCell, node: ast.AST, name: str) -> bool:
        function = source.function_of(node)
        return function is not None and (
            name in _parameters(function) or any(_assigned(function, name))
        )

    def _origins(
        self, source: _ParsedCell, node: ast.AST, name: str
    ) -> Iterator[tuple[_ParsedCell, ast.expr]]:
        """The expressions that give a name its value: in an assignment, a call or a default."""
        function = source.function_of(node)
        if function is None or not self._is_local(source, node, name):
            yield from ((self._sources[0], each) for each in _assigned(self._sources[0].tree, name))
            return
        yield from ((source, each) for each in _assigned(function, name))
        if name in _parameters(function):
            yield from self._passed_for(source, function, name)

    def _passed_for(
        self, source: _ParsedCell, function: _Function, parameter: str
    ) -> Iterator[tuple[_ParsedCell, ast.expr]]:
        """What each call of a function gives one of its parameters, or else the default."""
        parameters = _parameters(function)
        owner = source.parents[function]
        called = getattr(owner, "name", "") if function.name == "__init__" else function.name
        place = list(parameters).index(parameter)
        if isinstance(owner, ast.ClassDef):
            place -= 1  # a call does not pass `self`
        if place < 0:
            return
        for other, call in self._calls():
            if callee(call) != called:
                continue
            given = call.args[place : place + 1]
            given += [keyword.value for keyword in call.keywords if keyword.arg == parameter]
            if given:
                yield other, given[0]
            elif default := parameters[parameter]:
                yield source, default

    def _is_the_value(self, node: ast.AST) -> bool:
        """Whether an expression gives the positive count that is looked for."""
        found = self._evaluate(node)
        is_count = isinstance(found, numbers.Integral) and not isinstance(found, bool)
        return is_count and int(found) > 0 and self._value in (None, found)

    def _evaluate(self, node: ast.AST, depth: int = 0) -> Any:
        """An expression's value, or None if finding it would take a call.

        What the step's own cell assigns is on the cores, so that is read from its code.
        """
        if isinstance(node, ast.Constant):
            return node.value if type(node.value) in (int, str) else None
        if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
            left, right = (self._evaluate(side, depth) for side in (node.left, node.right))
            is_plain = type(left) is type(right) is int and right
            return _ARITHMETIC[type(node.op)](left, right) if is_plain else None
        if _root_name(node) is None or depth > _DEEPEST:
            return None
        if own := self._in_the_step(ast.unparse(node)):
            return self._evaluate(own, depth + 1)
        with (
            Suppressed(Exception, doing="reading a property that may hold a setting"),
            contextlib.suppress(LookupError, AttributeError),  # the notebook has no such variable
        ):
            if isinstance(node, ast.Name):
                return self._namespace[node.id]
            if isinstance(node, ast.Attribute):
                return getattr(self._evaluate(node.value, depth), node.attr)
            if isinstance(node, ast.Subscript):
                return self._evaluate(node.value, depth)[self._evaluate(node.slice)]
        return None

    def _in_the_step(self, text: str) -> ast.expr | None:
        """The last expression that the step's own cell gives a variable, or None."""
        node = _parse(text)
        values: list[ast.expr] = []
        if isinstance(node, ast.Attribute | ast.Subscript):
            values += self._field_in_the_step(node)
        values += _assigned(self._sources[0].tree, text)
        return values[-1] if values else None

    def _field_in_the_step(self, node: ast.Attribute | ast.Subscript) -> Iterator[ast.expr]:
        """What the step's cell gives a field: in a class's body, a call's keywords or a dict."""
        owner = ast.unparse(node.value)
        field = node.attr if isinstance(node, ast.Attribute) else self._evaluate(node.slice)
        made = self._in_the_step(owner)
        class_name = callee(made) if isinstance(made, ast.Call) else owner
        for statement in self._sources[0].tree.body:
            if isinstance(statement, ast.ClassDef) and statement.name == class_name:
                yield from _assigned(statement, field)
        if isinstance(made, ast.Call):
            yield from (keyword.value for keyword in made.keywords if keyword.arg == field)
        elif isinstance(made, ast.Dict):
            for key, value in zip(made.keys, made.values, strict=True):
                if getattr(key, "value", None) == field:
                    yield value

    def _candidates(self) -> Iterator[str]:
        """Variables with a fitting name and the value, also in a class or a dict of settings."""
        tree = self._sources[0].tree
        stored = [
            each
            for each in ast.walk(tree)
            if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)
        ]
        for name in dict.fromkeys([*(node.id for node in stored), *self._namespace]):
            if not name.isidentifier() or name.startswith("_"):
                continue
            value = self._namespace.get(name)
            parts = {name: name}  # each spelling, with its last name or key
            if isinstance(value, dict) and len(value) < _MOST_KEYS:
                parts |= {f"{name}[{key!r}]": key for key in value if isinstance(key, str)}
            elif _holds_settings(value):
                parts |= {f"{name}.{key}": key for key in dir(value) if key.isidentifier()}
            for text, last in parts.items():
                is_named = self._setting.names.search(last)
                if is_named and self._is_the_value(_parse(text)):
                    yield text

    def _spell_variable(self, name: str) -> Spelling:
        """The spelling for a variable: the step's line that assigns it, or else a new line."""
        own = self._in_the_step(name)
        if own and own.lineno == own.end_lineno:
            return replace(self._spell_in_place(self._sources[0], own), name=name)
        line = f"{name} = "
        return Spelling(
            value=int(self._evaluate(_parse(name))),
            name=name,
            line=line,
            spans=((len(line), len(line)),),
            remark=f"after cell line {own.end_lineno}" if own else self._setting.afterwards,
        )

    def _spell_in_place(self, source: _ParsedCell, node: ast.expr) -> Spelling:
        """The spelling that quotes a node's line. Both sides of `Resize((512, 512))` change."""
        call = next((each for each in source.around(node) if isinstance(each, ast.Call)), None)
        others = self._arguments(call) if call and self._setting is SIZE else ()
        same = [
            each
            for each in others
            if (each.lineno, ast.dump(each)) == (node.lineno, ast.dump(node))
        ]
        spans = {(each.col_offset, each.end_col_offset or 0) for each in (node, *same)}
        return self._spell_in_line(source, node.lineno, sorted(spans), int(self._evaluate(node)))

    def _spell_new_keyword(self, source: _ParsedCell, call: ast.Call, keyword: str) -> Spelling:
        """The spelling that adds a keyword to a call which lacks it."""
        argument = f"{keyword}={{}}"
        if call.keywords:
            first = call.keywords[0]
            number, column = first.lineno, first.col_offset
            form = f"{argument}, "
        elif call.args:
            last = call.args[-1]
            number, column = last.end_lineno or 0, last.end_col_offset or 0
            form = f", {argument}"
        else:  # before the closing bracket
            number, column = call.end_lineno or 0, (call.end_col_offset or 0) - 1
            form = argument
        spelling = self._spell_in_line(source, number, [(column, column)], value=1)
        return replace(spelling, form=form)

    def _spell_in_line(
        self, source: _ParsedCell, number: int, spans: list[tuple[int, int]], value: int
    ) -> Spelling:
        """The spelling that replaces these spans of a cell's line."""
        line = source.lines[number - 1]
        encoded = line.encode()  # a node's offsets count bytes, and a spelling's count characters
        places = tuple(
            (len(encoded[:start].decode()), len(encoded[:end].decode())) for start, end in spans
        )
        remark = f"{source.label} line {number}"
        if source.label != "cell":
            remark += ", then rerun that cell"
        return Spelling(value, name=None, line=line, spans=places, remark=remark, number=number)


def _parse(expression: str) -> ast.expr:
    return ast.parse(expression, mode="eval").body


def _mentions(tree: ast.AST, text: str | None) -> bool:
    """Whether some part of the tree is spelled as this text."""
    return any(ast.unparse(node) == text for node in ast.walk(tree))


def _root_name(node: ast.AST) -> ast.Name | None:
    """The name at which a variable begins, as `CFG` in `CFG.train['batch']`, or else None."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node if isinstance(node, ast.Name) else None


def _names_in(*trees: ast.AST) -> set[str]:
    return {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _parameters(function: _Function) -> dict[str, ast.expr | None]:
    """A function's parameters in order, each with its default or None."""
    given = function.args
    names = [each.arg for each in (*given.posonlyargs, *given.args, *given.kwonlyargs)]
    defaults = [*given.defaults, *given.kw_defaults]
    required = len(names) - len(defaults)
    return dict.fromkeys(names[:required]) | dict(zip(names[required:], defaults, strict=True))


def _assigned(scope: ast.AST, target: str) -> Iterator[ast.expr]:
    """The values that a scope's own statements give to a variable."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            for each in targets:
                if isinstance(each, ast.Tuple | ast.List):  # as in `a, b = 1, 2`
                    pairs = list(zip(each.elts, getattr(node.value, "elts", []), strict=False))
                else:
                    pairs = [(each, node.value)]
                yield from (value for name, value in pairs if ast.unparse(name) == target)
        elif isinstance(node, ast.stmt) and not isinstance(node, _Function | ast.ClassDef):
            yield from _assigned(node, target)


def _holds_settings(value: object) -> bool:
    """Whether a value looks like a holder of settings, such as a `CFG` class or `args`.

    A loader or a model is none, since its `batch_size` cannot be set.
    """
    kind = value if isinstance(value, type) else type(value)
    if isinstance(value, ModuleType):
        return is_users_file(getattr(value, "__file__", None) or "<frozen>")
    is_simple = kind.__name__ in ("Namespace", "SimpleNamespace")
    is_named = re.search(r"(?i)cfg|conf|args|param|setting|flags", kind.__name__)
    return bool(is_simple or is_named)
