"""Patterns over compact text (see clean.compact), and the sizes that they capture."""

import functools
import re

# The unit is required, so that a figure which was cut short is not read as a smaller one.
_SIZE = r"(\d[\d,]{0,24}(?:\.\d{1,12})?(?:e\+\d\d)?\.?(?:[kmgtpe]i?b|[kmgtp]|bytes?|b))"
_ON_CHIP = "(?:[vscib]mem|spmem|sflag)"
_PARTS = re.compile(r"([\d,]+(?:\.\d+)?(?:e\+\d\d)?)\.?([kmgtpe]?)")


@functools.cache
def pattern(phrase: str) -> re.Pattern[str]:
    """Compile a phrase into a pattern for compact text.

    Spaces in the phrase are only for the reader. SIZE captures a figure with its unit, and ON_CHIP
    matches the name of any memory on the chip.
    """
    return re.compile(phrase.replace(" ", "").replace("SIZE", _SIZE).replace("ON_CHIP", _ON_CHIP))


def to_bytes(figure: str) -> int:
    """Return the bytes in a figure such as `15.75G`.

    XLA's and PyTorch's K, M and G are all powers of 1024.
    """
    parts = _PARTS.match(figure.lower())
    assert parts, figure
    number, unit = parts[1].replace(",", ""), parts[2]
    scale: int = 1024 ** ("kmgtpe".index(unit) + 1) if unit else 1
    return int(number) * scale if number.isdigit() else round(float(number) * scale)


def find_size(text: str, *phrases: str) -> int | None:
    """Return the bytes of the figure in the first of `phrases` that occurs in the text."""
    for phrase in phrases:
        if match := pattern(phrase).search(text):
            return to_bytes(match[1])
    return None
