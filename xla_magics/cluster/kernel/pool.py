"""The cores between cells: started when needed, reused while they are sound."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence

import psutil

from xla_magics.base import hardware
from xla_magics.base.environment import core_environment
from xla_magics.base.hardware import Layout
from xla_magics.base.installation import check_installation
from xla_magics.base.processes import describe_exit
from xla_magics.cluster.kernel.core_processes import CoreProcesses
from xla_magics.cluster.kernel.failures import describe_loss
from xla_magics.cluster.kernel.interrupts import StopPresses, counting_presses
from xla_magics.cluster.kernel.readings import Readings
from xla_magics.cluster.kernel.starting import announcement, start_cores
from xla_magics.cluster.kernel.startup_state import StartupState
from xla_magics.cluster.messages import (
    Fetch,
    Finished,
    Pull,
    Pulled,
    Rescue,
    Survey,
    Value,
    WriteWeights,
)
from xla_magics.errors import XlaMagicsError
from xla_magics.sharing.changes.offers import Place
from xla_magics.sharing.kernel.shared_state import SharedState
from xla_magics.sharing.values.buffers import can_borrow_from
from xla_magics.training.events import DeviceMemory


class Pool:
    def __init__(self, shared_state: SharedState) -> None:
        self._shared_state = shared_state
        self.group: CoreProcesses | None = None
        self.lock = threading.RLock()  # whoever holds it reads the cores' channels
        self.is_damaged = False  # a core has failed: fit to pull from, not to run on
        self.readings, self._origins = Readings(), StartupState()
        self._dying: list[psutil.Process] = []

    @property
    def layout(self) -> Layout | None:
        return self.group.layout if self.group else None

    def pids(self) -> list[int]:
        """In the order of their ranks."""
        living = group.living if (group := self.group) else []
        return [process.pid for process in sorted(living, key=lambda p: p.ranks) if process.pid]

    def reason_to_restart(self, layout: Layout) -> str | None:
        if not (self.group and self.layout):
            return None
        self.readings.refresh(self.group, ask=False)
        for process in self.group.processes:
            if process.exit_code is not None:
                return f"Rank {process.ranks[0]} {describe_exit(process.exit_code)}."
        if self.is_damaged:
            return "A core failed in the last run."
        if layout != self.layout:
            new, old = (f"--cores {it.cores}{' --spmd' * it.spmd}" for it in (layout, self.layout))
            return f"This cell asks for {new}, not {old}."
        return None

    def outdated(self) -> str | None:
        """What has changed that a running process would not notice."""
        return self._origins.describe_changes() if self.group else None

    def start(
        self,
        layout: Layout,
        modules: Iterable[str],
        presses: StopPresses,
        say: Callable[[str], None],
    ) -> None:
        check_installation()
        if layout.tpu:
            hardware.check_chips(layout.tpu)
        environment = core_environment(layout, os.environ)
        is_reusable = self.group and self.group.environment == environment and not self.outdated()
        if self.group and not (is_reusable and self.group.launcher.poll() is None):
            self.group.close()  # it has no cores, and the ledger has already planned this run
            self.group = None
        say(announcement(layout))
        if self.group is None:
            self.group, self._origins = CoreProcesses(environment, self._dying), StartupState()
        try:
            start_cores(self.group, layout, tuple(sorted(modules)), presses, say)
        except BaseException:
            self.close()
            raise

    def stop_cores(self, rewinds: bool = False) -> list[str]:
        """Returns the names that are lost with them. `rewinds` is for a fresh start."""
        with self.lock:
            if self.group:
                self.group.kill_cores()
            self.is_damaged, self.readings = False, Readings()
            return self._shared_state.record_restart(rewinds)

    def close(self, rewinds: bool = False) -> list[str]:
        with self.lock:
            if self.group:
                self.group.close()
            self.group = None
            return self.stop_cores(rewinds)

    def pull(self, name: str, rank: int) -> Value:
        with self.lock, counting_presses() as presses:
            assert self.group
            if not any(rank in process.ranks for process in self.group.living):
                raise XlaMagicsError(f"There is no running rank {rank} to pull `{name}` from.")
            answer = self.ask(Pull(name, rank, name in self._shared_state.stale_names()), presses)
            if isinstance(answer, str):
                message = f"{answer} {describe_loss(self.stop_cores())}"
                raise XlaMagicsError(message, interrupted=presses.count > 1)
            return answer.value

    def ask(
        self,
        order: Pull | Fetch | Rescue | WriteWeights,
        presses: StopPresses,
        seconds: float = math.inf,
    ) -> Pulled | str:
        """The answer, or why none will come: then the cores are of no more use."""
        answers = self._collect(order, [order.rank], presses, seconds)
        return answers if isinstance(answers, str) else answers[0]

    def fetch(
        self, rank: int, accepted: list[Place], presses: StopPresses, seconds: float = math.inf
    ) -> Pulled | str:
        """Asks one core for the changes that the notebook has accepted."""
        order = Fetch(rank, accepted, all(map(can_borrow_from, self.pids())))
        return self.ask(order, presses, seconds)

    def ask_all(self, order: Survey, presses: StopPresses) -> list[Pulled] | str:
        """Each core's answer by rank, or why not all will come."""
        assert self.layout
        return self._collect(order, range(self.layout.ranks), presses, math.inf)

    def _collect(
        self, order: object, ranks: Sequence[int], presses: StopPresses, seconds: float
    ) -> list[Pulled] | str:
        assert self.group
        self.group.send(order)
        deadline, before = time.monotonic() + seconds, presses.count
        answers: dict[int, Pulled] = {}
        # It cannot be abandoned halfway, so one press waits.
        while presses.count < before + 2 and time.monotonic() < deadline:
            for process in self.group.processes:
                awaited = [rank for rank in process.ranks if rank in ranks and rank not in answers]
                if awaited and process.exit_code is not None:
                    return f"Rank {awaited[0]} {describe_exit(process.exit_code)}."
            events = self.group.receive(0.1)
            answers |= {event.rank: event for event in events if isinstance(event, Pulled)}
            if answers.keys() >= set(ranks):
                return [answers[rank] for rank in ranks]
        return "Stopped."

    def record(self, reports: Iterable[Finished], is_damaged: bool) -> None:
        self.is_damaged = is_damaged
        for report in reports:
            self.readings.note(report.rank, report.memory)
            self._origins.note_modules(report.module_files)

    def read_memory(self, newer_than: float) -> dict[int, DeviceMemory]:
        """By core. While a cell runs, its supervisor does the asking."""
        if self.lock.acquire(blocking=False):
            try:
                if self.group and self.layout:
                    self.readings.refresh(self.group, ask=True)
            finally:
                self.lock.release()
        fresh, layout = self.readings.newer_than(newer_than), self.layout
        if layout and layout.spmd and fresh:  # every shard of a tensor is the same size
            return dict.fromkeys(range(layout.cores), fresh[0])
        return fresh
