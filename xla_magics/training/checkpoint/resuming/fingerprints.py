"""Small descriptions of arrays and data sets, by which another kernel can tell them apart."""

import contextlib
import functools
import math
import multiprocessing
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy
import torch
from torch.utils.data import IterableDataset, Subset

from xla_magics.base.debug_log import log_suppressed
from xla_magics.base.type_checks import is_a, is_kind
from xla_magics.integrations.registry import library_of_table
from xla_magics.sharing.values.arrays import digest
from xla_magics.sharing.values.random_state import RandomState, mix
from xla_magics.training.checkpoint.carried import contents
from xla_magics.training.checkpoint.carried.fields import ARRAYS, attributes_of
from xla_magics.training.checkpoint.randomness import RootSeeds, generators_in, reseed

Summary = str | tuple[Any, ...]  # exact, or a shape with a norm and a projection
Samples = dict[tuple[int, tuple[Any, ...]], Summary]  # by index, and by place in the sample

# Where samples are taken, as shares of a data set's length. The ends tell folds apart.
_SAMPLED_SHARES = (1.0, 0.0, 0.5, 0.85, 0.15, 0.7, 0.3, 0.95)
_LOADS_PER_SAMPLE = 3  # to see which of its parts repeat
_SAMPLING_SECONDS = 3.0  # after which no further sample is begun
_WORKER_SECONDS = 60.0  # for which a worker's samples are awaited
_MOST_ELEMENTS = 65_536  # that are read of one array
_MOST_EXACT_ELEMENTS = 4096  # in an array of integers that gets an exact digest
_MOST_LEAVES = 64  # that are read of one container in a sample
_MOST_DEPTH = 4  # of the containers in a sample
_TOLERANCE = 1e-4  # another host's CPU may round differently
_fork_lock = threading.Lock()


def summarise(array: Any) -> Summary:
    """A short description of a tensor, a NumPy array or a table, from a spread of its items.

    It is exact for text, tables and a few integers. Other numbers give a norm and a projection,
    which can be compared in spite of rounding.
    """
    if library := library_of_table(array):
        hashes = library.hash_rows(array, stride=len(array) // _MOST_ELEMENTS + 1)
        return f"{array.shape} {digest(hashes).hex()}"
    shape = tuple(array.shape)
    flat = (array.detach().cpu() if torch.is_tensor(array) else array).reshape(-1)
    picked = flat[:: len(flat) // _MOST_ELEMENTS + 1]
    if torch.is_tensor(picked):
        picked = (picked.double() if picked.is_floating_point() else picked).numpy()
    if picked.dtype.kind not in "fiub":  # it holds no numbers
        return f"{shape} {mix([each for each in picked.tolist() if type(each) is str])}"
    if picked.dtype.kind != "f" and picked.dtype.itemsize > 1 and len(flat) <= _MOST_EXACT_ELEMENTS:
        return f"{shape} {digest(picked.astype(numpy.int64)).hex()}"
    values = numpy.nan_to_num(picked.astype(numpy.float64), posinf=0, neginf=0)
    projection = (values * _direction()[: len(values)]).sum()
    return shape, math.sqrt((values * values).sum()), float(projection)


def are_alike(one: Summary, other: Summary) -> bool:
    """Whether two summaries describe the same values, but for rounding."""
    if isinstance(one, str) or isinstance(other, str):
        return one == other
    shape, norm, projection = one
    other_shape, other_norm, other_projection = other
    gap = max(abs(norm - other_norm), abs(projection - other_projection))
    return bool(shape == other_shape and gap <= _TOLERANCE * norm)


@functools.cache
def _direction() -> Any:
    """The fixed random vector on which arrays are projected."""
    return numpy.random.RandomState(0).standard_normal(_MOST_ELEMENTS + 1)


def describe_indices(dataset: Any, sampler: Any) -> dict[str, bytes]:
    """Digests of the row numbers that a `Subset` or a sampler was given, in any order."""
    lists = {"the sampler": sampler, **attributes_of(sampler)}
    lists = {name: each for name, each in lists.items() if each is not dataset}
    depth = 0
    while is_kind(dataset, Subset):
        lists[f"subset {depth}"] = dataset.indices
        dataset = dataset.dataset
        depth += 1
    digests = {}
    for name, each in lists.items():
        with contextlib.suppress(TypeError, ValueError):  # it holds something else
            rows = numpy.asarray(each if is_kind(each, (list, range, *ARRAYS)) else [])
            if rows.dtype.kind in "iu":
                digests[name] = digest(numpy.sort(rows.astype(numpy.int64), axis=None))
    return digests


def length_of(dataset: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(dataset)
    return None


def take_samples(dataset: Any, in_a_worker: bool) -> Samples:
    """Summaries of a few samples under fixed seeds, without the parts that do not repeat."""
    if is_kind(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
        return {}
    if in_a_worker:  # a file that it opens on first use must not be open when the workers start
        return _in_a_worker(lambda: _load_samples(dataset))
    with _keeping_generators(dataset):
        return _load_samples(dataset)


def _load_samples(dataset: Any) -> Samples:
    length = length_of(dataset) or 0
    deadline = time.monotonic() + _SAMPLING_SECONDS
    generators = generators_in([dataset])
    if not length:
        return {}
    samples = Samples()
    varying = set()  # the places in a sample that differ from load to load
    for index in dict.fromkeys(round(share * (length - 1)) for share in _SAMPLED_SHARES):
        loads = []
        for _ in range(_LOADS_PER_SAMPLE):
            RootSeeds(0, 0, 0).seed("sample", index)
            for number, generator in enumerate(generators):
                reseed(generator, mix("sample", index, number))
            try:
                loads.append(dict(_leaves(dataset[index], ())))
            except Exception:  # it may need other keys, or a worker's set-up: the loop will tell
                log_suppressed("loading a sample by which to recognise a data set")
                return {}
        first, *others = loads
        varying |= {
            place for place in first if any(other.get(place) != first[place] for other in others)
        }
        samples |= {(index, place): summary for place, summary in first.items()}
        if time.monotonic() > deadline:
            break
    return {key: summary for key, summary in samples.items() if key[1] not in varying}


def _leaves(value: Any, place: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Summary]]:
    """A summary of each array, number and text in a sample, with its place in the sample."""
    if is_kind(value, (*ARRAYS, numpy.generic, float)) or is_a(value, "PIL.Image", "Image"):
        yield place, summarise(value if torch.is_tensor(value) else numpy.asarray(value))
    elif type(value) in (bool, int, str, bytes):
        yield place, str(mix(value))
    elif is_kind(value, (list, tuple)) and value and all(type(each) is int for each in value):
        yield place, str(mix([*value]))
    elif len(place) < _MOST_DEPTH:
        is_listed = is_kind(value, (list, tuple))
        named = value if is_kind(value, Mapping) else attributes_of(value)
        items = list(enumerate(value) if is_listed else named.items())
        for key, part in items[:_MOST_LEAVES]:
            yield from _leaves(part, (*place, str(key)))


@contextlib.contextmanager
def _keeping_generators(dataset: Any) -> Iterator[None]:
    """Put the global generators and the data set's own back as they were, afterwards."""
    shared = RandomState.capture()
    own = [(each, contents.contents_of(each)) for each in generators_in([dataset])]
    try:
        yield
    finally:
        shared.restore()
        for generator, state in own:
            contents.refill(generator, state)


def _in_a_worker(load: Callable[[], Samples]) -> Samples:
    """The samples that `load` gives in a forked process, or none if that dies or hangs."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def work() -> None:
        torch.set_num_threads(1)  # the parent's threads are not in a fork
        sender.send(load())

    worker = context.Process(target=work, daemon=True)
    with _fork_lock, sender:
        worker.start()
    try:
        with receiver, contextlib.suppress(EOFError):  # it has died, as the loader's will
            samples: Samples = receiver.recv() if receiver.poll(_WORKER_SECONDS) else {}
            return samples
        return {}
    finally:
        worker.kill()
        worker.join()
