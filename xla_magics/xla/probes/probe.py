"""Counts and times a run's steps and compilations, and drives the other probes."""

import contextlib
import copy
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch_xla.experimental import is_eager_mode

from xla_magics.base.frames import cell_line
from xla_magics.sharing.values.arrays import optimizer_weights
from xla_magics.training.events import Activity, Shapes
from xla_magics.training.step_count import OptimizerTurns
from xla_magics.xla.device import is_readable
from xla_magics.xla.graph_records import Holdings, NoGraph, TracedGraph
from xla_magics.xla.memory import MemoryMeter
from xla_magics.xla.probes import counters
from xla_magics.xla.probes.batches import HASHED_BATCHES, hash_tensors, is_plain_slice
from xla_magics.xla.probes.graphs import GraphProbe
from xla_magics.xla.probes.growth import GrowthProbe
from xla_magics.xla.probes.model import ModelProbe
from xla_magics.xla.probes.reads import ReadProbe
from xla_magics.xla.probes.timing import StepTimer
from xla_magics.xla.probes.weight_sample import WeightSample

_MOST_SHAPES = 512


class Probe:
    """Fills in one run's `Activity`, on one core.

    A boundary is the end of a graph, as at a sync.
    """

    def __init__(
        self,
        filename: str,
        meter: MemoryMeter,
        queued_bytes: Callable[[], int],
        on_shapes: Callable[[Shapes, Activity], None],
        is_stopping: Callable[[], bool],
        has_pending_collectives: Callable[[], bool],
        compares_data: bool,
        send_graph: Callable[[TracedGraph | NoGraph], None] | None,
    ) -> None:
        self._on_shapes = on_shapes
        self._is_stopping = is_stopping
        self._has_pending_collectives = has_pending_collectives
        self._compares_data = compares_data
        self._thread = threading.get_ident()
        self.filename = filename
        self.activity = Activity()

        self._graphs = GraphProbe(meter, self._describe_graph, send_graph) if send_graph else None
        self._model = ModelProbe(
            self.activity, filename, meter.device, self._on_call, self._hash_input
        )
        self._reads = ReadProbe(self.activity.reads, filename)
        self._growth = GrowthProbe(self.activity, meter, queued_bytes)
        self._timer = StepTimer()
        self._turns = OptimizerTurns(self.activity)
        self._weight_sample = WeightSample()

        self._started = time.perf_counter()
        self._compile_seconds = counters.compile_seconds()
        self._is_counting = True
        self._seen_optimizers: set[int] = set()
        self._backwards_in_step = 0
        self._pending_inputs = 0
        self._begin_graph()

    def snapshot(self) -> Activity:
        """Return a copy of the activity.

        The core's own thread sends it at once, so only another thread needs a deep copy.
        """
        is_own = threading.get_ident() == self._thread
        activity: Activity = copy.copy(self.activity) if is_own else _copy(self.activity)
        activity.seconds = activity.seconds or time.perf_counter() - self._started
        activity.step_seconds = self._timer.seconds_per_step(bool(activity.optimizer_steps))
        return activity

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        """Count the syncs and reads meanwhile as no steps: they are ours, or a step closure's."""
        compiles, launches = counters.compiles(), counters.launches()
        was_counting, self._is_counting = self._is_counting, False
        try:
            with self._reads.uncounted() if was_counting else contextlib.nullcontext():
                yield
        finally:
            self._is_counting = was_counting
            if was_counting:
                self._own_compiles += counters.compiles() - compiles
                self._launches += counters.launches() - launches

    def waited_for_batch(self, seconds: float) -> None:
        if self.activity.loading.setup_seconds is None:
            self.activity.loading.setup_seconds = time.perf_counter() - self._started
        else:
            self.activity.loading.wait_seconds += seconds

    def _hash_input(self, batch: Any) -> None:
        """Hash a model's input, to compare the cores' data where no loader gives the batches."""
        loading = self.activity.loading
        is_wanted = self._compares_data and loading.workers is None and torch.is_grad_enabled()
        if not is_wanted or len(loading.batch_hashes) >= HASHED_BATCHES:
            return
        if not is_readable(batch):
            self._pending_inputs += 1  # limited, since each check prints a graph
            if self._pending_inputs > 2 * HASHED_BATCHES or not self._can_compute_alone(batch):
                return
            batch = batch.detach().clone()  # reading the batch itself would change the step's graph
        with self.uncounted():
            loading.batch_hashes.append(hash_tensors([batch.detach().cpu()]))

    def _can_compute_alone(self, batch: torch.Tensor) -> bool:
        """Whether a pending batch is quick to compute, and cannot wait for another core."""
        if threading.get_ident() != self._thread or self._has_pending_collectives():
            return False
        return is_plain_slice(batch)

    def backward(self) -> None:
        self._backwards_in_step += 1
        self._model.backward()

    def update(self, optimizer: torch.optim.Optimizer) -> bool:
        """Note that an optimizer begins an update, and return whether it is that one's first."""
        unsynced, updates = self.activity.unsynced, self.activity.updates
        if self._turns.count_update(optimizer):
            unsynced.steps += 1
            unsynced.most_steps = max(unsynced.most_steps, 1 if is_eager_mode() else unsynced.steps)
            updates.accumulation = self._backwards_in_step or None
            self._backwards_in_step = 0
        rates = (group.get("lr") for group in optimizer.param_groups)
        updates.learning_rates = tuple(rate for rate in rates if isinstance(rate, float))
        first_group = optimizer.param_groups[0]
        first_weight = first_group["params"][0]
        if first_weight.is_xla:
            updates.on_device += 1
        else:
            updates.on_host += 1
        if not self._seen_optimizers:
            updates.first_settings = {
                name: repr(value)
                for name, value in first_group.items()
                if type(value) in (int, float, tuple)
            }
        # By its first weight too: the next fold's optimizer may get this one's address.
        key = hash((id(optimizer), id(first_weight), first_weight.is_xla))
        is_new = key not in self._seen_optimizers
        self._seen_optimizers.add(key)
        return is_new

    def after_first_update(self, optimizer: torch.optim.Optimizer) -> None:
        self._model.describe_optimizer(optimizer)
        self._weight_sample.choose_from(optimizer_weights(optimizer))

    def read_weights(self) -> None:
        """Read the sample of weights. Call it once the run's last step has run."""
        self._weight_sample.read_into(self.activity.model)

    def before_sync(self) -> None:
        model, updates = self._model, self.activity.unsynced.steps
        if self._graphs and self._is_counting:
            kind = cell_line(self.filename), model.shapes, model.backwards, updates
            self._graphs.before_sync(kind, bool(model.shapes), bool(model.backwards or updates))
        self._timer.before_sync()

    def _on_call(self, module: torch.nn.Module, shapes: Shapes) -> None:
        self._on_shapes(shapes, self.activity)
        if self._graphs and not torch.is_grad_enabled():
            self._graphs.before_inference(module, (cell_line(self.filename), shapes))

    def _describe_graph(self, hlo: bytes, donors: list[int], held: Holdings) -> TracedGraph:
        return TracedGraph(hlo, donors, held, self.snapshot(), cell_line(self.filename))

    def boundary(self) -> None:
        """Count and time the graph that has just ended, and begin the next."""
        if not self._is_counting:
            return
        activity, compiles = self.activity, self.activity.compiles
        is_training = bool(self._model.backwards or activity.unsynced.steps)
        has_launched = counters.launches() != self._launches
        if has_launched:
            activity.graphs += 1
            _tally(compiles.shapes_seen, self._model.shapes)
        compiled = counters.compiles() - self._compiles
        if compiled:
            compiles.count += compiled
            compiles.seconds = counters.compile_seconds() - self._compile_seconds
        if compiled > self._own_compiles:
            compiles.last_graph = activity.graphs
            _tally(compiles.shapes_compiled, self._model.shapes)
        # During a stop, a step's time includes that of a core which is parked.
        is_timed = has_launched and not compiled and activity.graphs > 1 and not self._is_stopping()
        self._timer.after_sync(
            is_training=is_training and activity.optimizer_steps > 0,
            updates=activity.unsynced.steps if activity.optimizer_steps else 1,
            is_timed=is_timed,
        )
        self._reads.boundary(is_training)
        if is_training:
            self._growth.after_step()
        self._begin_graph()

    def close(self) -> None:
        self._timer.settle()
        self._model.stop_watching()
        if self._graphs:
            self._graphs.close()
        self._reads.stop_tracing()
        self.activity.seconds = time.perf_counter() - self._started

    def _begin_graph(self) -> None:
        self._own_compiles = 0
        self._compiles, self._launches = counters.compiles(), counters.launches()
        self._turns.end_step()
        self.activity.unsynced.iterations = self.activity.unsynced.steps = 0
        self._model.begin_graph()


def _copy(value: Any) -> Any:
    """Return a deep copy of a record that the core's thread goes on changing.

    Each list and dict is copied in one call, which that thread cannot come between.
    """
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return copy.copy(value)
    return type(value)(**{name: _copy(part) for name, part in vars(value).items()})


def _tally(counts: dict[Shapes, int], shapes: Shapes) -> None:
    """Count these shapes, unless too many others have been seen."""
    if shapes in counts or len(counts) < _MOST_SHAPES:
        counts[shapes] = counts.get(shapes, 0) + 1
