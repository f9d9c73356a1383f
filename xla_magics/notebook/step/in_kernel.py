"""`%%tpu_step --cores 0`: the cell runs in the kernel, on its GPU or its CPU."""

import ast
import contextlib
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from IPython.display import display

from xla_magics import xla
from xla_magics.base import patching
from xla_magics.base.figures import join_names
from xla_magics.cluster.kernel.deadline import Deadline, StopReason
from xla_magics.errors import XlaMagicsError
from xla_magics.notebook.session import Options, Session
from xla_magics.notebook.step import summary
from xla_magics.notebook.step.checks import asks_the_time
from xla_magics.notebook.step.closing import closing_lines
from xla_magics.notebook.step.kernel_supervisor import KernelSupervisor
from xla_magics.notebook.step.model_files import SavedModel, save_models
from xla_magics.notebook.step.result import RunResult, StepError
from xla_magics.notebook.step.skipping import describe_ending, unset_in_the_kernel, withhold
from xla_magics.notebook.step.view import render_findings
from xla_magics.sharing.values.placeholders import Placeholder
from xla_magics.source import scripts
from xla_magics.source.cell import Cell, gather_sources
from xla_magics.training.budget.skipped_code import SkippedCode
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
from xla_magics.watch.training import TrainingRecord

if TYPE_CHECKING:
    import torch


class InKernel(LoopContext, ast.NodeTransformer):
    """One cell that runs in the kernel, and the context that `log` and `Checkpoint` see there.

    For as long as the cell runs, torch's samplers are patched so that `gather` knows their order.
    The patches go when the cell ends.
    """

    def __init__(
        self, session: Session, source: str, options: Options, local: dict[str, Any]
    ) -> None:
        """`local` has the variables of the function that runs the cell."""
        super().__init__(Activity())
        self._session = session
        self._options = options
        self._local = local
        self._namespace = session.shell.user_ns
        self._cell = Cell.parse(source)[0]
        self._training = TrainingRecord()
        self._weights: dict[int, torch.Tensor] = {}  # by optimizer, one weight that it trains
        self._trained = TrainedWeights()
        asks = asks_the_time(self._cell, self._namespace)
        deadline = Deadline(options.timeout, options.budget)
        self._supervisor = KernelSupervisor(self, deadline, asks, self._observe)

    def run(self) -> None:
        """Runs the cell and reports on it. An error of the cell's own is raised as it is."""
        __tracebackhide__ = True
        started = time.perf_counter()
        if self._options.watch:
            self._session.shell.run_line_magic("hbm_watch", "")
        self._session.shared_state.unset.uncover(self._cell.source)
        error, assigned = self._run_supervised()
        reason = self._supervisor.reason
        if not isinstance(error, Stopped) and (error or reason == "budget"):
            reason = None  # it failed by itself, or got to its end
        result = self._report(error, reason, assigned, time.perf_counter() - started)
        if reason == "button":
            raise StepError("Stopped.", interrupted=True)
        if reason == "timeout":
            raise StepError(f"Timed out after {self._options.timeout:g} s.")
        if error and not reason:
            raise error
        self._make_out_lists(may_be_missing=result.status == "budget")
        print(closing_lines(result))

    def stop(self) -> None:
        self._supervisor.stop()

    def passes(self, sampler: object) -> tuple[SamplerPass, ...]:
        return self._passes.report(sampler)

    def visit(self, node: ast.AST) -> Any:
        """Applies IPython's transformers, to find assignments and stale reads as in any cell."""
        outer = self._session.running  # the code that goes on after this step
        try:
            return self._session.shell.transform_ast(node)
        finally:
            self._session.running = outer

    def _run_supervised(self) -> tuple[BaseException | None, set[str]]:
        """Runs the cell. Returns what it raised, if anything, and the names that it assigned."""
        __tracebackhide__ = True
        monitor, namespace = self._session.monitor, self._namespace
        error = None
        with self._given(), patching.for_a_while(), self.counting_steps(self._on_update):
            self._passes = xla.record_passes()
            before = dict(namespace)
            monitor.begin_run(self._training)
            try:
                with self.running(), self._supervisor.armed():
                    self._execute()
            except BaseException as caught:
                error = caught
            self.logged_values.read_all()
            self._observe()
            monitor.end_run()
            assigned = {
                name
                for name, value in namespace.items()
                if name not in before or before[name] is not value
            }
        return error, assigned

    def _execute(self) -> None:
        __tracebackhide__ = True
        gather_sources(self._session.shell, self._cell, ())[0].install()
        statements, expression = self._cell.compile_with_result(self)
        exec(statements, self._namespace)
        if expression and (value := eval(expression, self._namespace)) is not None:
            display(value)

    @contextlib.contextmanager
    def _given(self) -> Iterator[None]:
        """Lends the namespace what a cell has on the cores, such as `device` and `rank`.

        As on the cores, the cell also sees a value and not the list that `--out` made of it.
        """
        namespace = self._namespace
        given = {
            name: by_rank[0]
            for name, by_rank in self._session.lists_by_rank.items()
            if namespace.get(name) is by_rank and by_rank
        }
        given |= self._local
        given |= {"device": self.device(), "rank": 0, "world_size": 1, scripts.RUNNER: scripts.run}
        hidden = {name: namespace[name] for name in given.keys() & namespace.keys()}
        namespace.update(given)
        try:
            yield
        finally:
            for name, value in given.items():
                if name not in namespace or namespace[name] is not value:
                    continue  # the cell has deleted or assigned it
                if name in hidden:
                    namespace[name] = hidden[name]
                elif name in self._local:
                    del namespace[name]

    def _on_update(self, optimizer: "torch.optim.Optimizer") -> None:
        """Counts an update, and notes one weight that it changed, to check for NaN at the end."""
        self._passes.updates += 1
        self._trained.note_update(optimizer)
        for group in optimizer.param_groups:
            for weight in reversed(group["params"]):
                if weight.grad is not None:
                    self._weights[id(optimizer)] = weight
                    return

    def _observe(self) -> None:
        """Passes the logged values on to the watch, and warns once if one is not finite."""
        self._training.add(0, self.logged_values.take())
        self._training.note(self.activity)
        if "not_finite" in self.warnings:
            return
        for finding in self._findings():
            self.warnings.add(finding.kind)
            self.note(finding.as_note)

    def _findings(self) -> tuple[Finding, ...]:
        finding = not_finite([self.activity], KernelFacts())
        return (finding,) if finding and finding.kind not in self._options.ignore else ()

    def _report(
        self,
        error: BaseException | None,
        reason: StopReason | None,
        assigned: set[str],
        seconds: float,
    ) -> RunResult:
        """Shows the findings and what a stop has left. Sets `last_run`, and returns it."""
        weights = self._weights.values()
        broken = sum(not weight.isfinite().all() for weight in weights)
        self.activity.model.not_finite = broken, len(weights)
        findings = self._findings()
        if findings:
            display(render_findings(findings))
        self._session.monitor.note_run(findings, 0)

        kept = self._keep(error) if error and reason else Kept()
        budget_line = None
        unset: list[str] = []
        saved: list[SavedModel] = []
        if error and reason == "budget":
            stack = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno or 0 for frame in stack if frame.filename == self._cell.filename]
            budget_line = lines[-1] if lines else None
            outermost_line = lines[0] if lines else 0
            saved = list(save_models({0: kept}, self._write_weights, independent=False))
            unset = self._skip_from(outermost_line, assigned, saved)
        if kept.names:
            names = join_names(kept.names)
            print(f"The training state of the functions that were stopped is kept as {names}.")
        for model in saved:
            print(model)

        result = self._session.last_run = summary.of_run_in_kernel(
            self.activity,
            stop_reason=reason,
            has_failed=bool(error) and not reason,
            seconds=seconds,
            findings=findings,
            training=self._training,
            budget_line=budget_line,
            unset=unset,
        )
        return result

    def _keep(self, stop: BaseException) -> Kept:
        """Gives names in the notebook to the training state that only stopped functions had."""
        stack = (frame for frame, _ in traceback.walk_tb(stop.__traceback__))
        new, kept = keep(training_locals(stack), self._namespace, self._trained)
        for name, value in new.items():
            self._session.shared_state.notice_assignment(name)
            self._namespace[name] = value
        return kept

    def _write_weights(self, rank: int, name: str, path: Path, only_trained: bool) -> str | None:
        return write_weights(self._namespace[name], path, self._trained if only_trained else None)

    def _skip_from(self, line: int, assigned: set[str], saved: list[SavedModel]) -> list[str]:
        """Unsets what the cell would have assigned from this line on, and says so."""
        session, cell = self._session, self._cell
        skipped = SkippedCode(cell, line, self._namespace)
        results = {
            name
            for name in skipped.results - assigned
            if not self._trained.is_in(self._namespace.get(name))
        }
        unset = unset_in_the_kernel(session, cell, results, self._options.out)
        if saved:
            unset = sorted(
                {*unset, *untrained_models(skipped.awaited, self._namespace, self._trained)}
            )
        withhold(session, cell, unset, saved)
        print(describe_ending(session, skipped, unset, self.activity.step_number))
        return unset

    def _make_out_lists(self, may_be_missing: bool) -> None:
        """Makes each `--out` value a list of one, as if it had come from a single core."""
        session, namespace = self._session, self._namespace
        lists = session.lists_by_rank
        for name in self._options.out:
            if name in namespace and type(namespace[name]) is not Placeholder:
                if name not in lists or namespace[name] is not lists[name]:
                    namespace[name] = lists[name] = [namespace[name]]
                session.passes.pop(name, None)  # so that the latest comes last
                session.passes[name] = [self._passes.report()]
            elif not may_be_missing:
                raise XlaMagicsError(f"--out {name}: the cell did not assign `{name}`.")
