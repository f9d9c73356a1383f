"""Patches torch's `DataLoader`, so that each core augments its samples in a way of its own.

torch 2.8 draws the workers' seed from the global generator, which all cores share, and without
workers the samples draw from that generator itself. The other patches only observe, since torch has
no hook for a pass that begins or ends, or for a batch that is waited for.
"""

import itertools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, dataloader

from xla_magics.base.patching import replace, wrap
from xla_magics.sharing.values.random_state import mix
from xla_magics.training.seeds import PrivateStream, Seeds
from xla_magics.xla.loaders.feeding import Feeding, end_pass
from xla_magics.xla.probes.batches import HASHED_BATCHES, hash_tensors

_forking = threading.Lock()


def install(feeding: Feeding) -> None:
    core_here, this_thread = feeding.core_here, feeding.thread

    @wrap(dataloader._BaseDataLoaderIter, "__init__")
    def start(original: Callable[..., Any], batches: Any, loader: DataLoader) -> None:
        original(batches, loader)
        core = feeding.core_fed()
        if core is None:
            return
        replace(batches, _base_seed=mix(batches._base_seed, core.rank))  # the workers' seed
        this_thread.seeds = core.seeds
        this_thread.pid = os.getpid()
        loading = core.loading
        if loading and loading.workers is None:
            loading.workers = loader.num_workers
            loading.batch = getattr(loader.batch_sampler, "batch_size", None)

    @wrap(DataLoader, "__iter__")
    def iterate(original: Callable[..., Any], loader: DataLoader) -> Any:
        batches = original(loader)
        if device_loader := this_thread.device_loader:
            device_loader._has_forked.set()
        if core := core_here():
            batches._changes_before = core.batch_norm.changes
            weakref.finalize(batches, feeding.leave_pass, core, core.batch_norm.changes)
        return batches

    @wrap(dataloader._DatasetKind, "create_fetcher")
    def create_fetcher(original: Callable[..., Any], *args: Any) -> Any:
        """In a forked worker, seed the pipelines that have generators of their own."""
        if this_thread.seeds and this_thread.pid != os.getpid():
            this_thread.seeds.seed_pipelines(mix(torch.initial_seed()))
        return original(*args)

    @wrap(dataloader._MultiProcessingDataLoaderIter, "__init__")
    def start_workers(original: Callable[..., Any], batches: Any, loader: DataLoader) -> None:
        with _forking:  # filelock, which torch imports, refuses two threads that fork at once
            original(batches, loader)

    @wrap(dataloader._SingleProcessDataLoaderIter, "__init__")
    def start_without_workers(
        original: Callable[..., Any], batches: Any, loader: DataLoader
    ) -> None:
        original(batches, loader)
        core = feeding.core_fed()
        if core and not hasattr(type(loader.dataset), "seeds_its_batches"):
            own = _PrivateFetcher(batches._dataset_fetcher, feeding, core.seeds, batches._base_seed)
            replace(batches, _dataset_fetcher=own)

    @wrap(dataloader._BaseDataLoaderIter, "__next__")
    def next_batch(original: Callable[..., Any], batches: Any) -> Any:
        if core := core_here():
            try:
                with core.waiting_for_batch():
                    batch = original(batches)
            except StopIteration:
                end_pass(core, getattr(batches, "_changes_before", core.batch_norm.changes))
                raise
        else:
            batch = original(batches)
        fed = core or this_thread.core
        loading = None if fed is None else fed.loading
        if loading and len(loading.batch_hashes) < HASHED_BATCHES:
            loading.batch_hashes.append(hash_tensors(batch))
        return batch


class _PrivateFetcher:
    """Fetches samples with the core's own random stream. The sampler keeps the shared one."""

    def __init__(self, fetcher: Any, feeding: Feeding, seeds: Seeds, seed: int) -> None:
        self._fetcher = fetcher
        self._feeding = feeding
        self._seeds = seeds
        self._stream = PrivateStream(seed)
        self._batch_seeds = itertools.count(seed)

    def fetch(self, indices: Any) -> Any:
        if self._feeding.core_here():
            own_stream = self._seeds.fetching_here(self._stream, next(self._batch_seeds))
        else:
            is_ours = self._feeding.core_fed() is not None
            own_stream = self._seeds.fetching_in_background(self._stream, is_ours)
        with own_stream:
            return self._fetcher.fetch(indices)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetcher, name)
