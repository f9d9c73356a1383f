"""`%run` in a cell: the script runs wherever the cell does, and in its names."""

import contextlib
import importlib.machinery
import os
import re
import shlex
import sys
from collections.abc import Iterator
from typing import Any

from xla_magics.errors import XlaMagicsError

RUNNER = "__run__"

_RUN = re.compile(r"(\s*)%run\b\s*(.*?)\s*")
_EXPANDED = re.compile(r"""\$([A-Za-z_]\w*(?:\.\w+)*)|\{([^{}"':]+)\}""")


def as_python(line: str) -> str | None:
    """`$x` and `{x}` are evaluated where the cell runs, so `{rank}` is each core's."""
    if not (found := _RUN.fullmatch(line)):
        return None
    # The split gives text, then the two groups of an expression, then text again.
    pieces = enumerate(_EXPANDED.split(found[2]))
    arguments = (piece if index % 3 else repr(piece) for index, piece in pieces if piece)
    return f"{found[1]}{RUNNER}({', '.join(arguments)})"


def _find(words: list[str]) -> str:
    if not words or words[0].startswith("-"):
        raise XlaMagicsError("%run takes a script and its arguments here, as in: %run train.py")
    name = os.path.expanduser(words[0])
    if not (path := next(filter(os.path.isfile, (name, f"{name}.py")), None)):
        raise XlaMagicsError(f"%run: there is no {name} in {os.getcwd()}.")
    if path.endswith((".ipynb", ".ipy")):
        raise XlaMagicsError(f"%run takes a Python script here, and {path} is not one.")
    return os.path.abspath(path)


def _split(line: str) -> list[str]:
    try:
        return shlex.split(re.sub(r"""("[^"]*"|'[^']*')|(?<!\S)#.*""", r"\1", line))
    except ValueError as error:
        raise XlaMagicsError(f"%run {line}: {error}.") from None


def run(*pieces: Any) -> None:
    """A trace rewrites what this loader compiles."""
    __tracebackhide__ = True
    words, namespace = _split("".join(map(str, pieces))), sys._getframe(1).f_globals
    path = _find(words)
    code = _Uncached("__main__", path).get_code("__main__")
    assert code
    try:
        with _as_main(path, words[1:], namespace):
            exec(code, namespace)
    except SystemExit as ending:
        if ending.code:
            raise


class _Uncached(importlib.machinery.SourceFileLoader):
    def path_stats(self, path: str) -> Any:
        """Without them, no bytecode is read or written: an edit may keep its second and size."""
        raise OSError


@contextlib.contextmanager
def _as_main(path: str, arguments: list[str], namespace: dict[str, Any]) -> Iterator[None]:
    argv, folder = sys.argv, os.path.dirname(path)
    sys.argv, namespace["__file__"] = [path, *arguments], path
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.argv = argv
        namespace.pop("__file__", None)
        with contextlib.suppress(ValueError):
            sys.path.remove(folder)
