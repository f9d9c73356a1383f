"""Makes torch's draws on the host differ by core inside a loop over batches, as noise should.

This is done in torch's dispatcher, which sees the size of every draw, however it was spelled or
imported. torch 2.8 has no other hook for a draw.

A draw of one element is left alone, since it may steer a branch that all cores must take. So are
the draws that build a model, split a data set or order a loader.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from xla_magics.base.frames import (
    MACHINERY,
    frames,
    function_locals,
    is_generator,
    is_in_a_for_line,
    is_users_file,
    loop_ranges,
    package_of,
)
from xla_magics.base.operator_kernels import find_operator, replace_kernels
from xla_magics.sharing.values.arrays import is_torch_module, is_weight
from xla_magics.sharing.values.random_state import mix

if TYPE_CHECKING:
    from xla_magics.training.seeds import Seeds

_KEY = torch._C.DispatchKey.BackendSelect  # every call passes it, `randn_like`'s inner one too
_SHARED_IN = ("torch.nn.init", "torch.utils.data")


def _elements(*arguments: Any) -> int:
    """Return the size of the largest tensor among an operator's arguments."""
    return max(int(each.numel()) for each in arguments if torch.is_tensor(each))


def _rows(weights: Any) -> int:
    """Return how many distributions these weights are for."""
    return int(weights.shape[:-1].numel())


_ELEMENTWISE = (
    *("normal_", "uniform_", "exponential_", "geometric_", "cauchy_", "log_normal_"),
    *("random_", "random_.from", "random_.to", "bernoulli_.float", "bernoulli_.Tensor"),
    *("normal.Tensor_Tensor", "normal.Tensor_float", "normal.float_Tensor"),
    *("poisson", "binomial", "_standard_gamma"),
)
# The operators that torch's draws come down to, each with the size of its draw.
_SIZES: dict[str, Callable[..., int]] = {
    **dict.fromkeys(_ELEMENTWISE, _elements),
    "_sample_dirichlet": _rows,
    "multinomial": lambda weights, count, *_: _rows(weights) * count,
    "randperm.generator_out": lambda count: count,
}


class _CodeRange(NamedTuple):
    """The user's instructions that work on a loader's batches: a loop, or a trainer's call."""

    code: CodeType
    first: int
    last: int

    def holds(self, frame: FrameType) -> bool:
        return frame.f_code is self.code and self.first <= frame.f_lasti <= self.last


class LoopDraws:
    """Knows where one core's loops over batches are, for one run."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._generator = torch.Generator()
        self._sharing_depth = 0
        self._for_loops: set[_CodeRange] = set()
        # By iterator, while its pass lasts: where it gave its first batch, and then its loop.
        self._first_batches = weakref.WeakKeyDictionary[Any, _CodeRange | None]()
        self._passes = weakref.WeakKeyDictionary[Any, _CodeRange | None]()

    @contextlib.contextmanager
    def kept_shared(self) -> Iterator[None]:
        """Take every draw from the shared generator meanwhile."""
        self._sharing_depth += 1
        try:
            yield
        finally:
            self._sharing_depth -= 1

    def note_batch(self, batches: Any) -> None:
        """Find the loop that is taking a batch from this iterator now."""
        if batches in self._passes:
            return
        stack = [frame for frame in frames() if package_of(frame) not in MACHINERY]
        generators = [*itertools.takewhile(is_generator, stack)]
        callers = stack[len(generators) :]
        own = [frame for frame in callers if _is_users(frame)]
        own_generators = [frame for frame in generators if _is_users(frame)]
        if not own:
            self._passes[batches] = None
        elif all(map(is_in_a_for_line, (*own_generators, own[0]))):
            self._passes[batches] = loop = _innermost_loop(own)
            if loop and not own_generators:
                self._for_loops.add(loop)  # `itertools.cycle` goes on after the pass
        elif own[0] is not callers[0]:  # a library runs the loop, as a trainer's `fit` does
            self._passes[batches] = _CodeRange(own[0].f_code, own[0].f_lasti, own[0].f_lasti)
        else:
            # One `next` may only be a look at the data. A second in the same loop is a pass.
            loop = _innermost_loop(own)
            if self._first_batches.get(batches) == loop:
                self._passes[batches] = loop
            else:
                self._first_batches[batches] = loop

    def end_pass(self, batches: Any) -> None:
        self._passes.pop(batches, None)
        self._first_batches.pop(batches, None)

    def is_in_a_loop(self) -> bool:
        """Whether the caller's draw is for a batch, and not for something that the cores share."""
        loops = [*self._for_loops, *filter(None, self._passes.values())]
        if not loops or self._sharing_depth:
            return False
        for frame in frames():
            if any(loop.holds(frame) for loop in loops):
                return True
            module = str(frame.f_globals.get("__name__"))
            if module.startswith(_SHARED_IN) or _builds_a_model(frame):
                return False
        return False

    def own_generator(self, shared: torch.Generator | None) -> torch.Generator:
        """Return this core's generator for one draw.

        It is seeded from the shared one, so setting that one's state repeats the draw.
        """
        seed = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=shared)
        return self._generator.manual_seed(mix(int(seed), self._rank))


def install(seeds_here: Callable[[], "Seeds | None"]) -> None:
    """Replace the kernels of torch's draws. `seeds_here` answers only on a core's own thread."""

    def draw(name: str, operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(operator.redispatch, keys.remove(_KEY), *args)
        seeds = seeds_here()
        tensor = next(filter(torch.is_tensor, (*args, *kwargs.values())))
        # The generator is a keyword in most of the operators, and the last argument in the others.
        given = args[-1] if type(args[-1]) is torch.Generator else kwargs.get("generator")
        if not (seeds and tensor.is_cpu and _is_default(given, seeds.generator)):
            return run(**kwargs)
        draws = seeds.draws
        if _SIZES[name](*args) > 1 and not is_weight(tensor) and draws.is_in_a_loop():
            kwargs["generator"] = draws.own_generator(seeds.generator)
        with draws.kept_shared():  # a single choice may draw several numbers
            return run(**kwargs)

    kernels: dict[str, Any] = {
        name: functools.partial(draw, name, find_operator(name)) for name in _SIZES
    }
    replace_kernels(_KEY.name, with_keyset=True, **kernels)


def _is_default(generator: torch.Generator | None, of_this_thread: torch.Generator | None) -> bool:
    """Whether the caller left the generator to us. A kernel gets a new wrapper around it."""
    return generator is None or generator._cdata == getattr(of_this_thread, "_cdata", None)


def _innermost_loop(stack: Iterable[FrameType]) -> _CodeRange | None:
    for frame in stack:
        if loops := [loop for loop in _loops_in(frame.f_code) if loop.holds(frame)]:
            return max(loops, key=lambda loop: loop.first)
    return None


def _loops_in(code: CodeType) -> list[_CodeRange]:
    return [_CodeRange(code, first, last) for first, last in loop_ranges(code)]


def _is_users(frame: FrameType) -> bool:
    return is_users_file(frame.f_code.co_filename)


def _builds_a_model(frame: FrameType) -> bool:
    """Whether a frame is that of a module's `__init__`."""
    if frame.f_code.co_name != "__init__":
        return False
    variables = function_locals(frame)
    return bool(variables) and is_torch_module(variables[0][1])
