"""Runs a cell on one core, and tidies up after it."""

import ast
import dataclasses
import os
import sys
import sysconfig
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from xla_magics.base import import_patches
from xla_magics.base.debug_log import Suppressed
from xla_magics.base.frames import is_users_file, labels
from xla_magics.cluster import messages
from xla_magics.cluster.messages import (
    Fetch,
    Finished,
    Pull,
    Pulled,
    Raised,
    Rescue,
    Run,
    Settle,
    Survey,
    Value,
    WriteWeights,
)
from xla_magics.cluster.worker import displays, tracebacks
from xla_magics.cluster.worker.budgeted_run import BudgetedRun
from xla_magics.cluster.worker.output import Outbox
from xla_magics.sharing.changes.shipment import Shipment
from xla_magics.sharing.values import switches
from xla_magics.sharing.values.settings import Settings
from xla_magics.source.batch_variables import BatchVariables
from xla_magics.training.budget.weight_files import write_weights

if TYPE_CHECKING:
    from xla_magics.cluster.worker.core import Core
    from xla_magics.cluster.worker.core_run import CoreRun

_INSTALLED = (*{sysconfig.get_path(kind) for kind in ("stdlib", "purelib")}, sys.base_prefix)
_NEVER_UPGRADED = {"xla_magics", *sys.stdlib_module_names}
# By filename, the rank that runs each `%%tpu_setup` cell: a process's threads share its libraries.
_setups: dict[str, int] = {}

Order = Run | Survey | Pull | Fetch | Rescue | Settle | WriteWeights


@dataclasses.dataclass
class _Ending:
    """How a cell's code ended."""

    has_ended: bool  # it got past its last line
    result: object = None  # the value of its last expression
    raised: Raised | None = None  # what the user is shown, so not a stop
    # The exceptions themselves, a stop too. Their frames keep the cell's tensors alive.
    errors: list[BaseException] = dataclasses.field(default_factory=list)


class Worker:
    """Carries out the kernel's orders for one core, on that core's thread."""

    def __init__(self, core: "Core", outbox: Outbox, all_received: threading.Barrier) -> None:
        self.core = core
        self._objects = core.objects
        self._outbox = outbox
        self._all_received = all_received
        self._settings: Settings | None = None
        self._shipment: Shipment | None = None  # its memory lasts until the kernel's next word
        self._reported_modules: set[str] = set()

    def handle(self, order: Order) -> None:
        self._shipment = None
        if isinstance(order, Run):
            self._outbox.send(self._run(order))
        elif isinstance(order, Settle):
            self._objects.settle(order)
        elif isinstance(order, Survey):
            self._outbox.send(self._survey(order))
        elif order.rank == self.core.rank:
            self._outbox.send(self._answer(order))

    def _run(self, run: Run) -> Finished:
        try:
            core_run = self._receive(run)
        except Exception as error:
            refusal = self._describe(error)
            self._say_cell_ended(refusal)
            core = self.core
            return Finished(core.rank, core.activity(), refusal, xla_failed=False, inventory=None)
        finally:
            self._all_received.wait()  # a function of the setup's reads another thread's names
        if run.parcel.is_for_setup:
            return self._run_setup(run, core_run)
        return self._run_cell(run, core_run)

    def _receive(self, run: Run) -> "CoreRun":
        self._apply(run.settings)
        for source in run.sources:
            source.install()
        return self.core.begin_run(run)

    def _apply(self, settings: Settings) -> None:
        settings.apply(self._settings)
        self._settings = settings

    def _run_setup(self, run: Run, core_run: "CoreRun") -> Finished:
        """Run a `%%tpu_setup` cell, once in each process."""
        core, raised = self.core, None
        if _setups.setdefault(run.cell.filename, core.rank) == core.rank:
            with self._objects.setting_up(run.parcel):
                raised = self._execute(run, core_run).raised
            core.stops.close()
        self._settings = None  # the notebook may have changed any of them again
        self._say_cell_ended(raised)
        return core.end_run(raised, ())

    def _run_cell(self, run: Run, core_run: "CoreRun") -> Finished:
        """Run a `%%tpu_step` cell and its last step, and return the report on them."""
        core, namespace = self.core, self.core.namespace
        ids_before = {name: id(value) for name, value in namespace.items()}
        switches_before = switches.read()
        budgeted = BudgetedRun(run, namespace) if run.has_budget else None
        batches = BatchVariables(namespace, core.list_batches)
        transformers = [batches, budgeted.marking] if budgeted else [batches]

        ending = self._execute(run, core_run, transformers)
        batch_variables = batches.close()
        core_run.leave_cell(ending.has_ended)
        if ending.raised:
            core.note_error(ending.raised)
        self._say_cell_ended(ending.raised)
        self._finish_and_show(run, core_run, ending)

        gate, stops = core.gate, core.stops
        kept = self._objects.keep(stops.kept)
        assigned = {name for name, value in namespace.items() if ids_before.get(name) != id(value)}
        is_cut_by_budget = gate.is_over_budget and gate.stops > 0
        if ending.has_ended and not (ending.raised or gate.stops):
            assigned |= run.stores
        elif budgeted:
            assigned |= budgeted.assigned

        changes, good_steps = None, None
        if core.xla_failed and not run.flags.independent:
            # The failure itself must still be reported.
            with Suppressed(Exception, doing="rescuing the training state after an XLA failure"):
                changes, good_steps = self._objects.rescue(ending.errors, core.activity().steps)
        ending.errors.clear()

        # `model = model.to(device)` leaves the name as the notebook gave it.
        own_names = assigned - self._objects.notebook_names()
        report = core.end_run(ending.raised, own_names, batch_variables)
        if budgeted and is_cut_by_budget:
            trained = self._objects.trained if kept.models else None
            report = budgeted.cut_short(report, stops.line, stops.statement, assigned, trained)
        if not core.xla_failed:
            changes = self._objects.offer()
        results = budgeted.results() if budgeted else namespace
        out = () if ending.raised or core.xla_failed else run.out
        return dataclasses.replace(
            report,
            changes=changes,
            good_steps=good_steps,
            switches=dict(switches.read().items() - switches_before.items()),
            values={name: self._pickle(name, results) for name in out},
            kept=kept,
            cut_files=tuple(filter(os.path.exists, stops.cut_files)),
            passes=core.passes.report() if out else (),
            module_files=self._new_module_files() if core.rank == 0 else {},
        )

    def _execute(
        self, run: Run, core_run: "CoreRun", transformers: Sequence[ast.NodeTransformer] = ()
    ) -> _Ending:
        """Run the cell's code, and return how it ended."""
        gate, namespace = self.core.gate, self.core.namespace
        try:
            statements, expression = run.cell.compile_with_result(*transformers)
            try:
                gate.phase = "running"
                if run.is_skipped:
                    gate.is_over_budget = True
                    gate.stop()
                with core_run.context.running(), import_patches.warning_through(self.core.note):
                    exec(statements, namespace)
                    result = eval(expression, namespace) if expression else None
                    return _Ending(has_ended=True, result=result)
            finally:
                gate.phase = "finishing"
        except BaseException as error:
            raised = self._describe(error)
            # Lightning turns an interrupt into an exit. After a mismatch, no value is real.
            is_stop = gate.stops and isinstance(error, KeyboardInterrupt | SystemExit)
            is_reported = not (is_stop or self.core.is_mismatched)
            return _Ending(has_ended=False, raised=raised if is_reported else None, errors=[error])

    def _finish_and_show(self, run: Run, core_run: "CoreRun", ending: _Ending) -> None:
        """Run the last step, and show the cell's result. An error here is added to `ending`."""
        core = self.core
        try:
            if not core.xla_failed:
                core_run.finish_step(ending.errors)
                is_shown = core.rank == 0 or run.flags.independent or run.show_all
                if is_shown and not core.is_mismatched:
                    displays.show_result(ending.result)
        except Exception as error:
            ending.errors.append(error)
            ending.raised = ending.raised or self._describe(error)
        ending.result = None
        displays.close_figures()

    def _say_cell_ended(self, raised: Raised | None) -> None:
        core = self.core
        self._outbox.send(
            messages.CellEnded(core.rank, core.progress, raised, core.xla_failed, core.activity())
        )

    def _describe(self, error: BaseException) -> Raised:
        return tracebacks.describe(error, self.core.filename, labels, self.core.namespace)

    def _survey(self, order: Survey) -> Pulled:
        """Answer the kernel's question about what has changed, between two runs."""
        try:
            self._apply(order.settings)
            return Pulled(self.core.rank, changes=self._objects.offer_between_runs(order))
        except Exception as error:
            return Pulled(self.core.rank, Value(problem=str(error)))

    def _answer(self, order: Pull | Fetch | Rescue | WriteWeights) -> Pulled:
        """Carry out an order that is for this core alone."""
        objects = self._objects
        if isinstance(order, Pull):
            return Pulled(order.rank, self._pickle(order.name, self.core.namespace, order.is_stale))
        if isinstance(order, WriteWeights):
            only = objects.trained if order.only_trained else None
            problem = write_weights(self.core.namespace.get(order.name), order.path, only)
            return Pulled(order.rank, Value(problem=problem))
        # After an error, the kernel says that the object is stale, or lost.
        with Suppressed(Exception, doing="packing a core's changes for the notebook"):
            if isinstance(order, Rescue):
                return Pulled(order.rank, changes=objects.rescue([], order.steps)[0])
            self._shipment = objects.pack(order)
        return Pulled(order.rank, shipment=self._shipment)

    def _pickle(self, name: str, names: dict[str, Any], is_stale: bool = False) -> Value:
        """Return one of these names' values as a pickle, or why there is none."""
        if name not in names:
            return Value(problem="it was not assigned", is_missing=True)
        try:
            return Value(self._objects.dump_copy(names[name], is_stale))
        except Exception as error:
            return Value(problem=f"{type(error).__name__}: {error}")

    def _new_module_files(self) -> dict[str, tuple[str, float]]:
        """Return the file and its time for each module that was imported since the last call.

        The kernel restarts the cores when one changes. Of an installed package only the top file is
        given, which any upgrade rewrites.
        """
        files = {}
        if len(sys.modules) != len(self._reported_modules):
            modules = sys.modules.copy()
            for name in modules.keys() - self._reported_modules:
                path = getattr(modules[name], "__dict__", {}).get("__file__")
                if not isinstance(path, str) or not os.path.exists(path):
                    continue
                is_fixed = name.partition(".")[0] in _NEVER_UPGRADED and not is_users_file(path)
                is_inside_a_package = "." in name and path.startswith(_INSTALLED)
                if not (is_fixed or is_inside_a_package):
                    files[name] = path, os.path.getmtime(path)
            self._reported_modules = set(modules)
        return files
