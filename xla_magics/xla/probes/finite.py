"""Whether the weights that a run has trained are still numbers when it ends."""

import weakref
from typing import Any

import torch

from xla_magics.base.figures import MIB
from xla_magics.xla.device import is_readable
from xla_magics.xla.sharding import shard_count

_MOST_READ_BYTES = 32 * MIB
_MOST_KEPT_BYTES = MIB


class FiniteProbe:
    """It reads the smallest. A check of all would cost a compile, or a copy of the whole model."""

    def __init__(self) -> None:
        self._weights: list[weakref.ref[Any]] = []
        self._kept: list[Any] = []  # one of each model, which may be gone with its function

    def watch(self, weights: list[Any]) -> None:
        trained = sorted((w for w in weights if w.requires_grad), key=torch.numel)
        self._weights += map(weakref.ref, trained)
        small = [w for w in trained if w.grad is not None and w.nbytes <= _MOST_KEPT_BYTES]
        self._kept += small[:1]

    def check(self, copies: dict[int, Any]) -> tuple[int, int]:
        """How many tensors are not finite, of how many. `copies` were read already, by id."""
        living = (weight for reference in self._weights if (weight := reference()) is not None)
        chosen, room = {id(weight): weight for weight in self._kept}, _MOST_READ_BYTES
        for weight in sorted(living, key=torch.numel):
            if (room := room - weight.nbytes) >= 0 and _is_whole(weight):
                chosen[id(weight)] = weight
        self._weights, self._kept = [], []
        chosen |= copies
        return sum(not w.detach().cpu().isfinite().all() for w in chosen.values()), len(chosen)


def _is_whole(weight: Any) -> bool:
    """To read a sharded one takes a compile."""
    return weight.is_cpu or (weight.is_xla and is_readable(weight) and shard_count(weight) == 1)
