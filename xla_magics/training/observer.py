"""The one set of hooks on the user's loop. A core, a trace and `--accumulate` all listen to it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch_xla import _XLAC
from torch_xla.distributed.parallel_loader import PerDeviceLoader

from xla_magics.base.patching import wrap

Run = Callable[[], Any]


class Listener:
    """An event that comes with `run` happens only if the listener calls that."""

    def batch(self, run: Run, batches: Any, source: Any) -> Any:
        """`batches` is the loop's iterator, and `source` the loader or sampler behind it."""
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
    """The first is nearest to torch: it hears of an update first, and the others wrap its calls."""
    _listeners.extend(listeners)

    @wrap(torch.autograd, "backward")
    def backward(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        roots = list(tensors) if isinstance(tensors, list | tuple) else [tensors]
        _around("backward", functools.partial(original, tensors, *args, **kwargs), roots)

    @wrap(_XLAC, "_xla_step_marker")
    def sync(original: Any, *args: Any, **kwargs: Any) -> None:
        _around("sync", functools.partial(original, *args, **kwargs))

    publish_batches(PerDeviceLoader, "next", lambda batches: batches._loader._cpu_loader)
    register_optimizer_step_pre_hook(functools.partial(_tell, "before_update"))
    register_optimizer_step_post_hook(functools.partial(_tell, "after_update"))


def publish_batches(kind: type, method: str, source: Callable[[Any], Any]) -> None:
    @wrap(kind, method)
    def batch(original: Any, batches: Any) -> Any:
        return _around("batch", functools.partial(original, batches), batches, source(batches))


def _around(event: str, run: Run, *details: Any) -> Any:
    for listener in _listeners:
        run = functools.partial(getattr(listener, event), run, *details)
    return run()


def _tell(event: str, optimizer: Optimizer, *_: Any) -> None:
    for listener in _listeners:
        getattr(listener, event)(optimizer)
