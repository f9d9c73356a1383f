"""Which global names a piece of code reads before it assigns them, and which it assigns."""

import ast
import dis
import functools
import inspect
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class Read:
    line: int
    assigned_before: frozenset[str]  # a function called here finds these already set


@dataclass
class Names:
    reads: dict[str, Read] = field(default_factory=dict)
    stores: dict[str, int] = field(default_factory=dict)  # in order, each with its first line
    imported: dict[str, tuple[str, str]] = field(default_factory=dict)  # its module, and its name
    certain_stores: set[str] = field(default_factory=set)  # on every path through the code
    function_reads: set[str] = field(default_factory=set)  # by the functions that it defines
    attributes: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)  # in its strings, which `eval` may be given
    queried: set[str] = field(default_factory=set)  # as in `frame.query("fold == @fold")`


def analyse(tree: ast.Module) -> Names:
    flow = _Flow()
    assigned: set[str] = set()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # whoever runs the code compiles it again, and warns then
        flow.block(tree.body, assigned)
    for name, (line, _) in list(flow.uncalled.items()):
        flow.read(name, line, assigned)
    flow.names.certain_stores = assigned
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            flow.names.attributes.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            flow.names.words.update(re.findall(r"\w+", node.value))
            flow.names.queried.update(re.findall(r"@(\w+)", node.value))
        elif isinstance(node, ast.Import):
            flow.names.imports.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            flow.names.imports.add(node.module)
            flow.names.imports.update(f"{node.module}.{alias.name}" for alias in node.names)
    return flow.names


def results_of(tree: ast.Module) -> set[str]:
    """What these statements assign, unless they start from it."""
    rest = analyse(tree)
    return {
        name
        for name, first in rest.stores.items()
        if name not in rest.imported and (name not in rest.reads or rest.reads[name].line > first)
    }


def outside_functions(node: ast.AST) -> Iterator[ast.AST]:
    """The statements inside a node, but for those in the functions and classes that it defines."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt | ast.ExceptHandler | ast.match_case):
            yield child
            if not isinstance(child, _DEFINITIONS):
                yield from outside_functions(child)


def stored_in(*nodes: ast.AST) -> list[str]:
    """The names that these targets or statements bind."""
    names = (part for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name))
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]


def callee(call: ast.Call) -> str:
    """The last part of what is called: `save` of `xm.save(…)`."""
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@functools.lru_cache(maxsize=1024)
def globals_read(code: CodeType) -> frozenset[str]:
    return frozenset(name for inner in nested_code(code) for name in _own_reads(inner))


def _own_reads(code: CodeType) -> Iterator[str]:
    stored = set()
    for step in dis.get_instructions(code):
        if step.opname == "STORE_NAME":
            stored.add(step.argval)
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval not in stored:
            yield step.argval


class _Flow:
    """Follows statements in order, carrying the names that are assigned by then."""

    def __init__(self) -> None:
        self.names = Names()
        # A function's globals count where it is first mentioned, not where it is defined.
        self.uncalled: dict[str, tuple[int, set[str]]] = {}

    def read(self, name: str, line: int, assigned: set[str]) -> None:
        if name not in assigned:
            self.names.reads.setdefault(name, Read(line, frozenset(assigned)))
        for inner in self.uncalled.pop(name, (line, set()))[1]:
            self.read(inner, line, assigned)

    def store(self, names: Iterable[str], line: int, assigned: set[str]) -> None:
        for name in names:
            self.names.stores.setdefault(name, line)
            assigned.add(name)

    def block(self, statements: list[ast.stmt], assigned: set[str]) -> set[str]:
        for statement in statements:
            self.statement(statement, assigned)
        return assigned

    def statement(self, node: ast.stmt, assigned: set[str]) -> None:
        if isinstance(node, ast.If):
            self.part(node.test, assigned)
            assigned |= self.block(node.body, {*assigned}) & self.block(node.orelse, {*assigned})
        elif isinstance(node, ast.While):
            self.part(node.test, assigned)
            self.block(node.body + node.orelse, {*assigned})
        elif isinstance(node, ast.For | ast.AsyncFor):
            self.part(node.iter, assigned)
            inside = {*assigned}
            self.target(node.target, inside)
            self.block(node.body + node.orelse, inside)
        elif isinstance(node, ast.With | ast.AsyncWith):
            for item in node.items:
                self.part(item.context_expr, assigned)
                if item.optional_vars:
                    self.target(item.optional_vars, assigned)
            self.block(node.body, assigned)
        elif isinstance(node, ast.Try):
            paths = [self.block(node.body + node.orelse, {*assigned})]
            for handler in node.handlers:
                if handler.type:
                    self.part(handler.type, assigned)
                paths.append(self.block(handler.body, {*assigned, handler.name or ""}))
            assigned |= set.intersection(*paths)
            self.block(node.finalbody, assigned)
        elif not isinstance(node, ast.Break | ast.Continue):
            self.part(node, assigned)

    def target(self, node: ast.expr, assigned: set[str]) -> None:
        assignment = ast.copy_location(ast.Assign([node], ast.Constant(None)), node)
        self.part(ast.fix_missing_locations(assignment), assigned)

    def part(self, node: ast.stmt | ast.expr, assigned: set[str]) -> None:
        """A simple statement or an expression: its bytecode has the scopes worked out."""
        statement = ast.copy_location(ast.Expr(node), node) if isinstance(node, ast.expr) else node
        try:
            flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            code = compile(ast.Module([statement], []), "", "exec", flags, dont_inherit=True)
        except SyntaxError:  # a `match` that holds a `break` does not compile without its loop
            for inner in ast.walk(node):
                if isinstance(inner, ast.Name):
                    self.read(inner.id, inner.lineno, assigned)
            return
        now, later = set[str](), set[str]()
        for scope in nested_code(code):
            is_function = scope.co_flags & inspect.CO_OPTIMIZED
            (later if is_function else now).update(_own_reads(scope))
        self.names.function_reads |= later
        for name in sorted(now if isinstance(node, _DEFINITIONS) else now | later):
            self.read(name, node.lineno, assigned)
        if isinstance(node, _DEFINITIONS):
            self.uncalled[node.name] = (node.lineno, later)
        steps = dis.get_instructions(code)
        stored = [step.argval for step in steps if step.opname == "STORE_NAME"]
        self.store(stored, node.lineno, assigned)
        for alias in node.names if isinstance(node, ast.Import) else ():
            package = alias.name.partition(".")[0]
            self.names.imported[alias.asname or package] = (
                alias.name if alias.asname else package,
                "",
            )
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                self.names.imported[alias.asname or alias.name] = node.module or "", alias.name
