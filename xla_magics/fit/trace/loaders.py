"""Loaders in a trace: with no threads, read ahead on the host, and giving their worst batches."""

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
from typing import Any

import torch
import torch_xla.distributed.parallel_loader as pl
import torch_xla.utils.utils as xu
from torch.utils.data import DataLoader

from xla_magics.base.patching import replace, wrap
from xla_magics.fit.trace.batch_shapes import BatchShapes, shapes_of
from xla_magics.fit.trace.libraries import is_in_trainer
from xla_magics.fit.trace.places import Places
from xla_magics.fit.trace.progress import LoopActivity, TraceProgress
from xla_magics.fit.trace.stopwatch import Stopwatch
from xla_magics.fit.trace_records import LoaderReading
from xla_magics.training.events import Shapes
from xla_magics.xla.boundary import instances_of
from xla_magics.xla.memory import bytes_per_core

_SURVEY_SECONDS, _ALL_SURVEYS_SECONDS, _SHORTEST_SURVEY_SECONDS = 5.0, 15.0, 0.2
_MOST_BATCHES = 100_000
_KEPT_BATCHES, _KEPT_ELEMENTS = 64, 2**26


def _with_few_workers(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Workers would prepare batches that nobody takes. One stays where it has set-up to do."""
    vars(loader).setdefault("_tpu_fit_workers", loader.num_workers)
    if loader.num_workers and loader.worker_init_fn:
        vars(loader).update(num_workers=1, prefetch_factor=1)
    else:
        vars(loader).update(num_workers=0, timeout=0)
    return loader


class TracedPass(Iterator[Any]):
    """One pass over a loader. Until a step has used one of its batches, it is the loader's own."""

    def __init__(self, source: Any, batches: Iterator[Any], loaders: "Loaders") -> None:
        self.source, self._batches, self._loaders = source, batches, loaders
        self._progress = progress = loaders.progress
        self._length = _length_of(source)
        self._pace, self._turn = LoopActivity(progress), object()
        self._survey = BatchShapes()
        self._ahead: collections.deque[Any] = collections.deque()
        self._worst: Iterator[Any] | None = None
        self._given, self._last, self._used_at = 0, None, math.inf

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_batches"), name)

    def __len__(self) -> int:
        return len(self.source)

    def __next__(self) -> Any:
        progress = self._progress
        if progress.is_skimming and self._given:
            return self._skip()
        # The user's own loops are cut from outside. A library's ends when its loader does.
        if self._turn is not progress.turn:
            self._turn, self._pace = progress.turn, LoopActivity(progress)
        elif self._pace.has_shown_enough() and not (self._pace.has_updated and is_in_trainer()):
            self._loaders.cut_for_library(self._pace.has_updated)
            raise StopIteration
        if self._worst is None and progress.now.calls + progress.now.steps > self._used_at:
            self._read_ahead()
        batch = self._last = self._fetch()
        self._given += 1
        self._used_at = min(self._used_at, progress.now.calls + progress.now.steps)
        if self._worst is not None:
            self._loaders.note_given(batch)
        loading = self._loaders.loadings.get(id(self.source))
        self._loaders.stopwatch.note_batch(loading, self._given in (1, self._length))
        return _fresh(batch)

    def _skip(self) -> Any:
        if self._given >= self._length:
            raise StopIteration
        self._given += 1
        return _fresh(self._last)

    def _fetch(self) -> Any:
        if self._worst is None:
            self._survey.add(batch := next(self._batches))
            return batch
        if self._given >= self._length:
            raise StopIteration
        if self._survey.varies or self._loaders.stopwatch.ticks_at:
            return next(self._worst)
        if self._ahead:
            return self._ahead.popleft()
        return next(self._worst if self._survey.count > self._given else self._batches)

    def _read_ahead(self) -> None:
        loaders, survey = self._loaders, self._survey
        known = loaders.surveys.get(id(self.source))
        if known and known[0] is self.source and survey.shapes <= known[1].shapes:
            self._survey = survey = known[1] if known[1].varies else survey
        elif loaders.explores:
            began, count, inner = time.monotonic(), survey.count, len(loaders.loadings)
            with loaders.reading() as seconds:
                self._read(began + seconds)
            own = self._loading(time.monotonic() - began, survey.count - count)
            # Where this one wraps a DataLoader, that one's survey has taken most of the time.
            loaders.loadings[id(self.source)] = [*loaders.loadings.values(), own][inner]
            loaders.surveys[id(self.source)] = self.source, survey
            loaders.note(survey, loaders.places.here(), self._length)
        if survey.is_whole:
            self._length = survey.count
        self._worst = itertools.cycle(survey.worst)

    def _loading(self, seconds: float, count: int) -> LoaderReading:
        survey, sampler = self._survey, getattr(self.source, "batch_sampler", None)
        rows = next((shape[0] for shape in shapes_of(survey.worst[0]) if shape), None)
        length = survey.count if survey.is_whole else self._length
        return LoaderReading(
            rows=getattr(sampler, "batch_size", rows),
            batches=int(length) if length < math.inf else None,
            seconds=seconds / count if count else None,
            workers=getattr(self.source, "_tpu_fit_workers", 0),
        )

    def _read(self, deadline: float) -> None:
        survey, kept = self._survey, 0
        for batch in self._batches:
            survey.add(batch)
            if len(self._ahead) < _KEPT_BATCHES and kept < _KEPT_ELEMENTS:
                self._ahead.append(batch)
                kept += sum(map(math.prod, shapes_of(batch)))
            if time.monotonic() > deadline or survey.count >= _MOST_BATCHES:
                survey.is_whole = survey.count >= self._length
                return
        survey.is_whole = True


def _fresh(batch: Any) -> Any:
    """It may be given again, after the loop has popped its labels."""
    return copy.copy(batch) if isinstance(batch, MutableMapping | list) else batch


def _length_of(source: Any) -> float:
    try:
        return operator.length_hint(source) or math.inf
    except NotImplementedError:
        return math.inf


class TracedUploads:
    """What a device loader uploads. It does so only when the loop asks for a batch."""

    def __init__(self, batches: Iterator[Any], length: float, depth: int) -> None:
        self.batches = batches
        # The most that wait on the device at once, which is when the pass begins.
        self.prefetched = int(min(depth, length - 1))
        self.batch_bytes = 0
        self.uploaded: Any = None  # while the loop is skimmed


class Loaders:
    def __init__(
        self,
        progress: TraceProgress,
        places: Places,
        on_cut: Callable[[], None],
        pausing: Callable[[], Any],
        stopwatch: Stopwatch,
    ) -> None:
        self.progress, self.places, self.stopwatch = progress, places, stopwatch
        self._on_cut, self._pausing = on_cut, pausing
        self._feeds: weakref.WeakKeyDictionary[Any, TracedUploads] = weakref.WeakKeyDictionary()
        self.explores = True
        self.forget()

    def forget(self) -> None:
        self._feeds.clear()
        self.surveys: dict[int, tuple[Any, BatchShapes]] = {}  # by the id of their loader
        self.loadings: dict[int, LoaderReading] = {}  # likewise
        self._reports: dict[str, tuple[BatchShapes, float]] = {}
        self._given: set[Shapes] = set()
        self._library_places: dict[str, None] = {}
        self._seconds_left = _ALL_SURVEYS_SECONDS

    def install(self) -> None:
        # The class is changed in place, since the notebook may have imported it by name.
        wrap(pl.ParallelLoader, "__init__")(self._open)
        wrap(pl.ParallelLoader, "next_item")(self._next)
        replace(pl.ParallelLoader, close=lambda loader: self._feeds.pop(loader, None))
        wrap(DataLoader, "__iter__")(
            lambda start, loader: TracedPass(loader, start(_with_few_workers(loader)), self)
        )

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

    @property
    def shapes_vary(self) -> bool:
        return any(survey.varies for survey, _ in self._reports.values())

    def describe(self, varying: bool) -> Iterator[str]:
        for place, (survey, length) in self._reports.items():
            if survey.varies == varying:
                yield survey.describe(place, int(length) if length < math.inf else 0)

    @property
    def not_reached(self) -> Iterator[str]:
        for place, (survey, _) in self._reports.items():
            if survey.varies and not survey.is_whole:
                yield (
                    f"The batches after the first {survey.count:,} at {place}: one may be longer. "
                    "Pad to a fixed length to judge the worst case."
                )
        for place in self._library_places:
            yield f"What the training at {place} does only in later steps or epochs, if anything."

    @contextlib.contextmanager
    def reading(self) -> Iterator[float]:
        """Gives the seconds that a survey may take."""
        started = time.monotonic()
        with self._pausing(), self.stopwatch.paused():
            yield max(_SHORTEST_SURVEY_SECONDS, min(_SURVEY_SECONDS, self._seconds_left))
        self._seconds_left -= time.monotonic() - started

    def note(self, survey: BatchShapes, place: str, length: float = math.inf) -> None:
        if place not in self._reports or len(survey.shapes) > len(self._reports[place][0].shapes):
            self._reports[place] = survey, length

    def note_given(self, batch: Any) -> None:
        self.progress.now.batches += 1
        if self.shapes_vary and (shapes := shapes_of(batch)) not in self._given:
            self._given.add(shapes)
            self.progress.now.novelties += 1  # so that the loop goes on until it has run

    def cut_for_library(self, is_training: bool = True) -> None:
        """`is_training`: a pass of evaluation has no later part that differs."""
        self.progress.now.cuts += 1
        if is_training:
            self._library_places[self.places.here()] = None
        self._on_cut()

    def _open(self, original: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(loader, *args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        for name in ("cpu_loader", "batches_per_execution", "input_sharding"):
            setattr(loader, f"_{name}", given[name])
        loader._devices = [torch.device(device) for device in given["devices"]]
        loader._exception_queue = queue.Queue()
        source = given["cpu_loader"]
        batches = iter(source)
        if not isinstance(source, DataLoader):
            batches = TracedPass(source, batches, self)
        # Each upload thread holds a queue's worth of batches while it waits for room in the queue.
        depth = given["device_prefetch_size"] * (1 + given["host_to_device_transfer_threads"])
        self._feeds[loader] = TracedUploads(batches, _length_of(source), depth)

    def _next(self, _: Any, loader: Any, device: torch.device) -> Any:
        feed = self._feeds.get(loader)
        if feed is None or (batch := next(feed.batches, None)) is None:
            self._feeds.pop(loader, None)
            return None
        if self.progress.is_skimming and feed.uploaded is not None:
            return _fresh(feed.uploaded[0])
        with torch.no_grad(), self.stopwatch.paused():  # a thread's work, on a core
            uploaded = loader.send_cpu_data_to_device([batch], device)
        feed.uploaded = uploaded if self.progress.is_skimming else None
        batch, tensors = _fresh(uploaded[0]), list[torch.Tensor]()
        xu.for_each_instance(batch, torch.is_tensor, tensors.append)
        feed.batch_bytes = max(feed.batch_bytes, sum(map(bytes_per_core, tensors)))
        return batch
