"""Looks after one core's objects: what arrives, what is trained, and what goes home."""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from xla_magics.base.hardware import Layout
from xla_magics.base.patching import replace
from xla_magics.cluster.messages import Fetch, Run, Settle, Survey
from xla_magics.sharing.changes.heap import held_by
from xla_magics.sharing.changes.inventory import Holding
from xla_magics.sharing.changes.offers import Changes
from xla_magics.sharing.changes.shipment import Parcel, Shipment
from xla_magics.sharing.core.core_heap import CoreHeap
from xla_magics.sharing.core.outgoing_changes import ChangeExchange
from xla_magics.sharing.core.own_names import CopyWatch, with_their_wholes
from xla_magics.sharing.values.arrays import is_tensor, is_weight, optimizer_weights, swap
from xla_magics.sharing.values.identity import TENSOR
from xla_magics.sharing.values.random_state import mix
from xla_magics.training.budget.stopped_state import Kept, TrainedWeights, keep
from xla_magics.training.events import Activity, Shapes
from xla_magics.xla import memory
from xla_magics.xla.device import XlaDevice
from xla_magics.xla.fixes import moves
from xla_magics.xla.last_good_step import LastGoodStep, training_state
from xla_magics.xla.probes import counters
from xla_magics.xla.weight_history import WeightHistory, optimizer_state

_EARLY_GRAPHS = 3


class CoreObjects:
    """The objects on one core: the shared ones, their history of training, and their rescue."""

    def __init__(
        self,
        namespace: dict[str, Any],
        rank: int,
        layout: Layout,
        folder: str,
        device: XlaDevice,
        meter: memory.MemoryMeter,
    ) -> None:
        self._rank = rank
        self._layout = layout
        self._device = device
        self._meter = meter
        self._heap = CoreHeap(namespace, folder, device)
        self._exchange = ChangeExchange(self._heap)
        self._history = WeightHistory(namespace, device)
        self._last_good_step: LastGoodStep | None = None
        self._kept: set[str] = set()  # the names that a stop kept, which are still on the device
        # torch 2.8 numbers hooks from zero in each process, so one that comes from the notebook
        # would take the place of one of the core's own.
        replace(RemovableHandle, next_id=mix(folder) << 32)

    def begin_run(self, run: Run) -> None:
        """Take the notebook's changes, and forget what was known about the last run."""
        self._receive(run.parcel)
        self._make_room(" ".join(source.text for source in run.sources))
        self._copies = CopyWatch(self._heap.namespace, run.parcel)
        self._home_bytes = run.home_bytes
        self._launches_before = counters.launches()
        # Whether this core's changes are the ones that come home.
        self._is_source = self._rank == 0 and not (run.flags.independent and self._layout.ranks > 1)
        self._shapes_seen: set[Shapes] = set()
        self.trained = TrainedWeights()

    def offer_between_runs(self, order: Survey) -> Changes:
        """Take the notebook's edits, and offer the names and the objects that it asks about."""
        self._receive(order.parcel)
        own = with_their_wholes(self._heap, order.names)
        return self._exchange.offer(self._home_bytes, self._rank == 0, own)

    def _receive(self, parcel: Parcel) -> None:
        self._exchange.settle()
        rewritten = self._heap.receive(parcel)
        if parcel.placements:
            memory.modules.update((id(each), each) for each in self._heap.modules_held())
        self._history.begin_run(rewritten, parcel.used)

    def pipelines(self) -> Iterable[Any]:
        """Return the shared augmentation pipelines that have random generators of their own."""
        return self._heap.pipelines()

    def setting_up(self, parcel: Parcel) -> contextlib.AbstractContextManager[object]:
        """Return the context in which a `%%tpu_setup` cell runs."""
        return self._heap.setting_up(parcel)

    def notebook_names(self) -> set[str]:
        """Return the names that still hold what the notebook gave them."""
        return set(self._heap.bound_boxes())

    def holdings(self) -> tuple[dict[str, Holding], list[str]]:
        """Return what each name holds, and the trained models that changed with no optimizer."""
        return self._history.holdings()

    def keep(self, state: dict[str, Any]) -> Kept:
        """Give names to what only the stopped functions held, and empty `state`."""
        new, kept = keep(state, self._heap.namespace, self.trained)
        self._heap.namespace.update(new)
        self._kept.update(new)
        state.clear()
        return kept

    def _make_room(self, code: str) -> None:
        """Move what a stop kept to the host, unless this code names it.

        A cell that has no use for it may well build another model.
        """
        namespace = self._heap.namespace
        kept, self._kept = self._kept, set()
        if not kept or any(name in code for name in kept):
            return
        others = (value for name, value in namespace.items() if name not in kept)
        held_by_others = {id(part) for part in held_by(others)}
        for part in [*held_by(map(namespace.get, kept))]:
            if is_tensor(part) and part.is_xla and id(part) not in held_by_others:
                with contextlib.suppress(RuntimeError):  # FSDP's freed weights cannot be read
                    swap(part, part.detach().cpu())
                self._history.accept_as_unchanged([part])

    @contextlib.contextmanager
    def moving(self, tensor: torch.Tensor) -> Iterator[None]:
        """Count a tensor's change of device meanwhile as no change of its values."""
        with self._heap.moving(tensor):
            yield
        self._history.accept_as_unchanged([tensor])

    def first_update(self, optimizer: torch.optim.Optimizer) -> list[str]:
        """Note an optimizer's first update, and return the models that an earlier run trained."""
        moves.move_state(optimizer, self.moving)
        self.trained.note_update(optimizer)
        self._heap.suspect([*optimizer_weights(optimizer), *optimizer_state(optimizer)])
        return self._history.first_update(optimizer)

    def before_forward(self, shapes: Shapes, activity: Activity) -> None:
        """Keep the last good step, if the graph that begins may be new.

        Only a new graph can fail to compile, and a run's first few are new anyway.
        """
        is_new = shapes not in self._shapes_seen or activity.graphs < _EARLY_GRAPHS
        self._shapes_seen.add(shapes)
        if (
            not is_new
            or self._last_good_step
            or self._layout.is_threaded
            or activity.unsynced.steps
        ):
            return
        # Taking a handle relabels a shared buffer, and `torch.compile` finds its inputs by label.
        if not counters.has_torch_compiled():
            self._last_good_step = LastGoodStep(self._device, self._meter, activity.steps)

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        if self._last_good_step:
            self._last_good_step.before_update(optimizer)

    def before_sync(self) -> None:
        self._heap.release()

    def after_sync(self) -> None:
        self._last_good_step = None  # the step has taken over its buffers

    def after_collective(self, written: Sequence[torch.Tensor], is_broadcast: bool) -> None:
        """Note the tensors that a collective has written, which gives them no new id."""
        self._heap.suspect(written)
        if is_broadcast:
            self._history.accept_as_unchanged(written)

    def note_sharded(self, module: torch.nn.Module) -> None:
        """Note that FSDP is about to replace this module's weights by shards."""
        self._heap.note_sharded(module)

    def pack(self, order: Fetch) -> Shipment:
        """Return those changes of the latest offer that the kernel has accepted."""
        assert self._exchange.latest
        return self._exchange.latest.pack(order.accepted, order.may_lend)

    def settle(self, order: Settle) -> None:
        """Record which changes of the latest offer have come home."""
        self._exchange.settle(order.accepted, order.forgotten)

    def dump_copy(self, value: object, is_stale: bool) -> bytes:
        """Return a value as a pickle, for `--out` or `%tpu_pull`."""
        return self._heap.dump_copy(value, is_stale)

    def offer(self) -> Changes:
        """Return the run's changes to shared objects. Call it only once the last step has run."""
        self._last_good_step = None
        changes = self._offer(self._home_bytes)
        changes.changed_copies = self._copies.changed()
        return changes

    def rescue(self, errors: list[BaseException], steps: int) -> tuple[Changes, int]:
        """Return what survives a failed step, and after how many good steps it stands."""
        self._meter.wait_for_device()
        if self._last_good_step:
            self._last_good_step.restore()
            steps = self._last_good_step.steps
        names, bound = self._heap.namespace.items(), self._heap.bound_boxes()
        own = {name: value for name, value in names if not (name in bound or name.startswith("_"))}
        kept = training_state(own, errors)
        if not steps:  # making it again is quicker
            kept = {
                name: value
                for name, value in kept.items()
                if not self._history.is_big_and_untrained(value)
            }
        return self._offer(math.inf, kept), steps

    def _offer(self, most_bytes: float, rescued: dict[str, Any] | None = None) -> Changes:
        heap = self._heap
        if heap.device_digests and counters.launches() != self._launches_before:
            # Batch norm writes its statistics without giving them a new id. Without
            # functionalization, so does everything else.
            may_be_any = os.environ.get("XLA_DISABLE_FUNCTIONALIZATION", "0") != "0"
            tensors = (node.value for node in heap.nodes.values() if node.kind is TENSOR)
            heap.suspect(
                each for each in tensors if may_be_any or (each.dim() < 2 and not is_weight(each))
            )
        return self._exchange.offer(most_bytes, self._is_source, rescued or {}, rescued is not None)
