"""The collectives that a core has launched. A sync or a read launches one; tracing does not."""

from dataclasses import dataclass, field

Channel = tuple[str, tuple[int, ...]]  # the collectives of one channel pair up in order


@dataclass(frozen=True)
class Collective:
    """One collective, as a core reports it."""

    name: str
    line: int | None  # where it was traced
    members: tuple[int, ...]
    on_host: str = ""  # the name of its mailbox, if the device does not carry it
    # Only a rehearsal knows these.
    operands: str = ""
    kind: str = ""  # "gather", or how to reduce
    read_line: int | None = None  # of a read that launched it before the step's sync
    is_repeat: bool = False

    @property
    def channel(self) -> Channel:
        return self.on_host, self.members


@dataclass(frozen=True)
class Launched:
    """What one core has launched in one run."""

    counts: dict[Channel, int] = field(default_factory=dict)
    last: Collective | None = None
    is_waiting: bool = False  # in `last`, or on a TPU in some graph up to it
    is_mismatched: bool = False  # `last` met another collective
    is_spoiled: bool = False  # and tensors were overwritten with what came of that
    early_reads: int = 0  # graphs that reads launched while a collective was pending
    graphs_done: int = 0
    is_compiling: bool = False
    is_busy: bool = False  # its device is running a graph
