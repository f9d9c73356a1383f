"""One `%%tpu_step`, from the cell's text to its closing line."""

import dataclasses
import dis
import sys
import time
from dataclasses import dataclass
from types import FunctionType

from IPython.display import display

from xla_magics.cores import failures
from xla_magics.cores.failures import Failure, describe_loss
from xla_magics.cores.interrupts import Presses, counting_presses
from xla_magics.cores.messages import Run
from xla_magics.cores.outcome import Outcome
from xla_magics.cores.relay import Relay
from xla_magics.cores.run_facts import collect_facts
from xla_magics.cores.supervisor import Supervisor
from xla_magics.diagnose import Diagnosis, explain
from xla_magics.errors import XlaMagicsError
from xla_magics.figures import did_you_mean, format_ranks, join_names
from xla_magics.older_code import remarks_on_older_code
from xla_magics.results import RunResult, StepError
from xla_magics.runtime import hardware
from xla_magics.session import Session, StepCell
from xla_magics.transfer.cell import Cell, gather_sources
from xla_magics.transfer.ledger import Plan
from xla_magics.transfer.names import Read, nested_code
from xla_magics.transfer.random_state import RandomState
from xla_magics.transfer.settings import Settings
from xla_magics.transfer.survey import GIVEN
from xla_magics.views.diagnosis import render_diagnosis
from xla_magics.views.run import render_findings, render_other_ranks
from xla_magics.watch import host
from xla_magics.watch.findings import REPLICA_KINDS, Finding, find


@dataclass(frozen=True)
class Options:
    cores: int | None = None
    out: tuple[str, ...] = ()
    fresh: bool = False
    show_all: bool = False
    timeout: float | None = None
    independent: bool = False
    spmd: bool = False
    ignore: frozenset[str] = frozenset()


class Step:
    """Making one checks all that can be checked before a core is touched."""

    def __init__(self, session: Session, source: str, options: Options) -> None:
        self._session, self._options = session, options
        self._pool, self._ledger = session.pool, session.ledger
        self._cell, self._names = Cell.parse(source)
        live = self._pool.layout
        tpu = live.tpu if live else hardware.attached_tpu()
        self._layout = hardware.choose_layout(tpu, options.cores, options.spmd)
        self._given = GIVEN | {"mesh"} if options.spmd else GIVEN
        self._relay = Relay(options.show_all or options.independent)
        self._check_out_names()

    def run(self) -> RunResult:
        started = time.perf_counter()
        self._session.last_cell = StepCell(
            self._cell.source, self._options.cores, self._options.spmd
        )
        with self._pool.lock:
            self._restart_if_needed()
            plan = self._ledger.plan(self._names, self._given)
            oom_kills = host.oom_kills()
            with counting_presses() as presses:
                outcome = self._supervise(plan, presses)
            failure = failures.describe_failure(outcome, self._options.timeout)
            lost = self._settle(plan, outcome)

        if others := self._relay.close():
            display(render_other_ranks(others, outcome.ranks))
        if failure is None or self._options.independent:
            self._bring_back(outcome)
        diagnosis = self._diagnose(outcome, failure, lost, oom_kills) if failure else None
        result = self._summarise(outcome, failure, diagnosis, time.perf_counter() - started)
        self._session.last_run = result
        self._session.monitor.findings = result.findings
        if result.findings:
            display(render_findings(result.findings))
        if failure:
            raise self._error(failure, diagnosis, lost, outcome)
        print(result)
        return result

    def _check_out_names(self) -> None:
        names, notebook = self._names, self._session.shell.user_ns
        known = {*names.stores, *self._ledger.holdings, *self._given}
        for name in self._options.out:
            if name in notebook and name not in names.stores:  # say, a list that a function fills
                names.reads.setdefault(name, Read(1, frozenset()))
            elif name not in known and name not in self._assigned_by_functions():
                raise XlaMagicsError(
                    f"--out {name}: the cell does not assign `{name}`, and the cores do not hold "
                    f"it.{did_you_mean(name, known)} Nothing was run."
                )

    def _assigned_by_functions(self) -> set[str]:
        notebook = self._session.shell.user_ns
        functions = [
            f for f in notebook.values() if type(f) is FunctionType and f.__globals__ is notebook
        ]
        return {
            step.argval
            for code in (self._cell.compile(), *(function.__code__ for function in functions))
            for inner in nested_code(code)
            for step in dis.get_instructions(inner)
            if step.opname == "STORE_GLOBAL"
        }

    def _restart_if_needed(self) -> None:
        pool, ledger = self._pool, self._ledger
        if self._options.fresh:
            if lost := pool.close():
                self._relay.note(describe_loss(lost))
        elif reason := pool.reason_to_restart(self._layout):
            needed = [
                n
                for n in self._names.reads
                if n in ledger.owned_by_cores() and ledger.holdings[n].trained
            ]
            if needed and pool.layout != self._layout:
                raise XlaMagicsError(
                    f"{reason} That needs a restart, and the trained {join_names(needed)} would "
                    f"be lost. Use the same flags as before, or `%tpu_pull {needed[0]}` and add "
                    "--fresh."
                )
            self._relay.note(f"{reason} {describe_loss(pool.stop_cores())}")
        elif pool.layout and (change := pool.outdated()):
            if ledger.losable_names():
                self._relay.note(f"{change} They need --fresh to see that, which empties them.")
            else:
                pool.close()
                self._relay.note(f"{change} They held nothing of their own, and were restarted.")

    def _supervise(self, plan: Plan, presses: Presses) -> Outcome:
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
        )
        assert self._pool.group
        self._session.monitor.begin_run()
        supervisor = Supervisor(
            self._pool.group, run, self._relay, presses, options.timeout, self._observe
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
                self._pool.note_reading(rank, status.memory)
            monitor.note_compilations(outcome.activity(0).compilations)
            monitor.findings = self._findings(outcome)
        return monitor.is_running

    def _settle(self, plan: Plan, outcome: Outcome) -> list[str] | None:
        """Bring the books up to date. If the cores had to go, returns what went with them."""
        reports = [report for report in outcome.finished.values() if report.inventory]
        inventories = [report.inventory for report in reports if report.inventory]
        is_unsound = bool(outcome.dead or outcome.xla_failed or outcome.deserters())
        if outcome.was_killed or (is_unsound and not (self._options.independent and reports)):
            stores = [name for name in self._names.stores if name not in self._names.imported]
            trained = outcome.furthest().updates > 0
            self._ledger.record_loss(plan, self._cell.source, stores, trained)
            return self._pool.stop_cores()
        self._pool.is_damaged = is_unsound
        if reports:
            self._ledger.record_run(plan, self._cell.source, inventories)
        for report in reports:
            self._pool.note_reading(report.rank, report.memory)
            for name, file in report.module_files.items():
                self._pool.module_files.setdefault(name, file)
            if report.random_state:
                report.random_state.restore()
        self._observe(outcome)
        return None

    def _bring_back(self, outcome: Outcome) -> None:
        for name in self._options.out:
            values: list[object] = [None] * outcome.ranks
            problems: dict[str, list[int]] = {}
            returned = 0
            for rank, report in outcome.finished.items():
                if (value := report.values.pop(name, None)) is None:
                    continue
                try:
                    if value.stream:
                        [values[rank]] = self._ledger.notebook.load(value.stream)
                        returned += 1
                    elif not value.is_missing:
                        problems.setdefault(str(value.problem), []).append(rank)
                except Exception as error:
                    problems.setdefault(f"{type(error).__name__}: {error}", []).append(rank)
            for problem, ranks in problems.items():
                self._relay.note(
                    f"`{name}` could not come back from {format_ranks(ranks, outcome.ranks)} "
                    f"({problem}). The cores still hold it."
                )
            if returned:
                self._ledger.record_copy(name, values)
            elif not problems:
                self._relay.note(f"`{name}` could not come back: no core assigned it.")

    def _findings(self, outcome: Outcome) -> tuple[Finding, ...]:
        alone = self._options.independent or outcome.stop_reason or outcome.errors
        ignored = self._options.ignore | (REPLICA_KINDS if alone else frozenset())
        memory = next((r.memory for r in outcome.finished.values() if r.memory), None)
        limits = self._session.monitor.surroundings(memory)
        return tuple(f for f in find(outcome.activities, limits) if f.kind not in ignored)

    def _diagnose(
        self, outcome: Outcome, failure: Failure, lost: list[str] | None, oom_kills: int | None
    ) -> Diagnosis | None:
        if not failure.evidence.strip():
            return None
        namespace = self._session.shell.user_ns
        facts = collect_facts(
            outcome, failure, self._layout, self._cell, namespace, lost, oom_kills
        )
        facts = dataclasses.replace(facts, host_used_bytes=self._session.monitor.recent_host_peak())
        diagnosis = explain(failure.evidence, facts=facts)
        return None if diagnosis.kind == "none" else diagnosis

    def _summarise(
        self, outcome: Outcome, failure: Failure | None, diagnosis: Diagnosis | None, seconds: float
    ) -> RunResult:
        busiest = max(outcome.activities, key=lambda activity: activity.steps)
        peaks = [report.peak for report in outcome.finished.values() if report.peak]
        peak = max(peaks, key=lambda peak: peak.size, default=None)
        failed = {*outcome.errors, *(rank for process in outcome.dead for rank in process.ranks)}
        return RunResult(
            status="stopped" if outcome.stop_reason else "failed" if failure else "ok",
            cores=self._layout.cores,
            tpu=self._layout.tpu.name if self._layout.tpu else None,
            seconds=seconds,
            steps=busiest.steps,
            seconds_per_step=busiest.step_seconds,
            compilations=max(activity.compilations for activity in outcome.activities),
            peak_bytes=peak.size if peak else None,
            peak_source=peak.source if peak else None,
            findings=self._findings(outcome),
            failed_ranks=tuple(sorted(failed)),
            diagnosis=diagnosis,
        )

    def _error(
        self,
        failure: Failure,
        diagnosis: Diagnosis | None,
        lost: list[str] | None,
        outcome: Outcome,
    ) -> StepError:
        message = failure.message
        if diagnosis:
            sys.stdout.flush()
            display(render_diagnosis(diagnosis))
            if diagnosis.is_oom:
                self._session.monitor.mark("oom")
            if diagnosis.kind.startswith(("hbm", "vmem")):  # its page of text is folded above
                message = f"{diagnosis.headline}. The diagnosis is above."
        if lost is not None:
            message += "\n" + describe_loss(lost)
        elif self._options.independent and not outcome.stop_reason:
            done = [rank for rank, report in outcome.finished.items() if not report.raised]
            if done:
                message += f"\n{format_ranks(done, outcome.ranks).capitalize()} finished."
            if self._pool.is_damaged:
                message += " Pull what you need now: the next %%tpu_step restarts the cores."
        return StepError(message, diagnosis)
