"""The latest memory reading of each core."""

import time

from xla_magics.cluster.kernel.core_processes import CoreProcesses
from xla_magics.cluster.messages import Poll, Status
from xla_magics.training.events import DeviceMemory

_ANSWER_SECONDS = 0.3


class Readings:
    def __init__(self) -> None:
        self._latest: dict[int, tuple[float, DeviceMemory]] = {}

    def note(self, rank: int, memory: DeviceMemory | None) -> None:
        if memory and self._latest.get(rank, (0, None))[1] is not memory:
            self._latest[rank] = time.monotonic(), memory

    def newer_than(self, seconds: float) -> dict[int, DeviceMemory]:
        oldest = time.monotonic() - seconds
        return {rank: memory for rank, (at, memory) in dict(self._latest).items() if at > oldest}

    def refresh(self, group: CoreProcesses, ask: bool) -> None:
        """Empties the channels too: what an idle core prints belongs to no cell."""
        if ask:
            group.send(Poll(memory=True), only_if_answering=True)
        deadline = time.monotonic() + _ANSWER_SECONDS
        while time.monotonic() < deadline:
            is_waiting = ask and any(process.unanswered for process in group.living)
            if not (events := group.receive(0.05 * is_waiting)) and not is_waiting:
                return
            for status in (event for event in events if isinstance(event, Status)):
                self.note(status.rank, status.memory)
