"""The calls of a training loop that an `Accumulator` takes over. Without one, they pass."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch_xla.core.xla_model as xm
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch_xla.distributed.parallel_loader import PerDeviceLoader

from xla_magics.base.patching import replace, require, wrap, wrap_everywhere
from xla_magics.runtime.accumulation import Accumulator

Current = Callable[[], Accumulator | None]


def install(current: Current) -> None:
    _hook_steps(current)
    _hook_gradients(current)
    hook_loader(current, PerDeviceLoader, "next", lambda batches: batches._loader._cpu_loader)


def hook_loader(current: Current, kind: type, method: str, source: Callable[[Any], Any]) -> None:
    """`source` gives what knows the size of a full batch."""

    @wrap(kind, method)
    def take(original: Any, batches: Any) -> Any:
        if (accumulator := current()) is None:
            return original(batches)
        sampler = getattr(source(batches), "batch_sampler", source(batches))
        fetch = functools.partial(original, batches)
        return accumulator.take(batches, fetch, getattr(sampler, "batch_size", None))


def _hook_steps(current: Current) -> None:
    add_hooks = require(Optimizer, "profile_hook_step")

    # torch puts this around each class's step, and a hook could not skip the step.
    def hold_back(step: Callable[..., Any]) -> Callable[..., Any]:
        original = add_hooks(step)

        @functools.wraps(step)
        def held(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if (accumulator := current()) is None:
                return original(optimizer, *args, **kwargs)
            run = functools.partial(original, optimizer, *args, **kwargs)
            return accumulator.step(optimizer, run, any(map(callable, (*args, *kwargs.values()))))

        return held

    def check(optimizer: Optimizer, *_: Any) -> None:
        if accumulator := current():
            accumulator.check_update(optimizer)

    replace(Optimizer, profile_hook_step=staticmethod(hold_back))
    register_optimizer_step_pre_hook(check)


def _hook_gradients(current: Current) -> None:
    @wrap(torch.autograd, "backward")
    def backward(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        accumulator = current()
        if accumulator and any(root.is_xla for root in _listed(tensors)):
            run = functools.partial(original, tensors, *args, **kwargs)
            accumulator.backward(run, _listed(tensors))
        else:
            original(tensors, *args, **kwargs)

    @wrap(xm, "reduce_gradients")
    def reduce(original: Any, *args: Any, **kwargs: Any) -> None:
        call, accumulator = functools.partial(original, *args, **kwargs), current()
        if not (accumulator and accumulator.defer(call)):
            call()


def hook_clipping(current: Current) -> None:
    def clip(original: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if (accumulator := current()) is None:
            return original(parameters, *args, **kwargs)
        weights = _listed(parameters)
        call = functools.partial(original, weights, *args, **kwargs)
        if not (any(weight.is_xla for weight in weights) and accumulator.defer(call, weights)):
            return call()
        if original.__name__ == "clip_grad_value_":
            return None
        order = args[1] if args[1:] else kwargs.get("norm_type", 2.0)
        norms = [torch.norm(w.grad.detach(), float(order)) for w in weights if w.grad is not None]
        return torch.norm(torch.stack(norms or [weights[0].new_zeros(())]), float(order))

    # torch_xla has put a `clip_grad_norm_` of its own in one of the two places.
    utilities = torch.nn.utils
    wrap_everywhere(
        [
            (utilities, "clip_grad_norm_", clip),
            (utilities.clip_grad, "clip_grad_norm_", clip),
            (utilities, "clip_grad_value_", clip),
        ]
    )


def _listed(tensors: Any) -> list[torch.Tensor]:
    return [tensors] if torch.is_tensor(tensors) else list(tensors)
