"""Device loaders without their threads, and the batches that they would have prefetched."""

import gc
import queue
import weakref
from collections.abc import Sized
from typing import Any

import torch
import torch_xla.distributed.parallel_loader as pl
import torch_xla.utils.utils as xu
from torch.utils.data import DataLoader

from xla_magics.runtime.memory import bytes_per_core


def resize_loaders(old: int, new: int) -> bool:
    """Give a new batch to the DataLoaders that the notebook built. Returns whether it had any."""
    loaders = [each for each in gc.get_objects() if issubclass(type(each), DataLoader)]
    loaders = [loader for loader in loaders if loader.batch_size == old]
    for loader in loaders:
        vars(loader)["batch_size"] = loader.batch_sampler.batch_size = new
    return bool(loaders)


def _with_few_workers(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Workers would prepare batches that nobody takes. One stays where it has set-up to do."""
    if loader.num_workers and loader.worker_init_fn:
        vars(loader).update(num_workers=1, prefetch_factor=1)
    else:
        vars(loader).update(num_workers=0, timeout=0)
    return loader


class Feed:
    """One pass over a loader. It uploads a batch only when the loop asks for it."""

    def __init__(self, loader: Any, queue_size: int, threads: int) -> None:
        self._batches = iter(loader)
        # Each upload thread holds a queue's worth of batches while it waits for room in the queue.
        self._depth = queue_size * (1 + threads)
        try:
            self._remaining = len(loader) if isinstance(loader, Sized) else None
        except TypeError:  # a DataLoader over an IterableDataset
            self._remaining = None
        self.batch_bytes = 0
        self.ended = False

    @property
    def prefetched(self) -> int:
        """The most that wait on the device at once, which is when the pass begins."""
        if self.ended:
            return 0
        return self._depth if self._remaining is None else min(self._depth, self._remaining - 1)

    def fetch(self) -> Any:
        batch = None if self.ended else next(self._batches, None)
        self.ended = batch is None
        return batch


class Loaders:
    def __init__(self) -> None:
        self._feeds: weakref.WeakKeyDictionary[Any, Feed] = weakref.WeakKeyDictionary()
        self._latest: Feed | None = None
        self.shapes: list[tuple[tuple[int, ...], ...]] = []  # of each batch fetched

    def install(self) -> None:
        # The class is changed in place, since the notebook may have imported it by name.
        pl.ParallelLoader.__init__ = lambda loader, *args, **kwargs: self._open(
            loader, *args, **kwargs
        )
        pl.ParallelLoader.next_item = lambda loader, device: self._next(loader, device)
        pl.ParallelLoader.close = lambda loader: self._feeds.pop(loader, None)
        make_iterator = DataLoader._get_iterator
        DataLoader._get_iterator = lambda loader: make_iterator(_with_few_workers(loader))

    @property
    def prefetched_batches(self) -> int:
        return sum(feed.prefetched for feed in self._feeds.values())

    @property
    def prefetched_bytes(self) -> int:
        return sum(feed.prefetched * feed.batch_bytes for feed in self._feeds.values())

    def forget(self) -> None:
        self._feeds.clear()
        self.shapes.clear()

    def end_current_pass(self) -> bool:
        if self._latest is None or self._latest.ended:
            return False
        self._latest.ended = True
        return True

    def _open(
        self,
        loader: Any,
        cpu_loader: Any,
        devices: Any,
        batchdim: int = 0,
        batches_per_execution: int = 1,
        loader_prefetch_size: int = 16,
        device_prefetch_size: int = 8,
        host_to_device_transfer_threads: int = 1,
        input_sharding: Any = None,
    ) -> None:
        loader._cpu_loader = cpu_loader
        loader._devices = [torch.device(device) for device in devices]
        loader._batches_per_execution = batches_per_execution
        loader._input_sharding = input_sharding
        loader._exception_queue = queue.Queue()
        self._feeds[loader] = Feed(
            cpu_loader, device_prefetch_size, host_to_device_transfer_threads
        )

    def _next(self, loader: Any, device: torch.device) -> Any:
        feed = self._latest = self._feeds.get(loader)
        batch = None if feed is None else feed.fetch()
        if feed is None or batch is None:
            return None
        with torch.no_grad():
            (batch,) = loader.send_cpu_data_to_device([batch], device)
        tensors: list[torch.Tensor] = []
        xu.for_each_instance(batch, torch.is_tensor, tensors.append)
        feed.batch_bytes = max(feed.batch_bytes, sum(map(bytes_per_core, tensors)))
        self.shapes.append(tuple(tuple(tensor.shape) for tensor in tensors))
        return batch
