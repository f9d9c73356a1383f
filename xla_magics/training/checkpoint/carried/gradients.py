"""The gradients that one of several optimizers has yet to use when another has just stepped."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator

import torch
from torch.optim import Optimizer

from xla_magics.sharing.values.arrays import is_optimizer, optimizer_weights


class PendingGradients:
    """Watches which of a loop's optimizers step, to find the gradients that a save needs.

    A loop with only one optimizer is saved right after its step, so that one is not watched.
    """

    def __init__(self, values: Iterable[object]) -> None:
        found: list[Optimizer] = [each for each in values if _takes_hooks(each)]
        self._optimizers = weakref.WeakSet(found if len(found) > 1 else ())
        self._stepped = weakref.WeakSet[Optimizer]()  # in the latest batch that had a step
        self._is_a_new_batch = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Listen to the optimizers' steps until the block ends."""
        handles = [each.register_step_post_hook(self._after_step) for each in self._optimizers]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    def begin_batch(self) -> None:
        self._is_a_new_batch = True

    def weights(self) -> list[torch.Tensor]:
        """The weights that have a gradient, and that the latest steps did not update."""
        updated = {id(weight) for weight in _weights_of(self._stepped)}
        waiting = (weight for weight in _weights_of(self._optimizers) if id(weight) not in updated)
        return [weight for weight in waiting if weight.grad is not None]

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if self._is_a_new_batch:
            self._stepped.clear()
            self._is_a_new_batch = False
        self._stepped.add(optimizer)


def _takes_hooks(value: object) -> bool:
    """Whether a value is an optimizer that a step hook can be registered on.

    A wrapper that skips `Optimizer.__init__` is not. The optimizer inside it is watched.
    """
    return is_optimizer(value) and "_optimizer_step_post_hooks" in vars(value)


def _weights_of(optimizers: Iterable[Optimizer]) -> list[torch.Tensor]:
    return [weight for each in optimizers for weight in optimizer_weights(each)]
