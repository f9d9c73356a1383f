"""Text for a terminal: paragraphs beside a margin of titles."""

import textwrap

_WIDTH = 100
_MARGIN = 6


def wrap(text: str, first: str = "", rest: str | None = None) -> list[str]:
    wrapper = textwrap.TextWrapper(
        _WIDTH - _MARGIN,
        initial_indent=first,
        subsequent_indent=first if rest is None else rest,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line for paragraph in text.splitlines() for line in wrapper.wrap(paragraph)]


def section(title: str, lines: list[str]) -> list[str]:
    return [f"{'' if n else title:{_MARGIN}}{line}".rstrip() for n, line in enumerate(lines)]


def join_blocks(blocks: list[list[str]]) -> str:
    return "\n\n".join("\n".join(block) for block in blocks if block)
