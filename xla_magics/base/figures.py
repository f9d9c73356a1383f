"""How figures are written, and where each one came from."""

import difflib
import re
from collections.abc import Iterable
from typing import Literal

Source = Literal["measured", "compiler", "estimate", "rehearsal"]

KIB, MIB, GIB = 2**10, 2**20, 2**30
_DURATION = re.compile("".join(rf"(?:(\d*\.?\d+){unit} *)?" for unit in "hms"), re.IGNORECASE)


def format_bytes(size: float) -> str:
    """Three significant digits in powers of 1024, as XLA counts: ``15.7 GiB``."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(size) < 1023.5 or unit == "TiB":
            break
        size /= 1024
    digits = 0 if unit == "B" or abs(size) >= 100 else 1 if abs(size) >= 10 else 2
    # Halves go down: the "15.75G" of a message is the 15.748 GiB that a core has.
    return f"{size * (1 - 1e-9):.{digits}f} {unit}"


def format_gap(one: float, other: float) -> str:
    """Their difference, as a reader gets it from the two figures that `format_bytes` gives."""
    (first, unit), (second, other_unit) = (format_bytes(size).split() for size in (one, other))
    digits = min(len(figure.partition(".")[2]) for figure in (first, second))
    shown = round(abs(float(first) - float(second)), digits)
    if unit != other_unit or shown < 1:  # then the exact one tells more
        return format_bytes(abs(one - other))
    return f"{shown:.{digits}f} {unit}"


def format_seconds(seconds: float) -> str:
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
    """In seconds, which a number alone means too. `1h30` is refused: it could mean either."""
    found = _DURATION.fullmatch(text + "s" * text.replace(".", "", 1).isdecimal())
    hours, minutes, seconds = map(float, found.groups("0") if found else "000")
    if not (total := 3600 * hours + 60 * minutes + seconds):
        raise ValueError(f"needs a time such as 8h30m, 90m or 5s, not {text!r}")
    return total


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def join_words(words: Iterable[str]) -> str:
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last


def join_names(names: Iterable[str]) -> str:
    return join_words(f"`{name}`" for name in names)


def format_ranks(ranks: Iterable[int], world_size: int) -> str:
    """``all 8 cores``, ``rank 3`` or ``ranks 0-2 and 5``."""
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
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
    return f"rank{'s' if len(ordered) > 1 else ''} {join_words(parts)}"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append, or nothing."""
    near = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean `{near[0]}`?" if near else ""
