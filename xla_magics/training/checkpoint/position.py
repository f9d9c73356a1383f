"""Where a `Checkpoint`'s run stands, and where a `break` leaves it."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from xla_magics.training.checkpoint.resuming.loop_lines import Exit


@dataclass
class Position:
    """The next batch of a run, and the seeds that its random numbers follow from."""

    roots: tuple[int, ...]
    epoch: int = 0
    passes: int = 0  # that this epoch has begun
    batch: int = 0
    step: int = 0
    loaders: dict[int, tuple[int | None, int, str]] = field(default_factory=dict)  # by pass
    shares_draws: bool = True  # as in version 1, which does not have this field

    def describe(self, earlier_steps: int) -> str:
        """`earlier_steps` are those of the cell's other runs, which its other messages count."""
        text = f"step {self.step:,} (epoch {self.epoch}, batch {self.batch:,})"
        if earlier_steps:
            return f"{text}, which is step {earlier_steps + self.step:,} of this cell's runs"
        return text

    def at_the_next_epoch(self) -> "Position":
        return dataclasses.replace(self, epoch=self.epoch + 1, passes=0, batch=0)


@dataclass
class EpochSoFar:
    """What has happened in the epoch that is running."""

    first_step: int
    open_group: int | None = None  # the step after which gradients may await an update
    is_after_an_update: bool = False  # its latest batch came right after one
    may_have_gradients: bool = True  # at the end of its latest pass
    was_left: bool = False  # its latest pass did not get to its end
    has_failed: bool = False  # an error or a stop ended that pass
    was_stopped: bool = False  # a stop did
    exit: Exit | None = None  # the `break` that did
    exit_line: int = 0  # where the epoch's own loop stood then
    has_done_the_batch: bool = False  # in which that `break` came


@dataclass(frozen=True)
class Break:
    """A `break` out of a run's outermost loop."""

    position: Position  # from which the run would go on
    is_exact: bool  # going on from there skips and repeats none of the loop's lines
    exits: tuple[Exit, ...]

    @classmethod
    def at(cls, position: Position, epoch: EpochSoFar, outer: Exit) -> "Break":
        inner = epoch.exit
        exits = (outer, inner) if inner else (outer,)
        is_at_once = epoch.exit_line == outer.line or epoch.exit_line in outer.lines_before
        if inner and (inner is outer or is_at_once):
            is_done = inner.place == "last" if inner.place else epoch.has_done_the_batch
            in_the_pass = dataclasses.replace(position, batch=position.batch + is_done)
            return cls(in_the_pass, bool(inner.place) and not epoch.may_have_gradients, exits)
        has_begun = position.passes > 0 or position.step > epoch.first_step
        if has_begun or outer.place == "last":
            is_exact = outer.place == "last" and not epoch.was_left
            return cls(position.at_the_next_epoch(), is_exact, exits)
        return cls(position, outer.place == "first", exits)

    @property
    def reads_a_clock(self) -> bool:
        return any(each.reads_a_clock for each in self.exits)

    def record(self, epochs: int) -> dict[str, Any]:
        """What a later run needs in order to tell whether this `break` still holds."""
        return {
            "epochs": epochs,
            "is exact": self.is_exact,
            "conditions": [text for each in self.exits for text in each.conditions],
            "settings": [path for each in self.exits for path in each.settings],
        }
