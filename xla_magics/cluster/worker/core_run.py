"""One run of a cell on one core: the state that ends with it, and what each event does."""

import gc
import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from xla_magics.base.figures import join_names
from xla_magics.base.frames import cell_line
from xla_magics.cluster.messages import Run
from xla_magics.cluster.worker import mailbox
from xla_magics.cluster.worker.core_context import CoreContext
from xla_magics.errors import XlaMagicsError
from xla_magics.sharing.values.pickling import Pickler
from xla_magics.training.accumulation.accumulator import Accumulator
from xla_magics.xla import loaders
from xla_magics.xla.collective_checks import CollectiveCall
from xla_magics.xla.fixes.autocast import Autocast
from xla_magics.xla.launch_records import Collective
from xla_magics.xla.logged_values import XlaLoggedValues
from xla_magics.xla.probes.probe import Probe

if TYPE_CHECKING:
    from xla_magics.cluster.worker.core import Core


class CoreRun:
    """A run in progress, from when its objects have arrived until its report is made.

    Only the core's own thread looks at its tensors, and only at a sync or at the cell's end,
    because torch changes and frees them without the GIL.
    """

    def __init__(self, core: "Core", order: Run) -> None:
        layout, flags = core.layout, order.flags
        self._core = core
        self._device = core.device
        self._objects = core.objects
        self._stops = core.stops
        self._gate = core.gate
        self._launches = core.launches
        self._in_first_update: set[int] = set()  # the optimizers, by id
        self.filename = core.filename
        self.open_files = core.stops.open_files

        self.accumulator: Accumulator | None = None
        if flags.accumulate > 1:
            self.accumulator = Accumulator(flags.accumulate, layout.spmd, core.device)
        # Before the probe, whose hook looks whether autocast is on.
        self.autocast = Autocast() if flags.bf16 else None
        can_find_tensors = core.rank == 0 and not layout.is_threaded  # see `live_tensors`
        self.probe = Probe(
            self.filename,
            core.meter,
            queued_bytes=lambda: loaders.queued_bytes(core),
            on_shapes=core.objects.before_forward,
            is_stopping=lambda: core.gate.is_stopping,
            has_pending_collectives=lambda: core.launches.are_pending,
            compares_data=layout.ranks > 1 and not flags.independent,
            send_graph=core.send if order.sends_graphs and can_find_tensors else None,
        )
        self.activity = self.probe.activity
        self._logged_values = XlaLoggedValues(self.activity, self._launches)
        self.context = CoreContext(core, self.activity, self._logged_values)

    # The events of the loop.

    def take_batch(self, fetch: Callable[[], Any], batches: Any) -> Any:
        """Return the next batch of the iterator `batches`, which `fetch` gets."""
        if self._is_running_eagerly():
            self.probe.before_sync()
            self.probe.boundary()
            self._stops.after_boundary()
        loading = self.activity.loading
        try:
            batch = fetch()
        except StopIteration:
            loading.in_pass = None
            self._core.seeds.note_last_batch(batches)
            raise
        self._core.note_batch(batches, batch)
        loading.in_pass = loaders.place_in_pass(batches)
        loading.taken += 1
        return batch

    @contextmanager
    def waiting_for_batch(self) -> Iterator[None]:
        """Time a wait for a loader. A wait within another one, or within a save, is not timed."""
        started = time.perf_counter()
        if self._gate.phase != "running":
            yield
            return
        loading = self.activity.loading
        if loading.line is None:
            loading.line = cell_line(self.filename)
        with self._gate.during("data"):
            yield
        self.probe.waited_for_batch(time.perf_counter() - started)

    def before_backward(self) -> None:
        self.probe.backward()
        self._gate.has_gradients = True

    def before_update(self, optimizer: Optimizer) -> None:
        self._gate.before_update()
        self._core.passes.updates += 1
        is_first = self.probe.update(optimizer)
        if is_first:
            self._in_first_update.add(id(optimizer))
            self.note_continuation(self._objects.first_update(optimizer))
        self._objects.before_update(optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        self._gate.after_update()
        self._core.batch_norm.after_update()
        if id(optimizer) in self._in_first_update:
            self._in_first_update.remove(id(optimizer))
            self.probe.after_first_update(optimizer)
        if self._is_running_eagerly():
            self._stops.after_boundary()

    def sync(self, launch: Callable[[], Any]) -> None:
        """End a step. `launch` is torch_xla's call that compiles and launches its graph."""
        with self._gate.during("sync"):
            self._objects.before_sync()
            self._launches.before_sync()
            self.probe.before_sync()
            try:
                self._logged_values.before_sync()
                launch()
            except Exception:
                # Even if the cell catches the error, the step's tensors are gone.
                self._core.xla_failed = True
                raise
            # torch_xla does this after the step's closures, so not when a stop comes out of them.
            self._device.drop_all_reduce_token()
            self._objects.after_sync()
            self._logged_values.after_sync()
            self.probe.boundary()
            self._core.meter.after_sync()

    def run_step_closures(self, run_closures: Callable[[], Any]) -> Any:
        """Run the step's closures, after which the step is over and the core may stop."""
        with self.probe.uncounted():
            device_context = run_closures()
        if self._gate.phase == "running":
            self._stops.after_boundary()
        return device_context

    def _is_running_eagerly(self) -> bool:
        """Whether the cell is in eager mode, where a batch or an update has to end the step."""
        return self._device.is_eager() and self._gate.phase == "running"

    # Talking to the other cores.

    def trace_collective(self, call: CollectiveCall, trace: Callable[[], Any]) -> Any:
        """Take a collective through the gate, and return what `trace` gives for it."""
        self._require_every_core(call.name)
        self._gate.before_collective()
        collective = Collective(call.name, self._core.line(), self._members_of(call))
        is_broadcast = call.name == "collective_broadcast"
        written = call.tensors if is_broadcast else call.targets
        self._logged_values.before_collective(written)
        with self._gate.during("collective"):
            self._launches.trace(collective)
            with self.probe.uncounted():
                result = trace()
        self._objects.after_collective(written, is_broadcast)
        return result

    def exchange(self, name: str, value: Any) -> list[Any]:
        """Return every core's value, by rank, with its tensors on the CPU."""
        core = self._core
        ranks = core.layout.ranks
        self._require_every_core(name)
        self._device.sync()
        with self.probe.uncounted():
            payload = Pickler().dumps(value)
        core.wait_for_device()
        # A stop leaves files behind, which are not meant for the cell's handlers of that stop.
        box = f"{self.filename} {name} {self._gate.stops}"
        collective = Collective(name, core.line(), tuple(range(ranks)), on_host=box)
        with self._launches.running(collective):
            number = self._launches.report().counts[collective.channel]
            payloads = mailbox.exchange(core.folder, f"{box} {number}", core.rank, ranks, payload)
            return [pickle.loads(each) for each in payloads]

    def _members_of(self, call: CollectiveCall) -> tuple[int, ...]:
        """Return the ranks that this core meets in a collective."""
        for group in call.given.get("groups") or ():
            if self._core.rank in group:
                return tuple(group)
        return tuple(range(self._core.layout.ranks))

    def _require_every_core(self, name: str) -> None:
        if self._core.is_independent:
            raise XlaMagicsError(
                f"`{name}` needs every core, and with --independent each works alone. Remove it, "
                "and collect the results with --out."
            )

    # The end of the run, in this order.

    def leave_cell(self, has_ended: bool) -> None:
        """Switch off what the flags switched on. Their notes are for a cell that got to its end."""
        self._stops.close()
        for feature in (self.accumulator, self.autocast):
            note = feature.close() if feature else None
            if note and has_ended:
                self._core.note(note)
        self.accumulator = self.autocast = None

    def finish_step(self, errors: list[BaseException]) -> None:
        """Launch the last step, wait for it, and empty `errors`.

        No rank may read a weight until all have launched the step. The frames of an error can be
        all that keeps a traced collective alive, and the other cores launch theirs, so such a step
        is synced before the error is let go. Anything else in those frames is better not computed.
        """
        core = self._core
        loaders.close_all(core)
        if errors and self._launches.are_pending:
            self._device.sync()
        if errors:
            errors.clear()
            gc.collect()  # a traceback's frames hold tensors, and loaders with their workers
        self._device.sync()
        try:
            core.wait_for_device()
            self.probe.read_weights()  # a failed execution may only show on a read
            self._logged_values.read_all()
        except Exception:
            core.xla_failed = True
            raise
        core.batch_norm.end_cell()

    def close(self) -> None:
        self.probe.close()
        self.context.send_logged()

    def note_continuation(self, names: list[str]) -> None:
        """Tell the user that these models, which an earlier run trained, are trained further."""
        if names:
            self._core.note(
                f"This run continues from the trained weights in {join_names(names)}. "
                "For a new fold, build the model again."
            )
