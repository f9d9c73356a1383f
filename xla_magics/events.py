"""What a core reports about itself: plain records that cross processes."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from xla_magics.diagnose.facts import Framework
from xla_magics.figures import Source

Shapes = tuple[tuple[int, ...], ...]
Phase = Literal["idle", "running", "collective", "sync", "data", "saving", "finishing"]


@dataclass(frozen=True)
class DeviceMemory:
    """Buffers in use. A running program's temporaries may not be among them."""

    used: int
    peak: int | None
    limit: int | None
    source: Source


class Progress(NamedTuple):
    """What a core has begun in this run. Replicas that agree on these hold the same weights."""

    collectives: int = 0
    updates: int = 0
    boundaries: int = 0


@dataclass(frozen=True)
class StopOrder:
    """Where a core must stop. Each field that is set is one such place."""

    after_collective: int | None = None  # at the first step boundary past this many
    at_boundary: int | None = None
    max_collectives: int | None = None  # rather than begin one more
    max_updates: int | None = None
    now: bool = False  # anywhere, once it has reached both maxima


@dataclass(frozen=True)
class Growth:
    """Memory at one training step."""

    step: int
    compilations: int
    device_bytes: int | None
    host_bytes: int
    lengths: dict[str, int]  # of the lists and dicts that the cell can see


@dataclass
class Activity:
    """One core's account of a run. A graph is the work between two step boundaries."""

    seconds: float = 0.0
    optimizer_steps: int = 0
    graphs: int = 0
    step_seconds: float | None = None  # leaving out the steps that compiled

    compilations: int = 0
    compile_seconds: float = 0.0
    last_compiled_graph: int = 0
    shapes_seen: dict[Shapes, int] = field(default_factory=dict)
    shapes_compiled: dict[Shapes, int] = field(default_factory=dict)
    input_shapes: Shapes = ()
    forward_line: int | None = None

    iterations_in_graph: int = 0
    steps_in_graph: int = 0
    most_iterations_in_graph: int = 0
    most_steps_in_graph: int = 0
    unmarked_line: int | None = None

    training_graphs: int = 0
    reading_graphs: int = 0  # training graphs during which the host read a device value
    read_line: int | None = None
    read_function: str | None = None  # where a library reads, not the notebook
    fallback_operators: tuple[str, ...] = ()

    setup_seconds: float | None = None  # until the first batch came
    data_seconds: float = 0.0  # of waiting for the later ones
    loader_batch: int | None = None
    loader_workers: int | None = None
    loader_line: int | None = None
    batch_hashes: list[tuple[int, ...]] = field(default_factory=list)  # one for each tensor

    growth: list[Growth] = field(default_factory=list)
    weight_sample: tuple[float, ...] = ()
    learning_rates: tuple[float, ...] = ()
    optimizer_line: int | None = None

    optimizer_name: str | None = None
    parameter_bytes: int | None = None
    optimizer_bytes: int | None = None
    precision: str | None = None
    accumulation: int | None = None
    has_batch_norm: bool | None = None
    framework: Framework | None = None

    @property
    def steps(self) -> int:
        return self.optimizer_steps or self.graphs
