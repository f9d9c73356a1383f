"""The words with which a run ends: its closing line, what a budget skipped, or its error."""

from xla_magics.base.figures import format_ranks, join_names
from xla_magics.base.frames import name_line
from xla_magics.cluster.kernel.failures import Failure
from xla_magics.cluster.kernel.outcome import Outcome
from xla_magics.diagnose.model import Diagnosis
from xla_magics.notebook.step.collecting import Restart
from xla_magics.notebook.step.result import RunResult, StepError

_WIDTH = 78


def closing_lines(result: RunResult) -> str:
    """Returns a run's summary in short lines, since a notebook would wrap it inside a word."""
    lines: list[str] = []
    for part in str(result).split(" · "):
        if lines and len(lines[-1]) + len(part) < _WIDTH:
            lines[-1] += f" · {part}"
        else:
            lines.append(part)
    return "\n".join(lines)


def describe_cut(outcome: Outcome, result: RunResult) -> str:
    """Returns the note for a cell that the budget has ended on the cores."""
    cuts = outcome.cuts.values()
    who = format_ranks(outcome.cuts, outcome.ranks)
    place = f" at {name_line(result.budget_line)}" if result.budget_line else ""
    when = after_step(max(outcome.last_steps))
    headline = f"The budget ended the cell{place}, {when}, on {who}."
    # Often only the master writes files, so ask the core that skipped the fewest saves.
    saves = min((cut.skipped_saves for cut in cuts), key=len, default=())
    left_out = sorted({name for cut in cuts for name in cut.left_out})
    unfinished = sorted({name for cut in cuts for name in cut.unfinished})
    return describe_skipped(headline, list(saves), list(result.unset), left_out, unfinished)


def after_step(number: int) -> str:
    return f"after step {number:,}" if number else "before any step had run"


def describe_skipped(
    headline: str, saves: list[str], unset: list[str], left_out: list[str], unfinished: list[str]
) -> str:
    """Returns the headline, with a line for each kind of thing that a budget left undone."""
    lines = [headline]
    for names, what in (
        (saves, "Not saved, since it skipped"),
        (unset, "Unset, since the lines that assign them did not run"),
        (left_out, "Left out of --out, since this run did not get to replace them"),
        (unfinished, "Not finished, and so they may hold an earlier run's values"),
    ):
        if names:
            lines.append(f"{what}: {join_names(names)}.")
    return "\n".join(lines)


def describe_kept(outcome: Outcome) -> str | None:
    """Returns how to pull the training state of the stopped functions, if any was kept."""
    for rank, report in sorted(outcome.finished.items()):
        if names := " ".join(report.kept.names):
            rank_flag = f" --rank {rank}" if rank else ""
            return (
                "The cores have kept the training state of the functions that were stopped. Bring "
                f"it here with:\n%tpu_pull {names}{rank_flag}"
            )
    return None


def step_error(
    outcome: Outcome,
    failure: Failure,
    diagnosis: Diagnosis | None,
    restart: Restart | None,
    independent: bool,
) -> StepError:
    """Returns the error to raise for a failed run, which also says what became of the cores."""
    message = failure.message
    if diagnosis and diagnosis.kind.startswith(("hbm", "vmem")):
        # XLA's own message fills a page, and the diagnosis shows it folded.
        message = f"{diagnosis.headline}. The diagnosis is above."
    if restart:
        message += f"\n{restart}"
    elif independent and not outcome.stop_reason:
        if done := [rank for rank, report in outcome.finished.items() if not report.raised]:
            message += f"\n{format_ranks(done, outcome.ranks).capitalize()} finished."
        if outcome.dead or outcome.xla_failed:
            message += " Pull what you need now: the next %%tpu_step restarts the cores."
    if independent and outcome.dead:
        message += (
            "\nOn a TPU, a core that dies probably takes the others with it: have each save its "
            "results to a file as it goes."
        )
    error = StepError(message, diagnosis, interrupted=outcome.stop_reason == "button")
    error.variables = () if diagnosis and diagnosis.is_oom else failure.variables
    error.exit_code = failure.exit_code
    return error
