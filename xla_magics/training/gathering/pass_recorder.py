"""Records the indices that a core's samplers really give, for `gather` to order by."""

import array
import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import dataloader

from xla_magics.base.frames import frames
from xla_magics.base.patching import wrap
from xla_magics.sharing.values import buffers
from xla_magics.training.gathering.sampler_pass import SamplerPass, sampler_of
from xla_magics.training.gathering.subsets import RowSubset, cuts_of

_NOT_A_LOOP = ("torch.utils.data", "xla_magics.training.gathering.gather")
_MOST_ROUNDS = 4  # of a sampler that may never end


@dataclass(eq=False)
class _Record:
    sampler: Callable[[], Any]
    cell: Hashable
    length: int
    indices: "array.array[int]"
    cuts: list[RowSubset]
    updates: int  # the core's, when it began
    has_trained: bool | None = None  # None while no later pass has begun
    has_rivals: bool = False
    has_training_rivals: bool = False
    is_repeat: bool = False
    is_gathered: bool = False


class Passes:
    def __init__(self) -> None:
        self.updates = 0
        self._records: list[_Record] = []  # one for each sampler, the latest last
        self._cell: Hashable = None

    def begin_run(self, cell: Hashable) -> None:
        """A cell that is run again replaces its predictions."""
        self._cell, self._records = cell, [each for each in self._records if each.cell != cell]

    def add(self, sampler: Any, data: Any, indices: Iterable[int], updates: int) -> None:
        """`updates` is the count at the beginning of this pass."""
        order = array.array("q", indices)
        new = _Record(weakref.ref(sampler), self._cell, len(data), order, cuts_of(data), updates)
        records = self._records
        if records and records[-1].has_trained is None:
            records[-1].has_trained = updates > records[-1].updates
        old = next((each for each in records if each.sampler() is sampler), None)
        if old and not old.is_gathered:
            new.is_repeat = is_same = old.indices == new.indices
            new.has_rivals = old.has_rivals or not (is_same or old.has_trained)
            new.has_training_rivals = old.has_training_rivals or not is_same
        self._records = [*(each for each in records if each is not old), new]

    def report(self, gathered: Any = None) -> tuple[SamplerPass, ...]:
        """`gathered` is the sampler or the data set whose predictions are being taken now."""
        passes = []
        for each in self._records:
            has_trained = (
                self.updates > each.updates if each.has_trained is None else each.has_trained
            )
            # A loader that goes over its last epoch once more, and does not train, is predicting.
            is_predicting = each.is_repeat and not has_trained
            has_rivals = each.has_rivals or (each.has_training_rivals and not is_predicting)
            is_asked_for = gathered is not None and each.sampler() is gathered
            each.is_gathered |= is_asked_for
            own = SamplerPass(each.length, each.indices, has_trained, has_rivals, is_asked_for)
            passes.append(_with_wholes(own, each.cuts, gathered))
        return tuple(passes)


def _with_wholes(own: SamplerPass, cuts: Sequence[RowSubset], gathered: Any) -> SamplerPass:
    """Adds the same pass by the row numbers of each larger data set."""
    if not cuts:
        return own
    cut, *further = cuts
    whole = replace(
        own,
        length=cut.whole_length,
        indices=array.array("q", map(cut.rows.__getitem__, own.indices)),
        is_of_the_source=id(gathered) == cut.whole_id,
    )
    rows = buffers.digest(cut.rows.tobytes())
    return replace(own, rows=rows, in_whole=_with_wholes(whole, further, gathered))


def install(passes_here: Callable[[], Passes | None]) -> None:
    @wrap(dataloader._BaseDataLoaderIter, "__init__", "_reset")
    def begin(original: Any, batches: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        original(batches, loader, *args, **kwargs)
        passes = passes_here()
        is_indexed = batches._dataset_kind == dataloader._DatasetKind.Map
        is_recorded = is_indexed and isinstance(loader.dataset, Sized)
        batches._recording = _Recording(passes, loader) if passes and is_recorded else None

    @wrap(dataloader._BaseDataLoaderIter, "_next_index")
    def next_index(original: Any, batches: Any) -> Any:
        if (recording := getattr(batches, "_recording", None)) is None:
            return original(batches)
        try:
            index = original(batches)
        except StopIteration:
            recording.end()
            raise
        recording.add(index)
        return index

    @wrap(torch.utils.data.DistributedSampler, "__iter__")
    def deal(original: Any, sampler: Any) -> Any:
        """For a loop that takes the indices itself."""
        passes = passes_here()
        callers = (str(frame.f_globals.get("__name__")) for frame in frames())
        if passes is None or any(name.startswith(_NOT_A_LOOP) for name in callers):
            return original(sampler)
        indices = list(original(sampler))
        passes.add(sampler, sampler.dataset, indices, passes.updates)
        return iter(indices)


class _Recording:
    """Only a whole pass counts: a look at the first batch makes no predictions."""

    def __init__(self, passes: Passes, loader: Any) -> None:
        self._passes, self._updates = passes, passes.updates
        self._sampler, self._data = sampler_of(loader), loader.dataset
        self._length = len(self._data)
        self._indices, self._is_open = array.array("q"), True
        self._batches_left = -1
        with contextlib.suppress(TypeError, NotImplementedError):  # a sampler may have no length
            self._batches_left = len(loader)

    def add(self, batch: Any) -> None:
        self._batches_left -= 1
        self._is_open &= len(self._indices) <= _MOST_ROUNDS * self._length
        if not self._is_open:
            return
        try:
            self._indices.extend(iter(batch if hasattr(batch, "__len__") else [batch]))
        except (TypeError, OverflowError):  # its keys are not row numbers
            self._is_open = False
        if self._batches_left == 0:
            self.end()

    def end(self) -> None:
        if self._is_open:
            self._is_open = False
            self._passes.add(self._sampler, self._data, self._indices, self._updates)
