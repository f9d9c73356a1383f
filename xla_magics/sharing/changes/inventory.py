"""What a core tells the notebook about its names after a run."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Holding:
    """A name on a core."""

    kind: str
    device_bytes: int = 0
    trained: bool = False
    updated: bool = False  # trained in the latest run


@dataclass(frozen=True)
class Inventory:
    """What a core holds after a run."""

    holdings: dict[str, Holding] = field(default_factory=dict)
    assigned: frozenset[str] = frozenset()
    batch_variables: frozenset[str] = frozenset()  # of the assigned, those that hold a batch
