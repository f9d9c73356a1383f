"""Counts a traced cell's passes and updates, and tells when it has shown enough."""

import torch

from xla_magics.errors import XlaMagicsError
from xla_magics.runtime.tracing.tensors import instances_of

_MAX_FORWARD_STEPS = 24
_MAX_MICRO_BATCHES = 130
_MAX_UPDATES_UNSYNCED = 8


class Pace:
    def __init__(self, spmd: bool) -> None:
        self._spmd = spmd
        self.passes = self.updates = 0  # in all
        self.synced_passes = self.synced_updates = 0  # as of the last boundary
        self.accumulation = 1
        self._forward_steps = self._steps_after_update = 0

    def note_backward(self) -> None:
        self.passes, self._forward_steps = self.passes + 1, 0
        self._refuse_endless_graph()

    def note_update(self) -> None:
        if not self.updates:
            self.accumulation = max(self.passes, 1)
        self.updates += 1
        self._refuse_endless_graph()

    def note_boundary(self) -> None:
        self.synced_passes, self.synced_updates = self.passes, self.updates

    def training_has_settled(self, updates_before: int, updates: bool, optimizers: int) -> bool:
        """The first update creates the optimizer's state, so the later steps are the real ones."""
        self._steps_after_update += updates_before > 0
        is_later = updates_before and (updates or self._steps_after_update >= 2)
        if (
            # Which way later steps shard that state is the compiler's choice, made in the first.
            (self._spmd and updates)
            # A GAN steps two optimizers in turn: each needs its second update.
            or (is_later and (self.updates >= 2 * optimizers or self.accumulation > 2))
            or (not self.updates and self.passes > 2 and not has_optimizer())
        ):
            return True
        if self.passes > _MAX_MICRO_BATCHES and not self.updates:
            raise XlaMagicsError(
                f"The cell ran {_MAX_MICRO_BATCHES} backward passes and no optimizer step, so "
                "the update cannot be judged. Accumulate over fewer batches while you ask: "
                "their number does not change the memory."
            )
        return self.passes > _MAX_MICRO_BATCHES

    def inference_has_settled(self) -> bool:
        self._forward_steps += 1
        if self._forward_steps >= _MAX_FORWARD_STEPS and not self.passes and has_optimizer():
            raise XlaMagicsError(
                f"The cell made an optimizer, but ran {_MAX_FORWARD_STEPS} steps without a "
                "backward pass, so its training step was not reached. Leave out the loop that "
                "comes before training, or iterate it through `MpDeviceLoader`, which is cut short."
            )
        return self._forward_steps >= _MAX_FORWARD_STEPS

    def _refuse_endless_graph(self) -> None:
        passes, updates = self.passes - self.synced_passes, self.updates - self.synced_updates
        if passes > _MAX_MICRO_BATCHES or updates > _MAX_UPDATES_UNSYNCED:
            raise XlaMagicsError(
                f"The loop ran {passes} iterations with no step boundary, so on a TPU they would "
                "all grow into one graph. Call `torch_xla.sync()` after each, or iterate through "
                "`MpDeviceLoader`, which does."
            )


def has_optimizer() -> bool:
    return bool(instances_of(torch.optim.Optimizer))
