"""Random numbers: one shared stream for weights and splits, one for each core's augmentation."""

import contextlib
import functools
import random
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy
import torch
import torch_xla
import xxhash

from xla_magics.base.patching import replace, wrap
from xla_magics.transfer.random_state import RandomState

_DRAWING_FUNCTIONS = ("rand", "randn", "randint", "randperm", "normal", "multinomial", "bernoulli")
_DRAWING_METHODS = ("uniform_", "normal_", "random_", "bernoulli_")


def mix(*parts: object) -> int:
    return xxhash.xxh32_intdigest(repr(parts).encode())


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
    def __init__(self, rank: int, device: Any, is_threaded: bool) -> None:
        self._rank, self._device = rank, device
        # Two device threads would interleave their draws from the process's generator.
        self.generator = torch.Generator() if is_threaded else None
        self._pipelines: list[weakref.ref[Any]] = []
        self._in_background: list[PrivateStream] = []
        self._fetching = threading.Lock()
        self._paused = False

    def begin_run(self, state: RandomState, pipelines: Iterable[Any]) -> None:
        """The cell goes on from the notebook's random state, as an ordinary cell would."""
        self.end_pass()
        if state.numpy is None:
            numpy.random.seed(mix(state.python))
        if state.torch is None:
            torch.default_generator.manual_seed(mix(state.python))
        state.restore()
        seed = xxhash.xxh32_intdigest(state.torch or repr(state.python).encode())
        if self.generator:
            self.generator.manual_seed(seed)
        self._pipelines = [ref for ref in self._pipelines if ref() is not None]
        self._pipelines += map(weakref.ref, pipelines)
        self.seed_device(seed)
        self.seed_pipelines(mix(seed, self._rank))

    def end_run(self) -> RandomState:
        """One draw from each, so that the next run differs even if this one drew nothing."""
        self.end_pass()
        random.random(), numpy.random.random(), torch.rand(1, generator=torch.default_generator)
        return RandomState.capture()

    def seed_device(self, seed: int) -> None:
        torch_xla.manual_seed(mix(seed, self._rank), self._device)

    def seed_pipelines(self, seed: int) -> None:
        generators = numpy.random.default_rng(seed), random.Random(seed)
        for reference in self._pipelines:
            if (pipeline := reference()) is not None:
                pipeline.set_random_state(*generators)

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
    def fetching_in_background(self, stream: PrivateStream) -> Iterator[None]:
        """The cell runs meanwhile, so the shared stream is set aside until the pass ends."""
        with self._fetching:
            if not self._in_background and not self.generator:
                self._in_background.append(stream)
                stream.enter()
            yield

    def pause_background(self) -> None:
        """A model is being built: it gets the shared stream, and loaders wait."""
        if not self._paused:
            self._fetching.acquire()
            self._paused = True
            if self._in_background:
                self._in_background.pop().leave()

    def resume_background(self) -> None:
        if self._paused:
            self._paused = False
            self._fetching.release()

    def end_pass(self) -> None:
        self.pause_background()
        self.resume_background()


def install(seeds_here: Callable[[], Seeds | None], is_threaded: bool) -> None:
    """`seeds_here` answers only on a core's own thread, in the core's own process."""

    @wrap(torch, "manual_seed")
    def manual_seed(original: Any, seed: int) -> Any:
        if seeds := seeds_here():
            seeds.seed_device(int(seed))
            if seeds.generator:
                seeds.generator.manual_seed(int(seed))
        return original(seed)

    def on_new_parameter(*_: Any) -> None:
        if seeds := seeds_here():
            seeds.pause_background()

    torch.nn.modules.module.register_module_parameter_registration_hook(on_new_parameter)

    if is_threaded:
        draw = functools.partial(_draw_from_own_generator, seeds_here)
        wrap(torch, *_DRAWING_FUNCTIONS)(draw)
        wrap(torch.Tensor, *_DRAWING_METHODS)(draw)
        replace(torch.utils.data.dataset, randperm=torch.randperm)
    wrap(torch.nn.Parameter, "uniform_", "normal_")(_initialise_on_host)


def _initialise_on_host(original: Any, weight: Any, *args: Any, **kwargs: Any) -> Any:
    """The device's generator differs by core, and initial weights must not."""
    if not weight.is_xla:
        return original(weight, *args, **kwargs)
    on_host = torch.empty(weight.shape, dtype=weight.dtype, device="cpu")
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
