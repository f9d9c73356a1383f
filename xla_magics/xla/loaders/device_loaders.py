"""Patches torch_xla's `MpDeviceLoader`, and the `ParallelLoader` that reads ahead for it.

In torch_xla 2.8, an error in the reading thread just ends the epoch, and a loop that is left early
keeps its threads, its workers and its batches on the device. The other patches only observe, since
torch_xla has no hook for a batch that is read ahead or waited for.
"""

import contextlib
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch_xla.distributed.parallel_loader import MpDeviceLoader, ParallelLoader, PerDeviceLoader
from torch_xla.utils import keyd_queue

from xla_magics.base.frames import frames, is_in_a_for_line, package_of
from xla_magics.base.patching import replace, wrap
from xla_magics.training.batches import tensors_in
from xla_magics.xla.loaders.feeding import FedCore, Feeding, end_pass
from xla_magics.xla.memory import tensor_bytes

_JOIN_SECONDS = 2.0
_FORK_SECONDS = 5.0

_open: weakref.WeakKeyDictionary[ParallelLoader, FedCore] = weakref.WeakKeyDictionary()


def close_all(core: FedCore) -> None:
    """Close the loaders that a core's loops have left open. Call it on that core's thread."""
    for loader in _open_loaders(core):
        _close(loader, core, is_own_thread=True)


def queued_bytes(core: FedCore) -> int:
    """Return the size of the batches that wait for the cell's loop, on the device or the host."""
    return sum((each._fetched - each._taken) * each._batch_bytes for each in _open_loaders(core))


def place_in_pass(batches: Any) -> tuple[int, int] | None:
    """Return how many batches a loader's iterator has given and its length, if it has one."""
    if not hasattr(batches, "_length"):  # kept, since a sampler may count its batches at each call
        batches._length = 0
        with contextlib.suppress(TypeError, NotImplementedError):
            batches._length = len(batches)
    is_on_device = isinstance(batches, PerDeviceLoader)
    taken = batches._loader._taken if is_on_device else batches._num_yielded
    return (taken, batches._length) if batches._length else None


def install(feeding: Feeding) -> None:
    core_here, this_thread = feeding.core_here, feeding.thread

    @wrap(ParallelLoader, "__init__")
    def start(
        original: Callable[..., Any], loader: ParallelLoader, *args: Any, **kwargs: Any
    ) -> None:
        loader._fed_core = core = core_here()
        loader._fetched = loader._taken = loader._batch_bytes = 0
        if core:
            core.seeds.resume_background()
            loader._changes_before = core.batch_norm.changes
        loader._has_forked = threading.Event()
        original(loader, *args, **kwargs)
        if core:
            _open[loader] = core
            # A worker that is forked while this thread holds a lock in C++ would hang on it.
            if getattr(loader._cpu_loader, "num_workers", 0):
                with core.during("data"):
                    loader._has_forked.wait(_FORK_SECONDS)

    @wrap(ParallelLoader, "_loader_worker")
    def read_ahead(original: Callable[..., Any], loader: ParallelLoader) -> None:
        this_thread.core = loader._fed_core
        this_thread.device_loader = loader
        try:
            original(loader)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the workers
            loader._exception_queue.put(error)
            for queues in loader._queues.values():  # left open when the loader fails to start
                queues.cpu_loader_queue.close_write()
        finally:
            loader._has_forked.set()

    @wrap(keyd_queue.Queue, "put")
    def put(original: Callable[..., Any], queue: keyd_queue.Queue, batch: object) -> None:
        if loader := this_thread.device_loader:
            loader._fetched += 1
            loader._has_forked.set()
        original(queue, batch)

    @wrap(ParallelLoader, "next_item")
    def next_item(
        original: Callable[..., Any], loader: ParallelLoader, device: torch.device
    ) -> Any:
        core = core_here()
        if core is None:
            return original(loader, device)
        core.seeds.resume_background()
        with core.waiting_for_batch():
            item = original(loader, device)
        if item is None:
            # This joins the thread, so that its error is there to be raised.
            _close(loader, core, is_own_thread=True)
            end_pass(core, loader._changes_before)
        elif not loader._taken:
            loader._batch_bytes = tensor_bytes(tensors_in(item))
        if item is not None and not _is_in_a_loop():
            core.seeds.pause_background()  # the iterator may be kept for long
        loader._taken += 1
        return item

    def close_abandoned(loader: ParallelLoader, core: FedCore) -> None:
        _close(loader, core, is_own_thread=core_here() is core)

    @wrap(MpDeviceLoader, "__iter__")
    def iterate(original: Callable[..., Any], loader: MpDeviceLoader) -> Any:
        core = core_here()
        if core is None:
            return original(loader)
        core.seeds.resume_background()
        batches = original(loader)
        weakref.finalize(batches, close_abandoned, loader._parallel_loader, core)  # after a `break`
        weakref.finalize(batches, feeding.leave_pass, core, core.batch_norm.changes)
        return batches


def _open_loaders(core: FedCore) -> list[ParallelLoader]:
    return [loader for loader, owner in list(_open.items()) if owner is core]


def _close(loader: ParallelLoader, core: FedCore, is_own_thread: bool) -> None:
    """Drop a loader's batches and end its threads. Only the core's own thread waits for them."""
    if _open.pop(loader, None) is None:
        return
    replace(loader, _done=True)
    for queues in loader._queues.values():
        for queue in (queues.queue, queues.cpu_loader_queue):
            queue.close()
            queue._items.clear()
    if is_own_thread:
        core.seeds.resume_background()
        for thread in loader._threads:
            thread.join(_JOIN_SECONDS)
        if not any(thread.is_alive() for thread in loader._threads):
            core.seeds.end_pass()


def _is_in_a_loop() -> bool:
    """Whether a loop takes this batch, and not a single `next` in the notebook."""
    callers = (each for each in frames() if package_of(each) not in ("xla_magics", "torch_xla"))
    frame = next(callers, None)
    return frame is None or package_of(frame) != "__main__" or is_in_a_for_line(frame)
