"""The changes that cure a lack of vmem or smem, the small memories that one operation works in."""

import re

from xla_magics.diagnose.case import Case
from xla_magics.diagnose.model import Advice

# The names of operations that are custom kernels, whose block sizes the user chooses.
_CUSTOM_KERNEL = re.compile("custom.call|splash|flash|attention|attn|mha|pallas|mosaic|kernel|gmm")


def on_chip_advice(case: Case) -> tuple[Advice, ...]:
    """Return the changes for a failure in a memory on the chip, the best first."""
    rewrite = Advice(
        "operation",
        "Find the operation, and run it on the CPU or in smaller pieces.",
        "A `cumsum` (`reduce-window` to XLA) is the usual suspect, above all on int64 inside "
        "`generate`. Try int32.",
    )
    blocks = Advice(
        "block_size",
        "If you use a Pallas or flash-attention kernel, halve its block sizes.",
        "Each block is held on the chip, usually twice.",
    )
    shorter = Advice(
        "sequence_length",
        "Shorten the longest sequence.",
        "This memory holds scalars, flags and index tables, some of which grow with the length.",
    )
    upgrade = Advice(
        "upgrade",
        "Try a newer libtpu, with the framework version that goes with it.",
        "In code with no custom kernel, this is a fault of the compiler: report it.",
    )
    if case.report.space in ("smem", "sflag"):
        return shorter, blocks, upgrade
    if case.report.form == "allocation" or _CUSTOM_KERNEL.search(case.report.operation or ""):
        return blocks, rewrite, upgrade
    return rewrite, blocks, upgrade
