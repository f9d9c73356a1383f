"""The records of a diagnosis: what a message says (`Report`), and what we make of it."""

from dataclasses import asdict, dataclass, fields
from typing import Any, Literal

from xla_magics.base.figures import Source
from xla_magics.diagnose.facts import RunFacts
from xla_magics.integrations.interface import Framework

Kind = Literal["hbm_compile", "hbm_runtime", "vmem", "host_ram", "gpu", "setup", "none"]

# The terms that advice is given in. "torch" is plain PyTorch on a GPU.
Dialect = Framework | Literal["torch", "tensorflow", "jax"]


@dataclass(frozen=True)
class Allocation:
    """One of the large tensors that a message lists."""

    size_bytes: int
    shape: str | None = None  # f32[64,12,512,512]
    layout: str | None = None  # {3,2,1,0:T(8,128)}
    unpadded_bytes: int | None = None
    operator: str | None = None
    label: str | None = None  # the compiler's name for the instruction
    source_file: str | None = None
    source_line: int | None = None

    @property
    def padding_bytes(self) -> int:
        """The part of its size that holds no data, or 0 if the message does not tell."""
        return max(0, self.size_bytes - (self.unpadded_bytes or self.size_bytes))


@dataclass(frozen=True)
class Report:
    """The facts in a message. A figure is None where the message is silent."""

    kind: Kind
    form: str  # which wording of that kind: see signatures.py
    ambiguous: bool = False  # the message makes this kind likely, and does not prove it
    dialect: Dialect = "torch_xla"
    used_bytes: int | None = None
    capacity_bytes: int | None = None
    exceeded_bytes: int | None = None
    requested_bytes: int | None = None
    free_bytes: int | None = None
    contiguous_bytes: int | None = None  # the largest free block
    reserved_bytes: int | None = None
    program_bytes: int | None = None
    argument_bytes: int | None = None
    output_bytes: int | None = None
    padding_bytes: int | None = None
    fragmentation_bytes: int | None = None
    sparse_core_bytes: int | None = None
    torch_allocated_bytes: int | None = None  # on a GPU: in tensors
    torch_cached_bytes: int | None = None  # on a GPU: held by PyTorch, but in no tensor
    space: str | None = None  # vmem, smem, sflag
    operation: str | None = None  # what an on-chip failure was compiling
    missing_name: str | None = None  # a name that the code uses and this torch_xla lacks
    earlier_error: str | None = None  # the error that a process really died of
    in_evaluation: bool = False  # the traceback passes through an evaluation
    gathers_predictions: bool = False  # it passes through a Trainer's joining of predictions
    allocations: tuple[Allocation, ...] = ()
    is_estimate: bool = False  # no message says this: the figures are our own
    gaps: tuple[str, ...] = ()  # notes on what could not be read from a damaged text

    @property
    def is_xla_oom(self) -> bool:
        """Whether XLA itself ran out of memory, on a TPU or on its CPU device."""
        return self.kind in ("hbm_compile", "hbm_runtime", "vmem") or self.form == "xla_cpu"


@dataclass(frozen=True)
class Cause:
    """The reason for a failure: a stable name for rules to go by, and the text that is shown."""

    name: str
    text: str


@dataclass(frozen=True)
class Advice:
    """One change for the user to make, named by its `action`.

    `text` says what to do, and `effect` what comes of it. `source` says where the figure in
    `effect` came from, if it has one.
    """

    action: str
    text: str
    effect: str = ""
    code: str | None = None
    source: Source | None = None
    batch: int | None = None
    accumulation: int | None = None
    needed_bytes: int | None = None
    step_line: str | None = None  # the cell's new first line, which goes with `code`
    plain_code: str | None = None  # what that line's flag does, for a script


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """The verdict on an error, its cause, and the ranked changes that cure it.

    Those that `explain` returns show themselves as HTML or as text: see `DisplayableDiagnosis`.
    """

    kind: Kind
    ambiguous: bool  # the message makes this kind likely, and does not prove it
    headline: str
    used_bytes: int | None
    capacity_bytes: int | None
    exceeded_bytes: int | None
    requested_bytes: int | None
    free_bytes: int | None
    figures_source: Source | None
    allocations: tuple[Allocation, ...]
    batch: int | None
    batch_inferred: bool
    cause_name: str
    cause: str
    other_causes: tuple[str, ...]  # those that the evidence leaves open
    advice: tuple[Advice, ...]
    check: str | None  # how to check the advice
    notes: tuple[str, ...]
    label: str | None
    message: str
    report: Report
    facts: RunFacts | None

    @property
    def is_oom(self) -> bool:
        return self.kind not in ("setup", "none")

    def to_dict(self) -> dict[str, Any]:
        """Return the diagnosis as plain values, ready for `json.dumps`."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        del values["report"], values["facts"]
        return values | {
            "is_oom": self.is_oom,
            "framework": self.report.dialect,
            "allocations": [asdict(allocation) for allocation in self.allocations],
            "advice": [asdict(advice) for advice in self.advice],
            "other_causes": list(self.other_causes),
            "notes": list(self.notes),
            "breakdown": {
                name: size
                for name, size in vars(self.report).items()
                if name.endswith("_bytes") and name not in values
            },
        }
