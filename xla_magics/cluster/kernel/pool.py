"""Keeps the cores between cells: they are started when needed, and reused while they are sound."""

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
    """The running cores, if there are any, and the questions that they answer between runs."""

    def __init__(self, shared_state: SharedState) -> None:
        self._shared_state = shared_state
        self.group: CoreProcesses | None = None
        self.lock = threading.RLock()  # whoever holds it reads the cores' channels
        self.is_damaged = False  # a core has failed: fit to pull from, not to run on
        self.readings = Readings()
        self._startup_state = StartupState()
        self._dying: list[psutil.Process] = []

    @property
    def layout(self) -> Layout | None:
        """The layout of the running cores, or None if none are running."""
        return self.group.layout if self.group else None

    def pids(self) -> list[int]:
        """Returns the ids of the living core processes, in the order of their ranks."""
        group = self.group  # read once, since the watch calls this from its own thread
        living = group.living if group else []
        return [process.pid for process in sorted(living, key=lambda p: p.ranks) if process.pid]

    def reason_to_restart(self, layout: Layout) -> str | None:
        """Returns why the running cores cannot run a cell with this layout, or None."""
        if not (self.group and self.layout):
            return None
        self.readings.refresh(self.group, ask=False)
        for process in self.group.processes:
            if process.exit_code is not None:
                return f"Rank {process.ranks[0]} {describe_exit(process.exit_code)}."
        if self.is_damaged:
            return "A core failed in the last run."
        if layout != self.layout:
            return f"This cell asks for {_as_flags(layout)}, not {_as_flags(self.layout)}."
        return None

    def outdated(self) -> str | None:
        """Returns a sentence on what has changed that a running process would not notice."""
        return self._startup_state.describe_changes() if self.group else None

    def start(
        self,
        layout: Layout,
        modules: Iterable[str],
        presses: StopPresses,
        say: Callable[[str], None],
    ) -> None:
        """Starts cores with these modules imported, from the old launcher if it is up to date."""
        check_installation()
        if layout.tpu:
            hardware.check_chips(layout.tpu)
        environment = core_environment(layout, os.environ)
        is_reusable = self.group and self.group.environment == environment and not self.outdated()
        if self.group and not (is_reusable and self.group.launcher.poll() is None):
            # Not `self.close()`: there are no cores to lose, and this run is already planned.
            self.group.close()
            self.group = None
        say(announcement(layout))
        if self.group is None:
            self.group = CoreProcesses(environment, self._dying)
            self._startup_state = StartupState()
        try:
            start_cores(self.group, layout, tuple(sorted(modules)), presses, say)
        except BaseException:
            self.close()
            raise

    def stop_cores(self, rewinds: bool = False) -> list[str]:
        """Ends the cores but not their launcher, and returns the names that are lost with them.

        `rewinds` is for a fresh start, in which the next step does not get what came home.
        """
        with self.lock:
            if self.group:
                self.group.kill_cores()
            self.is_damaged = False
            self.readings = Readings()
            return self._shared_state.record_restart(rewinds)

    def close(self, rewinds: bool = False) -> list[str]:
        """Ends the launcher too, and is otherwise like `stop_cores`."""
        with self.lock:
            if self.group:
                self.group.close()
            self.group = None
            return self.stop_cores(rewinds)

    def pull(self, name: str, rank: int) -> Value:
        """Returns one core's value of a name, pickled. Raises if that core cannot answer."""
        with self.lock, counting_presses() as presses:
            assert self.group
            if not any(rank in process.ranks for process in self.group.living):
                raise XlaMagicsError(f"There is no running rank {rank} to pull `{name}` from.")
            is_stale = name in self._shared_state.stale_names()
            answer = self.ask(Pull(name, rank, is_stale), presses)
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
        """Returns one core's answer, or else why none will come: then the cores must be stopped."""
        answers = self._collect(order, [order.rank], presses, seconds)
        return answers if isinstance(answers, str) else answers[0]

    def fetch(
        self, rank: int, accepted: list[Place], presses: StopPresses, seconds: float = math.inf
    ) -> Pulled | str:
        """Asks one core for the changes that the notebook has accepted."""
        may_lend = all(can_borrow_from(pid) for pid in self.pids())
        return self.ask(Fetch(rank, accepted, may_lend), presses, seconds)

    def ask_all(self, order: Survey, presses: StopPresses) -> list[Pulled] | str:
        """Returns each core's answer by rank, or else why not all will come."""
        assert self.layout
        return self._collect(order, range(self.layout.ranks), presses, math.inf)

    def _collect(
        self, order: object, ranks: Sequence[int], presses: StopPresses, seconds: float
    ) -> list[Pulled] | str:
        """Sends an order, and waits for the answers of these ranks."""
        assert self.group
        self.group.send(order)
        deadline = time.monotonic() + seconds
        presses_before = presses.count
        answers: dict[int, Pulled] = {}
        # To abandon the exchange costs the cores, so that takes two presses of stop.
        while presses.count < presses_before + 2 and time.monotonic() < deadline:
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
        """Notes how a run has left the cores: their health, their memory and their modules."""
        self.is_damaged = is_damaged
        for report in reports:
            self.readings.note(report.rank, report.memory)
            self._startup_state.note_modules(report.module_files)

    def read_memory(self, newer_than: float) -> dict[int, DeviceMemory]:
        """Returns the recent memory readings by core. During a run, the supervisor asks."""
        if self.lock.acquire(blocking=False):
            try:
                if self.group and self.layout:
                    self.readings.refresh(self.group, ask=True)
            finally:
                self.lock.release()
        fresh = self.readings.newer_than(newer_than)
        layout = self.layout
        if layout and layout.spmd and fresh:  # every shard of a tensor is the same size
            return dict.fromkeys(range(layout.cores), fresh[0])
        return fresh


def _as_flags(layout: Layout) -> str:
    return f"--cores {layout.cores} --spmd" if layout.spmd else f"--cores {layout.cores}"
