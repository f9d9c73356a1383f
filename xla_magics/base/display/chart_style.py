"""The colours, width and style of axes that our charts share."""

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Charts have dark text on a white ground of their own, because no grey is legible on both a light
# and a dark page.
INK = "#3c4043"
WIDTH = 700  # pixels
DPI = 100
# Okabe and Ito's colours, which the colour-blind tell apart.
CORE_COLOURS = (
    "#0a84d0",
    "#e69f00",
    "#009e73",
    "#d55e00",
    "#cc79a7",
    "#56b4e9",
    "#b3a400",
    "#888888",
)


def core_colour(rank: int) -> str:
    return CORE_COLOURS[rank % len(CORE_COLOURS)]


def style_axes(axes: "Axes", title: str) -> None:
    """Give a panel its title, a faint grid, and a border on the left and at the bottom."""
    axes.set_title(title, color=INK, fontsize=10, loc="left", fontweight="bold", parse_math=False)
    axes.tick_params(colors=INK, labelsize=9)
    axes.grid(True, color=INK, alpha=0.2, linewidth=0.6)
    for side, spine in axes.spines.items():
        spine.set(color=INK, visible=side in ("left", "bottom"))


def round_up(value: float) -> float:
    """Round a positive number up to 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= value)
