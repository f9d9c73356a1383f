"""Rewrite the user's code so that a trace can steer its loops, and see its branches."""

import ast
import gc
import importlib.machinery
import linecache
import re
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from xla_magics.base.frames import is_users_file
from xla_magics.base.patching import wrap
from xla_magics.source.names import callee, nested_code

HOOK = "__tpu_fit__"  # among the built-ins

# A branch that calls only these cannot change what a core needs.
_HARMLESS = re.compile(
    r"(\w*_)?(print|log|save|write|set_description|set_postfix|set_epoch|add_scalar)(_\w*)?"
    r"|info|debug|warn|warning|append|update|flush|close|format|join|makedirs|remove|state_dict"
    r"|item|cpu|detach|clone|mean|sum|min|max|round|len|float|int|str|time|get_last_lr|collect"
    r"|sync|mark_step|zero_grad|add_step_closure|is_master_ordinal|rendezvous|mesh_reduce"
)
_PURE = {"len", "int", "min", "max", "abs", "round"}
_PER_SAMPLE = {"forward", "__call__", "__getitem__", "__init__"}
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
class Site:
    """A loop in the source."""

    file: str
    line: int
    uses_item: bool = False  # for more than printing, and the branches in `foreseen`
    # Those that its item decides. True for one that nothing else can turn.
    foreseen: list[tuple[Branch, bool]] = field(default_factory=list)


class Rewriter:
    def __init__(self) -> None:
        self.sites: list[Site] = []
        self.branches: list[Branch] = []

    def install(self) -> None:
        """For the user's own modules, before any is imported."""

        @wrap(importlib.machinery.SourceFileLoader, "get_code")
        def get_code(original: Any, loader: Any, name: str) -> Any:
            if not is_users_file(path := loader.get_filename(name)):
                return original(loader, name)
            return self.compile(ast.parse(loader.get_data(path), path), path)

    def compile(self, tree: ast.Module, file: str) -> types.CodeType:
        tree = ast.fix_missing_locations(_Transformer(self, file).visit(tree))
        return compile(tree, file, "exec", dont_inherit=True)

    def rewrite_functions(self, files: Iterable[str]) -> None:
        """The notebook's functions have come as code, which is made again from their cells."""
        codes: dict[object, types.CodeType] = {}
        for file in files:
            try:
                tree = ast.parse("".join(linecache.getlines(file)), file)
                codes |= {_identity(code): code for code in nested_code(self.compile(tree, file))}
            except SyntaxError:  # an `await` at the top: their loops count as a library's
                continue
        for function in gc.get_objects() if codes else ():
            if type(function) is types.FunctionType and function.__module__ == "__main__":
                code = codes.get(_identity(function.__code__))
                if code and code.co_name != "<lambda>":  # two may share a line
                    function.__code__ = code


def _identity(code: types.CodeType) -> tuple[Any, ...]:
    return code.co_filename, code.co_firstlineno, code.co_name, code.co_freevars, code.co_flags


class _Transformer(ast.NodeTransformer):
    def __init__(self, rewriter: Rewriter, file: str) -> None:
        self._rewriter, self._file = rewriter, file
        self._varying: set[str] = set()  # the names that may differ from one pass to the next
        self._branches: dict[ast.If, tuple[Branch, ast.expr]] = {}

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if re.search("jit|vectorize|compile", " ".join(map(ast.unparse, node.decorator_list))):
            return node
        outer, self._varying = self._varying, set()
        if node.name not in _PER_SAMPLE:
            parameters = (each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg))
            self._varying = {*parameters, *_stored(node.body)} - {"self", "rank", "device"}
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
        self._branches[node], number = (branch, test), len(self._rewriter.branches)
        self._rewriter.branches.append(branch)
        marked = _MarkPeriods(number).visit(node.test)
        node.test = _call(node.test, "decide", ast.Constant(number), marked)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        leaves = any(isinstance(each, ast.Break | ast.Continue) for each in _walk(node.orelse))
        if leaves or _yields(node):
            return self.generic_visit(node)
        self._visit_loop(node)
        check = ast.If(ast.UnaryOp(ast.Not(), node.test), [*node.orelse, ast.Break()], [])
        items = self._steer(node, ast.Constant(...), Site(self._file, node.lineno), [])
        body = [ast.copy_location(check, node.test), *node.body]
        return ast.copy_location(
            ast.For(ast.Name(f"{HOOK}turn__", ast.Store()), items, body, []), node
        )

    def visit_For(self, node: ast.For) -> ast.AST:
        if _yields(node):  # it is its consumer that must be cut
            return self.generic_visit(node)
        targets, inside = _stored([node.target]), _stored(node.body)
        original = _copy(node.body)
        self._visit_loop(node)
        site, tests, spent = Site(self._file, node.lineno), [], set()
        for statement in _walk(node.body):
            if isinstance(statement, ast.If) and statement in self._branches:
                branch, test = self._branches[statement]
                names = _loaded([test])
                if names & targets and not names & inside and _is_pure(test):
                    site.foreseen.append((branch, not (names - targets) & self._varying))
                    tests.append(_as_function_of(node.target, test))
                    spent.add(statement.lineno)
        site.uses_item = bool(targets & _used(original, spent))
        node.iter = self._steer(node, node.iter, site, tests)
        return node

    def _visit_comprehension(self, node: ast.ListComp | ast.DictComp) -> ast.AST:
        self.generic_visit(node)
        first = node.generators[0]
        if not first.is_async:
            first.iter = self._steer(node, first.iter, Site(self._file, node.lineno, True), [])
        return node

    visit_ListComp = visit_DictComp = _visit_comprehension

    def _visit_loop(self, node: ast.For | ast.While) -> None:
        outer, self._varying = self._varying, self._varying | _stored([node])
        self.generic_visit(node)
        self._varying = outer

    def _steer(self, at: ast.AST, items: ast.expr, site: Site, tests: list[ast.expr]) -> ast.Call:
        self._rewriter.sites.append(site)
        return _call(at, "run", ast.Constant(len(self._rewriter.sites) - 1), items, *tests)


class _MarkPeriods(ast.NodeTransformer):
    """`step % 500 == 0` comes true in a long loop, however `step` is counted."""

    def __init__(self, branch: int) -> None:
        self._branch = branch

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        is_remainder = isinstance(node.left, ast.BinOp) and isinstance(node.left.op, ast.Mod)
        if is_remainder and [type(each) for each in node.ops] == [ast.Eq]:
            return _call(node, "is_due", ast.Constant(self._branch), node)
        return node


def _call(at: Any, method: str, *arguments: ast.expr) -> ast.Call:
    function = ast.Attribute(ast.Name(HOOK, ast.Load()), method, ast.Load())
    call = ast.Call(function, list(arguments), [])
    for node in (call, function, function.value):  # on its first line, which a traceback quotes
        ast.copy_location(node, at)
        vars(node).update(end_lineno=at.lineno, end_col_offset=at.col_offset)
    return call


def _as_function_of(target: ast.expr, test: ast.expr) -> ast.expr:
    source = f"lambda {HOOK}: [{ast.unparse(test)} for {ast.unparse(target)} in [{HOOK}]][0]"
    return ast.increment_lineno(ast.parse(source, mode="eval").body, test.lineno - 1)


def _copy(part: Any) -> Any:
    """`deepcopy` would follow the `parent` that libraries set on nodes that all trees share."""
    if isinstance(part, list):
        return list(map(_copy, part))
    if not isinstance(part, ast.AST):
        return part
    fields = {name: _copy(value) for name, value in ast.iter_fields(part)}
    return ast.copy_location(type(part)(**fields), part)


def _walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Short of the scopes that they define."""
    for node in nodes:
        yield node
        if not isinstance(node, _SCOPES):
            yield from _walk(ast.iter_child_nodes(node))


def _stored(nodes: Iterable[ast.AST]) -> set[str]:
    """With `state.step += 1` as `state.step`."""
    places = (each for each in _walk(nodes) if isinstance(each, ast.Name | ast.Attribute))
    return {ast.unparse(each) for each in places if isinstance(each.ctx, ast.Store)}


def _loaded(nodes: Iterable[ast.AST]) -> set[str]:
    places = (each for each in _walk(nodes) if isinstance(each, ast.Name | ast.Attribute))
    return {ast.unparse(each) for each in places}


def _used(nodes: Iterable[ast.AST], spent: set[int]) -> set[str]:
    """The names that are read, but for those in messages and in the tests on the `spent` lines."""
    names = set()
    for node in nodes:
        children: Iterable[ast.AST] = ast.iter_child_nodes(node)
        if isinstance(node, ast.Name):
            names.add(node.id)
        elif isinstance(node, ast.If) and (node.lineno in spent or not _matters([node])):
            children = [*node.body, *node.orelse]
        elif isinstance(node, ast.Expr) and not _matters([node]):
            children = []
        names |= _used(children, spent)
    return names


def _yields(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Yield | ast.YieldFrom) for each in _walk([node]))


def _matters(statements: Iterable[ast.AST]) -> bool:
    """`best = loss` and `patience = 0` do not, and `size = 512` does."""
    for node in _walk(statements):
        if isinstance(node, ast.Call) and not _HARMLESS.fullmatch(callee(node)):
            return True
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            is_plain = isinstance(node.value, ast.Name | ast.Call) or ast.unparse(node.value) == "0"
            if not is_plain or any("." in name for name in _stored([node])):
                return True
        if isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Mult | ast.FloorDiv):
            return True
    return False


def _may_turn(test: ast.expr, varying: set[str]) -> bool:
    """Whether it compares numbers that change."""
    for node in ast.walk(test):
        if isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
            if any(isinstance(each, ast.Is | ast.IsNot) for each in node.ops) or any(
                isinstance(each, ast.Constant) and isinstance(each.value, str) for each in sides
            ):
                continue
        elif not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod)):
            continue
        if _loaded([node]) & varying:
            return True
    return False


def _is_pure(test: ast.expr) -> bool:
    calls = (each for each in ast.walk(test) if isinstance(each, _EFFECTS))
    return all(isinstance(each, ast.Call) and ast.unparse(each.func) in _PURE for each in calls)
