"""The one rule by which calls of `optimizer.step()` are counted as training steps.

A *step* is what the user is told about, and what `log` and `Checkpoint` go by. An *update* is any
single call of `optimizer.step()`, so a GAN makes two in a step. Updates are counted in two other
places, which cannot share a count:

- `Progress.updates`, by a core's gate. It names a place to stop, so it starts at zero in each run,
  and stands still while the kernel holds the gate.
- `Passes.updates`, for `gather`. It tells whether a pass over the data trained, and is never reset,
  because a later cell may gather the predictions of an earlier one.
"""

from xla_magics.training.events import Activity


class OptimizerTurns:
    """Keeps `Activity.optimizer_steps`. Optimizers that take turns, as in a GAN, make one step."""

    def __init__(self, activity: Activity) -> None:
        self._activity = activity
        self._in_this_step: set[int] = set()  # the optimizers, by id

    def count_update(self, optimizer: object) -> bool:
        """Count an update by this optimizer, and return whether it begins a new step."""
        begins_step = not self._in_this_step or id(optimizer) in self._in_this_step
        if begins_step:
            self._in_this_step.clear()
            self._activity.optimizer_steps += 1
        self._in_this_step.add(id(optimizer))
        return begins_step

    def end_step(self) -> None:
        """Make the next update begin a step, whichever optimizer makes it."""
        self._in_this_step.clear()
