"""What a core reports about itself: plain records that cross processes."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from xla_magics.base.figures import Source
from xla_magics.integrations.interface import Framework

Shapes = tuple[tuple[int, ...], ...]
Phase = Literal[
    "idle", "running", "collective", "sync", "data", "saving", "parked", "waiting", "finishing"
]


class Stopped(KeyboardInterrupt):
    """Raised in a cell to stop it. Users' own ``except KeyboardInterrupt`` clauses catch it."""


@dataclass(frozen=True)
class DeviceMemory:
    """The bytes of a device's buffers. A running program's temporaries may not be among them."""

    used: int
    peak: int | None
    limit: int | None
    source: Source


class Progress(NamedTuple):
    """What a core has traced in this run. Replicas that agree on these hold the same weights."""

    collectives: int = 0
    updates: int = 0  # calls of any optimizer's `step`: see `step_count`
    # Ends of a step since the last collective or update, so that the further core compares greater.
    boundaries: int = 0


class LoggedPoint(NamedTuple):
    """A logged value."""

    name: str
    step: int
    value: float


@dataclass(frozen=True)
class StopOrder:
    """Where a core must stop. Each field that is set is one such place."""

    park_at: Progress | None = None  # wait, at the end of the first iteration that gets there
    max_collectives: int | None = None  # rather than begin one more
    max_updates: int | None = None
    now: bool = False  # anywhere, once it has reached both maxima
    again: bool = False  # even if it has been stopped before
    is_forced: bool = False  # even in the middle of an update or a save
    is_budget: bool = False


@dataclass(frozen=True)
class Growth:
    """A reading of memory at one training step."""

    step: int
    compilations: int
    device_bytes: int | None
    host_bytes: int
    queued_bytes: int  # of the batches that loaders hold ready
    lengths: dict[str, int]  # of the lists and dicts that the cell can see


@dataclass
class Compiles:
    """The compilations of a run, and the input shapes that may have caused them."""

    count: int = 0
    seconds: float = 0.0
    last_graph: int = 0  # the number of the latest graph that had to be compiled
    in_generate: int = 0  # while a library generated text, whose inputs grow
    generate_line: int | None = None
    shapes_seen: dict[Shapes, int] = field(default_factory=dict)
    shapes_compiled: dict[Shapes, int] = field(default_factory=dict)


@dataclass
class Unsynced:
    """How much was traced with no step boundary: in the open graph, and at the most."""

    iterations: int = 0
    steps: int = 0
    most_iterations: int = 0
    most_steps: int = 0
    line: int | None = None


@dataclass
class HostReads:
    """How often the training steps read a value from the device, and which code does."""

    training_graphs: int = 0
    reading_graphs: int = 0  # those during which the host read a device value
    line: int | None = None
    function: str | None = None  # where a library reads, not the notebook
    fallback_operators: tuple[str, ...] = ()


@dataclass
class Loading:
    """What a run's data loaders are, and how long the loop has waited for them."""

    setup_seconds: float | None = None  # until the first batch came
    wait_seconds: float = 0.0  # for the later ones
    batch: int | None = None
    workers: int | None = None
    line: int | None = None
    batch_hashes: list[tuple[int, ...]] = field(default_factory=list)  # one for each tensor
    taken: int = 0  # batches, from any loader
    in_pass: tuple[int, int] | None = None  # how many the latest loader has given, of how many


@dataclass
class Model:
    """What a run has seen of its model."""

    line: int | None = None
    input_shapes: Shapes = ()
    parameter_bytes: int | None = None
    precision: str | None = None
    has_batch_norm: bool | None = None
    framework: Framework | None = None  # whose `Trainer` called it
    is_evaluating: bool = False  # the open graph has only forward passes, without gradients
    weight_sample: tuple[float, ...] = ()  # a few trained values, to compare between the cores
    # How many weight tensors were not finite at the end, and how many were read.
    not_finite: tuple[int, int] = (0, 0)


@dataclass
class Updates:
    """What a run has seen of its optimizers."""

    optimizer: str | None = None
    line: int | None = None
    state_bytes: int | None = None
    accumulation: int | None = None  # backward passes in the latest step
    learning_rates: tuple[float, ...] = ()
    first_settings: dict[str, object] = field(default_factory=dict)  # as `lr` and `betas`
    on_device: int = 0  # updates of weights on the device
    on_host: int = 0


@dataclass
class Activity:
    """One core's account of a run. A graph is the work between two step boundaries."""

    seconds: float = 0.0
    optimizer_steps: int = 0  # in this run: see `step_count`
    resumed_steps: int = 0  # that a `Checkpoint` has brought from earlier runs
    graphs: int = 0
    step_seconds: float | None = None  # leaving out the steps that compiled
    compiles: Compiles = field(default_factory=Compiles)
    unsynced: Unsynced = field(default_factory=Unsynced)
    reads: HostReads = field(default_factory=HostReads)
    loading: Loading = field(default_factory=Loading)
    model: Model = field(default_factory=Model)
    updates: Updates = field(default_factory=Updates)
    growth: list[Growth] = field(default_factory=list)
    gpu_code: dict[str, int | None] = field(default_factory=dict)  # each with its cell line
    written: dict[str, int | None] = field(default_factory=dict)  # files, likewise
    not_finite: LoggedPoint | None = None  # the first logged value that was not finite

    @property
    def step_number(self) -> int:
        """The steps so far, with those of the runs that this one has resumed."""
        return self.resumed_steps + self.optimizer_steps

    @property
    def steps(self) -> int:
        """The steps of this run. Where nothing trains, each graph counts as one."""
        return self.optimizer_steps or self.graphs
