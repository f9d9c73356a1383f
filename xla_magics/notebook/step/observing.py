"""Follows a run on the cores while it goes on, for the watch and for the warnings."""

import dataclasses
import functools

from xla_magics.cluster.kernel.outcome import Outcome
from xla_magics.notebook.step.context import StepContext
from xla_magics.notebook.step.facts import device_choice
from xla_magics.notebook.step.forecast import Forecast
from xla_magics.watch.finding import Finding
from xla_magics.watch.findings import REPLICA_KINDS, WOULD_NOT_FIT, find
from xla_magics.watch.training import TrainingRecord


class RunObserver:
    """Turns what the cores report into a run's metrics, its forecast and its findings."""

    def __init__(self, step: StepContext) -> None:
        self._step = step
        self._monitor = step.session.monitor
        self._kinds_seen: set[str] = set()  # of the urgent findings
        self.forecast = Forecast(step.target, step.layout)
        self.training = TrainingRecord(step.options.flags.independent)

    def observe(self, outcome: Outcome) -> bool:
        """Takes in what is new since the last poll. Returns whether to ask for memory readings."""
        self.forecast.take(outcome.graphs)
        while outcome.logged:
            logged = outcome.logged.pop(0)
            self.training.add(logged.rank, logged.points)
        self.training.note(outcome.busiest)
        self._show_urgent_findings(outcome)
        if self._monitor.is_running:
            for rank, status in outcome.statuses.items():
                self._step.session.pool.readings.note(rank, status.memory)
            self._monitor.note_run(self.findings(outcome), outcome.activity(0).compiles.count)
            self.draw_temporaries()
        return self._monitor.is_running

    def findings(self, outcome: Outcome) -> tuple[Finding, ...]:
        """Returns what looks wrong with the run so far, but for the kinds that are ignored."""
        step = self._step
        ignored = step.options.ignore
        is_broken_off = outcome.errors or outcome.stop_reason not in (None, "budget")
        if step.options.flags.independent or is_broken_off:  # the cores may rightly differ
            ignored |= REPLICA_KINDS
        readings = [report.memory for report in outcome.finished.values() if report.memory]
        kernel_facts = dataclasses.replace(
            self._monitor.kernel_facts(readings[0] if readings else None),
            device_choice=functools.partial(device_choice, step.cell, step.session.shell),
        )
        found = self.forecast.finding(), *find(outcome.activities, kernel_facts)
        return tuple(finding for finding in found if finding and finding.kind not in ignored)

    def draw_temporaries(self) -> None:
        """Gives the watch the latest estimate of the memory that a step needs while it runs."""
        self._monitor.note_temporaries(self.forecast.temporaries, self.forecast.target.name)

    def close(self) -> None:
        self.forecast.close()

    def _show_urgent_findings(self, outcome: Outcome) -> None:
        """Shows, once each, the findings that would waste the whole run if told at its end."""
        first = outcome.activity(0)
        signs: dict[str, object] = {
            "off_device": first.updates.on_host,
            "gpu_code": first.gpu_code,
            "not_finite": any(activity.not_finite for activity in outcome.activities),
            WOULD_NOT_FIT: self.forecast.finding(),
        }
        new_kinds = {kind for kind, sign in signs.items() if sign} - self._kinds_seen
        self._kinds_seen |= new_kinds
        if not new_kinds or outcome.finished:  # the report is about to show them
            return
        for finding in self.findings(outcome):
            if finding.kind in new_kinds:
                self._step.relay.note(finding.as_note)
