"""What `log`, `gather` and `Checkpoint` see of a core."""

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from xla_magics.cluster.messages import Logged
from xla_magics.training.context import LoopContext
from xla_magics.training.cue_records import Reason
from xla_magics.training.events import Activity
from xla_magics.training.gathering.sampler_pass import SamplerPass
from xla_magics.training.logged_values import LoggedValues

if TYPE_CHECKING:
    from xla_magics.cluster.worker.core import Core


class CoreContext(LoopContext):
    """The `LoopContext` of one run on a core."""

    has_xla = True

    def __init__(self, core: "Core", activity: Activity, logged_values: LoggedValues) -> None:
        super().__init__(activity, core.device)
        self._core = core
        self.cues = core.cues
        self.logged_values = logged_values
        self.rank = core.rank
        self.ranks = core.layout.ranks
        self.is_independent = core.is_independent
        self.shares_generators = core.layout.is_threaded
        self._sending = threading.Lock()

    def send_logged(self) -> None:
        """Send the kernel the values that have been read since the last call.

        The core's thread and the listening one both call this. The lock keeps a message from
        coming after the run's last.
        """
        with self._sending:
            if points := self.logged_values.take():
                self._core.send(Logged(self.rank, points))

    def uncounted(self) -> contextlib.AbstractContextManager[object]:
        return self._core.uncounted()

    def turn(self) -> set[Reason]:
        return self.cues.turn()

    def stop(self) -> None:
        self._core.gate.park()

    def note(self, text: str) -> None:
        self._core.note(text)

    def exchange(self, name: str, value: Any) -> list[Any]:
        self._core.refuse_unreal_values()
        return self._core.exchange(name, value) if self.ranks > 1 else [value]

    def passes(self, sampler: Any) -> tuple[SamplerPass, ...]:
        return self._core.passes.report(sampler)

    @contextlib.contextmanager
    def writing(self, path: str) -> Iterator[None]:
        with self._core.during("saving"), self._core.announcing(path), self.uncounted():
            yield

    def settle(self) -> None:
        super().settle()
        self._core.wait_for_device()

    def note_batch(self, source: Any, batch: Any) -> None:
        self._core.note_batch(source, batch)

    def sharing_draws(self) -> contextlib.AbstractContextManager[object]:
        return self._core.seeds.sharing_draws()

    def seed(self, seed: int) -> None:
        self._core.seeds.seed_own(seed)
