"""How a loop was left early, and the position from which its run would go on.

Python closes our generator in the same way for a `break`, a `return` and an error. The instruction
at which the loop's frame stands just then tells them apart: see `loop_lines.find_exit`.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

from xla_magics.training.checkpoint.carried.state import CarriedState
from xla_magics.training.checkpoint.carried.variables import RunningFrame
from xla_magics.training.checkpoint.position import Position
from xla_magics.training.checkpoint.resuming import loop_lines
from xla_magics.training.checkpoint.resuming.loop_lines import LoopExit


@dataclass
class EpochSoFar:
    """What has happened in the epoch that is running, and how its latest pass ended."""

    first_step: int
    step_with_gradients: int | None = None  # the step after which gradients may await an update
    is_after_an_update: bool = False  # the latest batch came right after an update
    may_have_gradients: bool = True  # the latest pass may have left some that await an update
    was_left: bool = False  # the latest pass did not get to its end
    has_failed: bool = False  # an error or a stop ended that pass
    was_stopped: bool = False  # a stop ended it
    exit: LoopExit | None = None  # the `break` that ended it
    exit_line: int = 0  # the line at which the loop over epochs stood at that `break`
    has_done_the_batch: bool = False  # the batch in which that `break` came counts as done

    def begin_pass(self) -> None:
        self.was_left = True  # until the pass gets to its end
        self.has_failed = False
        self.exit = None
        self.may_have_gradients = True

    def note_early_exit(
        self, loop: RunningFrame, carried: CarriedState, has_updated: bool, has_a_limit: bool
    ) -> None:
        """Record why a pass is being left: a `break`, an error, or a limit in its `for` line.

        `has_updated` tells that an optimizer has stepped since the latest batch was given.
        """
        start = carried.start
        self.has_done_the_batch = has_updated
        self.exit = loop_lines.find_exit(loop, start)
        if self.exit:
            is_clean = self.is_after_an_update if self.exit.place == "first" else has_updated
            self.may_have_gradients = carried.has_optimizer and not is_clean
            frame = start.variables.loop.find()
            if frame and frame is loop.find():
                self.exit_line = frame.f_lineno
            else:  # the pass runs in a function of its own
                self.has_failed = False
        elif loop.is_in_its_for_line():
            self.has_done_the_batch = True
            if has_a_limit:
                self.exit = loop_lines.exit_at_a_limit(loop, start)
        else:
            self.has_failed = loop.find() is not None


@dataclass(frozen=True)
class Break:
    """A `break` out of a run's outermost loop."""

    position: Position  # from which the run would go on
    is_exact: bool  # going on from there skips and repeats none of the loop's lines
    exits: tuple[LoopExit, ...]  # the outermost loop's, and then the pass's if it has one

    @classmethod
    def at(cls, position: Position, epoch: EpochSoFar, outer: LoopExit) -> "Break":
        """The break by which `outer` leaves the outermost loop at this position."""
        inner = epoch.exit
        exits = (outer, inner) if inner else (outer,)
        leaves_both_at_once = epoch.exit_line == outer.line or epoch.exit_line in outer.lines_before
        if inner and (inner is outer or leaves_both_at_once):
            is_done = inner.place == "last" if inner.place else epoch.has_done_the_batch
            next_batch = position.batch + 1 if is_done else position.batch
            is_exact = bool(inner.place) and not epoch.may_have_gradients
            return cls(dataclasses.replace(position, batch=next_batch), is_exact, exits)
        has_begun = position.passes > 0 or position.step > epoch.first_step
        if has_begun or outer.place == "last":
            is_exact = outer.place == "last" and not epoch.was_left
            return cls(position.at_the_next_epoch(), is_exact, exits)
        return cls(position, outer.place == "first", exits)

    @property
    def reads_a_clock(self) -> bool:
        """Whether it depends on the time, so that it pauses the run and does not finish it."""
        return any(each.reads_a_clock for each in self.exits)

    def record(self, epochs: int) -> dict[str, Any]:
        """What a later run needs in order to tell whether this `break` still holds."""
        return {
            "epochs": epochs,
            "is exact": self.is_exact,
            "conditions": [text for each in self.exits for text in each.conditions],
            "settings": [path for each in self.exits for path in each.settings],
        }
