"""Phase 4 of a step: give the notebook the `--out` values, and unset what a budget skipped."""

from collections.abc import Iterator

from IPython.display import display

from xla_magics.base.debug_log import log_suppressed
from xla_magics.base.figures import format_ranks
from xla_magics.cluster.kernel.outcome import Outcome
from xla_magics.notebook.session import Session
from xla_magics.notebook.step.collecting import CollectedRun
from xla_magics.notebook.step.context import StepContext
from xla_magics.notebook.step.skipping import withhold
from xla_magics.notebook.step.view import render_other_ranks

_NOT_BROUGHT = "was asked for with `--out`, and the step ended without giving it"


def deliver(step: StepContext, collected: CollectedRun) -> None:
    """Shows the last of the cores' output, and brings the notebook's names up to date."""
    session, options, outcome = step.session, step.options, collected.outcome
    if hidden_texts := step.relay.close():
        display(render_other_ranks(hidden_texts, step.relay.hidden_images, outcome.ranks))

    unset = outcome.unset
    for name in unset:
        session.shared_state.record_unset(
            name, is_awaited=name in options.out, was_copy=name in collected.earlier_copies
        )
    for name in options.out:
        if name in unset:
            continue
        session.shared_state.hold_back(name, _NOT_BROUGHT)  # which its arrival undoes
        if collected.failure is None or options.flags.independent:
            for note in _bring_back(session, outcome, name):
                step.relay.note(note)
    skipped = {*unset, *outcome.superseded}.difference(step.local)
    withhold(session, step.cell, skipped, collected.saved_models)


def _bring_back(session: Session, outcome: Outcome, name: str) -> Iterator[str]:
    """Sets an `--out` name to its values by rank. Yields a note for each that could not come."""
    values: list[object] = [None] * outcome.ranks
    problems: dict[str, list[int]] = {}
    has_any_come = False
    for rank, report in outcome.finished.items():
        value = report.values.pop(name, None)
        if value is None:
            continue
        try:
            if value.stream:
                values[rank] = session.shared_state.heap.load_copy(value.stream)
                has_any_come = True
            elif not value.is_missing:
                problems.setdefault(str(value.problem), []).append(rank)
        except Exception as error:
            log_suppressed(f"loading `{name}` from rank {rank}")
            problems.setdefault(f"{type(error).__name__}: {error}", []).append(rank)
    for problem, ranks in problems.items():
        who = format_ranks(ranks, outcome.ranks)
        yield f"`{name}` could not come back from {who} ({problem}). The cores still hold it."
    if has_any_come:
        session.shared_state.record_copy(name, values, is_by_rank=True)
        session.passes.pop(name, None)  # so that the latest comes last
        session.passes[name] = [report.passes for _, report in sorted(outcome.finished.items())]
    elif any(name in cut.left_out for cut in outcome.cuts.values()):
        if name in session.shared_state.copies():
            session.shell.user_ns.pop(name, None)
    elif not problems:
        yield f"`{name}` could not come back: no core assigned it."
