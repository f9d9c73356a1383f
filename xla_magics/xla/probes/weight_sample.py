"""The sample of its trained weights that a run reads when it ends.

It answers two questions: do the cores still hold the same weights, and are those still finite? To
look at all of them would cost a compile, or a copy of the whole model, so it takes the smallest.
"""

import weakref

import torch

from xla_magics.base.figures import MIB
from xla_magics.training.events import Model
from xla_magics.xla.device import is_readable
from xla_magics.xla.sharding import shard_count

_COMPARED_WEIGHTS = 4
_COMPARED_VALUES = 64  # of each of those
_MOST_CHECKED_BYTES = 32 * MIB
_MOST_KEPT_BYTES = MIB


class WeightSample:
    """Chooses weights at each optimizer's first update, and reads each of them once."""

    def __init__(self) -> None:
        # Of the latest optimizer. Every core must choose the same ones, so they are kept alive.
        self._compared: list[torch.Tensor] = []
        # Of every optimizer, for finiteness. These must not fill the device, so they may go.
        self._trained: list[weakref.ref[torch.Tensor]] = []
        self._kept: list[torch.Tensor] = []  # one of each model, which may go with its function

    def choose_from(self, weights: list[torch.Tensor]) -> None:
        """Take the weights of an optimizer that has just made its first update."""
        smallest_first = sorted(weights, key=torch.numel)
        updated = [weight for weight in smallest_first if weight.grad is not None]
        replicated = [weight for weight in updated if not hasattr(weight, "_is_sharded")]
        self._compared = replicated[:_COMPARED_WEIGHTS]
        self._trained += [weakref.ref(each) for each in smallest_first if each.requires_grad]
        small = [each for each in updated if each.requires_grad and each.nbytes <= _MOST_KEPT_BYTES]
        self._kept += small[:1]

    def read_into(self, model: Model) -> None:
        """Read the sample from the device into the run's record, and let go of it."""
        compared, self._compared = self._compared, []
        copies = {id(weight): weight.detach().cpu() for weight in compared}
        values: list[float] = []
        for weight in compared:
            values += copies[id(weight)].flatten()[:_COMPARED_VALUES].tolist()
        model.weight_sample = tuple(values)

        checked = self._take_weights_to_check() | copies
        not_finite = sum(not each.detach().cpu().isfinite().all() for each in checked.values())
        model.not_finite = not_finite, len(checked)

    def _take_weights_to_check(self) -> dict[int, torch.Tensor]:
        """Return, by id, the kept weights and the smallest of the others that are still alive."""
        living = [weight for reference in self._trained if (weight := reference()) is not None]
        chosen = {id(weight): weight for weight in self._kept}
        room = _MOST_CHECKED_BYTES
        for weight in sorted(living, key=torch.numel):
            room -= weight.nbytes
            if room >= 0 and _is_cheap_to_read(weight):
                chosen[id(weight)] = weight
        self._trained, self._kept = [], []
        return chosen


def _is_cheap_to_read(weight: torch.Tensor) -> bool:
    """Whether a read needs no compile, as that of a pending or a sharded weight would."""
    return weight.is_cpu or (weight.is_xla and is_readable(weight) and shard_count(weight) == 1)
