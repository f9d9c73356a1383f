"""A report, the run's facts and the batch, as the rules for causes and advice see them."""

from dataclasses import dataclass

from xla_magics.base.figures import format_bytes
from xla_magics.diagnose.facts import RunFacts, SizedChange
from xla_magics.diagnose.model import Dialect, Report
from xla_magics.diagnose.shapes import mostly_half_precision
from xla_magics.integrations.interface import TrainingFramework
from xla_magics.integrations.registry import FRAMEWORKS


@dataclass(frozen=True)
class Case:
    report: Report
    facts: RunFacts
    batch: int | None

    @property
    def dialect(self) -> Dialect:
        return self.report.dialect

    @property
    def on_gpu(self) -> bool:
        return self.report.kind == "gpu"

    @property
    def uses_torch(self) -> bool:
        return self.dialect not in ("tensorflow", "jax")

    @property
    def batch_name(self) -> str:
        return self.facts.batch_name or "BATCH"

    @property
    def trains(self) -> bool:
        """An evaluation's first sync may launch the last training step, and a run can tell."""
        evaluates = self.report.in_evaluation and not self.facts.iterations_in_graph
        return self.facts.trains and not evaluates

    @property
    def takes_flags(self) -> bool:
        return self.facts.step_line is not None and self.dialect == "torch_xla"

    @property
    def framework(self) -> TrainingFramework | None:
        """The framework in whose terms the advice is written, if one drives the training."""
        return FRAMEWORKS.get(self.dialect)

    @property
    def framework_batch_keyword(self) -> str | None:
        return self.framework.batch_keyword(self.trains) if self.framework else None

    @property
    def batch_noun(self) -> str:
        if self.on_gpu or not self.uses_torch:
            noun = "batch"
        else:
            noun = "global batch" if self.facts.spmd else "per-core batch"
        return noun if self.trains else f"{noun} of the evaluation"

    @property
    def computes_in_half_precision(self) -> bool:
        if self.facts.precision:
            return self.facts.precision != "float32"
        return mostly_half_precision(self.report.allocations)

    @property
    def has_half_precision_weights(self) -> bool:
        if self.facts.precision:
            return self.facts.precision == "bfloat16"
        return mostly_half_precision(self.report.allocations)

    def sized(self, action: str) -> SizedChange | None:
        return self.facts.sized.changes.get(action) if self.facts.sized else None

    def describe_need(self, change: SizedChange) -> str:
        assert self.facts.sized
        source = "estimate" + ", scaled to the error's figure" * self.facts.sized.is_scaled
        need = f"about {format_bytes(change.needed_bytes)} ({source})"
        is_close = change.needed_bytes < (self.report.capacity_bytes or 0)
        verdict = "Fits" if change.fits else "Too close to call" if is_close else "Not enough alone"
        return f"{verdict}: needs {need}."
