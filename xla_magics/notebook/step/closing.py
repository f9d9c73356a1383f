"""How a run ends for the user: its closing line, or its error."""

from typing import Literal

from xla_magics.base.figures import format_ranks, join_names
from xla_magics.cores.failures import Failure
from xla_magics.cores.outcome import Outcome
from xla_magics.diagnose import Diagnosis
from xla_magics.notebook.step.books import Restart
from xla_magics.results import RunResult, StepError

_WIDTH = 78


def summarise(outcome: Outcome, seconds: float, has_failed: bool) -> RunResult:
    busiest = max(outcome.activities, key=lambda activity: activity.steps)
    peaks = [(r.peak_bytes, r.memory.source) for r in outcome.finished.values() if r.memory]
    peak_bytes, peak_source = max(peaks, default=(None, None))
    failed = {*outcome.errors, *(rank for process in outcome.dead for rank in process.ranks)}
    cuts = [*outcome.cuts.values()] if outcome.stop_reason == "budget" else []
    return RunResult(
        status=_status(outcome, has_failed),
        cores=outcome.layout.cores,
        tpu=outcome.layout.tpu.name if outcome.layout.tpu else None,
        seconds=seconds,
        steps=busiest.steps,
        seconds_per_step=busiest.step_seconds,
        compilations=max(activity.compiles.count for activity in outcome.activities),
        peak_bytes=peak_bytes,
        peak_source=peak_source,
        failed_ranks=tuple(sorted(failed)),
        budget_line=cuts[0].line if cuts else None,
        unset=tuple(outcome.unset),
    )


def _status(outcome: Outcome, has_failed: bool) -> Literal["ok", "failed", "stopped", "budget"]:
    if outcome.stop_reason == "budget":
        return "failed" if has_failed else "budget"
    return "stopped" if outcome.stop_reason else "failed" if has_failed else "ok"


def closing_lines(result: RunResult) -> str:
    """A notebook would wrap a longer line in the middle of a word."""
    lines: list[str] = []
    for part in str(result).split(" · "):
        if lines and len(lines[-1]) + len(part) < _WIDTH:
            lines[-1] += f" · {part}"
        else:
            lines.append(part)
    return "\n".join(lines)


def describe_cut(outcome: Outcome, result: RunResult) -> str:
    who = f"on {format_ranks(outcome.cuts, outcome.ranks)}"
    line = f" at cell line {result.budget_line}" * bool(result.budget_line)
    text = f"The budget ended the cell{line}, after step {result.steps}, {who}."
    if result.unset:
        text += f" Unset, since the lines that assign them did not run: {join_names(result.unset)}."
    return text


def step_error(
    outcome: Outcome,
    failure: Failure,
    diagnosis: Diagnosis | None,
    restart: Restart | None,
    alone: bool,
) -> StepError:
    message = failure.message
    if diagnosis and diagnosis.kind.startswith(("hbm", "vmem")):  # its page of text is folded above
        message = f"{diagnosis.headline}. The diagnosis is above."
    if restart:
        message += f"\n{restart}"
    elif alone and not outcome.stop_reason:
        if done := [rank for rank, report in outcome.finished.items() if not report.raised]:
            message += f"\n{format_ranks(done, outcome.ranks).capitalize()} finished."
        if outcome.dead or outcome.xla_failed:
            message += " Pull what you need now: the next %%tpu_step restarts the cores."
    if alone and outcome.dead:
        message += (
            "\nOn a TPU, a core that dies probably takes the others with it: have each save its "
            "results to a file as it goes."
        )
    return StepError(message, diagnosis, interrupted=outcome.stop_reason == "button")
