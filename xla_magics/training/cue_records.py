"""The records by which the supervisor names a place in the loop, at which every core then acts.

The supervisor holds the cores' counts still, reads each one's `CuePosition`, and gives all the same
`Cue`. So they save, or learn that their time is up, in the same step.
"""

from dataclasses import dataclass
from typing import Literal

Reason = Literal["save", "time", "stop"]
WRAP_UP_SECONDS = 600.0  # for a cell that has been told that its time is up, or has caught a stop
TO_A_SAVE = "Going on to the next update or the epoch's end, to save there."
TIME_IS_UP = (
    f"The budget has run out, as `time_is_up()` will say. The cell has {WRAP_UP_SECONDS / 60:.0f} "
    "minutes to wrap up."
)


@dataclass(frozen=True)
class CuePosition:
    """How far one core's loop has come."""

    turns: int = 0  # of a `Checkpoint`'s loops: the places where it could save
    # The steps so far, and the most calls of `time_is_up` that one line has made since the last.
    asked: tuple[int, int] = (0, 0)
    has_asked: bool = False  # whether the cell has called `time_is_up` at all
    is_looping: bool = False  # inside a `Checkpoint`'s loop
    is_save_due: bool = False


@dataclass(frozen=True)
class Cue:
    """An order to act at the first places that no core has passed. It also ends a hold."""

    reason: Reason | None
    turn: int = 0
    asked: tuple[int, int] = (0, 0)
