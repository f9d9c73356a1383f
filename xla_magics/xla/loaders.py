"""Data loaders on a core: errors surface, waits are timed, and nothing outlives its loop."""

import contextlib
import itertools
import os
import threading
import time
import traceback
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import dataloader
from torch_xla.distributed import parallel_loader
from torch_xla.utils import keyd_queue

from xla_magics.base.frames import cell_line, frames, is_in_a_for_line, package_of
from xla_magics.base.patching import replace, wrap
from xla_magics.sharing.values.random_state import mix
from xla_magics.training.gathering import pass_recorder
from xla_magics.training.seeds import PrivateStream
from xla_magics.xla import current_core
from xla_magics.xla.memory import tensor_bytes
from xla_magics.xla.probes.batches import HASHED_BATCHES, hash_tensors, tensors_in

if TYPE_CHECKING:
    from xla_magics.cluster.worker.core import Core

_JOIN_SECONDS = 2.0
_FORK_SECONDS = 5.0

_feeding = threading.local()  # on a loader's thread, `core` is the core that it feeds
_forking = threading.Lock()
_open: weakref.WeakKeyDictionary[Any, "Core"] = weakref.WeakKeyDictionary()


def install() -> None:
    _hook_device_loaders()
    _hook_data_loaders()
    pass_recorder.install(lambda: core.passes if (core := _core_fed()) else None)


def close_all(core: "Core") -> None:
    """A loop that was left early keeps batches on the device, with its threads and workers."""
    for loader in [loader for loader, owner in list(_open.items()) if owner is core]:
        _close(loader, core)


def queued_bytes(core: "Core") -> int:
    """Of the batches that wait for the cell's loop, on the device or on the host."""
    loaders = [loader for loader, owner in list(_open.items()) if owner is core]
    return sum((loader._fetched - loader._taken) * loader._batch_bytes for loader in loaders)


def place_in_pass(batches: Any) -> tuple[int, int] | None:
    """How many a loader's iterator has given, and its length."""
    if not hasattr(batches, "_length"):  # a sampler may count its batches at every call
        batches._length = 0
        with contextlib.suppress(TypeError, NotImplementedError):
            batches._length = len(batches)
    is_on_device = isinstance(batches, parallel_loader.PerDeviceLoader)
    taken = batches._loader._taken if is_on_device else batches._num_yielded
    return (taken, batches._length) if batches._length else None


def _close(loader: Any, core: "Core") -> None:
    if _open.pop(loader, None) is None:
        return
    replace(loader, _done=True)
    for queues in loader._queues.values():
        for queue in (queues.queue, queues.cpu_loader_queue):
            queue.close()
            queue._items.clear()
    if current_core() is core:
        core.seeds.resume_background()
        for thread in loader._threads:
            thread.join(_JOIN_SECONDS)
        if not any(thread.is_alive() for thread in loader._threads):
            core.seeds.end_pass()


def _end_pass(core: "Core", changes_before: int) -> None:
    if core.probe:
        core.statistics.end_pass(changes_before)


def _leave_pass(core: "Core", changes_before: int) -> None:
    if current_core() is core:
        core.statistics.leave_pass(changes_before)


def _hook_device_loaders() -> None:
    @wrap(parallel_loader.ParallelLoader, "__init__")
    def start(original: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        loader._fed_core = core = current_core()
        loader._fetched = loader._taken = loader._batch_bytes = 0
        if core:
            core.seeds.resume_background()
            loader._changes_before = core.statistics.changes
        loader._has_forked = threading.Event()
        original(loader, *args, **kwargs)
        if core:
            _open[loader] = core
            # A worker that is forked while this thread holds a lock in C++ would hang on it.
            if getattr(loader._cpu_loader, "num_workers", 0):
                with core.gate.during("data"):
                    loader._has_forked.wait(_FORK_SECONDS)

    @wrap(parallel_loader.ParallelLoader, "_loader_worker")
    def read(original: Any, loader: Any) -> None:
        _feeding.core, _feeding.loader = loader._fed_core, loader
        try:
            original(loader)
        except BaseException as error:  # torch_xla lets the thread die, and the epoch just ends
            traceback.clear_frames(error.__traceback__)  # they hold the workers
            loader._exception_queue.put(error)
            for queues in loader._queues.values():  # left open when the loader fails to start
                queues.cpu_loader_queue.close_write()
        finally:
            loader._has_forked.set()

    @wrap(keyd_queue.Queue, "put")
    def put(original: Any, queue: Any, batch: Any) -> None:
        if loader := getattr(_feeding, "loader", None):
            loader._fetched += 1
            loader._has_forked.set()
        original(queue, batch)

    @wrap(parallel_loader.ParallelLoader, "next_item")
    def next_item(original: Any, loader: Any, device: Any) -> Any:
        if (core := current_core()) is None:
            return original(loader, device)
        core.seeds.resume_background()
        with _waiting(core):
            item = original(loader, device)
        if item is None:
            _close(loader, core)  # joins the thread, so that its error is there to be raised
            _end_pass(core, loader._changes_before)
        elif not loader._taken:
            loader._batch_bytes = tensor_bytes(tensors_in(item))
        if item is not None and not _is_in_a_loop():
            core.seeds.pause_background()  # the iterator may be kept for long
        loader._taken += 1
        return item

    @wrap(parallel_loader.MpDeviceLoader, "__iter__")
    def iterate(original: Any, loader: Any) -> Any:
        if (core := current_core()) is None:
            return original(loader)
        core.seeds.resume_background()
        batches = original(loader)
        weakref.finalize(batches, _close, loader._parallel_loader, core)  # after a `break`
        weakref.finalize(batches, _leave_pass, core, core.statistics.changes)
        return batches


def _hook_data_loaders() -> None:
    @wrap(dataloader._BaseDataLoaderIter, "__init__")
    def start(original: Any, batches: Any, loader: Any) -> None:
        original(batches, loader)
        if core := _core_fed():
            replace(batches, _base_seed=mix(batches._base_seed, core.rank))  # the workers' seed
            _feeding.seeds, _feeding.pid = core.seeds, os.getpid()
            if core.probe and (loading := core.probe.activity.loading).workers is None:
                loading.workers = loader.num_workers
                loading.batch = getattr(loader.batch_sampler, "batch_size", None)

    @wrap(dataloader.DataLoader, "__iter__")
    def iterate(original: Any, loader: Any) -> Any:
        batches = original(loader)
        if fed := getattr(_feeding, "loader", None):
            fed._has_forked.set()
        if core := current_core():
            batches._changes_before = core.statistics.changes
            weakref.finalize(batches, _leave_pass, core, core.statistics.changes)
        return batches

    @wrap(dataloader._DatasetKind, "create_fetcher")
    def create_fetcher(original: Any, *args: Any) -> Any:
        if getattr(_feeding, "pid", os.getpid()) != os.getpid():  # in a forked worker
            _feeding.seeds.seed_pipelines(mix(torch.initial_seed()))
        return original(*args)

    @wrap(dataloader._MultiProcessingDataLoaderIter, "__init__")
    def start_workers(original: Any, batches: Any, loader: Any) -> None:
        with _forking:  # filelock, which torch imports, refuses two threads that fork at once
            original(batches, loader)

    @wrap(dataloader._SingleProcessDataLoaderIter, "__init__")
    def start_without_workers(original: Any, batches: Any, loader: Any) -> None:
        original(batches, loader)
        if (core := _core_fed()) and not hasattr(type(loader.dataset), "seeds_its_batches"):
            fetcher = _PrivateFetcher(batches._dataset_fetcher, core, batches._base_seed)
            replace(batches, _dataset_fetcher=fetcher)

    @wrap(dataloader._BaseDataLoaderIter, "__next__")
    def next_batch(original: Any, batches: Any) -> Any:
        if core := current_core():
            try:
                with _waiting(core):
                    batch = original(batches)
            except StopIteration:
                _end_pass(core, getattr(batches, "_changes_before", core.statistics.changes))
                raise
        else:
            batch = original(batches)
        if (core := _core_fed()) and (probe := core.probe):
            hashes = probe.activity.loading.batch_hashes
            if len(hashes) < HASHED_BATCHES:
                hashes.append(hash_tensors(batch))
        return batch


class _PrivateFetcher:
    """Only the fetch draws from the core's own stream: samplers must agree across cores."""

    def __init__(self, fetcher: Any, core: "Core", seed: int) -> None:
        self._fetcher, self._core, self._stream = fetcher, core, PrivateStream(seed)
        self._seeds = itertools.count(seed)

    def fetch(self, indices: Any) -> Any:
        seeds = self._core.seeds
        if current_core():
            lent = seeds.fetching_here(self._stream, next(self._seeds))
        else:
            lent = seeds.fetching_in_background(self._stream, is_ours=_core_fed() is not None)
        with lent:
            return self._fetcher.fetch(indices)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetcher, name)


def _is_in_a_loop() -> bool:
    """False if the notebook has asked for one batch with `next`."""
    callers = (each for each in frames() if package_of(each) not in ("xla_magics", "torch_xla"))
    frame = next(callers, None)
    return frame is None or package_of(frame) != "__main__" or is_in_a_for_line(frame)


def _core_fed() -> "Core | None":
    return current_core() or getattr(_feeding, "core", None)


@contextlib.contextmanager
def _waiting(core: "Core") -> Iterator[None]:
    probe, started = core.probe, time.perf_counter()
    if probe is None or core.gate.phase != "running":
        yield
        return
    if probe.activity.loading.line is None:
        probe.activity.loading.line = cell_line(probe.filename)
    with core.gate.during("data"):
        yield
    probe.waited_for_batch(time.perf_counter() - started)
