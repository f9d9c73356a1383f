"""`%run` in a cell: the script runs wherever the cell does, and in its names."""

import contextlib
import importlib.machinery
import os
import re
import shlex
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

from xla_magics.errors import XlaMagicsError

RUNNER = "__run__"  # the name under which a cell finds `run`

_RUN_LINE = re.compile(r"(\s*)%run\b\s*(.*?)\s*")
# An expression in a `%run` line, as `$name.attribute` or as `{expression}`.
_EXPRESSION = re.compile(r"""\$([A-Za-z_]\w*(?:\.\w+)*)|\{([^{}"':]+)\}""")

_QUOTED_OR_COMMENT = re.compile(r"""("[^"]*"|'[^']*')|(?<!\S)#.*""")


def as_python(line: str) -> str | None:
    """The call of `run` that stands for a `%run` line, or None for any other line.

    `$x` and `{x}` are evaluated where the cell runs, so `{rank}` is each core's.
    """
    found = _RUN_LINE.fullmatch(line)
    if not found:
        return None
    indent, rest = found.groups()
    arguments = []
    # The split gives text, then the two groups of an expression, then text again.
    for index, piece in enumerate(_EXPRESSION.split(rest)):
        if piece:
            is_text = index % 3 == 0
            arguments.append(repr(piece) if is_text else piece)
    return f"{indent}{RUNNER}({', '.join(arguments)})"


def _find_script(words: list[str]) -> str:
    """The absolute path of the script that a `%run` line's words name."""
    if not words or words[0].startswith("-"):
        raise XlaMagicsError("%run takes a script and its arguments here, as in: %run train.py")
    name = os.path.expanduser(words[0])
    path = name if os.path.isfile(name) else f"{name}.py"
    if not os.path.isfile(path):
        raise XlaMagicsError(f"%run: there is no {name} in {os.getcwd()}.")
    if path.endswith((".ipynb", ".ipy")):
        raise XlaMagicsError(f"%run takes a Python script here, and {path} is not one.")
    return os.path.abspath(path)


def _split_words(line: str) -> list[str]:
    """A line's words as a shell would split them, without a comment at the end."""
    try:
        return shlex.split(_QUOTED_OR_COMMENT.sub(r"\1", line))
    except ValueError as error:
        raise XlaMagicsError(f"%run {line}: {error}.") from None


def run(*pieces: object) -> None:
    """Run a script in the caller's globals. The pieces, joined, are the rest of the `%run` line.

    It is compiled by an import loader, so that a trace rewrites it as it does the user's modules.
    """
    __tracebackhide__ = True
    words = _split_words("".join(str(piece) for piece in pieces))
    namespace = sys._getframe(1).f_globals
    path = _find_script(words)
    code = _UncachedLoader("__main__", path).get_code("__main__")
    assert code
    try:
        with _as_main(path, words[1:], namespace):
            exec(code, namespace)
    except SystemExit as ending:
        if ending.code:
            raise


class _UncachedLoader(importlib.machinery.SourceFileLoader):
    """A loader that neither reads nor writes cached bytecode.

    An edited script may have the same size and the same second as before, and would pass for
    unchanged.
    """

    def path_stats(self, path: str) -> NoReturn:
        """Raise, which tells the base class that the cache cannot be used."""
        raise OSError


@contextlib.contextmanager
def _as_main(path: str, arguments: list[str], namespace: dict[str, Any]) -> Iterator[None]:
    """Set `sys.argv`, `sys.path` and `__file__` as Python does for a script, for this block."""
    argv = sys.argv
    folder = os.path.dirname(path)
    sys.argv = [path, *arguments]
    namespace["__file__"] = path
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.argv = argv
        namespace.pop("__file__", None)
        with contextlib.suppress(ValueError):
            sys.path.remove(folder)
