"""Keeps the cores' memory readings, for the watch and for `%tpu_status`."""

import time

from xla_magics.cluster.kernel.core_processes import CoreProcesses
from xla_magics.cluster.messages import Poll, Status
from xla_magics.training.events import DeviceMemory

_ANSWER_SECONDS = 0.3
_LISTEN_SECONDS = 0.05


class Readings:
    """The latest memory reading of each core, and when it came."""

    def __init__(self) -> None:
        self._latest: dict[int, tuple[float, DeviceMemory]] = {}

    def note(self, rank: int, memory: DeviceMemory | None) -> None:
        """Records a reading. One that is noted twice keeps its first time."""
        is_known = rank in self._latest and self._latest[rank][1] is memory
        if memory and not is_known:
            self._latest[rank] = time.monotonic(), memory

    def newer_than(self, seconds: float) -> dict[int, DeviceMemory]:
        """Returns, by rank, the readings that are at most this many seconds old."""
        oldest = time.monotonic() - seconds
        return {rank: memory for rank, (at, memory) in dict(self._latest).items() if at > oldest}

    def refresh(self, group: CoreProcesses, ask: bool) -> None:
        """Takes in the readings of idle cores, after asking for new ones if `ask` is set.

        It also empties their channels, since what an idle core prints belongs to no cell.
        """
        if ask:
            group.send(Poll(memory=True), only_if_answering=True)
        deadline = time.monotonic() + _ANSWER_SECONDS
        while time.monotonic() < deadline:
            is_waiting = ask and any(process.unanswered for process in group.living)
            events = group.receive(_LISTEN_SECONDS if is_waiting else 0)
            if not events and not is_waiting:
                return
            for event in events:
                if isinstance(event, Status):
                    self.note(event.rank, event.memory)
