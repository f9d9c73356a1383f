"""One pass over the user's loader, which can begin at any batch and gives the same ones again.

It is a copy of that loader. Its indices are drawn beforehand, and each batch is loaded under a seed
of its own, so it does not matter which worker gets it, or how many came before.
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
_MOST_ROUNDS = 4  # a sampler's length may be a guess


class ResumablePass:
    def __init__(self, source: Any, roots: RootSeeds, place: tuple[int, ...], rank: int) -> None:
        """The global generators are seeded for `place` already."""
        self._source, self._roots, self._place = source, roots, (*place, rank)
        self._loader = loader = getattr(source, "_loader", source)  # inside an MpDeviceLoader
        # Without workers, MpDeviceLoader's thread draws from the generators that the loop uses.
        self.generators = threading.Lock()
        self.is_closed = False
        self.batch_size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
        self.doubt: str | None = None  # about exactness
        self._order: list[Any] = []
        why = (
            None if isinstance(loader, Sequence) else _why_not_indexed(loader) or self._draw(place)
        )
        if why:
            self.doubt = f"{why}, so the batches that were done are loaded again and dropped"
        self.is_seeded = why is None
        self.length = len(self._order) or operator.length_hint(source)
        self.digest = xxhash.xxh64_hexdigest(repr(self._order).encode())

    def after(self, skipped: int) -> Iterable[Any]:
        if not self._order:
            return itertools.islice(self._source, skipped, None)
        loader: Iterable[Any] = copy.copy(self._loader)
        vars(loader).update(
            dataset=_Seeded(self._loader.dataset, _Fetcher(self._loader, self._roots, self)),
            batch_sampler=_Batches(self._loader, self._order, self._place, skipped),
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
        self.is_closed = True
        with self.generators:  # waits for a batch that is being loaded
            pass

    def _draw(self, place: tuple[int, ...]) -> str | None:
        """Returns why not. A sampler's own generator is left as it was, for the next epoch."""
        most = _MOST_ROUNDS * len(self._loader)
        sampler = self._loader._index_sampler
        generators = generators_in([sampler])
        of_data = generators_in([self._loader.dataset]) if generators else []
        with contextlib.ExitStack() as afterwards:
            for generator in (each for each in generators if each not in of_data):
                if isinstance(generator, torch.Generator):
                    afterwards.callback(generator.set_state, generator.get_state())
                    generator.manual_seed(mix(generator.initial_seed(), place))
                else:
                    self.doubt = f"its sampler draws from a {type(generator).__name__} of its own"
            order = [*map(copy.copy, itertools.islice(sampler, most + 1))]
        self._order = order if len(order) <= most else []
        return None if self._order else "its sampler does not end"


def _why_not_indexed(loader: Any) -> str | None:
    if not (isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__):
        return f"it is a {type(loader).__name__}, and no plain DataLoader or MpDeviceLoader"
    if isinstance(loader.dataset, IterableDataset):
        return "its data set is iterable"
    if not 0 < operator.length_hint(loader) * (loader.batch_size or 1) <= _MOST_SAMPLES:
        return f"its sampler has no length, or one over {_MOST_SAMPLES:,}"
    return None


class _Indices(list[Any]):
    place: tuple[int, ...]


class _Batches:
    """In the place of a batch sampler."""

    def __init__(self, loader: Any, order: list[Any], place: tuple[int, ...], first: int) -> None:
        self.sampler = sampler_of(loader)
        self.batch_size = getattr(loader.batch_sampler, "batch_size", None)
        self._is_batched = loader.batch_sampler is not None
        self._order, self._place, self._first = order, place, first

    def __len__(self) -> int:
        return len(self._order) - self._first

    def __iter__(self) -> Iterator[_Indices]:
        for number in range(self._first, len(self._order)):
            indices = _Indices(self._order[number] if self._is_batched else [self._order[number]])
            indices.place = *self._place, number
            yield indices


class _Fetcher:
    def __init__(self, loader: Any, roots: RootSeeds, feed: ResumablePass) -> None:
        self._is_batched, self._roots = loader.batch_sampler is not None, roots
        self._plain = _MapDatasetFetcher(loader.dataset, self._is_batched, loader.collate_fn, False)
        self._feed = None if loader.num_workers else feed
        self._generators: list[Any] | None = None  # a worker may make its own when it starts

    def fetch(self, indices: _Indices) -> Any:
        with self._feed.generators if self._feed else contextlib.nullcontext():
            if self._feed and self._feed.is_closed:
                raise StopIteration
            if self._generators is None:
                self._generators = generators_in([self._plain.dataset, self._plain.collate_fn])
            self._roots.seed("load", indices.place)
            for number, generator in enumerate(self._generators):
                reseed(generator, mix(self._roots.torch, indices.place, number))
            return self._plain.fetch([*indices] if self._is_batched else indices[0])


class _Seeded(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A `worker_init_fn` can treat it as the data set."""

    seeds_its_batches = True

    def __init__(self, dataset: Any, fetcher: _Fetcher) -> None:
        super().__init__(dataset)
        self._self_fetcher = fetcher

    def __getitems__(self, indices: _Indices) -> Any:
        return self._self_fetcher.fetch(indices)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _Seeded, (self.__wrapped__, self._self_fetcher)


def _as_it_is(batch: Any) -> Any:
    return batch
