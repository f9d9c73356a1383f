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
    """The latest whole pass of one sampler, and what is known of its earlier ones."""

    sampler: Callable[[], Any]  # a weak reference
    cell: Hashable
    length: int  # of the data set
    indices: "array.array[int]"
    cuts: list[RowSubset]
    updates: int  # the core's, when it began
    has_trained: bool | None = None  # None while no later pass has begun
    # A rival is an earlier pass in another order, which the predictions might be from.
    has_rivals: bool = False  # one that did not train
    has_training_rivals: bool = False  # any, also one that trained
    is_repeat: bool = False  # in the order of the pass before it
    is_gathered: bool = False


class Passes:
    """The passes over data that one core has made, in this run and in earlier ones."""

    def __init__(self) -> None:
        self.updates = 0  # of any optimizer, in all runs together: see `step_count`
        self._records: list[_Record] = []  # one for each sampler, the latest last
        self._cell: Hashable = None

    def begin_run(self, cell: Hashable) -> None:
        """Forget this cell's passes, since a cell that is run again replaces its predictions."""
        self._cell = cell
        self._records = [each for each in self._records if each.cell != cell]

    def add(self, sampler: Any, data: Any, indices: Iterable[int], updates: int) -> None:
        """Record a whole pass. `updates` is the count at its beginning."""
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
        """Return the passes.

        `gathered` is the sampler or data set whose predictions are being taken.
        """
        passes = []
        for each in self._records:
            has_trained = each.has_trained
            if has_trained is None:
                has_trained = self.updates > each.updates
            # A loader that goes over its last epoch once more, and does not train, is predicting.
            is_predicting = each.is_repeat and not has_trained
            has_rivals = each.has_rivals or (each.has_training_rivals and not is_predicting)
            is_asked_for = gathered is not None and each.sampler() is gathered
            each.is_gathered |= is_asked_for
            own = SamplerPass(each.length, each.indices, has_trained, has_rivals, is_asked_for)
            passes.append(_with_wholes(own, each.cuts, gathered))
        return tuple(passes)


def _with_wholes(own: SamplerPass, cuts: Sequence[RowSubset], gathered: Any) -> SamplerPass:
    """Return a pass, with the same pass by the row numbers of each larger data set added."""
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
    """Record the passes of loaders and of `DistributedSampler`. torch 2.8 has no hook for them."""

    @wrap(dataloader._BaseDataLoaderIter, "__init__", "_reset")
    def begin(
        original: Callable[..., Any], batches: Any, loader: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(batches, loader, *args, **kwargs)
        passes = passes_here()
        is_indexed = batches._dataset_kind == dataloader._DatasetKind.Map
        is_recorded = is_indexed and isinstance(loader.dataset, Sized)
        batches._recording = _Recording(passes, loader) if passes and is_recorded else None

    @wrap(dataloader._BaseDataLoaderIter, "_next_index")
    def next_index(original: Callable[..., Any], batches: Any) -> Any:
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
    def deal(original: Callable[..., Any], sampler: Any) -> Any:
        """Record a pass for a loop that takes the indices itself, with no loader."""
        passes = passes_here()
        callers = (str(frame.f_globals.get("__name__")) for frame in frames())
        if passes is None or any(name.startswith(_NOT_A_LOOP) for name in callers):
            return original(sampler)
        indices = list(original(sampler))
        passes.add(sampler, sampler.dataset, indices, passes.updates)
        return iter(indices)


class _Recording:
    """A loader's pass in progress. Only a whole one counts: a first batch makes no predictions."""

    def __init__(self, passes: Passes, loader: Any) -> None:
        self._passes = passes
        self._updates = passes.updates
        self._sampler = sampler_of(loader)
        self._data = loader.dataset
        self._length = len(self._data)
        self._indices = array.array("q")
        self._is_open = True
        self._batches_left = -1  # unknown, and so it never comes to zero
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
