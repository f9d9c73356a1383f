"""Runs a cell on one core, and tidies up after it."""

import dataclasses
import os
import sys
import sysconfig
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from xla_magics.children import displays, tracebacks
from xla_magics.children.budget import Assignments, cut_short
from xla_magics.children.output import Outbox
from xla_magics.protocol import messages
from xla_magics.protocol.messages import Finished, Poll, Pull, Pulled, Raised, Run, Status, Value
from xla_magics.transfer.pickling import Pickler
from xla_magics.transfer.settings import Settings

if TYPE_CHECKING:
    from xla_magics.runtime import Core

_INSTALLED = (*{sysconfig.get_path(kind) for kind in ("stdlib", "purelib")}, sys.base_prefix)


class Worker:
    def __init__(self, core: "Core", outbox: Outbox) -> None:
        self.core, self._outbox = core, outbox
        self._settings: Settings | None = None
        self._labels: dict[str, str] = {}
        self._filename = ""
        self._reported_modules: set[str] = set()
        core.note = lambda text: outbox.send(messages.Note(text))
        core.announce = lambda: outbox.send(self.status(None))

    def handle(self, message: Run | Pull) -> None:
        self._outbox.send(self._run(message) if isinstance(message, Run) else self._pull(message))

    def status(self, poll: Poll | None) -> Status:
        core = self.core
        return Status(
            core.rank,
            core.gate.phase,
            core.gate.progress,
            core.line(),
            core.activity(),
            core.meter.peek() if poll and poll.memory else None,
            core.saving,
            core.launches.report(),
            answers_poll=poll is not None,
        )

    def _run(self, run: Run) -> Finished:
        core, namespace = self.core, self.core.side.namespace
        try:
            self._receive(run)
        except Exception as error:
            self._say_left(refusal := self._describe(error))
            return Finished(core.rank, core.activity(), refusal, False, None)

        identities = {name: id(value) for name, value in namespace.items()}
        held: list[BaseException] = []
        scope = Assignments(namespace)
        result, raised, has_ended = self._execute(run, scope if run.has_budget else namespace, held)
        if raised:
            core.note_error(raised)
        self._say_left(raised)
        try:
            if not core.xla_failed:
                core.finish_step(held)
                is_shown = core.rank == 0 or run.independent or run.show_all
                if is_shown and not core.launches.is_mismatched:
                    displays.show_result(result)
        except Exception as error:
            raised = raised or self._describe(error)
        del result
        displays.close_figures()

        assigned = {name for name, value in namespace.items() if identities.get(name) != id(value)}
        is_cut = core.gate.is_over_budget and core.gate.was_stopped
        assigned |= run.stores if has_ended and not (raised or is_cut) else scope.names
        report = core.end_run(raised, assigned)
        if is_cut:
            report = cut_short(report, run.cell, core.gate.stopped_in, namespace)
        return dataclasses.replace(
            report,
            values={} if raised or core.xla_failed else {n: self._pickle(n) for n in run.out},
            module_files=self._new_module_files() if core.rank == 0 else {},
        )

    def _receive(self, run: Run) -> None:
        run.settings.apply(self._settings)
        self._settings, self._filename = run.settings, run.cell.filename
        for source in run.sources:
            source.install()
            self._labels[source.filename] = source.label
        self.core.begin_run(run)

    def _say_left(self, raised: Raised | None) -> None:
        core = self.core
        state = core.gate.progress, raised, core.xla_failed, core.activity()
        self._outbox.send(messages.Left(core.rank, *state))

    def _execute(
        self, run: Run, scope: Mapping[str, Any], held: list[BaseException]
    ) -> tuple[Any, Raised | None, bool]:
        """The last expression's value, what was raised, and whether the cell reached its end."""
        gate, namespace = self.core.gate, self.core.side.namespace
        try:
            statements, expression = run.cell.compile_with_result()
            try:
                gate.phase = "running"
                exec(statements, namespace, scope)
                return eval(expression, namespace, scope) if expression else None, None, True
            finally:
                gate.phase = "finishing"
        except BaseException as error:
            held.append(error)
            raised = self._describe(error)
            # Lightning turns an interrupt into an exit. After a mismatch, no value is real.
            is_stop = gate.was_stopped and isinstance(error, KeyboardInterrupt | SystemExit)
            return None, None if is_stop or self.core.launches.is_mismatched else raised, False

    def _describe(self, error: BaseException) -> Raised:
        return tracebacks.describe(error, self._filename, self._labels, self.core.side.namespace)

    def _pull(self, pull: Pull) -> Pulled:
        core = self.core
        tokens = core.weights.tokens_for(core.side.namespace.get(pull.name), pull.token_prefix)
        return Pulled(
            core.rank, self._pickle(pull.name, tokens) if core.rank == pull.rank else Value()
        )

    def _pickle(self, name: str, *beside: Any) -> Value:
        side = self.core.side
        if name not in side.namespace:
            return Value(problem="it was not assigned", is_missing=True)
        pickler = Pickler({cls: key for key, cls in side.classes.items()})
        try:
            for value in (side.namespace[name], *beside):
                pickler.dump(value)
        except Exception as error:
            return Value(problem=f"{type(error).__name__}: {error}")
        return Value(pickler.file.getvalue())

    def _new_module_files(self) -> dict[str, tuple[str, float]]:
        """Of installed packages only the top file, which any upgrade rewrites."""
        files = {}
        if len(sys.modules) != len(self._reported_modules):
            modules = sys.modules.copy()
            for name in modules.keys() - self._reported_modules:
                path = getattr(modules[name], "__dict__", {}).get("__file__")
                if not isinstance(path, str) or not os.path.exists(path):
                    continue
                if not name.startswith("xla_magics") and not (
                    "." in name and path.startswith(_INSTALLED)
                ):
                    files[name] = path, os.path.getmtime(path)
            self._reported_modules = set(modules)
        return files
