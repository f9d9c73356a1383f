"""The calls of a training loop that an `Accumulator` takes over. Without one, they pass."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from xla_magics.base.patching import Wrapping, replace, require, wrap
from xla_magics.training.accumulation.accumulator import Accumulator
from xla_magics.training.observer import Listener, Run

CurrentAccumulator = Callable[[], Accumulator | None]


class AccumulationListener(Listener):
    """Passes the loop's events to the `Accumulator` that `current` gives, if any."""

    def __init__(self, current: CurrentAccumulator) -> None:
        self._current = current

    def batch(self, run: Run, batches: Any, source: Any) -> Any:
        if (accumulator := self._current()) is None:
            return run()
        sampler = getattr(source, "batch_sampler", source)
        return accumulator.take(batches, run, getattr(sampler, "batch_size", None))

    def backward(self, run: Run, roots: list[torch.Tensor]) -> None:
        accumulator = self._current()
        if accumulator and any(root.is_xla for root in roots):
            accumulator.backward(run, roots)
        else:
            run()

    def before_update(self, optimizer: Optimizer) -> None:
        if accumulator := self._current():
            accumulator.check_update(optimizer)


def hook_steps(current: CurrentAccumulator) -> None:
    """Let an accumulator hold back each optimizer's step.

    In torch 2.8 a step's hook cannot skip it. So this replaces `profile_hook_step`, which torch
    puts around the step of each optimizer class.
    """
    add_hooks = require(Optimizer, "profile_hook_step")

    def hold_back(step: Callable[..., Any]) -> Callable[..., Any]:
        original = add_hooks(step)

        @functools.wraps(step)
        def held(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if (accumulator := current()) is None:
                return original(optimizer, *args, **kwargs)
            run = functools.partial(original, optimizer, *args, **kwargs)
            has_closure = any(map(callable, (*args, *kwargs.values())))
            return accumulator.step(optimizer, run, has_closure)

        return held

    replace(Optimizer, profile_hook_step=staticmethod(hold_back))


def hook_reduction(owner: object, name: str, current: CurrentAccumulator) -> None:
    """Put off `owner.name`, which averages the gradients over the cores, until the update."""

    @wrap(owner, name)
    def reduce(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        call = functools.partial(original, *args, **kwargs)
        accumulator = current()
        if not (accumulator and accumulator.defer(call)):
            call()


def clipping_wrappings(current: CurrentAccumulator) -> list[Wrapping]:
    """Return what puts off the clipping of gradients until the update. torch 2.8 has no hook."""

    def clip(original: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if (accumulator := current()) is None:
            return original(parameters, *args, **kwargs)
        weights = _listed(parameters)
        call = functools.partial(original, weights, *args, **kwargs)
        if not (any(weight.is_xla for weight in weights) and accumulator.defer(call, weights)):
            return call()
        if original.__name__ == "clip_grad_value_":
            return None
        # The caller expects a norm at once, so it gets that of this batch's gradients.
        order = args[1] if len(args) > 1 else kwargs.get("norm_type", 2.0)
        norms = [torch.norm(w.grad.detach(), float(order)) for w in weights if w.grad is not None]
        return torch.norm(torch.stack(norms or [weights[0].new_zeros(())]), float(order))

    # torch_xla has put a `clip_grad_norm_` of its own in one of the two places.
    utilities = torch.nn.utils
    return [
        (utilities, "clip_grad_norm_", clip),
        (utilities.clip_grad, "clip_grad_norm_", clip),
        (utilities, "clip_grad_value_", clip),
    ]


def _listed(tensors: Any) -> list[torch.Tensor]:
    return [tensors] if torch.is_tensor(tensors) else list(tensors)
