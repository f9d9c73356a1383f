"""One `%%tpu_step`, from the cell's text to its closing line."""

import dataclasses
import time

from IPython.display import display

from xla_magics.base import hardware
from xla_magics.base.host_memory import oom_kills
from xla_magics.cores.failures import describe_failure
from xla_magics.cores.interrupts import Presses, counting_presses
from xla_magics.cores.outcome import Outcome
from xla_magics.cores.relay import Relay
from xla_magics.cores.supervisor import Supervisor
from xla_magics.diagnose.diagnosis import diagnose
from xla_magics.notebook.session import Options, Session
from xla_magics.notebook.step.books import bring_back, settle
from xla_magics.notebook.step.checks import check_out_name, remarks_on_older_code, restart_if_needed
from xla_magics.notebook.step.closing import describe_cut, step_error, summarise
from xla_magics.notebook.step.facts import collect_facts
from xla_magics.protocol.messages import Run
from xla_magics.transfer.cell import Cell, gather_sources
from xla_magics.transfer.ledger import Plan
from xla_magics.transfer.random_state import RandomState
from xla_magics.transfer.settings import Settings
from xla_magics.transfer.survey import GIVEN
from xla_magics.views.run import render_findings, render_other_ranks
from xla_magics.watch.findings import REPLICA_KINDS, Finding, find


class Step:
    """Making one checks all that can be checked before a core is touched."""

    def __init__(self, session: Session, source: str, options: Options) -> None:
        self._session, self._options = session, options
        self._pool = session.pool
        self._cell, self._names = Cell.parse(source)
        live = self._pool.layout
        tpu = live.tpu if live else hardware.attached_tpu()
        self._layout = hardware.choose_layout(tpu, options.cores, options.spmd, options.line)
        self._given = GIVEN | {"mesh"} if options.spmd else GIVEN
        self._relay = Relay(options.show_all or options.independent)
        on_cores = {*session.ledger.holdings, *self._given}
        for name in options.out:
            check_out_name(name, self._cell, self._names, session.shell.user_ns, on_cores)

    def run(self) -> None:
        session, options, cell, names = self._session, self._options, self._cell, self._names
        started, kills_before = time.perf_counter(), oom_kills()
        session.last_cell = cell.source, options
        with self._pool.lock:
            if note := restart_if_needed(session, self._layout, names, options.fresh):
                self._relay.note(note)
            plan = session.ledger.plan(names, self._given)
            with counting_presses() as presses:
                outcome = self._supervise(plan, presses, started)
            self._observe(outcome)
            failure = describe_failure(outcome, options.timeout, options.independent)
            lost = settle(session, plan, outcome, cell.source, names, options.independent)

        if others := self._relay.close():
            display(render_other_ranks(others, outcome.ranks))
        for name in outcome.unset:
            session.ledger.record_unset(name, is_awaited=name in options.out)
        for name in options.out if failure is None or options.independent else ():
            for note in () if name in outcome.unset else bring_back(session, outcome, name):
                self._relay.note(note)
        diagnosis = None
        if failure and failure.evidence:
            facts = collect_facts(session, outcome, failure, cell, lost, kills_before)
            diagnosis = diagnose(*failure.evidence, facts=facts)
            diagnosis = None if diagnosis.kind == "none" else diagnosis
        findings, seconds = self._findings(outcome), time.perf_counter() - started
        result = summarise(outcome, seconds, has_failed=failure is not None)
        session.last_run = dataclasses.replace(result, findings=findings, diagnosis=diagnosis)
        session.monitor.note_run(findings, session.last_run.compilations)
        if findings:
            display(render_findings(findings))
        if diagnosis:
            display(diagnosis)
            if diagnosis.is_oom:
                session.monitor.mark("oom")
        if session.last_run.status == "budget" or outcome.unset:
            self._relay.note(describe_cut(outcome, session.last_run))
        if failure:
            raise step_error(outcome, failure, diagnosis, lost, options.independent)
        print(session.last_run)

    def _supervise(self, plan: Plan, presses: Presses, started: float) -> Outcome:
        options, shell = self._options, self._session.shell
        if self._pool.layout is None:
            self._pool.start(self._layout, plan.modules, presses, print)
        for note in (*plan.notes, *remarks_on_older_code(self._cell, self._names)):
            self._relay.note(note)
        run = Run(
            self._cell,
            frozenset(self._names.certain_stores),
            plan.parcel,
            gather_sources(shell, self._cell, plan.filenames),
            Settings.capture(),
            RandomState.capture(),
            options.out,
            options.independent,
            options.show_all,
            has_budget=options.budget is not None,
        )
        assert self._pool.group
        self._session.monitor.begin_run()
        budget = options.budget and options.budget - (time.perf_counter() - started)
        supervisor = Supervisor(
            self._pool.group, run, self._relay, presses, options.timeout, self._observe, budget
        )
        try:
            return supervisor.supervise()
        except BaseException:  # the cores may be anywhere in the cell
            self._pool.stop_cores()
            raise

    def _observe(self, outcome: Outcome) -> bool:
        monitor = self._session.monitor
        if monitor.is_running:
            for rank, status in outcome.statuses.items():
                self._pool.readings.note(rank, status.memory)
            monitor.note_run(self._findings(outcome), outcome.activity(0).compiles.count)
        return monitor.is_running

    def _findings(self, outcome: Outcome) -> tuple[Finding, ...]:
        is_broken_off = outcome.errors or outcome.stop_reason not in (None, "budget")
        alone = self._options.independent or is_broken_off
        ignored = self._options.ignore | (REPLICA_KINDS if alone else frozenset())
        memory = next((r.memory for r in outcome.finished.values() if r.memory), None)
        limits = self._session.monitor.surroundings(memory)
        return tuple(f for f in find(outcome.activities, limits) if f.kind not in ignored)
