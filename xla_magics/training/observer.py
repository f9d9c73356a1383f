"""The one set of hooks on the user's loop: batches, backward passes, updates and syncs.

A core, a trace and `--accumulate` are its listeners, so all three see the same loop. torch 2.8 has
global hooks for an optimizer's step, but none for a backward pass or a batch, so those are wrapped.
`xla.loop_hooks` adds torch_xla's events. A read from the device is no event: a core counts reads
with torch_xla's counters.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from xla_magics.base.patching import wrap

Run = Callable[[], Any]


class Listener:
    """Hears the events of a loop. An event that comes with `run` happens only if that is called."""

    def batch(self, run: Run, batches: Any, source: Any) -> Any:
        """Return the next batch of the iterator `batches`, whose loader or sampler is `source`."""
        return run()

    def backward(self, run: Run, roots: list[torch.Tensor]) -> None:
        run()

    def before_update(self, optimizer: Optimizer) -> None:
        pass

    def after_update(self, optimizer: Optimizer) -> None:
        pass

    def sync(self, run: Run) -> None:
        run()


_listeners: list[Listener] = []


def install(*listeners: Listener) -> None:
    """Begin to report torch's events to these listeners.

    The first is nearest to torch: it hears of an update first, and the others wrap its calls.
    """
    _listeners.extend(listeners)

    @wrap(torch.autograd, "backward")
    def backward(original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> None:
        roots = list(tensors) if isinstance(tensors, list | tuple) else [tensors]
        _around("backward", functools.partial(original, tensors, *args, **kwargs), roots)

    register_optimizer_step_pre_hook(functools.partial(_tell, "before_update"))
    register_optimizer_step_post_hook(functools.partial(_tell, "after_update"))


def publish_syncs(owner: object, name: str) -> None:
    """Report each call of `owner.name` as a sync: the call that ends a step on the device."""

    @wrap(owner, name)
    def sync(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        _around("sync", functools.partial(original, *args, **kwargs))


def publish_batches(kind: type, method: str, source: Callable[[Any], Any]) -> None:
    """Report each call of an iterator's `method` as a batch. `source` finds what is behind it."""

    @wrap(kind, method)
    def batch(original: Callable[..., Any], batches: Any) -> Any:
        return _around("batch", functools.partial(original, batches), batches, source(batches))


def _around(event: str, run: Run, *details: Any) -> Any:
    """Call `run` inside every listener's method for this event."""
    for listener in _listeners:
        run = functools.partial(getattr(listener, event), run, *details)
    return run()


def _tell(event: str, optimizer: Optimizer, *_: object) -> None:
    for listener in _listeners:
        getattr(listener, event)(optimizer)
