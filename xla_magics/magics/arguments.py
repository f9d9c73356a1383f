"""Flag values that several magics take."""

import argparse
import math


def positive_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number of 1 or more, not {text!r}")
    return int(text)


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"needs a number of seconds above 0, not {text!r}")
    return value


def unquoted(text: str) -> str:
    """IPython's parser keeps the quotes."""
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] in "'\"" else text


def split_names(words: list[str]) -> tuple[str, ...]:
    """`a,b`, `a, b` and `a b` alike."""
    return tuple(dict.fromkeys(" ".join(map(unquoted, words)).replace(",", " ").split()))
