"""A core as the host of a loop."""

import contextlib
import threading
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

import torch_xla

from xla_magics.cluster.messages import Logged
from xla_magics.training.context import LoopContext
from xla_magics.training.cue_records import Reason
from xla_magics.training.cues import Cues
from xla_magics.training.events import Activity
from xla_magics.training.gathering.sampler_pass import SamplerPass
from xla_magics.xla.device import shard
from xla_magics.xla.logged_values import XlaLoggedValues

if TYPE_CHECKING:
    from xla_magics.cluster.worker.core import Core


class CoreContext(LoopContext):
    has_xla = True
    logged_values: XlaLoggedValues

    def __init__(self, core: "Core", activity: Activity, cues: Cues) -> None:
        super().__init__(activity)
        self._core, self.cues, self.logged_values = (
            core,
            cues,
            XlaLoggedValues(activity, core.launches),
        )
        self.rank, self.ranks = core.rank, core.layout.ranks
        self.is_independent, self.shares_generators = core.independent, core.layout.is_threaded
        self._sending = threading.Lock()

    def send_logged(self) -> None:
        """From either thread. None comes after the run's last word."""
        with self._sending:
            if points := self.logged_values.take():
                self._core.send(Logged(self.rank, points))

    def placement_of(self, tensor: Any) -> str:
        """The compiler shards an optimizer's state as it likes, and sums follow the shards."""
        return str(torch_xla._XLAC._get_xla_sharding_spec(tensor))

    def place(self, tensor: Any, placement: str) -> Any:
        return shard(tensor.to(self._core.device), placement)

    def mark(self, tensor: Any) -> Hashable:
        return self._core.objects.core_heap.device.mark(tensor)

    def uncounted(self) -> contextlib.AbstractContextManager[object]:
        assert self._core.probe
        return self._core.probe.uncounted()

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
        with self._core.gate.during("saving"), self._core.announcing(path), self.uncounted():
            yield

    def settle(self) -> None:
        torch_xla.sync()
        self._core.meter.wait_for_device()

    def note_batch(self, source: Any, batch: Any) -> None:
        self._core.note_batch(source, batch)

    def sharing_draws(self) -> contextlib.AbstractContextManager[object]:
        return self._core.seeds.draws.kept_shared()

    def seed(self, seed: int) -> None:
        self._core.seeds.seed_own(seed)
