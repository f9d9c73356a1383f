"""What the watch's charts have in common."""

import math
from typing import Any

# Dark on its own white ground: no grey is legible on both a light and a dark page.
INK = "#3c4043"
WIDTH = 700
# Okabe and Ito's colours, which the colour-blind tell apart.
CORE_COLOURS = (
    *("#0a84d0", "#e69f00", "#009e73", "#d55e00"),
    *("#cc79a7", "#56b4e9", "#b3a400", "#888888"),
)


def dress(axes: Any, title: str) -> None:
    axes.set_title(title, color=INK, fontsize=10, loc="left", fontweight="bold", parse_math=False)
    axes.tick_params(colors=INK, labelsize=9)
    axes.grid(True, color=INK, alpha=0.2, linewidth=0.6)
    for side, spine in axes.spines.items():
        spine.set(color=INK, visible=side in ("left", "bottom"))


def round_up(value: float) -> float:
    """To 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= value)
