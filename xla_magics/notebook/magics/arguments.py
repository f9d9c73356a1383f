"""A magic's line, and the flag values that several magics take."""

import argparse
import math
import re
from typing import Any

from IPython.core.magic_arguments import parse_argstring

from xla_magics.base.figures import read_duration
from xla_magics.base.frames import frames, package_of

_QUOTED_OR_COMMENT = re.compile(r"""(?<!\w)("[^"]*"|'[^']*')|(?<!\S)#.*""")
_BETWEEN_USER_AND_MAGIC = ("xla_magics", "IPython", "decorator")
NAME_LIST = {"nargs": "+", "action": "extend", "default": []}  # read it with `split_names`


def parse_line(magic: Any, line: str, expand: bool = True) -> argparse.Namespace:
    """For a `no_var_expand` magic: IPython would evaluate `$x` and `{x}` in the comment too."""
    line = _QUOTED_OR_COMMENT.sub(lambda found: found[1] or "", line)
    if expand:
        is_users = [package_of(frame) not in _BETWEEN_USER_AND_MAGIC for frame in [*frames()]]
        line = magic.__self__.shell.var_expand(line, is_users.index(True))
    return parse_argstring(magic, line)  # type: ignore[no-any-return]


def positive_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number of 1 or more, not {text!r}")
    return int(text)


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"needs a whole number of 0 or more, not {text!r}")
    return int(text)


def positive_number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"needs a number above 0, not {text!r}")
    return value


def duration(text: str) -> float:
    try:
        return read_duration(unquoted(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def unquoted(text: str) -> str:
    """IPython's parser keeps the quotes."""
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] in "'\"" else text


def split_names(words: list[str]) -> tuple[str, ...]:
    """`a,b`, `a, b` and `a b` alike."""
    return tuple(dict.fromkeys(" ".join(map(unquoted, words)).replace(",", " ").split()))
