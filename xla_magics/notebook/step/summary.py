"""Makes every `RunResult`: of a run on the cores, of one in the kernel, and of none at all."""

from collections.abc import Iterable

from xla_magics.cluster.kernel.deadline import StopReason
from xla_magics.cluster.kernel.outcome import Outcome
from xla_magics.diagnose.model import Diagnosis
from xla_magics.notebook.step.result import Estimate, RunResult, RunStatus
from xla_magics.training.events import Activity
from xla_magics.watch.finding import Finding
from xla_magics.watch.training import TrainingRecord


def of_run_on_cores(
    outcome: Outcome,
    *,
    has_failed: bool,
    seconds: float,
    findings: tuple[Finding, ...],
    training: TrainingRecord,
    diagnosis: Diagnosis | None,
    estimate: Estimate | None,
) -> RunResult:
    """Returns the result of a cell that ran on the cores. Its steps are the busiest core's."""
    reports, busiest = outcome.finished.values(), outcome.busiest
    peaks = [(report.peak_bytes, report.memory.source) for report in reports if report.memory]
    peak_bytes, peak_source = max(peaks, default=(None, None))
    cuts = list(outcome.cuts.values())
    return RunResult(
        status=_status(outcome.stop_reason, has_failed),
        cores=outcome.layout.cores,
        tpu=outcome.layout.tpu.name if outcome.layout.tpu else None,
        seconds=seconds,
        steps=busiest.steps,
        seconds_per_step=busiest.step_seconds,
        compilations=outcome.compilations,
        peak_bytes=peak_bytes,
        peak_source=peak_source,
        findings=findings,
        failed_ranks=tuple(sorted({*outcome.errors, *outcome.dead_ranks})),
        diagnosis=diagnosis,
        budget_line=cuts[0].line if cuts and outcome.stop_reason == "budget" else None,
        unset=tuple(sorted({*outcome.unset, *outcome.superseded})),
        estimate=estimate,
        metrics=training.metrics(),
        step_number=_resumed_step_number(busiest),
    )


def of_run_in_kernel(
    activity: Activity,
    *,
    stop_reason: StopReason | None,
    has_failed: bool,
    seconds: float,
    findings: tuple[Finding, ...],
    training: TrainingRecord,
    budget_line: int | None,
    unset: Iterable[str],
) -> RunResult:
    """Returns the result of a cell that ran under `--cores 0`."""
    return RunResult(
        status=_status(stop_reason, has_failed),
        seconds=seconds,
        steps=activity.steps,
        seconds_per_step=seconds / activity.steps if activity.steps else None,
        findings=findings,
        budget_line=budget_line,
        unset=tuple(unset),
        metrics=training.metrics(),
        step_number=_resumed_step_number(activity),
    )


def of_no_run(status: RunStatus, unset: Iterable[str] = ()) -> RunResult:
    """Returns the result of a cell that ended before its first line."""
    return RunResult(status=status, unset=tuple(unset))


def _status(stop_reason: StopReason | None, has_failed: bool) -> RunStatus:
    if stop_reason in ("button", "timeout"):
        return "stopped"
    if has_failed:
        return "failed"
    return "budget" if stop_reason == "budget" else "ok"


def _resumed_step_number(activity: Activity) -> int | None:
    """Returns the step that the run has reached in all, if a `Checkpoint` resumed it."""
    return activity.step_number if activity.resumed_steps else None
