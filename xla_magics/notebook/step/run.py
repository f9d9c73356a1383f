"""One `%%tpu_step`, from the cell's text to its closing line."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from IPython.display import display

from xla_magics.advice.explain import diagnose
from xla_magics.base import hardware
from xla_magics.base.figures import join_names
from xla_magics.base.flags import RunFlags
from xla_magics.base.host_memory import oom_kills
from xla_magics.base.targets import DEFAULT_TARGET, TARGETS, find_target
from xla_magics.cluster.kernel.failures import (
    Failure,
    describe_cut_files,
    describe_failure,
    describe_loss,
)
from xla_magics.cluster.kernel.interrupts import StopPresses, counting_presses
from xla_magics.cluster.kernel.outcome import Outcome
from xla_magics.cluster.kernel.relay import Relay
from xla_magics.cluster.kernel.supervisor import Supervisor
from xla_magics.cluster.messages import Run, WriteWeights
from xla_magics.diagnose.model import Diagnosis
from xla_magics.errors import XlaMagicsError
from xla_magics.fit.request import Request
from xla_magics.notebook.session import Options, Session
from xla_magics.notebook.step.advising import show_sized
from xla_magics.notebook.step.checks import (
    asks_the_time,
    check_out_name,
    remarks_on_older_code,
    remarks_on_shadowing,
    restart_if_needed,
)
from xla_magics.notebook.step.closing import (
    closing_lines,
    describe_cut,
    describe_kept,
    step_error,
    summarise,
)
from xla_magics.notebook.step.collecting import ResultCollector, bring_back
from xla_magics.notebook.step.facts import collect_facts, device_choice, step_facts
from xla_magics.notebook.step.forecast import Forecast
from xla_magics.notebook.step.model_files import SavedModel, save_models
from xla_magics.notebook.step.result import StepError
from xla_magics.notebook.step.skipping import withhold
from xla_magics.notebook.step.view import render_findings, render_other_ranks
from xla_magics.sharing.changes.following import GIVEN
from xla_magics.sharing.kernel.sending import Sending
from xla_magics.sharing.kernel.setup import Setup
from xla_magics.sharing.kernel.shared_state import Plan
from xla_magics.sharing.values.identity import is_code
from xla_magics.sharing.values.kinds import place_of
from xla_magics.sharing.values.random_state import RandomState
from xla_magics.sharing.values.settings import Settings
from xla_magics.source.cell import Cell, gather_sources
from xla_magics.source.names import Read
from xla_magics.watch.finding import Finding
from xla_magics.watch.findings import REPLICA_KINDS, WOULD_NOT_FIT, find
from xla_magics.watch.training import Training

_NOT_BROUGHT = "was asked for with `--out`, and the step ended without giving it"
_ON_ACCUMULATING = (
    "With `--accumulate`, a scheduler or an EMA still ticks wherever the loop calls it. Batch norm "
    "and losses that compare samples see only the small batch. In a loss of several terms, each "
    "small batch counts alike, however many of its targets are ignored."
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
        if options.tpu_only and tpu is None:
            fix = hardware.how_to_get_a_tpu()
            raise XlaMagicsError(f"No TPU here, and --tpu-only forbids a rehearsal.{fix}")
        self._layout = hardware.choose_layout(
            tpu, options.flags.cores, options.flags.spmd, options.line
        )
        if live and options.has_no_time:  # they only unset its results, which is worth no restart
            self._layout, self._options = live, dataclasses.replace(options, fresh=False)
        target = find_target(options.tpu or DEFAULT_TARGET)
        self._forecast = Forecast(TARGETS.get(tpu.name, target) if tpu else target, self._layout)
        self._foresees = tpu is None and WOULD_NOT_FIT not in options.ignore
        self._given = GIVEN | {"mesh"} if options.flags.spmd else GIVEN
        self._said: set[str] = set()  # kinds of finding
        self._are_cores_new, self._training = False, Training(options.flags.independent)
        self._relay = Relay(
            options.show_all or options.flags.independent,
            updates_in_place=hasattr(session.shell, "kernel"),
            after_clear=self.show_watch,
        )
        on_cores = {*session.shared_state.holdings, *self._given}
        for name in options.out:
            if (
                session.shared_state.spare_of(name) and name not in self._names.stores
            ):  # it was rescued
                self._names.reads.setdefault(name, Read(1, frozenset()))
                continue
            check_out_name(
                name, self._cell, self._names, {**session.shell.user_ns, **self._local}, on_cores
            )

    def show_watch(self) -> None:
        if self._options.watch:
            self._session.shell.run_line_magic("hbm_watch", "")

    def run(self) -> None:
        with contextlib.ExitStack() as until_the_end:
            until_the_end.callback(self._forecast.close)
            self._run(until_the_end)

    def _run(self, until_the_end: contextlib.ExitStack) -> None:
        session, options, cell, names = self._session, self._options, self._cell, self._names
        started, kills_before = time.perf_counter(), oom_kills()
        session.last_cell = cell.source, options
        with self._pool.lock:
            if note := restart_if_needed(session, self._layout, names, options.fresh):
                self._relay.note(note)
            self._are_cores_new = self._pool.layout is None
            if (
                setup := session.shared_state.setup
            ) and setup is not session.shared_state.setup_on_cores:
                self._set_up(setup)
            plan = session.shared_state.plan(names, self._given, self._local, cell.source)
            copies = session.shared_state.copies()
            presses = until_the_end.enter_context(counting_presses())  # a double click comes late
            with self._running(plan.sending):
                outcome = self._run_cell(plan, presses, started)
                self._observe(outcome)
                failure = describe_failure(outcome, options.timeout, options.flags.independent)
                collector = ResultCollector(session, plan, outcome, presses)
                restart = collector.settle(cell.source, names, options.flags.independent)
                is_kept = outcome.stop_reason == "budget" and not restart
                saved = self._save_kept_models(outcome, presses) if is_kept else []
            del plan, collector
        if restart and not failure:
            failure = Failure("The cell ended, but its changes could not be brought home.")

        if others := self._relay.close():
            display(render_other_ranks(others, self._relay.hidden_images, outcome.ranks))
        for name in outcome.unset:
            session.shared_state.record_unset(name, name in options.out, name in copies)
        for name in (name for name in options.out if name not in outcome.unset):
            session.shared_state.hold_back(name, _NOT_BROUGHT)  # unless it comes now
            if failure is None or options.flags.independent:
                for note in bring_back(session, outcome, name):
                    self._relay.note(note)
        withhold(session, cell, {*outcome.unset, *outcome.superseded} - {*self._local}, saved)
        diagnosis = None
        if failure and failure.evidence:
            facts = collect_facts(session, outcome, failure, cell, restart, kills_before, options)
            diagnosis = diagnose(*failure.evidence, facts=facts)
            diagnosis = None if diagnosis.kind == "none" else diagnosis
        self._forecast.finish(is_impatient=lambda: presses.count > 0 or not self._foresees)
        self._draw_temporaries()
        # A step that is too large for a TPU is often too large for the host that rehearses it.
        foreseen = self._foresee() if not diagnosis or diagnosis.kind == "host_ram" else None
        if foreseen and diagnosis and diagnosis.cause_name == "one_tensor":
            diagnosis = dataclasses.replace(diagnosis, advice=())
        findings, seconds = self._findings(outcome), time.perf_counter() - started
        result = summarise(outcome, seconds, has_failed=failure is not None)
        session.monitor.note_run(findings, result.compilations)
        if findings:
            display(render_findings(findings))
        if diagnosis and diagnosis.is_oom:
            session.monitor.mark("oom")
        diagnosis = diagnosis and self._show(diagnosis, presses, seconds)
        foreseen = foreseen and self._show(foreseen, presses, seconds)
        session.last_run = dataclasses.replace(
            result,
            findings=findings,
            metrics=self._training.metrics(),
            diagnosis=diagnosis or foreseen,
            estimate=self._forecast.estimate() if self._foresees else None,
        )
        if session.last_run.status == "budget" or outcome.unset:
            print(describe_cut(outcome, session.last_run))
        if self._pool.layout and not restart and (kept := describe_kept(outcome)):
            print(kept)
        for model in saved:
            print(model)
        if outcome.cut_files and not failure:
            self._relay.note(describe_cut_files(outcome))
        if failure:
            error = step_error(outcome, failure, diagnosis, restart, options.flags.independent)
            error.variables = () if diagnosis and diagnosis.is_oom else failure.variables
            error.exit_code = failure.exit_code
            raise error
        print(closing_lines(session.last_run))
        if presses.count:
            raise StepError("Stopped, after the cell had run to its end.", interrupted=True)

    def _save_kept_models(self, outcome: Outcome, presses: StopPresses) -> list[SavedModel]:
        def write(rank: int, name: str, path: Path, only_trained: bool) -> str | None:
            if self._pool.layout is None:
                return "the cores have gone"
            answer = self._pool.ask(WriteWeights(rank, name, path, only_trained), presses)
            if isinstance(answer, str):
                self._relay.note(f"{answer} {describe_loss(self._pool.stop_cores())}")
                return "the cores have gone"
            return answer.value.problem

        sound = (report for report in outcome.finished.values() if not report.xla_failed)
        kept = {report.rank: report.kept for report in sound}
        is_each_alone = self._options.flags.independent and outcome.ranks > 1
        return [*save_models(kept, write, is_each_alone)]

    @contextlib.contextmanager
    def _running(self, sending: Sending) -> Iterator[None]:
        try:
            yield
        finally:
            sending.scan.close()  # forgets what never reached the cores
            self._session.monitor.end_run()

    def _set_up(self, setup: Setup) -> None:
        pool, shared_state, shell = self._pool, self._session.shared_state, self._session.shell
        sending = setup.plan(shared_state.heap, self._given)
        with counting_presses() as presses, self._running(sending):
            if pool.layout is None:  # the cell's own modules are not known yet
                code = filter(is_code, list(shell.user_ns.values()))
                modules = {place_of(each)[0] for each in code} | sending.modules
                pool.start(self._layout, modules | self._names.imports, presses, print)
            for note in shared_state.notes_on_objects(sending):
                self._relay.note(note)
            sources = gather_sources(shell, setup.cell, sending.found.filenames)
            state = setup.settings, RandomState.capture()
            run = Run(setup.cell, frozenset(), sending.parcel, sources, *state, RunFlags())
            outcome = self._supervise(run, presses, lambda outcome: False)
            if not (failure := describe_failure(outcome, self._options.timeout)):
                setup.record_run(shared_state.heap, sending)
                shared_state.setup_on_cores = setup
                return
        self._relay.close()
        pool.is_damaged = True  # they have a part of it
        message = "The `%%tpu_setup` cell did not finish on the cores, so this one did not run."
        if lost := shared_state.losable_names():
            message += f" The next step restarts them: first pull {join_names(lost)} if needed."
        is_pressed = outcome.stop_reason == "button"
        raise StepError(f"{message}\n{failure.message}", None, interrupted=is_pressed)

    def _run_cell(self, plan: Plan, presses: StopPresses, started: float) -> Outcome:
        session, options, cell, sending = self._session, self._options, self._cell, plan.sending
        if self._pool.layout is None:
            self._pool.start(self._layout, sending.modules, presses, print)
        setup = session.shared_state.setup.cell.source if session.shared_state.setup else ""
        for note in (
            *plan.notes,
            *session.library_statements.before_step(cell.source, setup, self._are_cores_new),
            *remarks_on_shadowing(plan, self._local, session.shell.user_ns),
            *remarks_on_older_code(cell, self._names),
        ):
            self._relay.note(note)
        if options.flags.accumulate > 1 and not session.has_accumulated:
            session.has_accumulated = True
            self._relay.note(_ON_ACCUMULATING)
        sources = gather_sources(session.shell, cell, sending.found.filenames)
        sources[0].install()  # for the functions that come home from this cell
        run = Run(
            cell,
            frozenset(self._names.certain_stores),
            sending.parcel,
            sources,
            Settings.capture(),
            RandomState.capture(),
            options.flags,
            options.out,
            options.show_all,
            has_budget=options.budget is not None,
            is_skipped=options.has_no_time,
            home_bytes=options.home_bytes,
            sends_graphs=self._foresees or session.monitor.is_running,
        )
        session.monitor.begin_run(self._training)
        budget = options.budget and options.budget - (time.perf_counter() - started)
        return self._supervise(run, presses, self._observe, budget)

    def _supervise(
        self,
        run: Run,
        presses: StopPresses,
        observe: Callable[[Outcome], bool],
        budget: float | None = None,
    ) -> Outcome:
        assert self._pool.group
        timeout = self._options.timeout
        may_ask = budget is not None and not run.is_skipped
        asks = may_ask and asks_the_time(run.cell, self._session.shell.user_ns)
        supervisor = Supervisor(
            self._pool.group,
            run,
            self._relay,
            presses,
            timeout,
            observe,
            budget,
            asks_the_time=asks,
        )
        try:
            return supervisor.supervise()
        except BaseException:  # the cores may be anywhere in the cell
            self._pool.stop_cores()
            raise

    def _observe(self, outcome: Outcome) -> bool:
        self._forecast.take(outcome.graphs)
        while outcome.logged:
            logged = outcome.logged.pop(0)
            self._training.add(logged.rank, logged.points)
        self._training.note(max(outcome.activities, key=lambda activity: activity.steps))
        self._say_at_once(outcome)
        monitor = self._session.monitor
        if monitor.is_running:
            for rank, status in outcome.statuses.items():
                self._pool.readings.note(rank, status.memory)
            first = outcome.activity(0)
            monitor.note_run(self._findings(outcome), first.compiles.count)
            self._draw_temporaries()
        return monitor.is_running

    def _draw_temporaries(self) -> None:
        forecast = self._forecast
        self._session.monitor.note_temporaries(forecast.temporaries, forecast.target.name)

    def _foresee(self) -> Diagnosis | None:
        """The out-of-memory error that this rehearsal would have met on the TPU."""
        worst, options = self._forecast.worst, self._options
        if not (self._foresees and worst and worst.judged.report):
            return None
        facts = step_facts(self._session, worst.graph.activity, self._layout, self._cell, options)
        facts = dataclasses.replace(facts, cell_line=worst.graph.line)
        return diagnose(worst.judged.report, "", facts=facts)

    def _show(self, diagnosis: Diagnosis, presses: StopPresses, spent: float) -> Diagnosis:
        options = self._options
        request = Request(
            self._cell.source,
            self._forecast.target,
            flags=dataclasses.replace(options.flags, cores=self._layout.cores),
        )
        seconds = min(options.sizing_seconds, (options.budget or math.inf) - spent)
        if self._local.keys() & self._names.reads:  # a trace has only the notebook's names
            seconds = 0
        return show_sized(self._session, diagnosis, request, seconds, lambda: presses.count > 0)

    def _say_at_once(self, outcome: Outcome) -> None:
        """When the cell ends, the hour is gone."""
        first = outcome.activity(0)
        signs: dict[str, object] = {"off_device": first.updates.on_host, "gpu_code": first.gpu_code}
        signs["not_finite"] = any(activity.not_finite for activity in outcome.activities)
        signs[WOULD_NOT_FIT] = self._forecast.finding()
        if new := {kind for kind, sign in signs.items() if sign} - self._said:
            self._said |= new
            for finding in self._findings(outcome) if not outcome.finished else ():
                if finding.kind in new:
                    self._relay.note(finding.as_note)

    def _findings(self, outcome: Outcome) -> tuple[Finding, ...]:
        is_broken_off = outcome.errors or outcome.stop_reason not in (None, "budget")
        alone = self._options.flags.independent or is_broken_off
        ignored = self._options.ignore | (REPLICA_KINDS if alone else frozenset())
        memory = next((r.memory for r in outcome.finished.values() if r.memory), None)
        choice = functools.partial(device_choice, self._cell, self._session.shell)
        limits = dataclasses.replace(
            self._session.monitor.surroundings(memory), device_choice=choice
        )
        found = self._forecast.finding(), *find(outcome.activities, limits)
        return tuple(each for each in found if each and each.kind not in ignored)
