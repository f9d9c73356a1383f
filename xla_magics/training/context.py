"""What `log`, `gather` and `Checkpoint` see of the place where their loop runs.

That is a core, a trace, or a process alone. They ask the `LoopContext` of their thread, and so need
not know which.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any

from xla_magics.training.cue_records import Cue, Reason
from xla_magics.training.cues import Cues
from xla_magics.training.device import EagerDevice, LoopDevice
from xla_magics.training.events import Activity
from xla_magics.training.gathering.sampler_pass import SamplerPass
from xla_magics.training.logged_values import LoggedValues
from xla_magics.training.step_count import OptimizerTurns

if TYPE_CHECKING:
    import torch

_contexts: dict[int, "LoopContext"] = {}  # by thread
os.register_at_fork(after_in_child=_contexts.clear)  # a DataLoader worker runs no loop


class LoopContext:
    """The surroundings of a loop, for one run of a cell.

    This base class serves a process alone: the kernel under `--cores 0`, or a plain script.
    """

    rank = 0
    ranks = 1
    has_xla = False
    is_trace = False
    is_independent = False
    shares_generators = False  # with another core, on another thread of this process

    def __init__(self, activity: Activity, device: LoopDevice | None = None) -> None:
        self.activity = activity
        self.cues = Cues()
        self.logged_values = LoggedValues(activity)
        self.folders: set[str] = set()  # that a `Checkpoint` has taken
        self.warnings: set[str] = set()  # that were given
        self._loop_device = device or EagerDevice()
        self._optimizer_turns = OptimizerTurns(activity)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Make this the calling thread's context meanwhile."""
        _contexts[threading.get_ident()] = self
        try:
            yield
        finally:
            del _contexts[threading.get_ident()]

    @contextlib.contextmanager
    def counting_steps(self, on_update: Callable[[Any], None] | None = None) -> Iterator[None]:
        """Count the steps meanwhile, where no core's probe does. `on_update` hears each update."""
        from torch.optim.optimizer import register_optimizer_step_post_hook

        def count(optimizer: "torch.optim.Optimizer", *_: object) -> None:
            self._optimizer_turns.count_update(optimizer)
            if on_update:
                on_update(optimizer)

        with register_optimizer_step_post_hook(count):
            yield

    def device(self) -> "torch.device":
        return self._loop_device.own

    def placement_of(self, tensor: "torch.Tensor") -> str:
        """Return how a tensor is split over the cores, as text that `place` takes."""
        return self._loop_device.placement_of(tensor)

    def place(self, tensor: "torch.Tensor", placement: str) -> "torch.Tensor":
        """Return the tensor on the device, split as `placement` says."""
        return self._loop_device.place(tensor, placement)

    def mark(self, tensor: "torch.Tensor") -> Hashable:
        """Return a value that differs after any write to this tensor on the device."""
        return self._loop_device.mark(tensor)

    def uncounted(self) -> contextlib.AbstractContextManager[object]:
        """Count the reads from the device meanwhile as our own, and no part of a step."""
        return contextlib.nullcontext()

    def turn(self) -> set[Reason]:
        """Pass a place where a `Checkpoint` could save, and return the reasons to do so."""
        if self.cues.standing(0).is_save_due:
            self.cues.give(Cue("save"))
        return self.cues.turn()

    def stop(self) -> None:
        """Let a stop that was waiting for the checkpoint come, now that it is saved."""

    def note(self, text: str) -> None:
        """Show the user a note."""
        print(text, file=sys.stderr, flush=True)

    def exchange(self, name: str, value: Any) -> list[Any]:
        """Return every rank's value. All ranks must call it, and `name` is for messages."""
        return [value]

    def passes(self, sampler: Any) -> tuple[SamplerPass, ...]:
        """Return the recorded passes over data, marking those that this sampler made."""
        return ()

    def writing(self, path: str) -> contextlib.AbstractContextManager[object]:
        """Make a stop wait meanwhile, since this file is being written."""
        return contextlib.nullcontext()

    def settle(self) -> None:
        """Run all pending work: before tensors are read, and after they were loaded."""
        self._loop_device.sync()

    def note_batch(self, source: Any, batch: Any) -> None:
        """Note that the user's loop is about to get a batch from this source."""
        self._optimizer_turns.end_step()

    def sharing_draws(self) -> contextlib.AbstractContextManager[object]:
        """Make torch's draws in a loop the same on all ranks meanwhile."""
        return contextlib.nullcontext()

    def seed(self, seed: int) -> None:
        """Seed whatever draws random numbers beside the host's global generators."""
        self._loop_device.seed(seed)


class TraceContext(LoopContext):
    """The context of a cell that a fit traces, which reads no checkpoint and writes none."""

    has_xla = is_trace = True


def current() -> LoopContext | None:
    """Return the context of the cell that runs on this thread."""
    return _contexts.get(threading.get_ident())


def nearest() -> LoopContext | None:
    """Return this thread's context or, on any other thread, the process's only one.

    That serves a thread of the user's, or one that runs step closures.
    """
    contexts = [*_contexts.values()]
    return current() or (contexts[0] if len(contexts) == 1 else None)
