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
class FirstRead:
    """The first place at which code reads a global name that it has not assigned."""

    line: int
    assigned_before: frozenset[str]  # a function called here finds these already set


@dataclass
class NameUsage:
    """How a piece of code uses global names, and what else it mentions."""

    # The names that it may read before it has assigned them.
    reads: dict[str, FirstRead] = field(default_factory=dict)
    # The names that it may assign, in order, each with its first line.
    stores: dict[str, int] = field(default_factory=dict)
    # For each name that an import binds: the module, and the name in it, or "" for the module.
    imported: dict[str, tuple[str, str]] = field(default_factory=dict)
    # The names that it assigns on every path.
    certain_stores: set[str] = field(default_factory=set)
    # The globals that the functions which it defines read.
    function_reads: set[str] = field(default_factory=set)
    # Every attribute that it names, on any object.
    attributes: set[str] = field(default_factory=set)
    # The dotted names of all that it imports, inside its functions too.
    imports: set[str] = field(default_factory=set)
    # The words in its strings, which `eval` may be given.
    words: set[str] = field(default_factory=set)
    # The words after an `@` in its strings, as in `frame.query("fold == @fold")`.
    queried: set[str] = field(default_factory=set)


def analyse(tree: ast.Module) -> NameUsage:
    """Find the global names that this code reads and assigns, without running it."""
    flow = _NameFlow()
    assigned: set[str] = set()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # whoever runs the code compiles it again, and warns then
        flow.follow_block(tree.body, assigned)
    for name, (line, _) in list(flow.uncalled.items()):
        flow.read(name, line, assigned)
    flow.names.certain_stores = assigned
    _add_mentions(tree, flow.names)
    return flow.names


def _add_mentions(tree: ast.Module, names: NameUsage) -> None:
    """Add the attributes, the words in strings and the imports, wherever in the code they stand."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            names.attributes.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.words.update(re.findall(r"\w+", node.value))
            names.queried.update(re.findall(r"@(\w+)", node.value))
        elif isinstance(node, ast.Import):
            names.imports.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            names.imports.add(node.module)
            names.imports.update(f"{node.module}.{alias.name}" for alias in node.names)


def results_of(tree: ast.Module) -> set[str]:
    """The names that these statements assign, unless they import them or start from them."""
    names = analyse(tree)
    return {
        name
        for name, first_line in names.stores.items()
        if name not in names.imported
        and (name not in names.reads or names.reads[name].line > first_line)
    }


def outside_functions(node: ast.AST) -> Iterator[ast.AST]:
    """The statements inside a node, except those in the functions and classes it defines."""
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
    """The last part of what is called, as `save` is of `xm.save(…)`. Empty if it has no name."""
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """This code, and that of all the functions, classes and lambdas inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@functools.lru_cache(maxsize=1024)
def globals_read(code: CodeType) -> frozenset[str]:
    """The global names that this code, or any inside it, reads."""
    return frozenset(name for inner in nested_code(code) for name in _own_reads(inner))


def _own_reads(code: CodeType) -> Iterator[str]:
    """The global names that this code reads, without the code that is nested in it."""
    stored = set()
    for instruction in dis.get_instructions(code):
        if instruction.opname == "STORE_NAME":
            stored.add(instruction.argval)
        elif (
            instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and instruction.argval not in stored
        ):
            yield instruction.argval


class _NameFlow:
    """Follows statements in order, carrying the names that are assigned by then."""

    def __init__(self) -> None:
        self.names = NameUsage()
        # The definitions that nothing has mentioned yet, each with its line and the globals that
        # it reads. Those count where it is first mentioned, not where it is defined.
        self.uncalled: dict[str, tuple[int, set[str]]] = {}

    def read(self, name: str, line: int, assigned: set[str]) -> None:
        if name not in assigned:
            self.names.reads.setdefault(name, FirstRead(line, frozenset(assigned)))
        if name in self.uncalled:
            _, its_reads = self.uncalled.pop(name)
            for inner in its_reads:
                self.read(inner, line, assigned)

    def store(self, names: Iterable[str], line: int, assigned: set[str]) -> None:
        for name in names:
            self.names.stores.setdefault(name, line)
            assigned.add(name)

    def follow_block(self, statements: list[ast.stmt], assigned: set[str]) -> set[str]:
        """Follow statements, add what they are sure to assign to `assigned`, and return that."""
        for statement in statements:
            self.follow_statement(statement, assigned)
        return assigned

    def follow_statement(self, node: ast.stmt, assigned: set[str]) -> None:
        if isinstance(node, ast.If):
            self.follow_simple(node.test, assigned)
            if_true = self.follow_block(node.body, {*assigned})
            if_false = self.follow_block(node.orelse, {*assigned})
            assigned |= if_true & if_false
        elif isinstance(node, ast.While):
            self.follow_simple(node.test, assigned)
            self.follow_block(node.body + node.orelse, {*assigned})
        elif isinstance(node, ast.For | ast.AsyncFor):
            self.follow_simple(node.iter, assigned)
            inside = {*assigned}
            self.follow_target(node.target, inside)
            self.follow_block(node.body + node.orelse, inside)
        elif isinstance(node, ast.With | ast.AsyncWith):
            for item in node.items:
                self.follow_simple(item.context_expr, assigned)
                if item.optional_vars:
                    self.follow_target(item.optional_vars, assigned)
            self.follow_block(node.body, assigned)
        elif isinstance(node, ast.Try):
            paths = [self.follow_block(node.body + node.orelse, {*assigned})]
            for handler in node.handlers:
                if handler.type:
                    self.follow_simple(handler.type, assigned)
                paths.append(self.follow_block(handler.body, {*assigned, handler.name or ""}))
            assigned |= set.intersection(*paths)
            self.follow_block(node.finalbody, assigned)
        elif not isinstance(node, ast.Break | ast.Continue):
            self.follow_simple(node, assigned)

    def follow_target(self, node: ast.expr, assigned: set[str]) -> None:
        """Follow the target of a `for` or a `with`, as if it were that of an assignment."""
        assignment = ast.copy_location(ast.Assign([node], ast.Constant(None)), node)
        self.follow_simple(ast.fix_missing_locations(assignment), assigned)

    def follow_simple(self, node: ast.stmt | ast.expr, assigned: set[str]) -> None:
        """Follow a simple statement or an expression.

        It is compiled, because its bytecode has the scopes worked out.
        """
        statement = ast.copy_location(ast.Expr(node), node) if isinstance(node, ast.expr) else node
        try:
            flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            code = compile(ast.Module([statement], []), "", "exec", flags, dont_inherit=True)
        except SyntaxError:  # a `match` that holds a `break` does not compile without its loop
            for inner in ast.walk(node):
                if isinstance(inner, ast.Name):
                    self.read(inner.id, inner.lineno, assigned)
            return
        read_now: set[str] = set()
        read_when_called: set[str] = set()
        for scope in nested_code(code):
            if scope.co_flags & inspect.CO_OPTIMIZED:  # a function
                read_when_called.update(_own_reads(scope))
            else:
                read_now.update(_own_reads(scope))
        self.names.function_reads |= read_when_called
        if not isinstance(node, _DEFINITIONS):  # a lambda or a comprehension may run at once
            read_now |= read_when_called
        for name in sorted(read_now):
            self.read(name, node.lineno, assigned)
        if isinstance(node, _DEFINITIONS):
            self.uncalled[node.name] = (node.lineno, read_when_called)
        instructions = dis.get_instructions(code)
        stored = [each.argval for each in instructions if each.opname == "STORE_NAME"]
        self.store(stored, node.lineno, assigned)
        self._note_imports(node)

    def _note_imports(self, node: ast.AST) -> None:
        imported = self.names.imported
        if isinstance(node, ast.Import):
            for alias in node.names:
                if alias.asname:
                    imported[alias.asname] = alias.name, ""
                else:  # `import a.b` binds `a`
                    package = alias.name.partition(".")[0]
                    imported[package] = package, ""
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                imported[alias.asname or alias.name] = node.module or "", alias.name
