"""Where a loop runs: on a core, in a trace, or in this process alone."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from xla_magics.training.cue_records import Cue, Reason
from xla_magics.training.cues import Cues
from xla_magics.training.events import Activity
from xla_magics.training.gathering.sampler_pass import SamplerPass
from xla_magics.training.logged_values import LoggedValues

_hosts: dict[int, "LoopContext"] = {}  # by thread
os.register_at_fork(after_in_child=_hosts.clear)  # a DataLoader worker runs no loop


class LoopContext:
    """For one run of a cell. This one is a process alone: the kernel, or a plain script."""

    rank, ranks = 0, 1
    has_xla = is_trace = is_independent = shares_generators = False

    def __init__(self, activity: Activity) -> None:
        self.activity = activity
        self.cues, self.logged_values = Cues(), LoggedValues(activity)
        self.folders: set[str] = set()  # that a `Checkpoint` has taken
        self._stepped: set[int] = set()  # the optimizers that this step has had
        self.warnings: set[str] = set()  # that were given

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        _hosts[threading.get_ident()] = self
        try:
            yield
        finally:
            del _hosts[threading.get_ident()]

    @contextlib.contextmanager
    def counting_steps(self, on_update: Callable[[Any], None] | None = None) -> Iterator[None]:
        """By a hook that is gone afterwards. Of optimizers that take turns, one counts."""
        from torch.optim.optimizer import register_optimizer_step_post_hook

        stepped = self._stepped

        def count(optimizer: Any, *_: Any) -> None:
            if not stepped or id(optimizer) in stepped:
                stepped.clear()
                self.activity.optimizer_steps += 1
            stepped.add(id(optimizer))
            if on_update:
                on_update(optimizer)

        with register_optimizer_step_post_hook(count):
            yield

    def device(self) -> Any:
        import torch

        return torch.device("cuda" if torch.cuda.is_available() else "cpu")

    def placement_of(self, tensor: Any) -> str:
        return ""

    def place(self, tensor: Any, placement: str) -> Any:
        return tensor.to(self.device())

    def mark(self, tensor: Any) -> Hashable:
        """Something that differs after any write to a tensor on the XLA device."""
        return int(tensor._version)

    def uncounted(self) -> contextlib.AbstractContextManager[object]:
        """Meanwhile, reads from the device are our own, and no part of a step."""
        return contextlib.nullcontext()

    def turn(self) -> set[Reason]:
        if self.cues.standing(0).is_save_due:
            self.cues.give(Cue("save"))
        return self.cues.turn()

    def stop(self) -> None:
        """The checkpoint is saved, and the stop may come."""

    def note(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)

    def exchange(self, name: str, value: Any) -> list[Any]:
        """Every rank's value."""
        return [value]

    def passes(self, sampler: Any) -> tuple[SamplerPass, ...]:
        return ()

    def writing(self, path: str) -> contextlib.AbstractContextManager[object]:
        """A stop waits for it."""
        return contextlib.nullcontext()

    def settle(self) -> None:
        """Before tensors are read, and after they were loaded."""

    def note_batch(self, source: Any, batch: Any) -> None:
        """Tells that the user's loop is about to get a batch from this source."""
        self._stepped.clear()

    def sharing_draws(self) -> contextlib.AbstractContextManager[object]:
        """Meanwhile, torch's draws in a loop are the same on all ranks."""
        return contextlib.nullcontext()

    def seed(self, seed: int) -> None:
        """Whatever draws beside the host's global generators."""
        if (cuda := sys.modules["torch"].cuda).is_initialized():
            cuda.manual_seed_all(seed)


class TraceContext(LoopContext):
    """A fit reads no checkpoint and writes none."""

    has_xla = is_trace = True


def current() -> LoopContext | None:
    return _hosts.get(threading.get_ident())


def nearest() -> LoopContext | None:
    """Also from a thread of the user's, or of a step closure."""
    hosts = [*_hosts.values()]
    return current() or (hosts[0] if len(hosts) == 1 else None)
