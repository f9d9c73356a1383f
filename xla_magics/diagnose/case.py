"""The input that all rules for causes and advice share."""

from dataclasses import dataclass

from xla_magics.base.figures import format_bytes
from xla_magics.diagnose.facts import RunFacts, SizedChange
from xla_magics.diagnose.model import Dialect, Report
from xla_magics.diagnose.shapes import mostly_half_precision
from xla_magics.integrations.interface import TrainingFramework
from xla_magics.integrations.registry import FRAMEWORKS


@dataclass(frozen=True)
class Case:
    """One failure: what its message says, what the run knows, and what follows from the two."""

    report: Report
    facts: RunFacts
    batch: int | None  # the one that failed, as stated or as inferred from the shapes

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
        """The user's name for the batch, or else the placeholder `BATCH`."""
        return self.facts.batch_name or "BATCH"

    @property
    def trains(self) -> bool:
        """Whether the step that failed was training, and not evaluating.

        A traceback can mislead: an evaluation's first sync may launch the last training step. So
        where a run has counted the passes in the graph, its word counts.
        """
        evaluates = self.report.in_evaluation and not self.facts.iterations_in_graph
        return self.facts.trains and not evaluates

    @property
    def takes_flags(self) -> bool:
        """Whether flags of `%%tpu_step` can be advised: the cell has the magic and a plain loop."""
        return self.facts.step_line is not None and self.dialect == "torch_xla"

    @property
    def framework(self) -> TrainingFramework | None:
        """The framework in whose terms the advice is written, if one drives the training."""
        return FRAMEWORKS.get(self.dialect)

    @property
    def framework_batch_keyword(self) -> str | None:
        """The framework's own keyword for the batch that failed, if it has one."""
        return self.framework.batch_keyword(self.trains) if self.framework else None

    @property
    def batch_noun(self) -> str:
        """What a sentence calls the batch, such as "per-core batch"."""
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
        """Return what a trace found for this change, or None if it was not traced."""
        return self.facts.sized.changes.get(action) if self.facts.sized else None

    def describe_need(self, change: SizedChange) -> str:
        """Return a sentence on what the step needs after a sized change, and whether that fits."""
        assert self.facts.sized
        source = "estimate"
        if self.facts.sized.is_scaled:
            source += ", scaled to the error's figure"
        if change.fits:
            verdict = "Fits"
        elif change.needed_bytes < (self.report.capacity_bytes or 0):
            verdict = "Too close to call"
        else:
            verdict = "Not enough alone"
        return f"{verdict}: needs about {format_bytes(change.needed_bytes)} ({source})."
