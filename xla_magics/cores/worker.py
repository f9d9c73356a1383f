"""Runs a cell on one core, and tidies up after it."""

import gc
import os
import re
import sys
import sysconfig
from typing import Any

import torch_xla
import torch_xla.core.xla_model as xm

from xla_magics.cores import displays, tracebacks
from xla_magics.cores.capture import Outbox
from xla_magics.cores.messages import (
    Finished,
    Left,
    Note,
    Peak,
    Poll,
    Pull,
    Pulled,
    Raised,
    Run,
    Status,
    Value,
)
from xla_magics.diagnose import explain
from xla_magics.diagnose.facts import Framework
from xla_magics.events import Activity
from xla_magics.runtime import loaders, memory, start
from xla_magics.runtime.core import Core
from xla_magics.runtime.frames import cell_line
from xla_magics.runtime.gate import Gate
from xla_magics.runtime.probes import Probe
from xla_magics.transfer.pickling import Pickler
from xla_magics.transfer.settings import Settings

_INSTALLED = (*{sysconfig.get_path(kind) for kind in ("stdlib", "purelib")}, sys.base_prefix)
_EXECUTION_ERROR = re.compile(r"Bad StatusOr access: (?!UNIMPLEMENTED|INVALID_ARGUMENT)")
_FRAMEWORK_CLASSES: dict[tuple[str, str], Framework] = {
    ("lightning", "Trainer"): "lightning",
    ("pytorch_lightning", "Trainer"): "lightning",
    ("transformers", "Trainer"): "transformers",
    ("accelerate", "Accelerator"): "accelerate",
}


class Worker:
    def __init__(self, core: Core, outbox: Outbox) -> None:
        self.core, self._outbox = core, outbox
        self._settings: Settings | None = None
        self._labels: dict[str, str] = {}
        self._filename = ""
        self._reported_modules: set[str] = set()
        core.note = lambda text: outbox.send(Note(text))
        core.announce = lambda: outbox.send(self.status(None))

    def expect_run(self) -> None:
        """On the listening thread, so that a stop that follows at once finds the new gate."""
        self.core.gate = Gate()

    def handle(self, message: Run | Pull) -> None:
        self._outbox.send(self._run(message) if isinstance(message, Run) else self._pull(message))

    def status(self, poll: Poll | None) -> Status:
        core, probe = self.core, self.core.probe
        return Status(
            core.rank,
            core.gate.phase,
            core.gate.progress,
            cell_line(self._filename, sys._current_frames()[core.thread]),
            probe.snapshot() if probe else Activity(),
            core.meter.peek(is_busy=probe is not None) if poll and poll.memory else None,
            core.saving,
            answers_poll=poll is not None,
        )

    def _run(self, run: Run) -> Finished:
        core, namespace = self.core, self.core.side.namespace
        try:
            self._receive(run)
        except Exception as error:
            refusal = self._describe(error)
            self._outbox.send(Left(core.rank, core.gate.progress, refusal, None, False, Activity()))
            return Finished(core.rank, Activity(), refusal, False, None)

        identities = {name: id(value) for name, value in namespace.items()}
        peak_before = core.meter.begin_run()
        probe = core.probe = Probe(self._filename, core.meter)
        result, raised, stopped_at = self._execute(run)
        probe.activity.framework = _framework_in(namespace) if raised else None
        is_alone = core.layout.ranks == core.layout.processes  # else tensors may be in use
        core.xla_failed |= raised is not None and (
            _is_xla_failure(raised) or (is_alone and memory.any_destroyed())
        )
        left = Left(
            core.rank, core.gate.progress, raised, stopped_at, core.xla_failed, probe.snapshot()
        )
        self._outbox.send(left)
        try:
            if not core.xla_failed:
                self._finish_step(probe, raised is not None or stopped_at is not None)
                if core.rank == 0 or run.independent or run.show_all:
                    _show(result)
        except Exception as error:
            raised = raised or self._describe(error)
        finally:
            del result
            probe.close()
            core.probe, core.gate.phase = None, "idle"
            _close_figures()
        if core.xla_failed:
            return Finished(core.rank, probe.snapshot(), raised, True, None)

        assigned = {name for name, value in namespace.items() if identities.get(name) != id(value)}
        if raised is None and stopped_at is None:
            assigned |= run.stores
        inventory, changed_again = core.weights.inventory(assigned)
        core.note_continuation(changed_again)
        reading = core.meter.read()
        # The runtime's peak cannot be reset, so it is this cell's only if it rose.
        peak = reading.peak if reading and reading.peak != peak_before else None
        return Finished(
            core.rank,
            probe.snapshot(),
            raised,
            False,
            inventory,
            core.seeds.end_run() if core.rank == 0 else None,
            {} if raised else {name: self._pickle(name) for name in run.out},
            reading,
            Peak(peak or core.meter.run_peak, reading.source) if reading else None,
            self._new_module_files() if core.rank == 0 else {},
        )

    def _receive(self, run: Run) -> None:
        core = self.core
        run.settings.apply(self._settings)
        self._settings, self._filename = run.settings, run.cell.filename
        for source in run.sources:
            source.install()
            self._labels[source.filename] = source.label
        arrival = run.parcel.unpack(core.side)
        core.weights.begin_run()
        core.weights.receive(arrival.trainables)
        core.seeds.begin_run(run.random_state, arrival.pipelines)
        core.independent = run.independent
        core.side.namespace.update(device=core.device, rank=core.rank, world_size=core.layout.ranks)
        if core.layout.spmd and "mesh" not in core.side.namespace:
            core.side.namespace["mesh"] = start.data_mesh()

    def _execute(self, run: Run) -> tuple[Any, Raised | None, int | None]:
        """The last expression's value, what was raised, and the line where a stop ended it."""
        gate, namespace = self.core.gate, self.core.side.namespace
        try:
            statements, expression = run.cell.compile_with_result()
            try:
                gate.phase = "running"
                exec(statements, namespace)
                return eval(expression, namespace) if expression else None, None, None
            finally:
                gate.phase = "finishing"
        except BaseException as error:
            raised = self._describe(error)
            if gate.was_stopped and isinstance(error, KeyboardInterrupt | SystemExit):
                return None, None, raised.line or 0  # Lightning turns an interrupt into an exit
            return None, raised, None

    def _finish_step(self, probe: Probe, ended_early: bool) -> None:
        """Collectives are lazy: no rank may read a weight until all have launched the step."""
        loaders.close_all(self.core)
        if ended_early:
            gc.collect()  # a traceback's frames hold tensors, and loaders with their workers
        torch_xla.sync()
        try:
            xm.wait_device_ops()
            probe.sample_weights()  # a failed execution may only show on a read
        except Exception:
            self.core.xla_failed = True
            raise

    def _describe(self, error: BaseException) -> Raised:
        return tracebacks.describe(error, self._filename, self._labels)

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


def _is_xla_failure(raised: Raised) -> bool:
    """A failed execution shows only when something reads one of its results."""
    diagnosis = explain(raised.traceback)
    is_oom = diagnosis.kind.startswith(("hbm", "vmem")) or diagnosis.figures_source == "rehearsal"
    return is_oom or bool(_EXECUTION_ERROR.search(raised.message))


def _show(result: Any) -> None:
    if result is not None:
        displays.display(result)
    figures = sys.modules.get("matplotlib.figure")
    if figures and isinstance(result, figures.Figure) and "matplotlib.pyplot" in sys.modules:
        sys.modules["matplotlib.pyplot"].close(result)
    displays.show()


def _close_figures() -> None:
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


def _framework_in(namespace: dict[str, Any]) -> Framework | None:
    classes = {
        (str(cls.__module__).partition(".")[0], cls.__name__)
        for value in namespace.values()
        for cls in type(value).__mro__
    }
    return next((name for key, name in _FRAMEWORK_CLASSES.items() if key in classes), None)
