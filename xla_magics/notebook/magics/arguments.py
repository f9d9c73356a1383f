"""The parsing of a magic's line, and of the flag values that several magics take."""

import argparse
import math
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic_arguments import parse_argstring

from xla_magics.base.figures import read_duration
from xla_magics.base.flags import RunFlags
from xla_magics.base.frames import frames, package_of
from xla_magics.base.magic_line import without_comment

_BETWEEN_USER_AND_MAGIC = ("xla_magics", "IPython", "decorator")
# The settings of a flag that takes several names. Read its value with `split_names`.
NAME_LIST = {"nargs": "+", "action": "extend", "default": []}


def parse_line(magic: Any, line: str, expand: bool = True) -> argparse.Namespace:
    """Parse the line of a magic, which is a bound method with IPython's argument decorators.

    The magic must be marked `no_var_expand`, or IPython would evaluate `$x` and `{x}` in the
    comment too. They are expanded here instead, once the comment is gone.
    """
    line = without_comment(line)
    if expand:
        is_users = [package_of(frame) not in _BETWEEN_USER_AND_MAGIC for frame in [*frames()]]
        depth_of_users_frame = is_users.index(True)
        line = magic.__self__.shell.var_expand(line, depth_of_users_frame)
    return parse_argstring(magic, line)  # type: ignore[no-any-return]


def read_run_flags(
    args: argparse.Namespace, *, on_conflict: str, inherited: RunFlags | None = None
) -> RunFlags:
    """Return the run's flags from the parsed line of `%%tpu_step` or `%%tpu_fit`.

    `inherited` fills in those that the line leaves out. `on_conflict` is the magic's own message
    for `--spmd` together with `--independent`.
    """
    defaults = inherited or RunFlags()
    # With `--spmd`, the user asks how an independent cell would do under SPMD instead.
    inherits_independent = defaults.independent and not args.spmd
    flags = RunFlags(
        cores=defaults.cores if args.cores is None else args.cores,
        spmd=args.spmd or defaults.spmd,
        independent=args.independent or inherits_independent,
        accumulate=args.accumulate or defaults.accumulate,
        bf16=args.bf16 or defaults.bf16,
    )
    if flags.spmd and flags.independent:
        raise UsageError(on_conflict)
    return flags


def positive_count(text: str) -> int:
    """Read a flag's value as a whole number of 1 or more."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number of 1 or more, not {text!r}")
    return int(text)


def count(text: str) -> int:
    """Read a flag's value as a whole number of 0 or more."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"needs a whole number of 0 or more, not {text!r}")
    return int(text)


def positive_number(text: str) -> float:
    """Read a flag's value as a finite number above 0."""
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"needs a number above 0, not {text!r}")
    return value


def duration(text: str) -> float:
    """Read a flag's value, such as `8h30m`, as seconds."""
    try:
        return read_duration(unquoted(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def unquoted(text: str) -> str:
    """Return a word without the quotes around it, which IPython's parser keeps."""
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] in "'\"" else text


def split_names(words: list[str]) -> tuple[str, ...]:
    """Return each name in a flag's words once, whether written `a,b`, `a, b` or `a b`."""
    text = " ".join(unquoted(word) for word in words)
    return tuple(dict.fromkeys(text.replace(",", " ").split()))
