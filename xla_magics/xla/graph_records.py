"""What a core or a trace reports about a graph. These records need no torch_xla."""

from dataclasses import dataclass

from xla_magics.training.events import Activity


@dataclass(frozen=True)
class Holdings:
    """The bytes on one core at a step boundary, counted from shapes."""

    weights: int = 0
    optimizer: int = 0
    trainable: int = 0  # of the weights
    inputs: int = 0  # the batch, and those that the loader has prefetched
    prefetched: int = 0
    prefetched_batches: int = 0
    piled_up: int = 0  # what the passes that were skipped would have added to a list of results
    untouched: int = 0  # alive, but no part of the graph, so the compiler does not see them

    @property
    def lasting(self) -> int:
        """The bytes that stay from one step to the next."""
        return self.weights + self.optimizer + self.inputs


@dataclass(frozen=True)
class TracedGraph:
    """A graph that rank 0 is about to launch."""

    hlo: bytes
    donors: list[int]  # its parameters whose buffers its results may take over
    holdings: Holdings
    activity: Activity
    line: int | None


@dataclass(frozen=True)
class NoGraph:
    """Says why some of the cell's work cannot be sized."""

    why: str
    is_partial: bool = False  # the other graphs still say something about the cell
