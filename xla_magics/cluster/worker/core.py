"""One core: its device, and all that lasts on it from one cell to the next."""

import collections
import contextlib
import dataclasses
import os
import re
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from xla_magics.base.frames import cell_line
from xla_magics.base.hardware import Layout
from xla_magics.cluster.messages import Finished, Note, Poll, Raised, Run, Status
from xla_magics.cluster.worker.core_objects import CoreObjects
from xla_magics.cluster.worker.core_run import CoreRun
from xla_magics.cluster.worker.stops import Stops
from xla_magics.sharing.changes.inventory import Inventory
from xla_magics.sharing.kernel.snapshot import new_main_module
from xla_magics.training.cues import Cues
from xla_magics.training.events import Activity, Loading, Phase, Progress, StopOrder, Stopped
from xla_magics.training.gathering.pass_recorder import Passes
from xla_magics.training.seeds import Seeds
from xla_magics.xla import memory
from xla_magics.xla.batch_norm_sync import BatchNormSync
from xla_magics.xla.collective_checks import CollectiveCall
from xla_magics.xla.device import XlaDevice
from xla_magics.xla.given_names import given_names
from xla_magics.xla.launches import Launches
from xla_magics.xla.probes import written_files

Batches = collections.deque[Any]

_FALSE_ALARMS = (
    r"Using `torch\.compile.*global hooks",  # ours finds the model, and an extra call does no harm
    r"Seems like `optimizer\.step\(\)` has been overridden",  # its mark is not pickled
)
_EXECUTION_ERROR = re.compile(r"Bad StatusOr access: (?!UNIMPLEMENTED|INVALID_ARGUMENT)")
_POLL_SECONDS = 0.002


class Core:
    """A device with the notebook's objects on it. Make it on the thread that holds the device.

    Its state has three lifetimes. What `__init__` makes lasts as long as the process. What
    `expect_run` makes lasts until the next run is ordered, so there is always a gate to ask.
    Everything else of a run is in `run`, which is None between runs.

    An XLA failure sets `xla_failed` for good, and the kernel then restarts the cores. It leaves the
    step's tensors, weights included, with neither data nor a graph, and the next read of one can
    abort the process.
    """

    def __init__(
        self, rank: int, layout: Layout, folder: str, send: Callable[[object], None]
    ) -> None:
        self.rank = rank
        self.layout = layout
        self.folder = folder  # which all cores share
        self.send = send  # a message to the kernel
        self.thread = threading.get_ident()
        self.main = new_main_module()
        self.namespace = vars(self.main)
        self.device = XlaDevice(layout.spmd)
        self.meter = memory.MemoryMeter(self.device.own, layout)
        self.objects = CoreObjects(self.namespace, rank, layout, folder, self.device, self.meter)
        self.seeds = Seeds(rank, self.device, layout.is_threaded)
        self.passes = Passes()
        self.batch_norm = BatchNormSync(self, self.device.own)
        self.is_independent = False  # the latest run had `--independent`
        self.xla_failed = False
        self.run: CoreRun | None = None
        self._file_being_saved: str | None = None
        self._batch_list: Batches | None = None
        self.expect_run("")

    # The life of a run.

    def expect_run(self, filename: str) -> None:
        """Make the next run's gate and counts.

        The listening thread calls this, so that a stop which follows at once finds the new gate.
        """
        self.filename = filename
        self.stops = Stops(filename, self.thread)
        self.gate = self.stops.gate
        self.cues = Cues(self.gate.counting)
        is_rehearsed = self.layout.tpu is None and self.layout.processes > 1
        self.launches = Launches(sees_execution=is_rehearsed)

    def begin_run(self, order: Run) -> CoreRun:
        """Take in the notebook's objects and random state, and give the cell its names."""
        _silence_false_alarms()
        self.objects.begin_run(order)
        self.seeds.begin_run(order.random_state, self.objects.pipelines())
        self.is_independent = order.flags.independent
        self.batch_norm.begin_run(is_replica=self.layout.ranks > 1 and not self.is_independent)
        lacks_mesh = self.layout.spmd and "mesh" not in self.namespace
        self.namespace.update(given_names(self.rank, self.layout.ranks, lacks_mesh))
        self._peak_before = self.meter.begin_run()
        self.passes.begin_run(order.stores or order.cell.source)
        self.run = CoreRun(self, order)
        return self.run

    def note_error(self, raised: Raised) -> None:
        """Find out whether the cell's error is an XLA failure, which may show only at a read."""
        self.xla_failed |= (
            raised.report.is_xla_oom
            or bool(_EXECUTION_ERROR.search(raised.message))
            # With two cores in the process, the other one's tensors may be in use.
            or (not self.layout.is_threaded and memory.any_destroyed())
        )

    def end_run(
        self, raised: Raised | None, assigned: Iterable[str], batch_variables: Iterable[str] = ()
    ) -> Finished:
        """Close the run, and return the core's report on it."""
        run = self.run
        assert run
        run.close()
        self.batch_norm.leave_cell()
        report = Finished(
            self.rank,
            self.activity(),
            raised,
            self.xla_failed,
            inventory=None,
            launched=self.launches.report(),
        )
        self.run = None
        self.gate.phase = "idle"
        if self.xla_failed:
            return report
        holdings, changed_again = self.objects.holdings()
        run.note_continuation(changed_again)
        reading = self.meter.read()
        # The runtime's peak cannot be reset, so it is this cell's only if it rose.
        peak = reading.peak if reading and reading.peak != self._peak_before else None
        return dataclasses.replace(
            report,
            inventory=Inventory(holdings, frozenset(assigned), frozenset(batch_variables)),
            random_state=self.seeds.end_run() if self.rank == 0 else None,
            memory=reading,
            peak_bytes=peak or self.meter.run_peak,
        )

    # What the kernel is told. Any thread may call these.

    def status(self, poll: Poll | None) -> Status:
        """Return where the core stands, in answer to `poll` or unasked."""
        activity = self.activity()
        return Status(
            rank=self.rank,
            phase=self.gate.phase,
            progress=self.gate.progress,
            line=self.line(),
            activity=activity,
            memory=self.meter.peek() if poll and poll.memory else None,
            saving=self._file_being_saved,
            launched=self.launches.report(),
            was_stopped=self.gate.stops > 0,
            answers_poll=poll is not None,
            standing=self.cues.standing(activity.optimizer_steps),
        )

    def activity(self) -> Activity:
        """Return a copy of what the run has counted so far."""
        run = self.run
        return Activity() if run is None else run.probe.snapshot()

    def line(self) -> int | None:
        """Return the line at which the cell stands."""
        is_own = threading.get_ident() == self.thread
        return cell_line(self.filename, None if is_own else sys._current_frames()[self.thread])

    def note(self, text: str) -> None:
        """Show the user a note under the cell."""
        self.send(Note(text))

    def send_logged(self) -> None:
        if run := self.run:
            run.context.send_logged()

    # What the features ask of a core. Each declares its part as a protocol: see `wiring`.

    @property
    def progress(self) -> Progress:
        return self.gate.progress

    @property
    def is_mismatched(self) -> bool:
        return self.launches.is_mismatched

    @property
    def loading(self) -> Loading | None:
        run = self.run
        return None if run is None else run.activity.loading

    def during(self, phase: Phase) -> AbstractContextManager[None]:
        return self.gate.during(phase)

    def uncounted(self) -> AbstractContextManager[None]:
        assert self.run
        return self.run.probe.uncounted()

    def waiting_for_batch(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext() if self.run is None else self.run.waiting_for_batch()

    def wait_for_device(self) -> None:
        self.meter.wait_for_device()

    def wait_until(self, is_done: Callable[[], bool], seconds: float) -> None:
        """Wait on the host for another core. A stop ends the wait, and so do these seconds."""
        gate, deadline = self.gate, time.monotonic() + seconds
        outer, gate.phase = gate.phase, "waiting"
        while not (is_done() or gate.is_due_to_stop) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        gate.phase = outer

    def exchange(self, name: str, value: Any) -> list[Any]:
        assert self.run
        return self.run.exchange(name, value)

    def trace_collective(self, bind: Callable[[], CollectiveCall], trace: Callable[[], Any]) -> Any:
        run = self.run
        if run is None or self.gate.phase == "collective":  # one collective is built on another
            return trace()
        return run.trace_collective(bind(), trace)

    def stop_after_mismatch(self) -> None:
        self.gate.give(StopOrder(max_collectives=0, max_updates=0, now=True, again=True))
        self.send(self.status(None))

    def refuse_unreal_values(self) -> None:
        if self.is_mismatched:
            raise Stopped

    @contextlib.contextmanager
    def announcing(self, name: object) -> Iterator[None]:
        """Tell the kernel that this file is being written, and then that it no longer is."""
        try:
            if isinstance(name, str | os.PathLike):
                self._file_being_saved = os.path.abspath(name)
                self.send(self.status(None))  # now: writing may not let the listening thread run
            yield
        finally:
            self._file_being_saved = None
            self.send(self.status(None))  # or a crash just after it would be blamed on this file

    def note_written(self, path: object) -> None:
        written_files.note_written(self.run, path)

    def list_batches(self, batch_list: Batches | None) -> None:
        """Append each batch that the cell's thread takes to this list, or to none."""
        self._batch_list = batch_list

    def note_batch(self, batches: Any, batch: Any) -> None:
        """Note that the iterator `batches` is about to give this batch to the cell's code."""
        self.seeds.note_batch(batches)
        if self._batch_list is not None:
            self._batch_list.append(batch)


def _silence_false_alarms() -> None:
    """Ignore the warnings that only we cause. A cell may have reset the filters."""
    filtered = {message.pattern for _, message, *_ in warnings.filters if message}
    for pattern in set(_FALSE_ALARMS) - filtered:
        warnings.filterwarnings("ignore", pattern)
