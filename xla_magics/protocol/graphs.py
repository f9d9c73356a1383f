"""What the scratch process sends back: a cell's graphs, and what it saw on the way."""

from dataclasses import dataclass, field
from typing import Any

from xla_magics.base.frameworks import Framework

FLOAT32, AUTOCAST, BFLOAT16 = "float32", "bfloat16 autocast", "bfloat16"


@dataclass(frozen=True)
class Origin:
    """Where an instruction of a graph came from."""

    operator: str  # aten__softmax
    module: str = ""  # BertModel.encoder.layer.3.attention
    backward: bool = False
    file: str = ""
    line: int = 0


@dataclass(frozen=True)
class Holdings:
    """Bytes on one core at a step boundary, counted from shapes."""

    weights: int = 0
    optimizer: int = 0
    trainable: int = 0  # of the weights
    inputs: int = 0  # the batch, and those that the loader has prefetched
    prefetched: int = 0
    prefetched_batches: int = 0
    untouched: int = 0  # alive, but no part of the graph, so the compiler does not see them


@dataclass
class Graph:
    hlo: bytes = b""  # an HloModuleProto with its donors, and with no trace of file names or lines
    origins: list[Origin] = field(default_factory=list)  # by the number in an instruction's op_name
    opcodes: set[str] = field(default_factory=set)
    unfused_bytes: int = 0  # every instruction's result at once: no schedule needs more
    holdings: Holdings = field(default_factory=Holdings)


@dataclass(frozen=True)
class Capture:
    graphs: tuple[Graph, ...]
    precision: str
    caveats: tuple[str, ...] = ()
    values: dict[str, Any] = field(default_factory=dict)  # of the watched variables, as written
    input_shapes: tuple[tuple[int, ...], ...] = ()
    stopped_at_line: int | None = None  # None when the cell ran to its end
    optimizer_name: str | None = None
    accumulation: int = 1
    iterations_in_graph: int = 1
    has_batch_norm: bool = False
    resized_loader: bool = False  # one that the notebook built with the batch
    framework: Framework = "torch_xla"
