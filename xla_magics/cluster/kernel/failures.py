"""Words one message for a run that went wrong, however many cores saw it."""

import signal
from dataclasses import dataclass, replace

from xla_magics.base.figures import format_ranks, join_words
from xla_magics.base.processes import describe_exit
from xla_magics.cluster.kernel.core_processes import Process
from xla_magics.cluster.kernel.outcome import Outcome
from xla_magics.cluster.messages import Raised
from xla_magics.diagnose.clean import printable
from xla_magics.diagnose.model import Report
from xla_magics.diagnose.parse import parse
from xla_magics.integrations.interface import Framework

_MOST_NAMES = 8
_STDERR_LINES = 6


@dataclass(frozen=True)
class Failure:
    """What went wrong in a run: the message for the user, and the facts for a diagnosis."""

    message: str
    evidence: tuple[Report, str] | None = None  # what to diagnose, and the text to show with it
    ranks: tuple[int, ...] = ()
    line: int | None = None
    framework: Framework | None = None
    variables: tuple[tuple[str, str], ...] = ()
    exit_code: int | None = None


def describe_failure(
    outcome: Outcome, timeout: float | None, independent: bool = False
) -> Failure | None:
    """Returns what went wrong, or None if the cell ended well or as its budget had planned."""
    parts = [*_deaths(outcome), *_errors(outcome)]
    are_replicas = not independent and outcome.furthest().collectives
    update_counts = {activity.optimizer_steps for activity in outcome.activities}
    is_level = not are_replicas or len(update_counts) == 1
    is_cut_off = outcome.was_killed or outcome.wrap_up_was_cut
    is_planned = outcome.stop_reason == "budget" and is_level and not is_cut_off
    if outcome.stop_reason and not is_planned and not outcome.hang:
        parts.append(_stop(outcome, timeout))
    elif (outcome.hang or outcome.was_killed) and not outcome.dead and not outcome.xla_failed:
        parts.append(Failure(_hang(outcome)))
    elif outcome.xla_failed and not parts:
        ranks = format_ranks(outcome.xla_failed, outcome.ranks)
        parts.append(Failure(f"XLA failed on {ranks}. The cell caught the error, too late:"))
    if not parts:
        return None
    lines = [part.message for part in parts]
    if outcome.xla_failed:
        lines.append("A failed XLA step destroys the tensors that it was to write.")
    if outcome.cut_files:
        lines.append(describe_cut_files(outcome))
    return replace(parts[0], message="\n".join(lines))


def describe_cut_files(outcome: Outcome) -> str:
    return f"Cut short while being written, so do not load: {join_words(outcome.cut_files)}"


def describe_loss(names: list[str]) -> str:
    """Returns the note that the cores were restarted, and that these names were lost."""
    if not names:
        return "The cores were restarted; they held nothing of their own."
    shown = [f"`{name}`" for name in names[:_MOST_NAMES]]
    if len(names) > _MOST_NAMES:
        shown.append(f"{len(names) - _MOST_NAMES} more")
    return f"The cores were restarted. Lost with them: {join_words(shown)}."


def _deaths(outcome: Outcome) -> list[Failure]:
    """Returns a failure for each exit code with which processes have died."""
    by_code: dict[int, list[Process]] = {}
    for process in outcome.dead:
        by_code.setdefault(process.exit_code or 0, []).append(process)
    failures = []
    for code, processes in by_code.items():
        first = processes[0]
        ranks = tuple(rank for process in processes for rank in process.ranks)
        line = outcome.dumped_line(first) if code != -signal.SIGKILL else None
        how = describe_exit(code)
        if len(ranks) > 1:
            how = how.replace("was", "were")
        message = f"{format_ranks(ranks, outcome.ranks).capitalize()} {how}"
        message += f" at cell line {line}." if line else "."
        words = [text for text in first.stderr.splitlines() if _says_something(text)]
        if words:
            message += " Last on its stderr:\n  " + "\n  ".join(words[-_STDERR_LINES:])
        report = parse(first.stderr)
        if code == -signal.SIGKILL and report.kind == "none":
            report = Report("host_ram", "killed", ambiguous=True)
        failures.append(Failure(message, (report, printable(first.stderr) or message), ranks, line))
    return failures


def _says_something(line: str) -> bool:
    """Whether a line of stderr is neither blank nor a frame of a native stack trace."""
    return bool(line.strip()) and not line.startswith(("\t", "    @", "***"))


def _errors(outcome: Outcome) -> list[Failure]:
    """Returns a failure for each distinct error that the cores raised, the earliest first."""
    alike: dict[object, dict[int, Raised]] = {}
    for rank, raised in outcome.errors.items():
        alike.setdefault((raised.kind, raised.place), {})[rank] = raised
    failures: list[Failure] = []
    for errors in alike.values():
        ranks, raised = tuple(sorted(errors)), errors[min(errors)]
        where = f"{raised.kind} on {format_ranks(ranks, outcome.ranks)}"
        if raised.kind == "XlaMagicsError" and not raised.place:
            message = raised.message
        elif failures:  # the earliest failure is the likely cause; the rest get a line each
            at_line = f" (cell line {raised.line})" if raised.line else ""
            message = f"Also {where}{at_line}: {raised.summary}"
        else:
            if len({error.message for error in errors.values()}) > 1:
                where += f" (as rank {ranks[0]} saw it)"
            message = f"{where}\n{raised.traceback}"
        evidence = raised.report, printable(raised.traceback)
        failures.append(
            Failure(
                message,
                evidence,
                ranks=ranks,
                line=raised.line,
                framework=raised.framework,
                variables=raised.variables,
                exit_code=raised.exit_code,
            )
        )
    return failures


def _hang(outcome: Outcome) -> str:
    """Returns the message for cores that hung, or that had to be killed."""
    if outcome.hang and not outcome.errors:
        return outcome.hang
    if not outcome.was_killed:
        return "The other cores were waiting in a collective, and were stopped."
    if outcome.hang:
        return "The other cores were waiting in a collective, and had to be ended."
    return "\n".join(["The cores could not finish, and had to be ended:", *outcome.positions])


def _stop(outcome: Outcome, timeout: float | None) -> Failure:
    """Returns why the run was stopped, and how that has left the cores."""
    timed_out = outcome.stop_reason == "timeout"
    if timed_out:
        headline = f"Timed out after {timeout:g} s."
    elif outcome.stop_reason == "budget":
        headline = "The budget ran out."
    else:
        headline = "Stopped."
    if outcome.wrap_up_was_cut:
        headline += " The cell caught the stop, and its wrap-up had to be cut short."
    lines = [f"{headline} {_state_after_a_stop(outcome)}"]
    if timed_out or outcome.was_killed or outcome.was_forced:
        lines += ["Where they stood:", *outcome.positions]
    return Failure("\n".join(lines))


def _state_after_a_stop(outcome: Outcome) -> str:
    if outcome.was_killed or outcome.is_spoiled:
        return "The cores could not stop at the same step, and had to be ended."
    updates = {activity.optimizer_steps for activity in outcome.activities}
    samples = {activity.model.weight_sample for activity in outcome.activities}
    if outcome.ranks > 1 and (len(updates) > 1 or len(samples) > 1):
        return "The cores keep their variables, but their weights are not the same."
    steps = set(outcome.last_steps)
    if len(steps) == 1 and max(steps):
        equal = ", with equal weights" if outcome.ranks > 1 and samples != {()} else ""
        return f"Every core stands after step {max(steps):,}{equal}, and keeps its variables."
    return "The cores keep their variables."
