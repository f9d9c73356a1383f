"""Loaders in a trace: they have no threads, are read ahead, and give their worst batches.

Reading ahead on the host is a *survey*. It finds the shapes of the batches that the loop, which is
cut short, will never take.
"""

import collections
import contextlib
import copy
import inspect
import itertools
import math
import operator
import queue
import time
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, NamedTuple

import torch
import torch_xla.distributed.parallel_loader as pl
import torch_xla.utils.utils as xu
from torch.utils.data import DataLoader

from xla_magics.base.patching import replace, wrap
from xla_magics.fit.trace.batch_shapes import BatchShapes, shapes_of
from xla_magics.fit.trace.libraries import is_in_trainer
from xla_magics.fit.trace.places import Places
from xla_magics.fit.trace.progress import LoopActivity, TraceProgress
from xla_magics.fit.trace.steps import total_elements
from xla_magics.fit.trace.stopwatch import Stopwatch
from xla_magics.fit.trace_records import LoaderReading
from xla_magics.training.events import Shapes
from xla_magics.xla.boundary import instances_of
from xla_magics.xla.memory import bytes_per_core

_SURVEY_SECONDS = 5.0
_ALL_SURVEYS_SECONDS = 15.0
_SHORTEST_SURVEY_SECONDS = 0.2  # each gets this much, even when the time for all is spent
_MOST_SURVEYED_BATCHES = 100_000
# A survey keeps its first batches for the loop, up to either of these.
_KEPT_BATCHES = 64
_KEPT_ELEMENTS = 2**26
_OWN_WORKERS = "_tpu_fit_workers"  # the attribute that keeps the `num_workers` that the user gave


class _Survey(NamedTuple):
    source: object  # the loader, held so that its id is not used again
    seen: BatchShapes


class _Report(NamedTuple):
    seen: BatchShapes
    length: float  # the loader's; infinite if it has none


def _with_few_workers(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Take a loader's workers away, since they would prepare batches that nobody takes.

    One stays if it has set-up to do. The loader is the scratch process's copy of the user's.
    """
    attributes = vars(loader)
    attributes.setdefault(_OWN_WORKERS, loader.num_workers)
    if loader.num_workers and loader.worker_init_fn:
        attributes.update(num_workers=1, prefetch_factor=1)
    else:
        attributes.update(num_workers=0, timeout=0)
    return loader


class TracedPass(Iterator[Any]):
    """The iterator for one pass over a loader.

    It gives the loader's own batches until a step has used one. Then it surveys the rest, and if
    their shapes vary it gives only the worst from there on.
    """

    def __init__(self, source: Any, batches: Iterator[Any], loaders: "Loaders") -> None:
        self.source = source  # the loader
        self._batches = batches
        self._loaders = loaders
        self._progress = loaders.progress
        self._length = _length_of(source)
        self._activity = LoopActivity(self._progress)
        self._users_pass = object()  # the pass of the user's loop that asked last
        self._seen = BatchShapes()
        self._ahead: collections.deque[Any] = collections.deque()  # surveyed, and not yet given
        self._worst: Iterator[Any] | None = None  # endless; None until the survey
        self._given_count = 0
        self._last_batch: Any = None
        self._work_at_first_batch = math.inf

    def __getattr__(self, name: str) -> Any:
        """Pass on to the real iterator. `vars` avoids a recursion where there is none yet."""
        return getattr(vars(self).get("_batches"), name)

    def __len__(self) -> int:
        return len(self.source)

    def __next__(self) -> Any:
        if self._progress.is_skimming and self._given_count:
            return self._repeat_last()
        self._stop_if_a_library_has_shown_enough()
        if self._worst is None and self._work_so_far() > self._work_at_first_batch:
            self._survey()
        batch = self._last_batch = self._fetch()
        self._given_count += 1
        self._work_at_first_batch = min(self._work_at_first_batch, self._work_so_far())
        if self._worst is not None:
            self._loaders.note_given(batch)
        self._loaders.stopwatch.note_batch(
            self._loaders.readings.get(id(self.source)),
            is_at_an_edge=self._given_count in (1, self._length),
        )
        return _shallow_copy(batch)

    def _work_so_far(self) -> int:
        """Return a count that rises with each call of a model, and with each step."""
        return self._progress.now.calls + self._progress.now.steps

    def _stop_if_a_library_has_shown_enough(self) -> None:
        """End the pass if a library's loop takes the batches, and only repeats itself.

        The user's own loops are cut by `Loops`, and a trainer's training loop by its integration.
        """
        progress = self._progress
        if self._users_pass is not progress.current_pass:
            self._users_pass = progress.current_pass
            self._activity = LoopActivity(progress)
        elif self._activity.has_shown_enough():
            is_training = self._activity.has_updated
            if not (is_training and is_in_trainer()):
                self._loaders.cut_for_library(is_training)
                raise StopIteration

    def _repeat_last(self) -> Any:
        """Give the last batch again, so that a loop is skimmed without loading anything."""
        if self._given_count >= self._length:
            raise StopIteration
        self._given_count += 1
        return _shallow_copy(self._last_batch)

    def _fetch(self) -> Any:
        if self._worst is None:
            batch = next(self._batches)
            self._seen.add(batch)
            return batch
        if self._given_count >= self._length:
            raise StopIteration
        if self._seen.varies or self._loaders.stopwatch.ticks_at:
            return next(self._worst)
        if self._ahead:
            return self._ahead.popleft()
        if self._seen.count > self._given_count:  # the survey took this batch, and did not keep it
            return next(self._worst)
        return next(self._batches)

    def _survey(self) -> None:
        """Learn the shapes of the batches to come, from an earlier pass or by reading ahead."""
        earlier = self._loaders.surveys.get(id(self.source))
        if earlier and earlier.source is self.source and self._seen.shapes <= earlier.seen.shapes:
            if earlier.seen.varies:
                self._seen = earlier.seen
        elif self._loaders.explores:
            self._read_ahead()
        if self._seen.is_whole:
            self._length = self._seen.count
        self._worst = itertools.cycle(self._seen.worst)

    def _read_ahead(self) -> None:
        """Read on for as long as a survey may, and tell `Loaders` what was found."""
        loaders, seen = self._loaders, self._seen
        began = time.monotonic()
        count_before = seen.count
        readings_before = len(loaders.readings)
        with loaders.surveying() as seconds:
            self._read_until(began + seconds)
        reading = self._reading(time.monotonic() - began, seen.count - count_before)
        # Where this one wraps a DataLoader, that one's survey has taken most of the time.
        inner_readings = list(loaders.readings.values())[readings_before:]
        loaders.readings[id(self.source)] = inner_readings[0] if inner_readings else reading
        loaders.surveys[id(self.source)] = _Survey(self.source, seen)
        loaders.report(seen, loaders.places.here(), self._length)

    def _reading(self, seconds: float, count: int) -> LoaderReading:
        """Describe the loader for `--time`, given that `count` batches took `seconds` to read."""
        seen = self._seen
        sampler = getattr(self.source, "batch_sampler", None)
        rows = next((shape[0] for shape in shapes_of(seen.worst[0]) if shape), None)
        length = seen.count if seen.is_whole else self._length
        return LoaderReading(
            rows=getattr(sampler, "batch_size", rows),
            batches=int(length) if length < math.inf else None,
            seconds=seconds / count if count else None,
            workers=getattr(self.source, _OWN_WORKERS, 0),
        )

    def _read_until(self, deadline: float) -> None:
        seen = self._seen
        kept_elements = 0
        for batch in self._batches:
            seen.add(batch)
            if len(self._ahead) < _KEPT_BATCHES and kept_elements < _KEPT_ELEMENTS:
                self._ahead.append(batch)
                kept_elements += total_elements(shapes_of(batch))
            if time.monotonic() > deadline or seen.count >= _MOST_SURVEYED_BATCHES:
                seen.is_whole = seen.count >= self._length
                return
        seen.is_whole = True


def _shallow_copy(batch: Any) -> Any:
    """Copy a mapping or a list, which may be given again after the loop has popped its labels."""
    return copy.copy(batch) if isinstance(batch, MutableMapping | list) else batch


def _length_of(source: object) -> float:
    """Return a loader's number of batches, or infinity if it does not tell."""
    try:
        return operator.length_hint(source) or math.inf
    except NotImplementedError:
        return math.inf


class TracedUploads:
    """The state of one open `ParallelLoader`, which here uploads only when the loop asks."""

    def __init__(self, batches: Iterator[Any], length: float, depth: int) -> None:
        self.batches = batches
        # The most batches that would wait on the device at once, which is when the pass begins.
        self.prefetched = int(min(depth, length - 1))
        self.batch_bytes = 0  # of the largest so far, on one core
        self.skimmed_upload: list[Any] | None = None  # given again while the loop is skimmed


class Loaders:
    """Patches torch's and torch_xla's loaders for a trace, and keeps what their surveys found."""

    def __init__(
        self,
        progress: TraceProgress,
        places: Places,
        on_cut: Callable[[], None],
        pausing: Callable[[], contextlib.AbstractContextManager[None]],
        stopwatch: Stopwatch,
    ) -> None:
        """`pausing` holds off the alarm that ends an idle trace."""
        self.progress = progress
        self.places = places
        self.stopwatch = stopwatch
        self._on_cut = on_cut
        self._pausing = pausing
        self._uploads = weakref.WeakKeyDictionary[pl.ParallelLoader, TracedUploads]()
        self.explores = True  # whether loaders are read ahead
        self.forget()

    def forget(self) -> None:
        """Start afresh, for the next cell."""
        self._uploads.clear()
        self.surveys: dict[int, _Survey] = {}  # by the id of their loader
        self.readings: dict[int, LoaderReading] = {}  # by the id of their loader
        self._reports: dict[str, _Report] = {}  # by their place in the user's code
        self._given_shapes: set[Shapes] = set()
        self._library_places: dict[str, None] = {}  # where a library's training was cut, in order
        self._seconds_left = _ALL_SURVEYS_SECONDS

    def install(self) -> None:
        # In torch_xla 2.8 and 2.9, `ParallelLoader` always starts threads that load and upload
        # ahead of the loop, so what is on the device at a step would depend on their timing. Here
        # it has none, and their batches are counted instead. The class is changed in place, since
        # the notebook may have imported it by name.
        wrap(pl.ParallelLoader, "__init__")(self._open_device_loader)
        wrap(pl.ParallelLoader, "next_item")(self._upload_next)
        replace(pl.ParallelLoader, close=lambda loader: self._uploads.pop(loader, None))

        @wrap(DataLoader, "__iter__")
        def iterate(original: Callable[..., Iterator[Any]], loader: DataLoader[Any]) -> TracedPass:
            """Begin a `TracedPass`. torch 2.8 and 2.9 have no hook on a loader's batches."""
            return TracedPass(loader, original(_with_few_workers(loader)), self)

    @staticmethod
    def resize(old: int, new: int) -> bool:
        """Give a new batch to the notebook's DataLoaders. Returns whether any had the old one."""
        loaders = [loader for loader in instances_of(DataLoader) if loader.batch_size == old]
        for loader in loaders:
            vars(loader)["batch_size"] = new  # a built DataLoader refuses a plain assignment
            loader.batch_sampler.batch_size = new
        return bool(loaders)

    @property
    def prefetched_batches(self) -> int:
        return sum(each.prefetched for each in self._uploads.values())

    @property
    def prefetched_bytes(self) -> int:
        return sum(each.prefetched * each.batch_bytes for each in self._uploads.values())

    @property
    def shapes_vary(self) -> bool:
        return any(report.seen.varies for report in self._reports.values())

    def describe(self, varying: bool) -> Iterator[str]:
        """Yield a sentence for each surveyed loader whose shapes vary, or else do not."""
        for place, (seen, length) in self._reports.items():
            if seen.varies == varying:
                yield seen.describe(place, int(length) if length < math.inf else 0)

    @property
    def not_reached(self) -> Iterator[str]:
        """A sentence for each loader with unseen batches that matter, and each library's loop."""
        for place, (seen, _) in self._reports.items():
            if seen.varies and not seen.is_whole:
                yield (
                    f"The batches after the first {seen.count:,} at {place}: one may be longer. "
                    "Pad to a fixed length to judge the worst case."
                )
        for place in self._library_places:
            yield f"What the training at {place} does only in later steps or epochs, if anything."

    @contextlib.contextmanager
    def surveying(self) -> Iterator[float]:
        """Pause the trace's clocks for a survey, and give the seconds that it may take."""
        started = time.monotonic()
        with self._pausing(), self.stopwatch.paused():
            yield max(_SHORTEST_SURVEY_SECONDS, min(_SURVEY_SECONDS, self._seconds_left))
        self._seconds_left -= time.monotonic() - started

    def report(self, seen: BatchShapes, place: str, length: float = math.inf) -> None:
        """Keep a survey for the result, unless one at that place has found as many shapes."""
        earlier = self._reports.get(place)
        if earlier is None or len(seen.shapes) > len(earlier.seen.shapes):
            self._reports[place] = _Report(seen, length)

    def note_given(self, batch: object) -> None:
        """Count a batch that a loader gave after its survey."""
        self.progress.now.batches += 1
        if not self.shapes_vary:
            return
        shapes = shapes_of(batch)
        if shapes not in self._given_shapes:
            self._given_shapes.add(shapes)
            self.progress.now.novelties += 1  # so that the loop goes on until this batch has run

    def cut_for_library(self, is_training: bool = True) -> None:
        """Note that a library's loop is being cut short.

        Only training is reported as not reached: an evaluation has no later part that differs.
        """
        self.progress.now.cuts += 1
        if is_training:
            self._library_places[self.places.here()] = None
        self._on_cut()

    def _open_device_loader(
        self, original: Callable[..., None], loader: pl.ParallelLoader, *args: Any, **kwargs: Any
    ) -> None:
        """Set up a `ParallelLoader` as its own `__init__` does, but with no threads."""
        call = inspect.signature(original).bind(loader, *args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        source = given["cpu_loader"]
        loader._cpu_loader = source
        loader._batches_per_execution = given["batches_per_execution"]
        loader._input_sharding = given["input_sharding"]
        loader._devices = [torch.device(device) for device in given["devices"]]
        loader._exception_queue = queue.Queue()
        batches = iter(source)
        if not isinstance(source, DataLoader):  # whose iterator is a `TracedPass` already
            batches = TracedPass(source, batches, self)
        # Each upload thread holds a queue's worth of batches while it waits for room in the queue.
        depth = given["device_prefetch_size"] * (1 + given["host_to_device_transfer_threads"])
        self._uploads[loader] = TracedUploads(batches, _length_of(source), depth)

    def _upload_next(
        self, _original: object, loader: pl.ParallelLoader, device: torch.device
    ) -> Any:
        """Return the next batch on the device, or None at the end, as `next_item` does."""
        uploads = self._uploads.get(loader)
        if uploads is None:
            return None
        batch = next(uploads.batches, None)
        if batch is None:
            self._uploads.pop(loader, None)
            return None
        if self.progress.is_skimming and uploads.skimmed_upload is not None:
            return _shallow_copy(uploads.skimmed_upload[0])
        with torch.no_grad(), self.stopwatch.paused():  # on a core, this is another thread's work
            uploaded = loader.send_cpu_data_to_device([batch], device)
        uploads.skimmed_upload = uploaded if self.progress.is_skimming else None
        batch = _shallow_copy(uploaded[0])
        tensors: list[torch.Tensor] = []
        xu.for_each_instance(batch, torch.is_tensor, tensors.append)
        uploads.batch_bytes = max(uploads.batch_bytes, sum(map(bytes_per_core, tensors)))
        return batch
