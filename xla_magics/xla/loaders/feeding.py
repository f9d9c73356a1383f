"""Which core a thread loads data for, and what the loaders need of that core."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from torch_xla.distributed.parallel_loader import ParallelLoader

from xla_magics.training.events import Loading, Phase
from xla_magics.training.gathering.pass_recorder import Passes
from xla_magics.training.seeds import Seeds
from xla_magics.xla.batch_norm_sync import BatchNormSync


class FedCore(Protocol):
    """What the loaders need of the core that they feed."""

    rank: int
    seeds: Seeds
    passes: Passes
    batch_norm: BatchNormSync

    @property
    def loading(self) -> Loading | None:
        """The run's record of its loaders, or None between runs."""

    def during(self, phase: Phase) -> AbstractContextManager[None]:
        """Report this phase to the kernel meanwhile."""

    def waiting_for_batch(self) -> AbstractContextManager[None]:
        """Count the time meanwhile as a wait for data."""


class _ThreadState(threading.local):
    # On the thread with which a `ParallelLoader` reads ahead:
    core: FedCore | None = None
    device_loader: ParallelLoader | None = None
    # On a thread that has begun a pass. The workers that it forks inherit these.
    seeds: Seeds | None = None
    pid: int | None = None


class Feeding:
    """Tells a loader's patch whose data it loads, on a core's thread or on a loader's."""

    def __init__(self, core_here: Callable[[], FedCore | None]) -> None:
        self.core_here = core_here
        self.thread = _ThreadState()

    def core_fed(self) -> FedCore | None:
        """Return the core whose thread this is, or for which this thread reads ahead."""
        return self.core_here() or self.thread.core

    def passes(self) -> Passes | None:
        core = self.core_fed()
        return None if core is None else core.passes

    def leave_pass(self, core: FedCore, changes_before: int) -> None:
        """Note that an iterator is gone, as after a `break`. Any thread may have collected it."""
        if self.core_here() is core:
            core.batch_norm.leave_pass(changes_before)


def end_pass(core: FedCore, changes_before: int) -> None:
    """Note that a loader has run out, which is when the cores share batch norm's statistics."""
    is_in_a_run = core.loading is not None
    if is_in_a_run:
        core.batch_norm.end_pass(changes_before)
