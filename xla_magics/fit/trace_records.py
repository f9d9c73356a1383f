"""What the scratch process sends back: a cell's graphs, and what it saw on the way."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from xla_magics.fit.hlo import estimate
from xla_magics.fit.hlo.live_ranges import Assignment
from xla_magics.integrations.interface import Framework
from xla_magics.xla.graph_records import Holdings

# The precisions of a cell.
FLOAT32 = "float32"
AUTOCAST = "bfloat16 autocast"
BFLOAT16 = "bfloat16"

# The words that a phase's name begins with.
TRAINING = "training"
INFERENCE = "inference"
OTHER_WORK = "other work"

# The stages of a step.
FORWARD = "forward"
BACKWARD = "backward"
UPDATE = "update"


@dataclass(frozen=True)
class Origin:
    """Where an instruction of a graph came from: its operator, module, stage and source line.

    The instruction itself is tagged only with a number, its origin's place in `Graph.origins`, and
    the names stay in the kernel. A number survives the compiler, and leaves the key of the compile
    cache alone when a file is renamed or a line moves.
    """

    operator: str  # aten__softmax
    module: str = ""  # BertModel.encoder.layer.3.attention
    stage: str = FORWARD
    file: str = ""
    line: int = 0
    is_recomputed: bool = False  # a module's forward pass, run again for the backward one

    @property
    def path(self) -> str:
        """The module and the operator as one name, such as "Net.fc (backward)/aten__mm"."""
        is_backward = self.module and self.stage == BACKWARD and not self.is_recomputed
        module = f"{self.module} (backward)" if is_backward else self.module
        return "/".join(part for part in (module, self.operator) if part)


@dataclass
class Graph:
    """One graph that a cell would have launched, and what a core holds when it does."""

    hlo: bytes = b""  # an HloModuleProto with its donors, and with no trace of file names or lines
    origins: list[Origin] = field(default_factory=list)  # by the number in an instruction's op_name
    opcodes: set[str] = field(default_factory=set)
    unfused_bytes: int = 0  # every instruction's result at once, unpadded
    holdings: Holdings = field(default_factory=Holdings)
    phase: str = ""  # such as "training (cell line 9)"
    input_shapes: tuple[tuple[int, ...], ...] = ()

    @property
    def operators(self) -> frozenset[str]:
        """The path of each operation in the graph. Shapes make no difference to these."""
        return frozenset(each.path for each in self.origins)

    @cached_property
    def estimate(self) -> Assignment:
        """Our estimate of the graph's buffers on one core, with nothing sharded."""
        return estimate.estimate(self.hlo)

    def origin(self, number: int | None) -> Origin:
        """Return the origin with this number, or an empty one for what the compiler added."""
        return Origin("") if number is None else self.origins[number]


@dataclass(frozen=True, eq=False)
class LoaderReading:
    """What was learnt about a loader by reading its batches on the host."""

    rows: int | None  # of a batch
    batches: int | None  # in a pass
    seconds: float | None  # for a batch, in one process
    workers: int


@dataclass(frozen=True)
class Launch:
    """One point in a timed step at which the host launches a graph, or reads a result."""

    host_seconds: float  # the host's time since the launch before
    graph: Graph | None  # None for a read of what an earlier launch computes
    waits: bool  # the host waits here until the chip has caught up


@dataclass
class TimedStep:
    """One step of a timed trace, or several steps if they share one graph."""

    launches: list[Launch] = field(default_factory=list)
    batches: list[LoaderReading] = field(default_factory=list)  # one for each that a loader gave
    steps: int = 0
    rows: int | None = None  # of the model's input
    is_timed: bool = False  # if not, the host's times went mostly on our naming of operations
    is_at_an_edge: bool = False  # it has a loader's first or last batch


@dataclass(frozen=True)
class Capture:
    """All that one trace of a cell found: its graphs, and the facts that a result needs."""

    graphs: tuple[Graph, ...]
    precision: str
    caveats: tuple[str, ...] = ()
    values: dict[str, Any] = field(default_factory=dict)  # of the watched variables, as written
    input_shapes: tuple[tuple[int, ...], ...] = ()
    ended: tuple[str, ...] = ()  # where and why, if the trace ended before the cell did
    not_reached: tuple[str, ...] = ()
    coverage: tuple[str, ...] = ()  # how much of each loop and each loader was seen
    is_uniform: bool = True  # later batches and later passes showed nothing that the first did not
    batch_shards: int = 1  # under SPMD, the parts that the inputs' first dimension is split into
    optimizer_name: str | None = None
    accumulation: int = 1  # the batches in an update
    iterations_in_graph: int = 1  # the backward passes in the main graph
    has_batch_norm: bool = False
    resized_loader: bool = False  # the notebook had built a DataLoader with the searched batch
    framework: Framework = "torch_xla"
    remedy: str = ""  # the lines that were run for the setting's remedy
    timed_steps: tuple[TimedStep, ...] = ()  # the typical steps of a timed trace
