"""What a core tells the notebook about its names after a run."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Holding:
    """A summary of what one name holds on a core."""

    kind: str  # the name of the value's type
    device_bytes: int = 0
    trained: bool = False  # in any run
    updated: bool = False  # trained in the latest run


@dataclass(frozen=True)
class Inventory:
    """What a core holds after a run.

    Its batch variables are observed, and not guessed from the code: the loop's first item must be
    the very object that a loader gave (`source.batch_variables`). The variables of a script
    under `%run` are ordinary names.
    """

    holdings: dict[str, Holding] = field(default_factory=dict)
    assigned: frozenset[str] = frozenset()  # by that run
    batch_variables: frozenset[str] = frozenset()  # of the assigned, those that hold a batch
