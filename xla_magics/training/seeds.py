"""Random numbers: one shared stream for weights and splits, one for each core's augmentation.

The global generators of Python, NumPy and torch hold the shared stream, which is the same on every
core. While samples are fetched, they are lent to a `PrivateStream`. The device's generator, which
dropout uses, differs by core, and so does noise in a loop: see `draws`.
"""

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
_SEED_BYTES = 8  # at the start of the state of torch's generator
_DRAWING_FUNCTIONS = ("rand", "randn", "randint", "randperm", "normal", "multinomial", "bernoulli")
_DRAWING_METHODS = ("uniform_", "normal_", "random_", "bernoulli_")


def _seed_globals(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.default_generator.manual_seed(seed)


class PrivateStream:
    """The random stream of one pass over a loader, which borrows the global generators."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._own: RandomState | None = None
        self._shared: RandomState | None = None

    def enter(self) -> None:
        """Set the shared stream aside, and put this one in the global generators."""
        if self._shared is None:
            self._shared = RandomState.capture()
            if self._own:
                self._own.restore()
            else:
                _seed_globals(self._seed)

    def leave(self) -> None:
        """Put the shared stream back."""
        if self._shared is not None:
            if torch.initial_seed() == self._seed:  # else the user's own seed stands
                self._own = RandomState.capture()
                self._shared.restore()
            self._shared = None


class Seeds:
    """One core's random generators. Make it on that core's thread."""

    def __init__(self, rank: int, device: LoopDevice, is_threaded: bool) -> None:
        self._rank = rank
        self._device = device
        # Two device threads would interleave their draws from the process's generator.
        self.generator = torch.Generator() if is_threaded else None
        self.draws = LoopDraws(rank)
        self._pipelines: list[weakref.ref[Any]] = []
        self._in_background: list[PrivateStream] = []  # the one that has the generators, if any
        self._fetch_lock = threading.Lock()
        self._may_fetch = threading.Event()
        self._thread = threading.get_ident()

    def begin_run(self, state: RandomState, pipelines: Iterable[Any]) -> None:
        """Go on from the notebook's random state, as an ordinary cell would."""
        self.end_pass()
        self._began_with = state
        self.draws = LoopDraws(self._rank)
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
        """Return the random state for the notebook to go on from.

        It always differs from the one that the run began with, because the next run's dropout is
        seeded from it, and must differ even if this run drew nothing on the host.
        """
        self.end_pass()
        if self._began_with.torch is None:
            random.random()
        state = RandomState.capture()
        if state.torch is None or state.torch != self._began_with.torch:
            return state
        # Its first bytes only record the seed, so the notebook draws what it would have drawn.
        return dataclasses.replace(
            state, torch=xxhash.xxh64_digest(state.torch) + state.torch[_SEED_BYTES:]
        )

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
        """Seed the device's generator, differently on each core, and this thread's if any."""
        self._device.seed(mix(seed, self._rank))
        if self.generator:
            self.generator.manual_seed(seed)

    def seed_pipelines(self, seed: int) -> None:
        """Seed the augmentation pipelines that have generators of their own."""
        generators = numpy.random.default_rng(seed), random.Random(seed)
        for reference in self._pipelines:
            pipeline = reference()
            if library := library_of_pipeline(type(pipeline)):
                library.seed(pipeline, *generators)

    @contextlib.contextmanager
    def fetching_here(self, stream: PrivateStream, seed: int) -> Iterator[None]:
        """Cover a fetch on the cell's own thread. The shared stream resumes right after it."""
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
        """Cover a fetch on another thread. The shared stream is set aside until the pass ends.

        The fetch waits while the cell has taken the shared stream back. For `MpDeviceLoader`'s
        thread, which `is_ours`, we know when the cell wants a batch again. For a thread of the
        user's we do not, so that goes on once the cell's thread is idle.
        """
        while True:
            with self._fetch_lock:
                if self._may_fetch.is_set():
                    if not self._in_background and not self.generator:
                        self._in_background.append(stream)
                        stream.enter()
                    yield
                    return
            self._wait_for_the_cell(is_ours)

    def _wait_for_the_cell(self, is_ours: bool) -> None:
        """Wait a moment for leave to fetch. A user's thread takes it if the cell is idle."""
        clock = time.pthread_getcpuclockid(self._thread)
        before = time.clock_gettime(clock)
        if self._may_fetch.wait(_IDLE_SECONDS) or is_ours or self._is_building():
            return
        cpu_seconds = time.clock_gettime(clock) - before
        if cpu_seconds < _IDLE_SECONDS / 10:
            self._may_fetch.set()

    def pause_background(self) -> None:
        """Give the cell the shared stream, for a model or a split, and make the loaders wait."""
        if self._may_fetch.is_set():
            self._may_fetch.clear()  # first, or a busy loader would always win the lock
            with self._fetch_lock:
                if self._in_background:
                    self._in_background.pop().leave()

    def resume_background(self) -> None:
        """Let the loaders' threads fetch again."""
        if not self._may_fetch.is_set():
            self._may_fetch.set()

    def _is_building(self) -> bool:
        """Whether the cell seems to be building a model, and so still needs the shared stream."""
        stack = frames(sys._current_frames()[self._thread])
        return any(frame.f_code.co_name in ("__init__", "from_pretrained") for frame in stack)

    def end_pass(self) -> None:
        """Put the shared stream back, and let the next pass fetch."""
        self.pause_background()
        self.resume_background()


def install(seeds_here: Callable[[], Seeds | None], is_threaded: bool) -> None:
    """Patch torch's seeding and initialising. `seeds_here` answers only on a core's own thread."""

    @wrap(torch, "manual_seed")
    def manual_seed(original: Callable[..., Any], seed: int) -> Any:
        """Seed the device by core. With torch_xla 2.8, all cores would drop out the same units."""
        if seeds := seeds_here():
            seeds.seed_own(int(seed))
        return original(seed)

    def take_shared_stream(*_: object) -> None:
        if seeds := seeds_here():
            seeds.pause_background()

    torch.nn.modules.module.register_module_parameter_registration_hook(take_shared_stream)

    if is_threaded:  # torch 2.8 has one default generator for all the threads of a process
        draw = functools.partial(_draw_from_own_generator, seeds_here)
        wrap(torch, *_DRAWING_FUNCTIONS)(draw)
        wrap(torch.Tensor, *_DRAWING_METHODS)(draw)
        replace(torch.utils.data.dataset, randperm=torch.randperm)

    @wrap(torch.utils.data.dataset, "randperm")
    def split(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Give `random_split` the shared stream. torch 2.8 has no hook for it."""
        take_shared_stream()
        return original(*args, **kwargs)

    wrap(torch.nn.Parameter, "uniform_", "normal_")(
        functools.partial(_initialise_on_host, seeds_here)
    )


def _initialise_on_host(
    seeds_here: Callable[[], Seeds | None],
    original: Callable[..., Any],
    weight: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Draw a device weight's initial values on the host, since the device's differ by core."""
    if not weight.is_xla:
        return original(weight, *args, **kwargs)
    on_host = torch.empty(weight.shape, dtype=weight.dtype, device="cpu")
    seeds = seeds_here()
    with seeds.sharing_draws() if seeds else contextlib.nullcontext():
        return weight.copy_(original(on_host, *args, **kwargs))


def _draw_from_own_generator(
    seeds_here: Callable[[], Seeds | None], original: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Make a draw on the host from this thread's generator, unless the caller gave another."""
    seeds = seeds_here()
    first: Any = args[0] if args else None
    device = first.device if torch.is_tensor(first) else kwargs.get("device")
    on_host = torch.device(device or torch.get_default_device()).type == "cpu"
    if seeds and on_host and kwargs.get("generator") in (None, torch.default_generator):
        kwargs["generator"] = seeds.generator
    return original(*args, **kwargs)
