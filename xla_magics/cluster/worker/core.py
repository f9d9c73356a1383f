"""One device, and the state of the run on it."""

import collections
import contextlib
import dataclasses
import gc
import os
import pickle
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch_xla

from xla_magics.base.figures import join_names
from xla_magics.base.frames import cell_line
from xla_magics.base.hardware import Layout
from xla_magics.cluster.messages import Finished, Raised, Run
from xla_magics.cluster.worker import mailbox
from xla_magics.cluster.worker.core_context import CoreContext
from xla_magics.cluster.worker.core_objects import CoreObjects
from xla_magics.cluster.worker.stops import Stops
from xla_magics.errors import XlaMagicsError
from xla_magics.sharing.changes.inventory import Inventory
from xla_magics.sharing.kernel.snapshot import new_main_module
from xla_magics.sharing.values.pickling import Pickler
from xla_magics.training.accumulation.accumulator import Accumulator
from xla_magics.training.cues import Cues
from xla_magics.training.events import Activity, Stopped
from xla_magics.training.gathering.pass_recorder import Passes
from xla_magics.training.seeds import Seeds
from xla_magics.xla import loaders, memory
from xla_magics.xla.batch_norm_sync import BatchNormSync
from xla_magics.xla.fixes.autocast import Autocast
from xla_magics.xla.given_names import given_names
from xla_magics.xla.launch_records import Collective
from xla_magics.xla.launches import Launches
from xla_magics.xla.probes.probe import Probe

Batches = collections.deque[Any]

_FALSE_ALARMS = (
    r"Using `torch\.compile.*global hooks",  # ours finds the model, and an extra call does no harm
    r"Seems like `optimizer\.step\(\)` has been overridden",  # its mark is not pickled
)
_EXECUTION_ERROR = re.compile(r"Bad StatusOr access: (?!UNIMPLEMENTED|INVALID_ARGUMENT)")


class Core:
    """Made on the thread that holds the device."""

    def __init__(self, rank: int, layout: Layout, folder: str) -> None:
        self.rank, self.layout, self.main = rank, layout, new_main_module()
        self.namespace, self.device = vars(self.main), torch_xla.device()
        self.thread = threading.get_ident()
        self.meter = memory.MemoryMeter(self.device, layout)
        self.objects = CoreObjects(self.namespace, rank, layout, folder, self.meter)
        self.seeds = Seeds(rank, self.device, layout.is_threaded)
        self.passes = Passes()
        self.statistics = BatchNormSync(self)
        self.expect_run("")
        self.probe: Probe | None = None
        self.context: CoreContext | None = None
        self.accumulator: Accumulator | None = None
        self.autocast: Autocast | None = None
        self.independent = self.xla_failed = False
        self.saving: str | None = None
        self.batch_list: Batches | None = None  # gets each batch that the cell's thread takes
        self.note: Callable[[str], None] = print
        self.send: Callable[[Any], None] = lambda message: None
        self.announce: Callable[[], None] = lambda: None

    def expect_run(self, filename: str) -> None:
        """On the listening thread, so that a stop that follows at once finds the new gate."""
        self.filename, self.stops = filename, Stops(filename, self.thread)
        self.gate = self.stops.gate
        self.cues = Cues(self.gate.counting)
        self.launches = Launches(self.layout.tpu is None and self.layout.processes > 1)

    def begin_run(self, run: Run) -> None:
        namespace = self.namespace
        for pattern in set(_FALSE_ALARMS) - {
            rule[1] and rule[1].pattern for rule in warnings.filters
        }:
            warnings.filterwarnings("ignore", pattern)
        self.objects.begin_run(run)
        self.seeds.begin_run(run.random_state, self.objects.core_heap.pipelines())
        self.independent = run.flags.independent
        self.statistics.begin_run()
        lacks_mesh = self.layout.spmd and "mesh" not in namespace
        namespace.update(given_names(self.rank, self.layout.ranks, lacks_mesh))
        self._peak_before = self.meter.begin_run()
        self.passes.begin_run(run.stores or run.cell.source)
        if run.flags.accumulate > 1:
            self.accumulator = Accumulator(run.flags.accumulate, self.layout.spmd)
        self.autocast = (
            Autocast() if run.flags.bf16 else None
        )  # before the probe, which looks for it
        can_look = self.rank == 0 and not self.layout.is_threaded  # see `live_tensors`
        self.probe = Probe(
            self.filename,
            self.meter,
            lambda: loaders.queued_bytes(self),
            self.objects.before_forward,
            is_stopping=lambda: self.gate.is_stopping,
            compares_data=self.layout.ranks > 1 and not run.flags.independent,
            send_graph=self.send if run.sends_graphs and can_look else None,
        )
        self.context = CoreContext(self, self.probe.activity, self.cues)

    def leave_cell(self, has_ended: bool) -> None:
        self.stops.close()
        for flag in (self.accumulator, self.autocast):
            if flag and (note := flag.close()) and has_ended:
                self.note(note)
        self.accumulator = self.autocast = None

    def list_batches(self, batch_list: Batches | None) -> None:
        self.batch_list = batch_list

    def note_batch(self, source: Any, batch: Any) -> None:
        """An iterator is about to give this batch to the cell's code."""
        self.seeds.draws.note_batch(source)
        if self.batch_list is not None:
            self.batch_list.append(batch)

    def activity(self) -> Activity:
        return probe.snapshot() if (probe := self.probe) else Activity()

    def line(self) -> int | None:
        """Where the cell stands. Any thread may ask."""
        is_own = threading.get_ident() == self.thread
        return cell_line(self.filename, None if is_own else sys._current_frames()[self.thread])

    def refuse_unreal_values(self) -> None:
        if self.launches.is_mismatched:
            raise Stopped

    @contextlib.contextmanager
    def announcing(self, name: Any) -> Iterator[None]:
        """That a file is being written."""
        try:
            if isinstance(name, str | os.PathLike):
                self.saving = os.path.abspath(name)
                self.announce()  # now, because writing may not let the status thread run
            yield
        finally:
            self.saving = None
            self.announce()  # or a crash just after it would be blamed on this file

    def enter_collective(self, name: str, groups: Sequence[Sequence[int]] | None) -> Collective:
        self._require_every_core(name)
        self.gate.before_collective()
        members = next((group for group in groups or () if self.rank in group), None)
        return Collective(name, self.line(), tuple(members or range(self.layout.ranks)))

    def exchange(self, name: str, value: Any) -> list[Any]:
        """Every core's value, by rank, with its tensors on the CPU."""
        self._require_every_core(name)
        torch_xla.sync()
        assert self.probe
        with self.probe.uncounted():
            payload = Pickler().dumps(value)
        self.meter.wait_for_device()
        # A stop leaves letters behind, which are not for the cell's handlers.
        box = f"{self.filename} {name} {self.gate.stops}"
        collective = Collective(name, self.line(), tuple(range(self.layout.ranks)), box)
        with self.launches.running(collective):
            letter = f"{box} {self.launches.report().counts[collective.channel]}"
            place = self.objects.core_heap.folder, letter, self.rank, self.layout.ranks
            return [*map(pickle.loads, mailbox.exchange(*place, payload))]

    def _require_every_core(self, name: str) -> None:
        if self.independent:
            raise XlaMagicsError(
                f"`{name}` needs every core, and with --independent each works alone. Remove it, "
                "and collect the results with --out."
            )

    def note_error(self, raised: Raised) -> None:
        """A failed execution shows only when something reads one of its results."""
        self.xla_failed |= (
            raised.report.is_xla_oom
            or bool(_EXECUTION_ERROR.search(raised.message))
            or (not self.layout.is_threaded and memory.any_destroyed())  # else they may be in use
        )

    def finish_step(self, held: list[BaseException]) -> None:
        """No rank may read a weight until all have launched the step. Empties `held`.

        The frames of a held error can be all that keeps a traced collective alive, and the other
        cores launch theirs. Anything else in them is better not computed.
        """
        assert self.probe and self.context
        loaders.close_all(self)
        if held and self.launches.are_pending:
            torch_xla.sync()
        if held:
            held.clear()
            gc.collect()  # a traceback's frames hold tensors, and loaders with their workers
        torch_xla.sync()
        try:
            self.meter.wait_for_device()
            self.probe.model.sample_weights()  # a failed execution may only show on a read
            self.context.logged_values.read_all()
        except Exception:
            self.xla_failed = True
            raise
        self.statistics.end_cell()

    def end_run(
        self, raised: Raised | None, assigned: Iterable[str], batch_variables: Iterable[str] = ()
    ) -> Finished:
        assert self.probe and self.context
        self.probe.close()
        self.context.send_logged()
        self.statistics.leave_cell()
        activity, launched = self.probe.snapshot(), self.launches.report()
        report = Finished(self.rank, activity, raised, self.xla_failed, None, launched)
        self.probe, self.context, self.gate.phase = None, None, "idle"
        if self.xla_failed:
            return report
        holdings, changed_again = self.objects.weights.holdings()
        self.note_continuation(changed_again)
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

    def note_continuation(self, names: list[str]) -> None:
        if names:
            self.note(
                f"This run continues from the trained weights in {join_names(names)}. "
                "For a new fold, build the model again."
            )
