"""Device loaders without their threads, and the batches that they would have prefetched."""

import inspect
import operator
import queue
import weakref
from typing import Any

import torch
import torch_xla.distributed.parallel_loader as pl
import torch_xla.utils.utils as xu
from torch.utils.data import DataLoader

from xla_magics.base.patching import replace, wrap
from xla_magics.runtime.memory import bytes_per_core
from xla_magics.runtime.tracing.tensors import instances_of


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
        self._remaining = operator.length_hint(loader, self._depth + 1)
        self.batch_bytes = 0
        self.ended = False

    @property
    def prefetched(self) -> int:
        """The most that wait on the device at once, which is when the pass begins."""
        return 0 if self.ended else min(self._depth, self._remaining - 1)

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
        wrap(pl.ParallelLoader, "__init__")(self._open)
        wrap(pl.ParallelLoader, "next_item")(self._next)
        replace(pl.ParallelLoader, close=lambda loader: self._feeds.pop(loader, None))
        wrap(DataLoader, "_get_iterator")(lambda make, loader: make(_with_few_workers(loader)))

    @staticmethod
    def resize(old: int, new: int) -> bool:
        """Give a new batch to the notebook's DataLoaders. Returns whether it had any."""
        loaders = [loader for loader in instances_of(DataLoader) if loader.batch_size == old]
        for loader in loaders:
            vars(loader)["batch_size"] = loader.batch_sampler.batch_size = new
        return bool(loaders)

    @property
    def prefetched_batches(self) -> int:
        return sum(feed.prefetched for feed in self._feeds.values())

    @property
    def prefetched_bytes(self) -> int:
        return sum(feed.prefetched * feed.batch_bytes for feed in self._feeds.values())

    def forget(self) -> None:
        self._feeds.clear()
        self.shapes.clear()

    def end_current_pass(self) -> None:
        if self._latest is not None:
            self._latest.ended = True

    def _open(self, original: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(loader, *args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        for name in ("cpu_loader", "batches_per_execution", "input_sharding"):
            setattr(loader, f"_{name}", given[name])
        loader._devices = [torch.device(device) for device in given["devices"]]
        loader._exception_queue = queue.Queue()
        sizes = given["device_prefetch_size"], given["host_to_device_transfer_threads"]
        self._feeds[loader] = Feed(given["cpu_loader"], *sizes)

    def _next(self, _: Any, loader: Any, device: torch.device) -> Any:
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
