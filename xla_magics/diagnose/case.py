"""A report, the run's facts and the batch, as the rules for causes and advice see them."""

from dataclasses import dataclass

from xla_magics.diagnose.facts import RunFacts
from xla_magics.diagnose.model import Dialect, Report
from xla_magics.diagnose.shapes import mostly_half_precision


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
    def batch_noun(self) -> str:
        if self.on_gpu or not self.uses_torch:
            return "batch"
        return "global batch" if self.facts.spmd else "per-core batch"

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
