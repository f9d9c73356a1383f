"""What a run knows that its error message does not."""

from dataclasses import dataclass

from xla_magics.base.figures import Source
from xla_magics.base.frameworks import Framework


@dataclass(frozen=True)
class CompiledCandidate:
    """A setting that ``%tpu_fit`` judged for the same cell."""

    batch: int
    precision: str
    needed_bytes: int
    fits: bool
    source: Source = "compiler"


@dataclass(frozen=True)
class Spelling:
    """Where the user's code sets a number: in a variable, or else in one line."""

    value: int
    name: str | None
    pieces: tuple[str, ...]  # of a line, which the number joins
    remark: str

    def set_to(self, value: int) -> str:
        return f"{str(value).join(self.pieces)}  # {self.remark}"


@dataclass(frozen=True)
class RunFacts:
    """Every field is optional. Sizes and the batch are per core."""

    batch: int | None = None
    batch_name: str | None = None  # as the user spells it: BATCH, CFG.batch_size
    world_size: int | None = None
    failed_ranks: tuple[int, ...] = ()
    step: int | None = None  # counted from 1
    cell_line: int | None = None
    input_shapes: tuple[tuple[int, ...], ...] = ()
    parameter_bytes: int | None = None
    optimizer_bytes: int | None = None
    optimizer_name: str | None = None  # its class: AdamW
    precision: str | None = None  # "float32", "bfloat16 autocast" or "bfloat16"
    accumulation: int | None = None  # micro-batches per optimizer step
    has_batch_norm: bool | None = None
    framework: Framework | None = None
    spmd: bool = False  # one program over all cores, whose batch is the global one
    iterations_in_graph: int | None = None  # forward passes traced since the last step boundary
    loader_workers: int | None = None
    memory_by_step: tuple[tuple[int, int], ...] = ()  # (step, device bytes in use)
    memory_source: Source | None = None
    host_used_bytes: int | None = None
    host_limit_bytes: int | None = None
    killed_for_memory: bool | None = None  # whether the system's count of OOM kills rose
    restarted: bool = False
    lost_names: tuple[str, ...] = ()
    compiled: tuple[CompiledCandidate, ...] = ()
    batch_step: int = 1  # the cores can split only its multiples
    trains: bool = True  # the step that failed has a backward pass
    batch_spelling: Spelling | None = None
    size_spelling: Spelling | None = None  # of the images' side, or the sequences' length
    names: frozenset[str] | None = None  # that the notebook and the cell have
    step_line: str | None = None  # the flags of the `%%tpu_step` that failed
