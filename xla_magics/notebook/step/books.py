"""After a run: who holds what now, and the values that were asked back."""

from collections.abc import Iterator

from xla_magics.base.figures import format_ranks
from xla_magics.cores.outcome import Outcome
from xla_magics.notebook.session import Session
from xla_magics.transfer.ledger import Plan
from xla_magics.transfer.names import Names


def settle(
    session: Session, plan: Plan, outcome: Outcome, source: str, names: Names, independent: bool
) -> list[str] | None:
    """If the cores had to go, returns what went with them."""
    reports = [report for report in outcome.finished.values() if report.inventory]
    is_unsound = bool(outcome.dead or outcome.xla_failed or outcome.is_spoiled)
    if outcome.was_killed or (is_unsound and not (independent and reports)):
        stores = [name for name in names.stores if name not in names.imported]
        session.ledger.record_loss(plan, source, stores, outcome.furthest().updates > 0)
        return session.pool.stop_cores()
    session.pool.record(reports, is_unsound)
    if reports:
        session.ledger.record_run(plan, source, [r.inventory for r in reports if r.inventory])
    for report in reports:
        if report.random_state:
            report.random_state.restore()
    return None


def bring_back(session: Session, outcome: Outcome, name: str) -> Iterator[str]:
    """Yields a note for whatever could not come."""
    values: list[object] = [None] * outcome.ranks
    problems: dict[str, list[int]] = {}
    returned = 0
    for rank, report in outcome.finished.items():
        if (value := report.values.pop(name, None)) is None:
            continue
        try:
            if value.stream:
                [values[rank]] = session.ledger.notebook.load(value.stream)
                returned += 1
            elif not value.is_missing:
                problems.setdefault(str(value.problem), []).append(rank)
        except Exception as error:
            problems.setdefault(f"{type(error).__name__}: {error}", []).append(rank)
    for problem, ranks in problems.items():
        who = format_ranks(ranks, outcome.ranks)
        yield f"`{name}` could not come back from {who} ({problem}). The cores still hold it."
    if returned:
        session.ledger.record_copy(name, values)
        session.shuffled[name] = next(iter(outcome.finished.values())).shuffled
    elif not problems:
        yield f"`{name}` could not come back: no core assigned it."
