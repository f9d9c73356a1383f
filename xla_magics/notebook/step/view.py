"""Renders what is shown under a `%%tpu_step`, beside the cell's own output."""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence

from xla_magics.base.display.html import Rendered, render
from xla_magics.base.figures import format_ranks
from xla_magics.watch.finding import Finding

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


def render_other_ranks(
    texts: Mapping[int, str], images: Mapping[int, Iterable[str]], world_size: int
) -> Rendered:
    """Renders the hidden ranks' output, folded, with a section for each distinct output."""
    alike: dict[tuple[str, tuple[str, ...]], list[int]] = {}
    for rank, text in texts.items():
        output = _COLOUR.sub("", text), tuple(images.get(rank, ()))
        alike.setdefault(output, []).append(rank)
    who = format_ranks(texts, world_size)
    sections = [(format_ranks(ranks, world_size), *shown) for shown, ranks in alike.items()]
    return Rendered(
        f"Output of {who} is hidden: --show all prints it.",
        render("notebook/step/other_ranks.html", who=who, sections=sections),
    )


def render_findings(findings: Sequence[Finding]) -> Rendered:
    paragraphs = [
        f"{finding.title} [{finding.kind}]\n"
        + textwrap.indent(f"{finding.evidence}\nFix: {finding.fix}", "  ")
        for finding in findings
    ]
    return Rendered("\n".join(paragraphs), render("watch/views/findings.html", findings=findings))


def render_variables(variables: Sequence[tuple[str, str]]) -> Rendered:
    """Renders the names and descriptions of the variables in the frame that failed."""
    title = "Variables where it failed (%debug cannot reach the cores)"
    lines = [f"{title}:", *(f"  {name}: {description}" for name, description in variables)]
    return Rendered(
        "\n".join(lines), render("notebook/step/variables.html", title=title, variables=variables)
    )
