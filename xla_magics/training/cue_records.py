"""How the supervisor names a place in the loop, at which every core then acts."""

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
    """What a core's loop has passed."""

    turns: int = 0  # of a `Checkpoint`'s loops: the places where it could save
    asked: tuple[int, int] = (0, 0)  # updates; and since the last, one line's calls of `time_is_up`
    has_asked: bool = False
    is_looping: bool = False  # inside a `Checkpoint`'s loop
    is_save_due: bool = False


@dataclass(frozen=True)
class Cue:
    """Ends a hold. Its places are the first that no core has passed."""

    reason: Reason | None
    turn: int = 0
    asked: tuple[int, int] = (0, 0)
