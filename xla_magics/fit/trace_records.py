"""What the scratch process sends back: a cell's graphs, and what it saw on the way."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from xla_magics.fit.hlo import estimate
from xla_magics.fit.hlo.live_ranges import Assignment
from xla_magics.integrations.interface import Framework
from xla_magics.xla.graph_records import Holdings

FLOAT32, AUTOCAST, BFLOAT16 = "float32", "bfloat16 autocast", "bfloat16"
TRAINING, INFERENCE, OTHER_WORK = "training", "inference", "other work"  # how a phase's name begins
FORWARD, BACKWARD, UPDATE = "forward", "backward", "update"  # the stages of a step


@dataclass(frozen=True)
class Origin:
    """Where an instruction of a graph came from."""

    operator: str  # aten__softmax
    module: str = ""  # BertModel.encoder.layer.3.attention
    stage: str = FORWARD
    file: str = ""
    line: int = 0
    is_recomputed: bool = False  # a module's forward pass, run again for the backward one

    @property
    def path(self) -> str:
        is_backward = self.module and self.stage == BACKWARD and not self.is_recomputed
        module = f"{self.module} (backward)" if is_backward else self.module
        return "/".join(filter(None, [module, self.operator]))


@dataclass
class Graph:
    hlo: bytes = b""  # an HloModuleProto with its donors, and with no trace of file names or lines
    origins: list[Origin] = field(default_factory=list)  # by the number in an instruction's op_name
    opcodes: set[str] = field(default_factory=set)
    unfused_bytes: int = 0  # every instruction's result at once, unpadded
    holdings: Holdings = field(default_factory=Holdings)
    phase: str = ""  # training (cell line 9)
    input_shapes: tuple[tuple[int, ...], ...] = ()

    @property
    def operators(self) -> frozenset[str]:
        return frozenset(each.path for each in self.origins)

    @cached_property
    def estimate(self) -> Assignment:
        """On one core, with nothing sharded."""
        return estimate.estimate(self.hlo)

    def origin(self, number: int | None) -> Origin:
        """None is for what the compiler added."""
        return Origin("") if number is None else self.origins[number]


@dataclass(frozen=True, eq=False)
class LoaderReading:
    """A loader, as far as it was read on the host."""

    rows: int | None  # of a batch
    batches: int | None  # in a pass
    seconds: float | None  # for a batch, in one process
    workers: int


@dataclass(frozen=True)
class Launch:
    host_seconds: float  # since the launch before
    graph: Graph | None  # None for a read of what an earlier one computes
    waits: bool  # the host does, until the chip has caught up


@dataclass
class TimedStep:
    """One step of a timed trace, or those that share a graph."""

    launches: list[Launch] = field(default_factory=list)
    batches: list[LoaderReading] = field(default_factory=list)  # one for each that a loader gave
    steps: int = 0
    rows: int | None = None  # of the model's input
    is_timed: bool = False  # or else the host's times are mostly our own
    is_at_an_edge: bool = False  # it has a loader's first or last batch


@dataclass(frozen=True)
class Capture:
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
    accumulation: int = 1
    iterations_in_graph: int = 1
    has_batch_norm: bool = False
    resized_loader: bool = False  # one that the notebook built with the batch
    framework: Framework = "torch_xla"
    remedy: str = ""  # the lines that were run for the setting's
    laps: tuple[TimedStep, ...] = ()
