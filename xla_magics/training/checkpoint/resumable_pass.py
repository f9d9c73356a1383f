"""One pass over the user's loader, which can begin at any batch and gives the same ones again.

The pass runs on a copy of that loader. Its indices are drawn beforehand, and each batch is loaded
under a seed of its own, so it does not matter which worker gets it, or how many came before.

torchdata's `StatefulDataLoader` is not used: it would replace the user's loader, runs ahead of the
loop inside `MpDeviceLoader`, and does not keep its workers' generators.
"""

import contextlib
import copy
import itertools
import operator
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import wrapt
import xxhash
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from xla_magics.sharing.values.random_state import mix
from xla_magics.training.checkpoint.randomness import RootSeeds, generators_in, reseed
from xla_magics.training.gathering.sampler_pass import sampler_of

_MOST_SAMPLES = 20_000_000  # in one pass of one core
_MOST_ROUNDS = 4  # a sampler's length may be a guess, but past this many lengths it is endless


class ResumablePass:
    """One pass over a loader, in an order that follows from its place in the run."""

    def __init__(self, source: Any, roots: RootSeeds, place: tuple[int, ...], rank: int) -> None:
        """Draw the order. The global generators must be seeded for `place` already."""
        self._source = source
        self._roots = roots
        self._place = (*place, rank)
        self._loader = loader = getattr(source, "_loader", source)  # inside an MpDeviceLoader
        # Without workers, MpDeviceLoader's thread draws from the generators that the loop uses.
        self.generators_lock = threading.Lock()
        self.is_closed = False
        self.batch_size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
        self.why_inexact: str | None = None  # why a resumed pass may give other batches
        self._order: list[Any] = []
        why_unseeded = None
        if not isinstance(loader, Sequence):
            why_unseeded = _why_not_indexed(loader) or self._draw_order(place)
        if why_unseeded:
            self.why_inexact = (
                f"{why_unseeded}, so the batches that were done are loaded again and dropped"
            )
        self.is_seeded = why_unseeded is None
        self.length = len(self._order) or operator.length_hint(source)
        self.digest = xxhash.xxh64_hexdigest(repr(self._order).encode())

    def batches_after(self, skipped: int) -> Iterable[Any]:
        """The batches that follow the first `skipped`."""
        if not self._order:
            return itertools.islice(self._source, skipped, None)
        loader: Iterable[Any] = copy.copy(self._loader)
        vars(loader).update(
            dataset=_SeededDataset(
                self._loader.dataset, _SeededFetcher(self._loader, self._roots, self)
            ),
            batch_sampler=_DrawnBatchSampler(self._loader, self._order, self._place, skipped),
            collate_fn=_as_it_is,
            persistent_workers=False,
            in_order=True,
        )
        if self._source is self._loader:
            return loader
        on_device: Iterable[Any] = copy.copy(self._source)
        vars(on_device).update(_loader=loader, _parallel_loader=None)
        return on_device

    def close(self) -> None:
        """Keep the loader's thread from loading, and so seeding, any more."""
        self.is_closed = True
        with self.generators_lock:  # waits for a batch that is being loaded
            pass

    def _draw_order(self, place: tuple[int, ...]) -> str | None:
        """Draw all the indices of this pass. Returns why that failed, or None.

        A sampler's own generator is left as it was, for the next epoch.
        """
        most = _MOST_ROUNDS * len(self._loader)
        sampler = self._loader._index_sampler
        generators = generators_in([sampler])
        of_the_dataset = generators_in([self._loader.dataset]) if generators else []
        with contextlib.ExitStack() as afterwards:
            for generator in (each for each in generators if each not in of_the_dataset):
                if isinstance(generator, torch.Generator):
                    afterwards.callback(generator.set_state, generator.get_state())
                    generator.manual_seed(mix(generator.initial_seed(), place))
                else:
                    self.why_inexact = (
                        f"its sampler draws from a {type(generator).__name__} of its own"
                    )
            order = [copy.copy(indices) for indices in itertools.islice(sampler, most + 1)]
        self._order = order if len(order) <= most else []
        return None if self._order else "its sampler does not end"


def _why_not_indexed(loader: object) -> str | None:
    """Why this loader's indices cannot be drawn beforehand, or None if they can."""
    if not (isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__):
        return f"it is a {type(loader).__name__}, and no plain DataLoader or MpDeviceLoader"
    if isinstance(loader.dataset, IterableDataset):
        return "its data set is iterable"
    if not 0 < operator.length_hint(loader) * (loader.batch_size or 1) <= _MOST_SAMPLES:
        return f"its sampler has no length, or one over {_MOST_SAMPLES:,}"
    return None


class _Indices(list[Any]):
    """The indices of one batch, with the place in the run that its seed follows from."""

    place: tuple[int, ...]


class _DrawnBatchSampler:
    """A batch sampler that gives the order which was drawn, from batch `first` on."""

    def __init__(
        self, loader: DataLoader, order: list[Any], place: tuple[int, ...], first: int
    ) -> None:
        self.sampler = sampler_of(loader)
        self.batch_size = getattr(loader.batch_sampler, "batch_size", None)
        self._is_batched = loader.batch_sampler is not None
        self._order = order
        self._place = place
        self._first = first

    def __len__(self) -> int:
        return len(self._order) - self._first

    def __iter__(self) -> Iterator[_Indices]:
        for number in range(self._first, len(self._order)):
            indices = _Indices(self._order[number] if self._is_batched else [self._order[number]])
            indices.place = *self._place, number
            yield indices


class _SeededFetcher:
    """Loads and collates one batch, after it has seeded all generators for that batch."""

    def __init__(self, loader: DataLoader, roots: RootSeeds, this_pass: ResumablePass) -> None:
        self._is_batched = loader.batch_sampler is not None
        self._roots = roots
        self._fetcher = _MapDatasetFetcher(
            loader.dataset, self._is_batched, loader.collate_fn, drop_last=False
        )
        # Only without workers does loading share the generators with the loop.
        self._pass = None if loader.num_workers else this_pass
        self._generators: list[Any] | None = None  # a worker may make its own when it starts

    def fetch(self, indices: _Indices) -> Any:
        with self._pass.generators_lock if self._pass else contextlib.nullcontext():
            if self._pass and self._pass.is_closed:
                raise StopIteration
            if self._generators is None:
                self._generators = generators_in([self._fetcher.dataset, self._fetcher.collate_fn])
            self._roots.seed("load", indices.place)
            for number, generator in enumerate(self._generators):
                reseed(generator, mix(self._roots.torch, indices.place, number))
            return self._fetcher.fetch([*indices] if self._is_batched else indices[0])


class _SeededDataset(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A proxy for the data set that loads whole batches through a `_SeededFetcher`.

    A `worker_init_fn` can treat it as the data set.
    """

    seeds_its_batches = True  # tells xla/loaders/data_loaders.py not to seed them again

    def __init__(self, dataset: Any, fetcher: _SeededFetcher) -> None:
        super().__init__(dataset)
        self._self_fetcher = fetcher

    def __getitems__(self, indices: _Indices) -> Any:
        return self._self_fetcher.fetch(indices)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _SeededDataset, (self.__wrapped__, self._self_fetcher)


def _as_it_is(batch: Any) -> Any:
    """The `collate_fn` for a batch that the fetcher has collated already."""
    return batch
