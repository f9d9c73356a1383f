"""Rewrites the user's code so that a trace can steer its loops, and see its branches.

A loop takes its items through the `run` method of `HOOK`, and an `if` that may turn later gives its
test to `decide`. fit/trace/loops.py has those methods. It decides when to cut a loop short.
"""

import ast
import gc
import importlib.machinery
import linecache
import re
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from xla_magics.base.debug_log import log_suppressed
from xla_magics.base.frames import is_users_file
from xla_magics.base.patching import wrap
from xla_magics.source.names import callee, nested_code

HOOK = "__tpu_fit__"  # the built-in name of the object that rewritten code calls

# A branch that calls only these cannot change what a core needs.
_HARMLESS_CALL = re.compile(
    r"(\w*_)?(print|log|save|write|set_description|set_postfix|set_epoch|add_scalar)(_\w*)?"
    r"|info|debug|warn|warning|append|update|flush|close|format|join|makedirs|remove|state_dict"
    r"|item|cpu|detach|clone|mean|sum|min|max|round|len|float|int|str|time|get_last_lr|collect"
    r"|sync|mark_step|zero_grad|add_step_closure|is_master_ordinal|rendezvous|mesh_reduce"
)
# A test that calls only these may be tried on an item that the loop has not reached.
_PURE_FUNCTIONS = {"len", "int", "min", "max", "abs", "round"}
# The variables of these methods are taken not to change over the course of a run.
_PER_SAMPLE_METHODS = {"forward", "__call__", "__getitem__", "__init__"}
_STEADY_NAMES = {"self", "rank", "device"}
# A function under such a decorator is read by a compiler, which would not know our calls.
_COMPILING_DECORATOR = re.compile("jit|vectorize|compile")
_EFFECTS = (ast.Call, ast.NamedExpr, ast.Await)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


@dataclass(eq=False)
class Branch:
    """An `if` that a later pass might decide otherwise."""

    file: str
    line: int
    text: str
    unseen: set[bool]  # the outcomes that would run something that matters
    is_doubted: bool = False  # it lies in passes that were skipped


@dataclass(eq=False)
class LoopSite:
    """A loop in the user's code."""

    file: str
    line: int
    uses_item: bool = False  # for more than printing, and than the branches in `foreseen`
    # The branches that its item decides, each with whether nothing else can turn it.
    foreseen: list[tuple[Branch, bool]] = field(default_factory=list)


class LoopRewriter:
    """Compiles the user's code with our calls in it, and lists its loops and branches.

    Those calls name a loop or a branch by its index in `sites` or `branches`.
    """

    def __init__(self) -> None:
        self.sites: list[LoopSite] = []
        self.branches: list[Branch] = []

    def install(self) -> None:
        """Rewrite the user's own modules as they are imported. Call it before any is.

        A loader of Python's has no hook for the syntax tree, and cached bytecode would skip one, so
        its `get_code` is wrapped.
        """

        @wrap(importlib.machinery.SourceFileLoader, "get_code")
        def get_code(
            original: Callable[..., types.CodeType | None],
            loader: importlib.machinery.SourceFileLoader,
            name: str,
        ) -> types.CodeType | None:
            path = loader.get_filename(name)
            if not is_users_file(path):
                return original(loader, name)
            return self.compile(ast.parse(loader.get_data(path), path), path)

    def compile(self, tree: ast.Module, file: str) -> types.CodeType:
        tree = ast.fix_missing_locations(_Transformer(self, file).visit(tree))
        return compile(tree, file, "exec", dont_inherit=True)

    def rewrite_functions(self, files: Iterable[str]) -> None:
        """Give the notebook's functions rewritten code.

        They have arrived already compiled, so the cells in `files` are compiled again.
        """
        codes: dict[object, types.CodeType] = {}
        for file in files:
            try:
                tree = ast.parse("".join(linecache.getlines(file)), file)
                codes |= {_identity(code): code for code in nested_code(self.compile(tree, file))}
            except SyntaxError:  # an `await` at the top: their loops count as a library's
                log_suppressed("rewriting the functions of a cell for a trace")
        if not codes:
            return
        for function in gc.get_objects():
            if type(function) is types.FunctionType and function.__module__ == "__main__":
                code = codes.get(_identity(function.__code__))
                if code and code.co_name != "<lambda>":  # two may share a line
                    function.__code__ = code


def _identity(code: types.CodeType) -> tuple[object, ...]:
    """What two compilations of one function have in common, and other functions do not."""
    return code.co_filename, code.co_firstlineno, code.co_name, code.co_freevars, code.co_flags


class _Transformer(ast.NodeTransformer):
    """Puts the calls of `HOOK` into one file's syntax tree."""

    def __init__(self, rewriter: LoopRewriter, file: str) -> None:
        self._rewriter = rewriter
        self._file = file
        self._varying: set[str] = set()  # the names that may differ from one pass to the next
        self._branches: dict[ast.If, tuple[Branch, ast.expr]] = {}  # each with its original test

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if any(_COMPILING_DECORATOR.search(ast.unparse(each)) for each in node.decorator_list):
            return node
        outer = self._varying
        self._varying = set()
        if node.name not in _PER_SAMPLE_METHODS:
            parameters = (each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg))
            self._varying = {*parameters, *_stored(node.body)} - _STEADY_NAMES
        self.generic_visit(node)
        self._varying = outer
        return node

    def visit_If(self, node: ast.If) -> ast.AST:
        arms = {True: node.body, False: node.orelse}
        unseen = {outcome for outcome, arm in arms.items() if _matters(arm)}
        test = _copy(node.test)
        self.generic_visit(node)
        if not (unseen and _may_turn(test, self._varying)):
            return node
        branch = Branch(self._file, node.lineno, ast.unparse(test), unseen)
        self._branches[node] = branch, test
        number = len(self._rewriter.branches)
        self._rewriter.branches.append(branch)
        marked = _MarkPeriods(number).visit(node.test)
        node.test = _hook_call(node.test, "decide", ast.Constant(number), marked)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        """Turn a `while` into a `for` that the trace can end, with the test as its first line."""
        else_leaves_a_loop = any(
            isinstance(each, ast.Break | ast.Continue) for each in _walk(node.orelse)
        )
        if else_leaves_a_loop or _yields(node):
            return self.generic_visit(node)
        self._visit_loop(node)
        check = ast.If(ast.UnaryOp(ast.Not(), node.test), [*node.orelse, ast.Break()], [])
        endless = ast.Constant(...)  # `run` takes this for items that never end
        items = self._steer(node, endless, LoopSite(self._file, node.lineno), tests=[])
        body = [ast.copy_location(check, node.test), *node.body]
        unused = ast.Name(f"{HOOK}turn__", ast.Store())
        return ast.copy_location(ast.For(target=unused, iter=items, body=body, orelse=[]), node)

    def visit_For(self, node: ast.For) -> ast.AST:
        if _yields(node):  # it is its consumer that must be cut
            return self.generic_visit(node)
        targets = _stored([node.target])
        stored_inside = _stored(node.body)
        original_body = _copy(node.body)
        self._visit_loop(node)
        site = LoopSite(self._file, node.lineno)
        tests = []
        foreseen_lines = set()
        for statement in _walk(node.body):
            if isinstance(statement, ast.If) and statement in self._branches:
                branch, test = self._branches[statement]
                names = _mentioned([test])
                if names & targets and not names & stored_inside and _is_pure(test):
                    only_the_item_varies = (names - targets).isdisjoint(self._varying)
                    site.foreseen.append((branch, only_the_item_varies))
                    tests.append(_as_function_of(node.target, test))
                    foreseen_lines.add(statement.lineno)
        site.uses_item = bool(targets & _used(original_body, foreseen_lines))
        node.iter = self._steer(node, node.iter, site, tests)
        return node

    def _visit_comprehension(self, node: ast.ListComp | ast.DictComp) -> ast.AST:
        self.generic_visit(node)
        first = node.generators[0]
        if not first.is_async:
            site = LoopSite(self._file, node.lineno, uses_item=True)
            first.iter = self._steer(node, first.iter, site, tests=[])
        return node

    visit_ListComp = visit_DictComp = _visit_comprehension

    def _visit_loop(self, node: ast.For | ast.While) -> None:
        """Visit what is inside a loop, where the names that it assigns count as varying."""
        outer = self._varying
        self._varying = outer | _stored([node])
        self.generic_visit(node)
        self._varying = outer

    def _steer(
        self, at: ast.stmt | ast.expr, items: ast.expr, site: LoopSite, tests: list[ast.expr]
    ) -> ast.Call:
        """List a loop, and return the call that gives it its items."""
        self._rewriter.sites.append(site)
        return _hook_call(at, "run", ast.Constant(len(self._rewriter.sites) - 1), items, *tests)


class _MarkPeriods(ast.NodeTransformer):
    """Passes each test such as `step % 500 == 0` through the hook's `is_due`.

    Such a test comes true in a long loop, however `step` is counted.
    """

    def __init__(self, branch: int) -> None:
        self._branch = branch

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        is_remainder = isinstance(node.left, ast.BinOp) and isinstance(node.left.op, ast.Mod)
        if is_remainder and [type(each) for each in node.ops] == [ast.Eq]:
            return _hook_call(node, "is_due", ast.Constant(self._branch), node)
        return node


def _hook_call(at: ast.stmt | ast.expr, method: str, *arguments: ast.expr) -> ast.Call:
    """A call of one of the hook's methods, placed where the node `at` begins."""
    function = ast.Attribute(ast.Name(HOOK, ast.Load()), method, ast.Load())
    call = ast.Call(function, list(arguments), [])
    for node in (call, function, function.value):  # on its first line, which a traceback quotes
        ast.copy_location(node, at)
        node.end_lineno = at.lineno
        node.end_col_offset = at.col_offset
    return call


def _as_function_of(target: ast.expr, test: ast.expr) -> ast.expr:
    """A lambda that gives the test's outcome for an item of the loop with this target."""
    source = f"lambda {HOOK}: [{ast.unparse(test)} for {ast.unparse(target)} in [{HOOK}]][0]"
    return ast.increment_lineno(ast.parse(source, mode="eval").body, test.lineno - 1)


def _copy(part: Any) -> Any:
    """A deep copy of a node or a list of them.

    `deepcopy` would follow the `parent` that libraries set on nodes which all trees share.
    """
    if isinstance(part, list):
        return [_copy(each) for each in part]
    if not isinstance(part, ast.AST):
        return part
    fields = {name: _copy(value) for name, value in ast.iter_fields(part)}
    return ast.copy_location(type(part)(**fields), part)


def _walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These nodes and all inside them, but not inside the functions and classes they define."""
    for node in nodes:
        yield node
        if not isinstance(node, _SCOPES):
            yield from _walk(ast.iter_child_nodes(node))


def _stored(nodes: Iterable[ast.AST]) -> set[str]:
    """The variables and attributes that are assigned, as `state.step` is by `state.step += 1`."""
    places = (each for each in _walk(nodes) if isinstance(each, ast.Name | ast.Attribute))
    return {ast.unparse(each) for each in places if isinstance(each.ctx, ast.Store)}


def _mentioned(nodes: Iterable[ast.AST]) -> set[str]:
    """The variables and attributes that these nodes mention."""
    places = (each for each in _walk(nodes) if isinstance(each, ast.Name | ast.Attribute))
    return {ast.unparse(each) for each in places}


def _used(nodes: Iterable[ast.AST], foreseen_lines: set[int]) -> set[str]:
    """The names that are used, except in messages and in the tests on `foreseen_lines`."""
    names = set()
    for node in nodes:
        children: Iterable[ast.AST] = ast.iter_child_nodes(node)
        if isinstance(node, ast.Name):
            names.add(node.id)
        elif isinstance(node, ast.If) and (node.lineno in foreseen_lines or not _matters([node])):
            children = [*node.body, *node.orelse]
        elif isinstance(node, ast.Expr) and not _matters([node]):
            children = []
        names |= _used(children, foreseen_lines)
    return names


def _yields(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Yield | ast.YieldFrom) for each in _walk([node]))


def _matters(statements: Iterable[ast.AST]) -> bool:
    """Whether these statements could change what a core needs.

    `best = loss` and `patience = 0` could not, and `size = 512` could.
    """
    for node in _walk(statements):
        if isinstance(node, ast.Call) and not _HARMLESS_CALL.fullmatch(callee(node)):
            return True
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            is_plain = isinstance(node.value, ast.Name | ast.Call) or ast.unparse(node.value) == "0"
            if not is_plain or any("." in name for name in _stored([node])):
                return True
        if isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Mult | ast.FloorDiv):
            return True
    return False


def _may_turn(test: ast.expr, varying: set[str]) -> bool:
    """Whether a test may come out otherwise in a later pass: it compares numbers that change."""
    return any(_tests_a_number(node) and _mentioned([node]) & varying for node in ast.walk(test))


def _tests_a_number(node: ast.AST) -> bool:
    """Whether a node is a remainder, or a comparison that is not by identity or with a text."""
    if not isinstance(node, ast.Compare):
        return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod)
    sides = [node.left, *node.comparators]
    is_by_identity = any(isinstance(each, ast.Is | ast.IsNot) for each in node.ops)
    has_text = any(isinstance(each, ast.Constant) and isinstance(each.value, str) for each in sides)
    return not (is_by_identity or has_text)


def _is_pure(test: ast.expr) -> bool:
    """Whether a test can be evaluated without any effect."""
    calls = (each for each in ast.walk(test) if isinstance(each, _EFFECTS))
    return all(
        isinstance(each, ast.Call) and ast.unparse(each.func) in _PURE_FUNCTIONS for each in calls
    )
