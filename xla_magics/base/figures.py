"""Writes sizes, times, counts and lists for messages, and names where a figure came from.

Every memory figure that a user sees carries its `Source`, because the four deserve different trust:
a chip `measured` it, the TPU's `compiler` gave it, it is our own `estimate`, or it was counted in a
`rehearsal` on the CPU.
"""

import difflib
import re
from collections.abc import Iterable
from typing import Literal

Source = Literal["measured", "compiler", "estimate", "rehearsal"]

KIB = 2**10
MIB = 2**20
GIB = 2**30
# Hours, minutes and seconds, each of them optional, as in "8h 30m".
_DURATION = re.compile("".join(rf"(?:(\d*\.?\d+){unit} *)?" for unit in "hms"), re.IGNORECASE)


def format_bytes(size: float) -> str:
    """Return a size to three significant digits, in powers of 1024 like XLA: ``15.7 GiB``."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(size) < 1023.5 or unit == "TiB":
            break
        size /= 1024
    if unit == "B" or abs(size) >= 100:
        digits = 0
    elif abs(size) >= 10:
        digits = 1
    else:
        digits = 2
    # Halves are rounded down: the "15.75G" of XLA's messages is the 15.748 GiB that a core has.
    return f"{size * (1 - 1e-9):.{digits}f} {unit}"


def format_gap(one: float, other: float) -> str:
    """Return the difference of two sizes, as a reader gets it from their printed forms."""
    first, unit = format_bytes(one).split()
    second, other_unit = format_bytes(other).split()
    digits = min(len(figure.partition(".")[2]) for figure in (first, second))
    shown = round(abs(float(first) - float(second)), digits)
    if unit != other_unit or shown < 1:  # then the exact difference tells more
        return format_bytes(abs(one - other))
    return f"{shown:.{digits}f} {unit}"


def format_seconds(seconds: float) -> str:
    """Return a time in the unit that suits it: ``40 ms``, ``1.5 s``, ``3.0 min`` or ``2.5 h``."""
    if seconds < 0.01:
        return f"{seconds * 1000:.1f} ms"
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    if seconds < 7200:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.1f} h"


def read_duration(text: str) -> float:
    """Return the seconds in a time such as `8h30m`, or raise ValueError.

    A number alone means seconds. `1h30` is refused, since its 30 could be minutes or seconds.
    """
    is_number = text.replace(".", "", 1).isdecimal()
    found = _DURATION.fullmatch(f"{text}s" if is_number else text)
    total = 0.0
    if found:
        hours, minutes, seconds = (float(part) for part in found.groups(default="0"))
        total = 3600 * hours + 60 * minutes + seconds
    if not total:
        raise ValueError(f"needs a time such as 8h30m, 90m or 5s, not {text!r}")
    return total


def plural(count: int, noun: str) -> str:
    """Return a count with its noun: ``1 step`` or ``1,200 steps``."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def join_words(words: Iterable[str]) -> str:
    """Join one or more words as a sentence does: ``a, b and c``."""
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last


def join_names(names: Iterable[str]) -> str:
    """Join one or more names as a sentence does, each in backticks."""
    return join_words(f"`{name}`" for name in names)


def format_ranks(ranks: Iterable[int], world_size: int) -> str:
    """Return a set of ranks in words: ``all 8 cores``, ``rank 3`` or ``ranks 0-2 and 5``."""
    ordered = sorted(ranks)
    if len(ordered) == world_size > 1:
        return f"all {world_size} cores"
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts: list[str] = []
    for run in runs:
        if len(run) > 2:
            parts.append(f"{run[0]}-{run[-1]}")
        else:
            parts.extend(str(rank) for rank in run)
    return f"rank{'s' if len(ordered) > 1 else ''} {join_words(parts)}"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a sentence to append that suggests the nearest known name, or "" if none is near."""
    near = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean `{near[0]}`?" if near else ""
