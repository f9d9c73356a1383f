"""`%%tpu_step --cores 0`: the cell runs in the kernel, on its GPU or its CPU."""

import ast
import contextlib
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from IPython.display import display

from xla_magics import xla
from xla_magics.base import patching
from xla_magics.base.figures import join_names
from xla_magics.errors import XlaMagicsError
from xla_magics.notebook.session import Options, Session
from xla_magics.notebook.step.checks import asks_the_time
from xla_magics.notebook.step.closing import closing_lines
from xla_magics.notebook.step.kernel_supervisor import KernelSupervisor
from xla_magics.notebook.step.model_files import SavedModel, save_models
from xla_magics.notebook.step.result import RunResult, RunStatus, StepError
from xla_magics.notebook.step.skipping import describe_ending, unset_in_the_kernel, withhold
from xla_magics.notebook.step.view import render_findings
from xla_magics.sharing.values.placeholders import Placeholder
from xla_magics.source import scripts
from xla_magics.source.cell import Cell, gather_sources
from xla_magics.training.budget.skipped_code import Skipped
from xla_magics.training.budget.stopped_state import (
    Kept,
    TrainedWeights,
    keep,
    training_locals,
    untrained_models,
)
from xla_magics.training.budget.weight_files import write_weights
from xla_magics.training.context import LoopContext
from xla_magics.training.events import Activity, Stopped
from xla_magics.training.gathering.sampler_pass import SamplerPass
from xla_magics.watch.finding import Finding, KernelFacts
from xla_magics.watch.mistakes import not_finite
from xla_magics.watch.training import Training


class InKernel(LoopContext, ast.NodeTransformer):
    def __init__(
        self, session: Session, source: str, options: Options, local: dict[str, Any]
    ) -> None:
        """`local` has the variables of the function that runs the cell."""
        super().__init__(Activity())
        self._local = local
        self._session, self._options, self._names = session, options, session.shell.user_ns
        self._cell = Cell.parse(source)[0]
        self._training = Training()
        self._weights: dict[int, Any] = {}  # one that each optimizer trains
        self._trained = TrainedWeights()
        asks = asks_the_time(self._cell, self._names)
        self._alarm = KernelSupervisor(self, options.budget, options.timeout, asks, self._observe)

    def run(self) -> None:
        __tracebackhide__ = True
        monitor, started, error = self._session.monitor, time.perf_counter(), None
        if self._options.watch:
            self._session.shell.run_line_magic("hbm_watch", "")
        self._session.shared_state.unset.uncover(self._cell.source)
        with self._given(), patching.for_a_while(), self.counting_steps(self._on_update):
            self._passes = xla.record_passes()
            before = dict(self._names)
            monitor.begin_run(self._training)
            try:
                with self.running(), self._alarm.armed():
                    self._execute()
            except BaseException as caught:
                error = caught
            self.logged_values.read_all()
            self._observe()
            monitor.end_run()
            made = {n for n, value in self._names.items() if before.get(n, before) is not value}
        reason = self._alarm.reason
        if not isinstance(error, Stopped) and (error or reason == "budget"):
            reason = None  # it failed by itself, or got to its end
        self._report(error, reason, made, time.perf_counter() - started)
        if reason == "button":
            raise StepError("Stopped.", interrupted=True)
        if reason == "timeout":
            raise StepError(f"Timed out after {self._options.timeout:g} s.")
        if error and not reason:
            raise error
        self._bring_out()
        assert self._session.last_run
        print(closing_lines(self._session.last_run))

    def stop(self) -> None:
        self._alarm.stop()

    def passes(self, sampler: Any) -> tuple[SamplerPass, ...]:
        return self._passes.report(sampler)

    def visit(self, node: ast.AST) -> Any:
        """The notebook's own assignments and stale reads are found as in any other cell."""
        outer = self._session.running  # the code that goes on after this step
        try:
            return self._session.shell.transform_ast(node)
        finally:
            self._session.running = outer

    def _execute(self) -> None:
        __tracebackhide__ = True
        gather_sources(self._session.shell, self._cell, ())[0].install()
        statements, expression = self._cell.compile_with_result(self)
        exec(statements, self._names)
        if expression and (value := eval(expression, self._names)) is not None:
            display(value)

    @contextlib.contextmanager
    def _given(self) -> Iterator[None]:
        """As on the cores, the cell sees a value and not the list that `--out` made of it."""
        names, lists = self._names, self._session.lists_by_rank
        given = {name: own[0] for name, own in lists.items() if names.get(name) is own and own}
        given |= self._local
        given |= {"device": self.device(), "rank": 0, "world_size": 1, scripts.RUNNER: scripts.run}
        hidden = {name: names[name] for name in given.keys() & names.keys()}
        names.update(given)
        try:
            yield
        finally:
            for name in (name for name in given if names.get(name, given) is given[name]):
                if name in hidden:
                    names[name] = hidden[name]
                elif name in self._local:
                    del names[name]

    def _on_update(self, optimizer: Any) -> None:
        self._passes.updates += 1
        self._trained.note_update(optimizer)
        weights = (each for group in optimizer.param_groups for each in reversed(group["params"]))
        if (weight := next((each for each in weights if each.grad is not None), None)) is not None:
            self._weights[id(optimizer)] = weight

    def _observe(self) -> None:
        self._training.add(0, self.logged_values.take())
        self._training.note(self.activity)
        for finding in self._findings() if "not_finite" not in self.warnings else ():
            self.warnings.add(finding.kind)
            self.note(finding.as_note)

    def _findings(self) -> tuple[Finding, ...]:
        finding = not_finite([self.activity], KernelFacts())
        return (finding,) if finding and finding.kind not in self._options.ignore else ()

    def _report(
        self, error: BaseException | None, reason: str | None, made: set[str], seconds: float
    ) -> None:
        session, steps, weights = self._session, self.activity.steps, self._weights.values()
        self.activity.model.not_finite = sum(not w.isfinite().all() for w in weights), len(weights)
        if findings := self._findings():
            display(render_findings(findings))
        session.monitor.note_run(findings, 0)
        line, unset, saved = None, list[str](), list[SavedModel]()
        kept = self._keep(error) if error and reason else Kept()
        if error and reason == "budget":
            stack = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno or 0 for frame in stack if frame.filename == self._cell.filename]
            line = lines[-1] if lines else None
            saved = [*save_models({0: kept}, self._write_weights, independent=False)]
            unset = self._skip_from([*lines, 0][0], made, saved)
        if kept.names:
            names = join_names(kept.names)
            print(f"The training state of the functions that were stopped is kept as {names}.")
        for model in saved:
            print(model)
        status: RunStatus = "failed" if error else "ok"
        status = "budget" if reason == "budget" else "stopped" if reason else status
        pace = seconds / steps if steps else None
        session.last_run = RunResult(
            *(status, 0, None, seconds, steps, pace, 0, None, None, findings),
            budget_line=line,
            unset=tuple(unset),
            step_number=self.activity.step_number if self.activity.resumed_steps else None,
            metrics=self._training.metrics(),
        )

    def _keep(self, stop: BaseException) -> Kept:
        """Names what only the stopped functions had."""
        stack = (frame for frame, _ in traceback.walk_tb(stop.__traceback__))
        new, kept = keep(training_locals(stack), self._names, self._trained)
        for name, value in new.items():
            self._session.shared_state.notice_assignment(name)
            self._names[name] = value
        return kept

    def _write_weights(self, rank: int, name: str, path: Path, only_trained: bool) -> str | None:
        return write_weights(self._names[name], path, self._trained if only_trained else None)

    def _skip_from(self, line: int, made: set[str], saved: list[SavedModel]) -> list[str]:
        """Unsets what the cell would have assigned from this line on, and says so."""
        session, cell = self._session, self._cell
        skipped = Skipped(cell, line, self._names)
        results = {n for n in skipped.results - made if not self._trained.is_in(self._names.get(n))}
        unset = unset_in_the_kernel(session, cell, results, self._options.out)
        if saved:
            unset = sorted({*unset, *untrained_models(skipped.awaited, self._names, self._trained)})
        withhold(session, cell, unset, saved)
        print(describe_ending(session, skipped, unset, self.activity.step_number))
        return unset

    def _bring_out(self) -> None:
        session = self._session
        assert session.last_run
        names, lists = self._names, session.lists_by_rank
        for name in self._options.out:
            if name in names and type(names[name]) is not Placeholder:
                is_listed = name in lists and names[name] is lists[name]
                names[name] = lists[name] = names[name] if is_listed else [names[name]]
                session.passes.pop(name, None)  # the latest comes last
                session.passes[name] = [self._passes.report()]
            elif session.last_run.status != "budget":
                raise XlaMagicsError(f"--out {name}: the cell did not assign `{name}`.")
