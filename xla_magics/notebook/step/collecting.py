"""After a run: who holds what now, and the values that were asked back."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from xla_magics.base.figures import format_ranks, join_names
from xla_magics.cluster.kernel.failures import describe_loss
from xla_magics.cluster.kernel.interrupts import StopPresses
from xla_magics.cluster.kernel.outcome import Outcome
from xla_magics.cluster.kernel.stopping import RESCUE_SECONDS
from xla_magics.cluster.messages import Finished, Rescue, Settle
from xla_magics.notebook.session import Session
from xla_magics.sharing.changes.heap import reach
from xla_magics.sharing.changes.offers import Place
from xla_magics.sharing.changes.shipment import Shipment
from xla_magics.sharing.kernel.shared_state import Plan
from xla_magics.sharing.values import switches
from xla_magics.sharing.values.arrays import is_weight
from xla_magics.source.names import Names


@dataclass(frozen=True)
class Restart:
    """What became of the user's names when the cores had to go."""

    lost: Sequence[str]
    kept: Sequence[str] = ()
    when: str = ""  # the kept were as they are
    as_before: Sequence[str] = ()  # the notebook's models, without this cell's training

    def __str__(self) -> str:
        is_empty = not (self.lost or self.kept or self.as_before)
        parts = [
            describe_loss([*self.lost]) if self.lost or is_empty else "The cores were restarted."
        ]
        if self.kept:
            parts.append(f"Kept for the next run, as {self.when}: {join_names(self.kept)}.")
        if self.as_before:
            parts.append(f"Still as before this cell: {join_names(self.as_before)}.")
        return " ".join(parts)


class ResultCollector:
    def __init__(
        self, session: Session, plan: Plan, outcome: Outcome, presses: StopPresses
    ) -> None:
        self._pool, self._shared_state = session.pool, session.shared_state
        self._plan, self._outcome, self._presses = plan, outcome, presses

    def settle(self, source: str, names: Names, independent: bool) -> Restart | None:
        shared_state, plan, outcome = self._shared_state, self._plan, self._outcome
        reports = [report for _, report in sorted(outcome.finished.items()) if report.inventory]
        is_unsound = bool(outcome.dead or outcome.xla_failed or outcome.is_spoiled)
        if not (reports or is_unsound or outcome.was_killed):  # the parcel did not load
            return None
        shared_state.record_sent(plan)
        is_everyone = len(reports) == outcome.ranks
        if outcome.was_killed or (
            (is_unsound or not is_everyone) and not (independent and reports)
        ):
            stores = [name for name in names.stores if name not in names.imported]
            return self._restart(source, stores, independent)
        self._pool.record(reports, is_unsound or not is_everyone)
        inventories = [report.inventory for report in reports if report.inventory]
        shared_state.record_run(plan, source, inventories, independent)
        for report in reports:
            if report.random_state:
                report.random_state.restore()
                switches.write_once_imported(report.switches)
        if self._come_home(reports, independent) is None:
            return Restart(self._pool.stop_cores())
        return None

    def _restart(self, source: str, stores: list[str], independent: bool) -> Restart:
        shared_state, outcome, read = (
            self._shared_state,
            self._outcome,
            self._plan.sending.found.uses,
        )
        models = [
            name
            for name, box in shared_state.bound.items()
            if name in read and any(is_weight(node.value) for node in reach([box]))
        ]
        were_stale, stale_objects = shared_state.stale_names(), set(shared_state.heap.stale)
        rescues = [] if independent else self._rescues()
        # A name that the cell may have assigned is the notebook's still, if that has a model in it.
        own = rescues[0].changes.boxes if rescues and rescues[0].changes else {}
        assigned = [name for name in stores if name not in models or name in own]
        shared_state.record_assignments(self._plan, source, assigned)
        kept = self._come_home(rescues, False) if rescues else None
        models = [name for name in models if name not in own]
        if kept is not None:
            stale = shared_state.stale_names()
            kept += [name for name in models if name not in stale]
        if not outcome.furthest().updates and not kept:
            models = []
        as_before = [name for name in models if name not in (*(kept or ()), *were_stale)]
        lost = [name for name in self._pool.stop_cores() if name not in as_before]
        # What only the failed cell had changed is as before it, and may be read.
        for node in shared_state.heap.stale.keys() - stale_objects:
            del shared_state.heap.stale[node]
        if not kept:
            return Restart(lost, as_before=as_before)
        when = _after_good_steps(rescues[0])
        if len(rescues) < outcome.ranks:
            when += f" on rank {rescues[0].rank}"
        return Restart(lost, kept, when, as_before)

    def _rescues(self) -> list[Finished]:
        reports = self._outcome.survivors
        if not reports or reports[0].xla_failed:
            return reports
        steps = reports[0].activity.steps
        answer = self._pool.ask(Rescue(reports[0].rank, steps), self._presses, RESCUE_SECONDS)
        if isinstance(answer, str) or answer.changes is None:
            return []
        return [replace(reports[0], changes=answer.changes, good_steps=steps)]

    def _come_home(self, reports: list[Finished], independent: bool) -> list[str] | None:
        """Returns the names that were rescued, or None if the core that was asked has gone."""
        pool, first, answers = self._pool, reports[0], []
        changes = [report.changes for report in reports if report.changes]

        def fetch(accepted: list[Place]) -> Shipment | None:
            seconds = math.inf if first.good_steps is None else RESCUE_SECONDS
            answers.append(answer := pool.fetch(first.rank, accepted, self._presses, seconds))
            return None if isinstance(answer, str) else answer.shipment

        is_everyone = len(reports) == self._outcome.ranks
        accepted, forgotten = self._shared_state.come_home(changes, fetch, independent, is_everyone)
        if any(isinstance(answer, str) for answer in answers):
            return None
        if pool.group and (forgotten or any(each.offers for each in changes)):
            pool.group.send(Settle(accepted, forgotten))
        return [
            name for name, key in changes[0].boxes.items() if key in self._shared_state.heap.nodes
        ]


def _after_good_steps(rescue: Finished) -> str:
    steps, resumed = rescue.good_steps or 0, rescue.activity.resumed_steps
    if resumed:  # a graph that updates nothing is no step of a `Checkpoint`'s
        return f"after step {resumed + min(steps, rescue.activity.optimizer_steps):,}"
    return f"after step {steps:,} of this cell" if steps else "before this cell's first step"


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
                values[rank] = session.shared_state.heap.load_copy(value.stream)
                returned += 1
            elif not value.is_missing:
                problems.setdefault(str(value.problem), []).append(rank)
        except Exception as error:
            problems.setdefault(f"{type(error).__name__}: {error}", []).append(rank)
    for problem, ranks in problems.items():
        who = format_ranks(ranks, outcome.ranks)
        yield f"`{name}` could not come back from {who} ({problem}). The cores still hold it."
    if returned:
        session.shared_state.record_copy(name, values, is_by_rank=True)
        session.passes.pop(name, None)  # the latest comes last
        session.passes[name] = [report.passes for _, report in sorted(outcome.finished.items())]
    elif any(name in cut.left_out for cut in outcome.cuts.values()):
        if name in session.shared_state.copies():
            session.shell.user_ns.pop(name, None)
    elif not problems:
        yield f"`{name}` could not come back: no core assigned it."
