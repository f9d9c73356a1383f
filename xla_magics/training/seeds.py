"""Random numbers: one shared stream for weights and splits, one for each core's augmentation."""

import contextlib
import dataclasses
import functools
import random
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy
import torch
import xxhash

from xla_magics.base.frames import frames
from xla_magics.base.patching import replace, wrap
from xla_magics.integrations.registry import library_of_pipeline
from xla_magics.sharing.values.random_state import RandomState, mix
from xla_magics.training.device import LoopDevice
from xla_magics.training.draws import LoopDraws

_IDLE_SECONDS = 0.2
_DRAWING_FUNCTIONS = ("rand", "randn", "randint", "randperm", "normal", "multinomial", "bernoulli")
_DRAWING_METHODS = ("uniform_", "normal_", "random_", "bernoulli_")


def _seed_globals(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.default_generator.manual_seed(seed)


class PrivateStream:
    """The global generators, lent to one pass over a loader."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._own: RandomState | None = None
        self._shared: RandomState | None = None

    def enter(self) -> None:
        if self._shared is None:
            self._shared = RandomState.capture()
            if self._own:
                self._own.restore()
            else:
                _seed_globals(self._seed)

    def leave(self) -> None:
        if self._shared is not None:
            if torch.initial_seed() == self._seed:  # else the user's own seed stands
                self._own = RandomState.capture()
                self._shared.restore()
            self._shared = None


class Seeds:
    def __init__(self, rank: int, device: LoopDevice, is_threaded: bool) -> None:
        self._rank, self._device = rank, device
        # Two device threads would interleave their draws from the process's generator.
        self.generator = torch.Generator() if is_threaded else None
        self.draws = LoopDraws(rank)
        self._pipelines: list[weakref.ref[Any]] = []
        self._in_background: list[PrivateStream] = []
        self._fetching = threading.Lock()
        self._may_fetch, self._thread = threading.Event(), threading.get_ident()

    def begin_run(self, state: RandomState, pipelines: Iterable[Any]) -> None:
        """The cell goes on from the notebook's random state, as an ordinary cell would."""
        self.end_pass()
        self._began_with, self.draws = state, LoopDraws(self._rank)
        seed = xxhash.xxh32_intdigest(state.torch) if state.torch else mix(hash(state.python[1]))
        if state.numpy is None:
            numpy.random.seed(mix(seed, hash(state.python[1])))
        if state.torch is None:
            torch.default_generator.manual_seed(seed)
        state.restore()
        self._pipelines = [*map(weakref.ref, pipelines)]
        self.seed_own(seed)
        self.seed_pipelines(mix(seed, self._rank))

    def end_run(self) -> RandomState:
        """The next run's dropout must differ even if this one drew nothing on the host."""
        self.end_pass()
        if self._began_with.torch is None:
            random.random()
        state = RandomState.capture()
        if state.torch is None or state.torch != self._began_with.torch:
            return state
        # Its first bytes only record the seed, so the notebook draws what it would have drawn.
        return dataclasses.replace(state, torch=xxhash.xxh64_digest(state.torch) + state.torch[8:])

    def note_batch(self, batches: object) -> None:
        """Note that a loop takes a batch from this iterator, so that its noise differs by core."""
        self.draws.note_batch(batches)

    def note_last_batch(self, batches: object) -> None:
        """Note that this iterator has run out."""
        self.draws.end_pass(batches)

    def sharing_draws(self) -> contextlib.AbstractContextManager[None]:
        """Take every draw on the host from the shared generator meanwhile."""
        return self.draws.kept_shared()

    def seed_own(self, seed: int) -> None:
        """The device's generator, and a thread's."""
        self._device.seed(mix(seed, self._rank))
        if self.generator:
            self.generator.manual_seed(seed)

    def seed_pipelines(self, seed: int) -> None:
        generators = numpy.random.default_rng(seed), random.Random(seed)
        for reference in self._pipelines:
            pipeline = reference()
            if library := library_of_pipeline(type(pipeline)):
                library.seed(pipeline, *generators)

    @contextlib.contextmanager
    def fetching_here(self, stream: PrivateStream, seed: int) -> Iterator[None]:
        """A fetch on the cell's own thread: the shared stream resumes right after it."""
        if self.generator:
            shared, self.generator = self.generator, torch.Generator().manual_seed(seed)
            try:
                yield
            finally:
                self.generator = shared
            return
        stream.enter()
        try:
            yield
        finally:
            stream.leave()

    @contextlib.contextmanager
    def fetching_in_background(self, stream: PrivateStream, is_ours: bool) -> Iterator[None]:
        """The cell runs meanwhile, so the shared stream is set aside until the pass ends.

        We know when the cell waits for `MpDeviceLoader`, but not for a thread of the user's.
        """
        while True:
            with self._fetching:
                if self._may_fetch.is_set():
                    if not self._in_background and not self.generator:
                        self._in_background.append(stream)
                        stream.enter()
                    yield
                    return
            clock = time.pthread_getcpuclockid(self._thread)
            before = time.clock_gettime(clock)
            if not (self._may_fetch.wait(_IDLE_SECONDS) or is_ours or self._is_building()):
                used = time.clock_gettime(clock) - before
                if used < _IDLE_SECONDS / 10:
                    self._may_fetch.set()

    def pause_background(self) -> None:
        """The cell gets the shared stream, for a model or a split, and loaders wait."""
        if self._may_fetch.is_set():
            self._may_fetch.clear()  # first, or a busy loader would always win the lock
            with self._fetching:
                if self._in_background:
                    self._in_background.pop().leave()

    def resume_background(self) -> None:
        if not self._may_fetch.is_set():
            self._may_fetch.set()

    def _is_building(self) -> bool:
        stack = frames(sys._current_frames()[self._thread])
        return any(frame.f_code.co_name in ("__init__", "from_pretrained") for frame in stack)

    def end_pass(self) -> None:
        self.pause_background()
        self.resume_background()


def install(seeds_here: Callable[[], Seeds | None], is_threaded: bool) -> None:
    """`seeds_here` answers only on a core's own thread, in the core's own process."""

    @wrap(torch, "manual_seed")
    def manual_seed(original: Any, seed: int) -> Any:
        if seeds := seeds_here():
            seeds.seed_own(int(seed))
        return original(seed)

    def take_shared_stream(*_: Any) -> None:
        if seeds := seeds_here():
            seeds.pause_background()

    torch.nn.modules.module.register_module_parameter_registration_hook(take_shared_stream)

    if is_threaded:
        draw = functools.partial(_draw_from_own_generator, seeds_here)
        wrap(torch, *_DRAWING_FUNCTIONS)(draw)
        wrap(torch.Tensor, *_DRAWING_METHODS)(draw)
        replace(torch.utils.data.dataset, randperm=torch.randperm)

    @wrap(torch.utils.data.dataset, "randperm")
    def split(original: Any, *args: Any, **kwargs: Any) -> Any:
        take_shared_stream()
        return original(*args, **kwargs)

    wrap(torch.nn.Parameter, "uniform_", "normal_")(
        functools.partial(_initialise_on_host, seeds_here)
    )


def _initialise_on_host(
    seeds_here: Callable[[], Seeds | None], original: Any, weight: Any, *args: Any, **kwargs: Any
) -> Any:
    """The device's generator differs by core, and initial weights must not."""
    if not weight.is_xla:
        return original(weight, *args, **kwargs)
    on_host = torch.empty(weight.shape, dtype=weight.dtype, device="cpu")
    with seeds.sharing_draws() if (seeds := seeds_here()) else contextlib.nullcontext():
        return weight.copy_(original(on_host, *args, **kwargs))


def _draw_from_own_generator(
    seeds_here: Callable[[], Seeds | None], original: Any, *args: Any, **kwargs: Any
) -> Any:
    seeds = seeds_here()
    first: Any = args[0] if args else None
    device = first.device if torch.is_tensor(first) else kwargs.get("device")
    on_host = torch.device(device or torch.get_default_device()).type == "cpu"
    if seeds and on_host and kwargs.get("generator") in (None, torch.default_generator):
        kwargs["generator"] = seeds.generator
    return original(*args, **kwargs)
