"""Lays out text for a terminal, as paragraphs beside a margin of titles."""

import textwrap

_WIDTH = 100
_MARGIN = 6


def wrap(text: str, first: str = "", rest: str | None = None) -> list[str]:
    """Return the text as lines that fit beside the margin.

    `first` goes before each paragraph's first line, and `rest` before the others. It defaults to
    `first`.
    """
    wrapper = textwrap.TextWrapper(
        _WIDTH - _MARGIN,
        initial_indent=first,
        subsequent_indent=first if rest is None else rest,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line for paragraph in text.splitlines() for line in wrapper.wrap(paragraph)]


def section(title: str, lines: list[str]) -> list[str]:
    """Return the lines behind a margin, which has the title beside the first of them."""
    indented = []
    for number, line in enumerate(lines):
        margin = title if number == 0 else ""
        indented.append(f"{margin:{_MARGIN}}{line}".rstrip())
    return indented


def join_blocks(blocks: list[list[str]]) -> str:
    """Join blocks of lines into one text, with an empty line between those that have any."""
    return "\n\n".join("\n".join(block) for block in blocks if block)
