"""What is shown under a `%%tpu_step`, beside its own output."""

import re
import textwrap
from collections.abc import Mapping, Sequence

from xla_magics.base.figures import format_ranks
from xla_magics.views.html import Rendered, render
from xla_magics.watch.findings import Finding

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


def render_other_ranks(texts: Mapping[int, str], world_size: int) -> Rendered:
    alike: dict[str, list[int]] = {}
    for rank, text in texts.items():
        alike.setdefault(_COLOUR.sub("", text), []).append(rank)
    who = format_ranks(texts, world_size)
    sections = [(format_ranks(ranks, world_size), text) for text, ranks in alike.items()]
    return Rendered(
        f"Output of {who} is hidden: --show all prints it.",
        render("other_ranks.html", who=who, sections=sections),
    )


def render_findings(findings: Sequence[Finding]) -> Rendered:
    paragraphs = [
        f"{finding.title} [{finding.kind}]\n"
        + textwrap.indent(f"{finding.evidence}\nFix: {finding.fix}", "  ")
        for finding in findings
    ]
    return Rendered("\n".join(paragraphs), render("findings.html", findings=findings))
