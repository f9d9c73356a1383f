"""Compares the data and the unsaved weights that a cell gives with those that a run began with."""

import contextlib
import math
import weakref
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, Sampler

from xla_magics.base.figures import MIB
from xla_magics.base.type_checks import is_kind
from xla_magics.integrations.registry import is_table
from xla_magics.sharing.changes.heap import held_by
from xla_magics.sharing.values.arrays import is_dense, is_on_device, size_of
from xla_magics.training.checkpoint.carried import fields
from xla_magics.training.checkpoint.carried.baseline import PART_SUFFIX, Mark
from xla_magics.training.checkpoint.carried.fields import FieldPath
from xla_magics.training.checkpoint.resuming import fingerprints
from xla_magics.training.checkpoint.resuming.fingerprints import Samples, Summary, are_alike
from xla_magics.training.context import LoopContext
from xla_magics.training.gathering.sampler_pass import sampler_of

Description = dict[str, Any]  # a data set's `length`, `indices` and `samples`

_ARRAYS_OF_A_VARIABLE = 6
_MOST_BYTES_FROM_A_DEVICE = 16 * MIB


class DataCheck:
    """Describes one run's data, and finds where it differs from the saved description.

    Make it before the loop's variables are put back.
    """

    def __init__(
        self, context: LoopContext, objects: Mapping[Mark, Any], saved: Mapping[str, Any]
    ) -> None:
        self._context = context
        self._saved = saved
        self._samples: dict[int, tuple[weakref.ref[Any], Samples]] = {}  # by the data set's id
        self._indices = weakref.WeakKeyDictionary[Any, dict[str, bytes]]()  # by sampler
        self._marks = {mark.path: mark for mark in objects}
        with context.uncounted():
            self._arrays = {
                mark.path: fingerprints.summarise(array) for mark, array in _some_arrays(objects)
            }
        self._sources = {
            mark.path: self._describe(each) for mark, each in _outermost_sources(objects)
        }
        self._samples_at_the_start = dict(self._samples)
        self._passes: dict[int, dict[str, Any]] = dict(saved.get("passes", {}))
        self._checked_passes: set[int] = set()

    @property
    def has_passes(self) -> bool:
        """Whether the loop has taken any batches through `run.batches`."""
        return bool(self._passes)

    def record(self) -> dict[str, Any]:
        """What a save keeps of the data."""
        return {"arrays": self._arrays, "sources": self._sources, "passes": self._passes}

    def forget_samples(self) -> None:
        """Compare no samples of the data sets seen so far, and keep the saved ones.

        This is for data sets that still have what an earlier loop set, which may show in a sample.
        """
        self._samples = {key: (dataset, {}) for key, (dataset, _) in self._samples.items()}
        for path, now in self._sources.items():
            now["samples"] = self._saved.get("sources", {}).get(path, now)["samples"]

    def other_sources(self) -> Iterator[str]:
        """How the data sets and loaders that the cell made before its loop differ."""
        for path, now in self._sources.items():
            then = self._saved.get("sources", {}).get(path, now)
            if difference := _difference(then, now):
                yield f"`{self._marks[path].text}` {difference}"

    def other_arrays(self, changed: Collection[FieldPath]) -> list[Mark]:
        """The tensors, arrays and tables that differ, and that the save does not replace."""
        saved: dict[FieldPath, Summary] = self._saved.get("arrays", {})
        return [
            self._marks[path]
            for path, now in self._arrays.items()
            if not are_alike(saved.get(path, now), now)
            and not any(path[:length] in changed for length in range(1, len(path) + 1))
        ]

    def inputs(self, only_if_varying: bool) -> set[FieldPath]:
        """The paths of the values from which the loop itself builds its data.

        With `only_if_varying`, only the passes whose data differs from epoch to epoch count.
        """
        passes = (each for each in self._passes.values() if each["varies"] or not only_if_varying)
        return {path for each in passes for path in each["inputs"]}

    def is_built_by_the_loop(self, loader: Any) -> bool:
        """Whether this loader's data set was not there when the loop began."""
        dataset = _dataset_of(loader)
        known = self._samples_at_the_start.get(id(dataset))
        return not (known and known[0]() is dataset)

    def begin_pass(
        self, loader: Any, epoch: int, number: int, recipe: Mapping[str, Any], is_as_before: bool
    ) -> str | None:
        """Note a pass's data, and return how it differs from the saved run's, if it does.

        `recipe` has the `inputs` and the `text` that make the loader. `is_as_before` tells that
        none of the saved inputs was edited.
        """
        now = self._describe(loader)
        then = self._passes.get(number)
        is_first = number not in self._checked_passes
        self._checked_passes.add(number)
        seen = {**recipe, "data": now, "epoch": epoch, "has seen more": False, "varies": False}
        self._passes[number] = seen
        if then is None:
            return None
        difference = _difference(then["data"], now)
        is_a_new_epoch = then["epoch"] != epoch
        # A loop may draw other data for each epoch, and after one epoch that has not shown yet.
        is_same_recipe = is_as_before and then["text"] == recipe["text"]
        may_vary = then["varies"] or (is_same_recipe and not then["has seen more"])
        if difference and is_first and not (may_vary and is_a_new_epoch):
            return difference
        seen["has seen more"] = then["has seen more"] or is_a_new_epoch
        seen["varies"] = then["varies"] or bool(difference)
        return None

    def _describe(self, source: object) -> Description:
        """The length, the indices and a few samples of a loader or a data set."""
        loader = getattr(source, "_loader", source)  # inside an MpDeviceLoader
        dataset = _dataset_of(source)
        samples = self._samples_of(dataset, loader)
        indices = self._indices_of(dataset, loader)
        return {"length": fingerprints.length_of(dataset), "indices": indices, "samples": samples}

    def _samples_of(self, dataset: object, loader: object) -> Samples:
        """A few samples, which are loaded only the first time that a data set is seen."""
        if id(dataset) in self._samples:
            reference, samples = self._samples[id(dataset)]
            if reference() is dataset:
                return samples
        in_a_worker = _may_use_a_worker(loader)
        with self._context.uncounted(), self._context.sharing_draws():
            samples = fingerprints.take_samples(dataset, in_a_worker)
        with contextlib.suppress(TypeError):  # a list has no weak reference
            self._samples[id(dataset)] = weakref.ref(dataset), samples
        return samples

    def _indices_of(self, dataset: object, loader: Any) -> dict[str, bytes]:
        sampler = None
        if is_kind(loader, DataLoader):
            sampler = sampler_of(loader)
            if is_kind(loader.sampler, (list, range, *fields.ARRAYS)):
                sampler = loader.sampler
        indices = fingerprints.describe_indices(dataset, sampler)
        if not is_kind(sampler, fields.ARRAYS):
            # As first seen, since a sampler may keep the indices that it drew for its last epoch.
            with contextlib.suppress(TypeError):  # a list has no weak reference
                indices = self._indices.setdefault(sampler, indices)
        return indices


def _dataset_of(source: Any) -> Any:
    loader = getattr(source, "_loader", source)  # inside an MpDeviceLoader
    return loader.dataset if is_kind(loader, DataLoader) else loader


def _may_use_a_worker(source: Any) -> bool:
    """Whether samples may be loaded in a forked process, as a loader's workers do."""
    if is_kind(source, DataLoader):
        return bool(source.num_workers)
    tensors = (each for each in held_by([source]) if is_kind(each, torch.Tensor))
    return fields.is_data_source(source) and all(each.is_cpu for each in tensors)


def _difference(then: Description, now: Description) -> str | None:
    """How a data set differs from its saved description, in words, or None."""
    if None not in (then["length"], now["length"]) and then["length"] != now["length"]:
        return f"had {then['length']:,} samples, and now has {now['length']:,}"
    if any(then["indices"].get(name, each) != each for name, each in now["indices"].items()):
        return "has other indices"
    for key, summary in now["samples"].items():
        if not are_alike(then["samples"].get(key, summary), summary):
            return f"gives another sample at index {key[0]:,}"
    return None


def _outermost_sources(objects: Mapping[Mark, Any]) -> list[tuple[Mark, Any]]:
    """The loaders and data sets that are not inside another."""
    found = {
        mark: value
        for mark, value in objects.items()
        if fields.is_data_source(value) and mark.is_followed
    }
    inner = {part for mark in found for part in mark.parts.values() if type(part) is Mark}
    return [
        (mark, value)
        for mark, value in found.items()
        if mark not in inner and not is_kind(value, Sampler)
    ]


def _some_arrays(objects: Mapping[Mark, Any]) -> Iterator[tuple[Mark, Any]]:
    """A few arrays of each variable, by which to compare it.

    Small matrices come first. A vector tells less, since the weights of all norm layers start
    alike.
    """
    by_variable: dict[Any, list[tuple[Mark, Any]]] = {}
    for mark, value in objects.items():
        if (
            mark.stamp is not None
            and not mark.path[0].endswith(PART_SUFFIX)
            and _is_readable(value)
        ):
            by_variable.setdefault(mark.path[0], []).append((mark, value))

    def small_matrices_first(pair: tuple[Mark, Any]) -> tuple[bool, int, str]:
        mark, array = pair
        return array.ndim < 2, math.prod(array.shape), mark.text

    for arrays in by_variable.values():
        arrays.sort(key=small_matrices_first)
        yield from arrays[:_ARRAYS_OF_A_VARIABLE]


def _is_readable(value: Any) -> bool:
    """Whether a value is an array or a table that is cheap enough to summarise."""
    if not is_kind(value, torch.Tensor):
        return is_kind(value, fields.ARRAYS) or is_table(value)
    if value.is_cuda or is_on_device(value):
        return size_of(value) <= _MOST_BYTES_FROM_A_DEVICE
    return is_dense(value)
