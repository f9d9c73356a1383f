"""One `%%tpu_step`, from the cell's text to its closing line."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator, Mapping
from typing import Any

from IPython.display import display

from xla_magics.base import hardware
from xla_magics.base.host_memory import oom_kills
from xla_magics.cores.failures import Failure, describe_failure
from xla_magics.cores.interrupts import Presses, counting_presses
from xla_magics.cores.outcome import Outcome
from xla_magics.cores.relay import Relay
from xla_magics.cores.supervisor import Supervisor
from xla_magics.diagnose.diagnosis import diagnose
from xla_magics.fit.temporaries import StepFlags, step_key
from xla_magics.notebook.session import Options, Session
from xla_magics.notebook.step.books import Books, bring_back
from xla_magics.notebook.step.checks import (
    check_out_name,
    remarks_on_older_code,
    remarks_on_shadowing,
    remarks_on_what_stays,
    restart_if_needed,
)
from xla_magics.notebook.step.closing import closing_lines, describe_cut, step_error, summarise
from xla_magics.notebook.step.facts import collect_facts, device_choice
from xla_magics.protocol.events import FirstCall
from xla_magics.protocol.messages import Run
from xla_magics.transfer.cell import Cell, gather_sources
from xla_magics.transfer.following import GIVEN
from xla_magics.transfer.ledger import Plan
from xla_magics.transfer.names import Read
from xla_magics.transfer.random_state import RandomState
from xla_magics.transfer.settings import Settings
from xla_magics.views.run import render_findings, render_other_ranks
from xla_magics.watch.findings import REPLICA_KINDS, Finding, find

_ON_ACCUMULATING = (
    "With `--accumulate`, a scheduler or an EMA still ticks wherever the loop calls it. Batch norm "
    "and losses that compare samples see only the small batch."
)


class Step:
    """Making one checks all that can be checked before a core is touched."""

    def __init__(
        self,
        session: Session,
        source: str,
        options: Options,
        local: Mapping[str, Any] | None = None,
    ) -> None:
        """`local` has the variables of the function that runs the cell."""
        self._session, self._options, self._local = session, options, local or {}
        self._pool = session.pool
        self._cell, self._names = Cell.parse(source)
        live = self._pool.layout
        tpu = live.tpu if live else hardware.attached_tpu()
        self._layout = hardware.choose_layout(tpu, options.cores, options.spmd, options.line)
        self._given = GIVEN | {"mesh"} if options.spmd else GIVEN
        self._said: set[str] = set()  # kinds of finding
        self._relay = Relay(
            options.show_all or options.independent,
            updates_in_place=hasattr(session.shell, "kernel"),
            after_clear=self.show_watch,
        )
        on_cores = {*session.ledger.holdings, *self._given}
        for name in options.out:
            if session.ledger.spare_of(name) and name not in self._names.stores:  # it was rescued
                self._names.reads.setdefault(name, Read(1, frozenset()))
                continue
            check_out_name(
                name, self._cell, self._names, {**session.shell.user_ns, **self._local}, on_cores
            )

    def show_watch(self) -> None:
        if self._options.watch:
            self._session.shell.run_line_magic("hbm_watch", "")

    def run(self) -> None:
        session, options, cell, names = self._session, self._options, self._cell, self._names
        started, kills_before = time.perf_counter(), oom_kills()
        session.last_cell = cell.source, options
        with self._pool.lock:
            if note := restart_if_needed(session, self._layout, names, options.fresh):
                self._relay.note(note)
            plan = session.ledger.plan(names, self._given, self._local, session.edited_spots.read())
            copies = session.ledger.copies()
            with counting_presses() as presses, self._running(plan):
                outcome = self._supervise(plan, presses, started)
                self._observe(outcome)
                failure = describe_failure(outcome, options.timeout, options.independent)
                books = Books(session, plan, outcome, presses)
                restart = books.settle(cell.source, names, options.independent)
            del plan, books
        if restart and not failure:
            failure = Failure("The cell ended, but its changes could not be brought home.")

        if others := self._relay.close():
            display(render_other_ranks(others, self._relay.hidden_images, outcome.ranks))
        for name in outcome.unset:
            session.ledger.record_unset(name, name in options.out, name in copies)
        for name in options.out if failure is None or options.independent else ():
            for note in () if name in outcome.unset else bring_back(session, outcome, name):
                self._relay.note(note)
        diagnosis = None
        if failure and failure.evidence:
            facts = collect_facts(
                session, outcome, failure, cell, restart, kills_before, options.line
            )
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
            error = step_error(outcome, failure, diagnosis, restart, options.independent)
            error.variables = () if diagnosis else failure.variables
            raise error
        print(closing_lines(session.last_run))

    @contextlib.contextmanager
    def _running(self, plan: Plan) -> Iterator[None]:
        try:
            yield
        finally:
            plan.sending.look.close()  # forgets what never reached the cores
            self._session.monitor.end_run()

    def _supervise(self, plan: Plan, presses: Presses, started: float) -> Outcome:
        options, shell = self._options, self._session.shell
        if are_cores_new := self._pool.layout is None:
            self._pool.start(self._layout, plan.modules, presses, print)
        lost_edits = self._session.core_edits.begin_run(self._cell.source, are_cores_new)
        shadowing = remarks_on_shadowing(plan, self._local, shell.user_ns)
        older_code = remarks_on_older_code(self._cell, self._names)
        for note in (*plan.notes, *lost_edits, *shadowing, *older_code, *remarks_on_what_stays()):
            self._relay.note(note)
        if options.accumulate > 1 and not self._session.has_accumulated:
            self._session.has_accumulated = True
            self._relay.note(_ON_ACCUMULATING)
        run = Run(
            self._cell,
            frozenset(self._names.certain_stores),
            plan.parcel,
            gather_sources(shell, self._cell, plan.filenames),
            Settings.capture(self._session.edited_spots.statements),
            RandomState.capture(),
            options.out,
            options.independent,
            options.show_all,
            has_budget=options.budget is not None,
            home_bytes=options.home_bytes,
            accumulate=options.accumulate,
            bf16=options.bf16,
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
            plan.sending.look.close()
            self._pool.stop_cores()
            raise

    def _observe(self, outcome: Outcome) -> bool:
        self._say_at_once(outcome)
        monitor = self._session.monitor
        if monitor.is_running:
            for rank, status in outcome.statuses.items():
                self._pool.readings.note(rank, status.memory)
            first = outcome.activity(0)
            monitor.note_run(self._findings(outcome), first.compiles.count)
            if monitor.step_key is None and first.model.first_call:
                self._name_the_step(first.model.first_call)
        return monitor.is_running

    def _name_the_step(self, call: FirstCall) -> None:
        options = self._options
        flags = StepFlags(
            options.cores == 1, options.spmd, options.independent, options.accumulate, options.bf16
        )
        self._session.monitor.step_key = key = step_key(self._cell.source, flags, call)
        self._session.recall_temporaries([key])

    def _say_at_once(self, outcome: Outcome) -> None:
        """When the cell ends, the hour is gone."""
        first = outcome.activity(0)
        signs = {"off_device": first.updates.on_host, "gpu_code": first.gpu_code}
        if new := {kind for kind, sign in signs.items() if sign} - self._said:
            self._said |= new
            for finding in self._findings(outcome) if not outcome.finished else ():
                if finding.kind in new:
                    self._relay.note(f"{finding.title}. {finding.evidence} {finding.fix}")

    def _findings(self, outcome: Outcome) -> tuple[Finding, ...]:
        is_broken_off = outcome.errors or outcome.stop_reason not in (None, "budget")
        alone = self._options.independent or is_broken_off
        ignored = self._options.ignore | (REPLICA_KINDS if alone else frozenset())
        memory = next((r.memory for r in outcome.finished.values() if r.memory), None)
        choice = functools.partial(device_choice, self._cell, self._session.shell)
        limits = dataclasses.replace(
            self._session.monitor.surroundings(memory), device_choice=choice
        )
        return tuple(f for f in find(outcome.activities, limits) if f.kind not in ignored)
