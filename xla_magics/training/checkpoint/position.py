"""Where a `Checkpoint`'s run stands."""

import dataclasses
from dataclasses import dataclass, field


@dataclass
class Position:
    """The next batch of a run, and the seeds that its random numbers follow from.

    A pass is one loop over `run.batches(...)`. An epoch may have several, such as one to train and
    one to validate. A save stores these fields under their names.
    """

    roots: tuple[int, ...]  # the run's `RootSeeds`
    epoch: int = 0
    passes: int = 0  # how many this epoch has begun
    batch: int = 0
    step: int = 0
    # By the number of the pass: its batch size, its length, and the digest of its order.
    loaders: dict[int, tuple[int | None, int, str]] = field(default_factory=dict)
    # Whether torch draws the same numbers on all ranks. It did in version 1, which lacks the field.
    shares_draws: bool = True

    def describe(self, earlier_steps: int) -> str:
        """This position in words, for a note.

        `earlier_steps` are those of the cell's other runs, which its other messages count.
        """
        text = f"step {self.step:,} (epoch {self.epoch}, batch {self.batch:,})"
        if earlier_steps:
            return f"{text}, which is step {earlier_steps + self.step:,} of this cell's runs"
        return text

    def at_the_next_epoch(self) -> "Position":
        return dataclasses.replace(self, epoch=self.epoch + 1, passes=0, batch=0)
