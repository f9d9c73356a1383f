"""A cell's body as the cores run it, and the source text that their tracebacks quote."""

import ast
import itertools
import linecache
import re
from collections.abc import Iterable
from dataclasses import dataclass
from types import CodeType
from typing import TYPE_CHECKING, Any

from xla_magics.base.frames import labels
from xla_magics.errors import XlaMagicsError
from xla_magics.source import scripts
from xla_magics.source.names import NameUsage, analyse

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

_cell_numbers = itertools.count(1)
_IPYTHON_SYNTAX = re.compile(r"\s*(\w+\s*=\s*)?[%!]")


@dataclass(frozen=True)
class Cell:
    """The body of a cell under one of our magics, with the file name that tracebacks give it."""

    source: str
    filename: str
    magic: str = "tpu_step"

    @classmethod
    def parse(cls, source: str, magic: str = "tpu_step") -> tuple["Cell", NameUsage]:
        """The cell with this body, and the names that it uses. A step's `%run` becomes a call.

        Raises XlaMagicsError for a syntax error, before any process starts.
        """
        cell = cls(source, f"<{magic} cell {next(_cell_numbers)}>", magic)
        try:
            tree = ast.parse(cell.text, cell.filename)
            compile(tree, cell.filename, "exec", dont_inherit=True)
        except SyntaxError as error:
            if magic == "tpu_step" and (translated := _with_run_as_python(source, error)):
                return cls.parse(translated)
            problem = cell._describe(error)
        else:
            return cell, analyse(tree)
        raise XlaMagicsError(problem)

    @property
    def text(self) -> str:
        """The body after an empty line for the ``%%`` line, so that numbers match the editor's."""
        return "\n" + self.source

    def compile(self) -> CodeType:
        return compile(self.text, self.filename, "exec", dont_inherit=True)

    def compile_with_result(
        self, *transformers: ast.NodeTransformer
    ) -> tuple[CodeType, CodeType | None]:
        """The code of the statements, and that of a last expression which is to be shown."""
        tree = ast.parse(self.text, self.filename)
        for transformer in transformers:
            tree = transformer.visit(tree)
        last = tree.body[-1] if tree.body else None
        if not isinstance(last, ast.Expr) or self.source.rstrip().endswith(";"):
            return compile(tree, self.filename, "exec", dont_inherit=True), None
        body = ast.Module(tree.body[:-1], [])
        return (
            compile(body, self.filename, "exec", dont_inherit=True),
            compile(ast.Expression(last.value), self.filename, "eval", dont_inherit=True),
        )

    def _describe(self, error: SyntaxError) -> str:
        """A syntax error in words, with the cure where the line is IPython's syntax."""
        lines = self.text.splitlines()
        number = min(error.lineno or 1, len(lines))
        line = lines[number - 1]
        if line.lstrip().startswith("%%"):
            return f"cell line {number}: put `{line.strip()}` on the first line, above this magic."
        if _IPYTHON_SYNTAX.match(line):
            return (
                f"cell line {number}: `{line.strip()}` is IPython syntax, and the cores run plain "
                "Python. Move it to a cell of its own."
            )
        caret = " " * ((error.offset or 1) - 1) + "^"
        return f"{type(error).__name__} on cell line {number}: {error.msg}\n    {line}\n    {caret}"


def _with_run_as_python(source: str, error: SyntaxError) -> str | None:
    """The source with a call in place of the line that failed, if that is a `%run` line."""
    lines = source.split("\n")
    index = (error.lineno or 0) - 2  # numbers begin at 1, and count the `%%` line
    if not 0 <= index < len(lines):
        return None
    call = scripts.as_python(lines[index])
    if not call:
        return None
    lines[index] = call
    return "\n".join(lines)


@dataclass(frozen=True)
class SourceFile:
    """A cell's text, sent to another process so that its tracebacks can quote it."""

    filename: str
    label: str  # what a traceback calls it: Cell In[3]
    text: str

    def install(self) -> None:
        """Make the text and the label known to this process's tracebacks."""
        # With no modification time, linecache never evicts the entry.
        lines = self.text.splitlines(keepends=True)
        linecache.cache[self.filename] = (len(self.text), None, lines, self.filename)
        labels[self.filename] = self.label


def gather_sources(shell: Any, cell: Cell, filenames: Iterable[str]) -> tuple[SourceFile, ...]:
    """The texts of the cell, and of the earlier cells that define the functions it uses."""
    counts = getattr(shell.compile, "_filename_map", {})
    sources = [SourceFile(cell.filename, f"%%{cell.magic} cell", cell.text)]
    for filename in filenames:
        if text := "".join(linecache.getlines(filename)):
            count = counts.get(filename) or _count_in_history(shell, text.strip())
            sources.append(SourceFile(filename, f"Cell In[{count}]" if count else filename, text))
    return tuple(sources)


def _count_in_history(shell: "InteractiveShell", text: str) -> int:
    """The number of the latest input with this text, or 0.

    Colab's IPython 7 does not record which cell a file name belongs to.
    """
    inputs = enumerate(shell.user_ns.get("_ih", ()))
    return max((count for count, source in inputs if source.strip() == text), default=0)
