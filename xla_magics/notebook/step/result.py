"""What a step leaves for the user's code: the result of `xla_magics.last_run()`, or an error."""

from dataclasses import dataclass, field
from typing import Literal

from xla_magics.base.figures import Source, format_bytes, format_seconds, plural
from xla_magics.diagnose.model import Diagnosis
from xla_magics.errors import XlaMagicsError
from xla_magics.watch.finding import Finding

RunStatus = Literal["ok", "failed", "stopped", "budget"]

_PEAK_LABELS = {"measured": "of HBM buffers (measured)", "rehearsal": "of tensors (rehearsal)"}


@dataclass(frozen=True)
class Estimate:
    """What a rehearsed cell would need on a TPU core, at its peak."""

    target: str
    capacity_bytes: int
    needed_bytes: int | None  # None: see `gap`
    is_upper_bound: bool = False  # under SPMD, as if nothing were sharded
    gap: str = ""  # what kept graphs from being sized

    def __str__(self) -> str:
        if self.needed_bytes is None:
            return f"no estimate for a {self.target}: {self.gap}"
        need = format_bytes(self.needed_bytes)
        if self.is_upper_bound:
            need = f"at most {need}"
        gap = f"; {self.gap}" if self.gap else ""
        return f"{need} of {format_bytes(self.capacity_bytes)} on a {self.target} (estimate{gap})"


@dataclass(frozen=True)
class RunResult:
    """How a `%%tpu_step` went. As text, it is the line that closes the step's output."""

    status: RunStatus
    cores: int = 0  # 0 in the kernel
    tpu: str | None = None  # None in a rehearsal and in the kernel
    seconds: float = 0.0
    steps: int = 0
    seconds_per_step: float | None = None  # leaving out the steps that compiled
    compilations: int = 0
    peak_bytes: int | None = None  # of the fullest core
    peak_source: Source | None = None
    findings: tuple[Finding, ...] = ()
    failed_ranks: tuple[int, ...] = ()
    diagnosis: Diagnosis | None = None
    budget_line: int | None = None  # the cell line at which `--budget` ended it
    unset: tuple[str, ...] = ()  # the names that the skipped lines would have assigned
    estimate: Estimate | None = None
    metrics: dict[str, list[tuple[int, float]]] = field(default_factory=dict, repr=False)
    step_number: int | None = None  # the step reached in all, if a `Checkpoint` resumed the run

    @property
    def rehearsal(self) -> bool:
        """Whether the cell ran on CPU processes that stood in for a TPU's cores."""
        return self.tpu is None and self.cores > 0

    def __str__(self) -> str:
        where = self.tpu or ("CPU rehearsal" if self.cores else "in the kernel")
        steps = plural(self.steps, "step")
        if self.step_number is not None:
            steps += f", to step {self.step_number:,}"
        parts = [
            f"{plural(self.cores, 'core')} ({where})",
            format_seconds(self.seconds),
            steps,
        ]
        if self.seconds_per_step is not None:
            parts.append(f"{format_seconds(self.seconds_per_step)} per step")
        if self.cores:
            parts.append(plural(self.compilations, "compilation"))
        if self.peak_bytes is not None and self.peak_source:
            parts.append(f"peak {format_bytes(self.peak_bytes)} {_PEAK_LABELS[self.peak_source]}")
        if self.estimate:
            parts.append(str(self.estimate))
        if self.status == "budget":
            parts.append("ended by its budget")
        return " · ".join(parts)


class StepError(XlaMagicsError):
    """The error of a `%%tpu_step` that failed or was stopped."""

    variables: tuple[tuple[str, str], ...] = ()  # of the frame that failed: names and descriptions
    exit_code: int | None = None  # that the cell gave to `sys.exit`

    def __init__(
        self, message: str, diagnosis: Diagnosis | None = None, interrupted: bool = False
    ) -> None:
        super().__init__(message, interrupted=interrupted)
        self.diagnosis = diagnosis
