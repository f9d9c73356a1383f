"""When `--timeout` and `--budget` end a run, whether it is on the cores or in the kernel."""

import math
import time
from collections.abc import Callable
from typing import Literal

from xla_magics.training.cue_records import WRAP_UP_SECONDS

StopReason = Literal["button", "timeout", "budget"]


class Deadline:
    """The time limits of one run, counted from when this object is made.

    A timeout stops the cell at once, as a failure. A budget stops it as planned, but a cell that
    calls `time_is_up()` is first told so, and has `WRAP_UP_SECONDS` to end by itself. This class
    only says what is due. Each supervisor has its own way to stop a cell.
    """

    def __init__(
        self,
        timeout: float | None,
        budget: float | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Both limits are in seconds. A budget of 0 or less has already run out."""
        self._clock = clock
        now = clock()
        self._timeout_ends = now + timeout if timeout else math.inf
        self._budget_ends = math.inf if budget is None else now + budget

    def due(
        self, stop_reason: StopReason | None, can_wrap_up: Callable[[], bool]
    ) -> Literal["timeout", "budget", "wrap_up"] | None:
        """Returns a new reason to stop the run, or "wrap_up" while the cell should end by itself.

        `stop_reason` is why the run is already being stopped, if it is. Only a budget's stop can be
        overtaken, by the timeout. `can_wrap_up` says whether the cell would hear that its time is
        up, and is called only after the budget has run out.
        """
        now = self._clock()
        if stop_reason in (None, "budget") and now > self._timeout_ends:
            return "timeout"
        if stop_reason is not None or now <= self._budget_ends:
            return None
        if now <= self._budget_ends + WRAP_UP_SECONDS and can_wrap_up():
            return "wrap_up"
        return "budget"
