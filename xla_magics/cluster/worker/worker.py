"""Runs a cell on one core, and tidies up after it."""

import ast
import contextlib
import dataclasses
import os
import sys
import sysconfig
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from xla_magics.base.frames import is_users_file, labels
from xla_magics.cluster import messages
from xla_magics.cluster.messages import (
    Fetch,
    Finished,
    Poll,
    Pull,
    Pulled,
    Raised,
    Rescue,
    Run,
    Settle,
    Status,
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
    from xla_magics.xla import Core

_INSTALLED = (*{sysconfig.get_path(kind) for kind in ("stdlib", "purelib")}, sys.base_prefix)
_NEVER_UPGRADED = {"xla_magics", *sys.stdlib_module_names}
_setups: dict[str, int] = {}  # the rank that runs each: a process's threads share its libraries

Order = Run | Survey | Pull | Fetch | Rescue | Settle | WriteWeights


class Worker:
    def __init__(self, core: "Core", outbox: Outbox, all_received: threading.Barrier) -> None:
        self.core, self._outbox, self._all_received = core, outbox, all_received
        self._settings: Settings | None = None
        self._shipment: Shipment | None = None  # its memory lasts until the kernel's next word
        self._reported_modules: set[str] = set()
        core.note = lambda text: outbox.send(messages.Note(text))
        core.send = outbox.send
        core.announce = lambda: outbox.send(self.status(None))

    def handle(self, order: Order) -> None:
        self._shipment = None
        if isinstance(order, Run):
            self._outbox.send(self._run(order))
        elif isinstance(order, Settle):
            self.core.objects.change_exchange.settle(order.accepted, order.forgotten)
        elif isinstance(order, Survey):
            self._outbox.send(self._survey(order))
        elif order.rank == self.core.rank:
            self._outbox.send(self._answer(order))

    def status(self, poll: Poll | None) -> Status:
        core, activity = self.core, self.core.activity()
        return Status(
            core.rank,
            core.gate.phase,
            core.gate.progress,
            core.line(),
            activity,
            core.meter.peek() if poll and poll.memory else None,
            core.saving,
            core.launches.report(),
            was_stopped=core.gate.stops > 0,
            answers_poll=poll is not None,
            standing=core.cues.standing(activity.optimizer_steps),
        )

    def _run(self, run: Run) -> Finished:
        core, namespace = self.core, self.core.namespace
        try:
            self._receive(run)
        except Exception as error:
            self._say_left(refusal := self._describe(error))
            return Finished(core.rank, core.activity(), refusal, False, None)
        finally:
            self._all_received.wait()  # a function of the setup's reads another thread's names

        if run.parcel.is_for_setup:
            return self._set_up(run)
        identities = {name: id(value) for name, value in namespace.items()}
        switched = switches.read()
        held: list[BaseException] = []
        budgeted = BudgetedRun(run, namespace) if run.has_budget else None
        batches = BatchVariables(namespace, core.list_batches)
        transformers = [batches, budgeted.marking] if budgeted else [batches]
        result, raised, has_ended = self._execute(run, held, transformers)
        batch_variables = batches.close()
        core.leave_cell(has_ended)
        if raised:
            core.note_error(raised)
        self._say_left(raised)
        try:
            if not core.xla_failed:
                core.finish_step(held)
                is_shown = core.rank == 0 or run.flags.independent or run.show_all
                if is_shown and not core.launches.is_mismatched:
                    displays.show_result(result)
        except Exception as error:
            held.append(error)
            raised = raised or self._describe(error)
        del result
        displays.close_figures()

        stops = core.stops
        kept = core.objects.keep(stops.kept)
        assigned = {name for name, value in namespace.items() if identities.get(name) != id(value)}
        is_cut = core.gate.is_over_budget and core.gate.stops > 0
        if has_ended and not (raised or core.gate.stops):
            assigned |= run.stores
        elif budgeted:
            assigned |= budgeted.assigned
        changes, good_steps = None, None
        if core.xla_failed and not run.flags.independent:
            with contextlib.suppress(Exception):  # the failure itself must still be reported
                changes, good_steps = core.objects.rescue(held, core.activity().steps)
        held.clear()
        # `model = model.to(device)` leaves the name as the notebook gave it.
        own = assigned - core.objects.core_heap.bound_boxes().keys()
        report = core.end_run(raised, own, batch_variables)
        if budgeted and is_cut:
            trained = core.objects.trained if kept.models else None
            report = budgeted.cut_short(report, stops.line, stops.statement, assigned, trained)
        if not core.xla_failed:
            changes = core.objects.offer()
        results = budgeted.results() if budgeted else namespace
        out = () if raised or core.xla_failed else run.out
        return dataclasses.replace(
            report,
            changes=changes,
            good_steps=good_steps,
            switches=dict(switches.read().items() - switched.items()),
            values={name: self._pickle(name, results) for name in out},
            kept=kept,
            cut_files=tuple(filter(os.path.exists, stops.cut_files)),
            passes=core.passes.report() if out else (),
            module_files=self._new_module_files() if core.rank == 0 else {},
        )

    def _set_up(self, run: Run) -> Finished:
        core, raised = self.core, None
        if _setups.setdefault(run.cell.filename, core.rank) == core.rank:
            with core.objects.core_heap.setting_up(run.parcel):
                _, raised, _ = self._execute(run, [])
            core.stops.close()
        self._settings = None  # the notebook may have changed any of them again
        self._say_left(raised)
        return core.end_run(raised, ())

    def _apply(self, settings: Settings) -> None:
        settings.apply(self._settings)
        self._settings = settings

    def _receive(self, run: Run) -> None:
        self._apply(run.settings)
        for source in run.sources:
            source.install()
        self.core.begin_run(run)

    def _say_left(self, raised: Raised | None) -> None:
        core = self.core
        state = core.gate.progress, raised, core.xla_failed, core.activity()
        self._outbox.send(messages.CellEnded(core.rank, *state))

    def _execute(
        self, run: Run, held: list[BaseException], transformers: Sequence[ast.NodeTransformer] = ()
    ) -> tuple[Any, Raised | None, bool]:
        """The last expression's value, what was raised, and whether the cell reached its end."""
        gate, namespace, context = self.core.gate, self.core.namespace, self.core.context
        assert context
        try:
            statements, expression = run.cell.compile_with_result(*transformers)
            try:
                gate.phase = "running"
                if run.is_skipped:
                    gate.is_over_budget = True
                    gate.stop()
                with context.running():
                    exec(statements, namespace)
                    return eval(expression, namespace) if expression else None, None, True
            finally:
                gate.phase = "finishing"
        except BaseException as error:
            held.append(error)
            raised = self._describe(error)
            # Lightning turns an interrupt into an exit. After a mismatch, no value is real.
            is_stop = gate.stops and isinstance(error, KeyboardInterrupt | SystemExit)
            return None, None if is_stop or self.core.launches.is_mismatched else raised, False

    def _describe(self, error: BaseException) -> Raised:
        return tracebacks.describe(error, self.core.filename, labels, self.core.namespace)

    def _survey(self, order: Survey) -> Pulled:
        try:
            self._apply(order.settings)
            return Pulled(self.core.rank, changes=self.core.objects.offer_between_runs(order))
        except Exception as error:
            return Pulled(self.core.rank, Value(problem=str(error)))

    def _answer(self, order: Pull | Fetch | Rescue | WriteWeights) -> Pulled:
        objects = self.core.objects
        if isinstance(order, Pull):
            return Pulled(order.rank, self._pickle(order.name, self.core.namespace, order.is_stale))
        if isinstance(order, WriteWeights):
            only = objects.trained if order.only_trained else None
            problem = write_weights(self.core.namespace.get(order.name), order.path, only)
            return Pulled(order.rank, Value(problem=problem))
        with contextlib.suppress(Exception):  # then the kernel says that it is stale, or lost
            if isinstance(order, Rescue):
                return Pulled(order.rank, changes=objects.rescue([], order.steps)[0])
            assert objects.change_exchange.latest
            self._shipment = objects.change_exchange.latest.pack(order.accepted, order.may_lend)
        return Pulled(order.rank, shipment=self._shipment)

    def _pickle(self, name: str, names: dict[str, Any], is_stale: bool = False) -> Value:
        if name not in names:
            return Value(problem="it was not assigned", is_missing=True)
        try:
            return Value(self.core.objects.core_heap.dump_copy(names[name], is_stale))
        except Exception as error:
            return Value(problem=f"{type(error).__name__}: {error}")

    def _new_module_files(self) -> dict[str, tuple[str, float]]:
        """Of installed packages only the top file, which any upgrade rewrites."""
        files = {}
        if len(sys.modules) != len(self._reported_modules):
            modules = sys.modules.copy()
            for name in modules.keys() - self._reported_modules:
                path = getattr(modules[name], "__dict__", {}).get("__file__")
                if not isinstance(path, str) or not os.path.exists(path):
                    continue
                is_fixed = name.partition(".")[0] in _NEVER_UPGRADED and not is_users_file(path)
                if not (is_fixed or ("." in name and path.startswith(_INSTALLED))):
                    files[name] = path, os.path.getmtime(path)
            self._reported_modules = set(modules)
        return files
