"""The gradients that one of several optimizers has yet to use when another has just stepped."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from xla_magics.sharing.values.arrays import is_optimizer, optimizer_weights


class PendingGradients:
    """Watches which optimizers step. A loop with only one is saved right after its step."""

    def __init__(self, values: Iterable[Any]) -> None:
        found = [each for each in values if _takes_hooks(each)]
        self._optimizers = weakref.WeakSet(found if len(found) > 1 else ())
        self._stepped = weakref.WeakSet[Any]()  # in the latest batch that had a step
        self._is_a_new_batch = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        handles = [each.register_step_post_hook(self._after_step) for each in self._optimizers]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    def begin_batch(self) -> None:
        self._is_a_new_batch = True

    def weights(self) -> list[Any]:
        """Those that have a gradient, and that the latest steps did not update."""
        updated = {id(weight) for weight in _weights_of(self._stepped)}
        waiting = (weight for weight in _weights_of(self._optimizers) if id(weight) not in updated)
        return [weight for weight in waiting if weight.grad is not None]

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if self._is_a_new_batch:
            self._stepped.clear()
            self._is_a_new_batch = False
        self._stepped.add(optimizer)


def _takes_hooks(value: Any) -> bool:
    """False for a wrapper that skips `Optimizer.__init__`. The optimizer inside it is watched."""
    return is_optimizer(value) and "_optimizer_step_post_hooks" in vars(value)


def _weights_of(optimizers: Iterable[Any]) -> list[Any]:
    return [weight for each in optimizers for weight in optimizer_weights(each)]
