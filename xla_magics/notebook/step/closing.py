"""How a run ends for the user: its closing line, or its error."""

from xla_magics.base.figures import format_ranks, join_names
from xla_magics.base.frames import name_line
from xla_magics.cluster.kernel.failures import Failure
from xla_magics.cluster.kernel.outcome import Outcome
from xla_magics.diagnose.model import Diagnosis
from xla_magics.notebook.step.collecting import Restart
from xla_magics.notebook.step.result import RunResult, RunStatus, StepError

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
        unset=tuple(sorted({*outcome.unset, *outcome.superseded})),
        step_number=busiest.step_number if busiest.resumed_steps else None,
    )


def _status(outcome: Outcome, has_failed: bool) -> RunStatus:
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
    cuts, who = outcome.cuts.values(), format_ranks(outcome.cuts, outcome.ranks)
    place = f" at {name_line(result.budget_line)}" if result.budget_line else ""
    when = after_step(max(outcome.last_steps))
    headline = f"The budget ended the cell{place}, {when}, on {who}."
    saves = [*min((cut.skipped_saves for cut in cuts), key=len, default=())]  # the master's
    left_out = sorted({name for cut in cuts for name in cut.left_out})
    unfinished = sorted({name for cut in cuts for name in cut.unfinished})
    return describe_skipped(headline, saves, [*result.unset], left_out, unfinished)


def after_step(number: int) -> str:
    return f"after step {number:,}" if number else "before any step had run"


def describe_skipped(
    headline: str, saves: list[str], unset: list[str], left_out: list[str], unfinished: list[str]
) -> str:
    lines = [headline]
    for names, what in (
        (saves, "Not saved, since it skipped"),
        (unset, "Unset, since the lines that assign them did not run"),
        (left_out, "Left out of --out, since this run did not get to replace them"),
        (unfinished, "Not finished, and so they may hold an earlier run's values"),
    ):
        lines += [f"{what}: {join_names(names)}."] if names else []
    return "\n".join(lines)


def describe_kept(outcome: Outcome) -> str | None:
    for rank, report in sorted(outcome.finished.items()):
        if names := " ".join(report.kept.names):
            return (
                "The cores have kept the training state of the functions that were stopped. Bring "
                f"it here with:\n%tpu_pull {names}{f' --rank {rank}' * bool(rank)}"
            )
    return None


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
