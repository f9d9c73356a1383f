"""Phase 3 of a step: take from the cores what the notebook keeps, while the step has their lock."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from xla_magics.base.figures import join_names
from xla_magics.cluster.kernel.failures import Failure, describe_failure, describe_loss
from xla_magics.cluster.kernel.interrupts import StopPresses
from xla_magics.cluster.kernel.outcome import Outcome
from xla_magics.cluster.kernel.stopping import RESCUE_SECONDS
from xla_magics.cluster.messages import Finished, Pulled, Rescue, Settle, WriteWeights
from xla_magics.notebook.session import Session
from xla_magics.notebook.step.context import PreparedStep, StepContext
from xla_magics.notebook.step.model_files import SavedModel, save_models
from xla_magics.sharing.changes.heap import reach
from xla_magics.sharing.changes.offers import Place
from xla_magics.sharing.changes.shipment import Shipment
from xla_magics.sharing.kernel.shared_state import Plan
from xla_magics.sharing.values import switches
from xla_magics.sharing.values.arrays import is_weight
from xla_magics.source.names import NameUsage


@dataclass(frozen=True)
class Restart:
    """What became of the user's names when the cores had to go."""

    lost: Sequence[str]
    kept: Sequence[str] = ()
    when: str = ""  # the point of the run that the kept values are from
    as_before: Sequence[str] = ()  # the notebook's models, without this cell's training

    def __str__(self) -> str:
        if not self.lost and (self.kept or self.as_before):
            parts = ["The cores were restarted."]
        else:
            parts = [describe_loss(list(self.lost))]
        if self.kept:
            parts.append(f"Kept for the next run, as {self.when}: {join_names(self.kept)}.")
        if self.as_before:
            parts.append(f"Still as before this cell: {join_names(self.as_before)}.")
        return " ".join(parts)


@dataclass(frozen=True)
class CollectedRun:
    """How a run ended, once nothing more is needed from the cores."""

    outcome: Outcome
    failure: Failure | None
    restart: Restart | None  # None if the cores live on
    saved_models: Sequence[SavedModel]  # those that a budget stopped inside a function
    earlier_copies: Collection[str]  # as in `PreparedStep`


def collect(
    step: StepContext, prepared: PreparedStep, outcome: Outcome, presses: StopPresses
) -> CollectedRun:
    """Brings the cell's changes home, or rescues what it can from cores that have to go."""
    independent = step.options.flags.independent
    failure = describe_failure(outcome, step.options.timeout, independent)
    settlement = _Settlement(step.session, prepared.plan, outcome, presses)
    restart = settlement.settle(step.cell.source, step.names, independent)
    if restart and not failure:
        failure = Failure("The cell ended, but its changes could not be brought home.")
    saved_models = []
    if outcome.stop_reason == "budget" and not restart:
        saved_models = _save_kept_models(step, outcome, presses)
    return CollectedRun(outcome, failure, restart, saved_models, prepared.earlier_copies)


def _save_kept_models(
    step: StepContext, outcome: Outcome, presses: StopPresses
) -> list[SavedModel]:
    """Has the cores write the weights of the models that the stopped functions held."""
    pool = step.session.pool

    def write(rank: int, name: str, path: Path, only_trained: bool) -> str | None:
        if pool.layout is None:
            return "the cores have gone"
        answer = pool.ask(WriteWeights(rank, name, path, only_trained), presses)
        if isinstance(answer, str):
            step.relay.note(f"{answer} {describe_loss(pool.stop_cores())}")
            return "the cores have gone"
        return answer.value.problem

    reports = outcome.finished.values()
    kept = {report.rank: report.kept for report in reports if not report.xla_failed}
    independent = step.options.flags.independent and outcome.ranks > 1
    return list(save_models(kept, write, independent))


class _Settlement:
    """Brings one run's changes home to the notebook, or as many as a failure has left.

    An XLA failure always restarts the cores. It leaves the step's tensors, weights included, with
    neither data nor a graph, and the next read of one can abort the process.
    """

    def __init__(
        self, session: Session, plan: Plan, outcome: Outcome, presses: StopPresses
    ) -> None:
        self._pool = session.pool
        self._shared_state = session.shared_state
        self._plan = plan
        self._outcome = outcome
        self._presses = presses

    def settle(self, source: str, names: NameUsage, independent: bool) -> Restart | None:
        """Records the run and brings its changes home. Returns a `Restart` if the cores went."""
        shared_state, plan, outcome = self._shared_state, self._plan, self._outcome
        reports = [report for _, report in sorted(outcome.finished.items()) if report.inventory]
        is_unsound = bool(outcome.dead or outcome.xla_failed or outcome.is_spoiled)
        if not (reports or is_unsound or outcome.was_killed):  # the parcel did not load
            return None
        shared_state.record_sent(plan)
        is_everyone = len(reports) == outcome.ranks
        is_damaged = is_unsound or not is_everyone
        # Independent cores that finished have results of their own, so they stay to be pulled from.
        if outcome.was_killed or (is_damaged and not (independent and reports)):
            stores = [name for name in names.stores if name not in names.imported]
            return self._restart(source, stores, independent)
        self._pool.record(reports, is_damaged)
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
        """Rescues the training state if a core can still give it, and then stops the cores."""
        shared_state, outcome = self._shared_state, self._outcome
        models = self._models_read()
        were_stale = shared_state.stale_names()
        stale_objects = set(shared_state.heap.stale)
        rescues = [] if independent else self._rescues()
        # A name with a model in it stays the notebook's, even if the cell may have assigned it,
        # unless the rescued core says that it did.
        own = rescues[0].changes.boxes if rescues and rescues[0].changes else {}
        assigned = [name for name in stores if name not in models or name in own]
        shared_state.record_assignments(self._plan, source, assigned)
        kept = self._come_home(rescues, independent=False) if rescues else None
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

    def _models_read(self) -> list[str]:
        """Returns the notebook's names that the cell reads and that hold weights."""
        read = self._plan.sending.found.uses
        return [
            name
            for name, box in self._shared_state.bound.items()
            if name in read and any(is_weight(node.value) for node in reach([box]))
        ]

    def _rescues(self) -> list[Finished]:
        """Returns the reports whose changes can be rescued, asking a sound core if need be."""
        reports = self._outcome.survivors
        if not reports or reports[0].xla_failed:
            return reports
        steps = reports[0].activity.steps
        answer = self._pool.ask(Rescue(reports[0].rank, steps), self._presses, RESCUE_SECONDS)
        if isinstance(answer, str) or answer.changes is None:
            return []
        return [replace(reports[0], changes=answer.changes, good_steps=steps)]

    def _come_home(self, reports: list[Finished], independent: bool) -> list[str] | None:
        """Takes these changes, and returns the names that came, or None if the core has gone."""
        pool, first = self._pool, reports[0]
        answers: list[Pulled | str] = []
        changes = [report.changes for report in reports if report.changes]

        def fetch(accepted: list[Place]) -> Shipment | None:
            seconds = math.inf if first.good_steps is None else RESCUE_SECONDS
            answer = pool.fetch(first.rank, accepted, self._presses, seconds)
            answers.append(answer)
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
    """Returns words for the point of the run that a rescued state is from."""
    steps, resumed = rescue.good_steps or 0, rescue.activity.resumed_steps
    if resumed:  # a graph that updates nothing is no step of a `Checkpoint`'s
        return f"after step {resumed + min(steps, rescue.activity.optimizer_steps):,}"
    return f"after step {steps:,} of this cell" if steps else "before this cell's first step"
