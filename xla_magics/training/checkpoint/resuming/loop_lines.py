"""Reads a running loop's own lines: what makes its batches, and what its `break` depends on."""

import ast
import itertools
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from xla_magics.base.frames import syntax_tree_of
from xla_magics.source.names import stored_in
from xla_magics.training.checkpoint.carried.baseline import Mark
from xla_magics.training.checkpoint.carried.fields import FieldPath, is_clock_reading
from xla_magics.training.checkpoint.carried.state import LoopStage
from xla_magics.training.checkpoint.carried.variables import RunningFrame

_ASSIGNMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign)


class LoopExit(NamedTuple):
    """A `break` or a `return` that has left a loop."""

    line: int
    conditions: tuple[str, ...] = ()  # of the `if` statements around it
    settings: tuple[FieldPath, ...] = ()  # the values that those conditions read
    reads_a_clock: bool = False
    # Where a plain `if ...: break` stands in the loop. Anywhere else, it leaves a pass half done.
    place: Literal["first", "last"] | None = None
    lines_before: range = range(0)  # of the statement before that `if`


def find_exit(loop: RunningFrame, stage: LoopStage) -> LoopExit | None:
    """The `break` or `return` that is leaving a `for` loop, or None if an error is.

    Call it while the loop's iterator is being closed.
    """
    frame = loop.find()
    if frame is None or loop.flow.opname != "FOR_ITER":
        return None
    if loop.opname() != "POP_TOP":  # by which a `break` and a `return` drop the iterator
        return None
    line = frame.f_lineno
    statement = _statement_at(loop)
    if not isinstance(statement, ast.For):
        return LoopExit(line)
    handlers = (each for each in ast.walk(statement) if isinstance(each, ast.ExceptHandler))
    if any(
        _spans_line(handler, line) for handler in handlers
    ):  # the error has left a pass half done
        return None
    guards = [
        each for each in ast.walk(statement) if isinstance(each, ast.If) and _spans_line(each, line)
    ]
    tests: list[ast.AST] = [guard.test for guard in guards]
    indirect = _paths_in(_leading_to(tests, statement), loop, stage)
    place, lines_before = _place_in(statement.body, guards)
    return LoopExit(
        line,
        conditions=tuple(ast.unparse(test) for test in tests),
        settings=tuple(_paths_in(tests, loop, stage)),
        reads_a_clock=any(_holds_a_clock(stage.baseline.find(path)) for path in indirect),
        place=place,
        lines_before=lines_before,
    )


def _place_in(
    body: list[ast.stmt], guards: list[ast.If]
) -> tuple[Literal["first", "last"] | None, range]:
    """An exit's `place` and `lines_before`, from the `if`s around it, outermost first."""
    if not guards or guards[0] not in body or any(_assigns(each) for each in guards[-1].body):
        return None, range(0)
    index = body.index(guards[0])
    if index == 0 and len(guards) == 1 and len(body) > 1:
        return "first", range(0)
    lines_before = range(0)
    if index > 0 and len(guards) == 1:
        previous = body[index - 1]
        lines_before = range(previous.lineno, (previous.end_lineno or 0) + 1)
    is_last = guards[0] is body[-1] and all(
        inner in (outer.body[-1], *outer.orelse[-1:]) for outer, inner in itertools.pairwise(guards)
    )
    return "last" if is_last else None, lines_before


def exit_at_a_limit(loop: RunningFrame, stage: LoopStage) -> LoopExit:
    """The end of a loop whose `for` line takes only some of the batches, as `islice` does."""
    statement = _statement_at(loop)
    if not isinstance(statement, ast.For):
        return LoopExit(loop.line)
    settings = tuple(_paths_in([statement.iter], loop, stage))
    return LoopExit(loop.line, (ast.unparse(statement.iter),), settings)


def conditions_in(filenames: Iterable[str]) -> set[str]:
    """The texts that an `LoopExit` in these files could have."""
    nodes = [node for name in filenames for node in ast.walk(syntax_tree_of(name))]
    tests = (node.test for node in nodes if isinstance(node, ast.If))
    iterables = (node.iter for node in nodes if isinstance(node, ast.For))
    return {*map(ast.unparse, (*tests, *iterables))}


def names_of_the_iterable(loop: RunningFrame) -> list[str]:
    """The variables in a loop's `for` line, if the loop has a `break` or a `return`."""
    statement = _statement_at(loop)
    if not isinstance(statement, ast.For):
        return []
    if not any(isinstance(node, ast.Break | ast.Return) for node in ast.walk(statement)):
        return []
    return [node.id for node in ast.walk(statement.iter) if isinstance(node, ast.Name)]


def recipe_of_the_batches(stage: LoopStage) -> tuple[list[FieldPath], str]:
    """The values from which the loop makes the loader that it begins now, and those lines' text."""
    loop = stage.variables.loop
    frame = loop.find()
    outer = _statement_at(loop)
    current = _statement_at(loop, frame.f_lineno) if frame else None
    if current is None or outer is None:
        return [], ""
    nodes = _leading_to([current.iter if isinstance(current, ast.For) else current], outer)
    return _paths_in(nodes, loop, stage), "\n".join(map(ast.unparse, nodes))


def _statement_at(loop: RunningFrame, line: int | None = None) -> ast.stmt | None:
    """The statement that begins nearest before this line, or before the loop's own."""
    number = line or loop.line
    nodes = ast.walk(syntax_tree_of(loop.code.co_filename))
    around = [node for node in nodes if isinstance(node, ast.stmt) and _spans_line(node, number)]
    return max(around, key=lambda node: (node.lineno, isinstance(node, ast.For)), default=None)


def _spans_line(node: ast.stmt | ast.ExceptHandler, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


def _assigns(statement: ast.stmt) -> bool:
    return any(isinstance(node, _ASSIGNMENTS) for node in ast.walk(statement))


def _leading_to(nodes: list[ast.AST], loop: ast.stmt) -> list[ast.AST]:
    """These expressions, and the loop's assignments that their variables come from."""
    assignments = [node for node in ast.walk(loop) if isinstance(node, _ASSIGNMENTS)]
    found = [*nodes]
    for node in found:
        names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
        for assignment in assignments:
            if assignment not in found and names.intersection(stored_in(assignment)):
                found.append(assignment)
    return found


def _paths_in(nodes: Iterable[ast.AST], frame: RunningFrame, stage: LoopStage) -> list[FieldPath]:
    """The paths of the values that these nodes read, also through the user's functions."""
    variables, baseline = stage.variables, stage.baseline
    paths: list[FieldPath] = []
    for name, label in (use for node in nodes for use in _uses(node)):
        key = variables.key_of(frame, name)
        if key is None:
            continue
        mark = baseline.find((key,))
        path = mark.path if type(mark) is Mark else (key,)
        if type(mark) is Mark and label in mark.parts:
            paths.append((*path, label))
        else:
            paths.append(path)
            paths += [(each,) for each in sorted(variables.keys_behind(frame, name))]
    return [*dict.fromkeys(paths)]


def _uses(node: ast.AST) -> Iterator[tuple[str, object]]:
    """Each variable that is read, with the attribute or the key that follows it."""
    match node:
        case ast.Attribute(ast.Name(name), attribute):
            yield name, attribute
        case ast.Subscript(ast.Name(name), ast.Constant(key)):
            yield name, key
        case ast.Name(name, ast.Load()):
            yield name, ...
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _uses(child)


def _holds_a_clock(part: object) -> bool:
    """Whether a constant is a clock's reading, or a marked object has one as a field."""
    values = part.parts.values() if type(part) is Mark else [part]
    return any(is_clock_reading(value) for value in values)
