"""The cores between cells: started when needed, reused while they are sound."""

import os
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from typing import Any

from xla_magics.cores.failures import describe_loss
from xla_magics.cores.group import Died, Group
from xla_magics.cores.interrupts import Presses, counting_presses
from xla_magics.cores.messages import Poll, Pull, Pulled, StartFailed, Status, Value
from xla_magics.diagnose import explain
from xla_magics.errors import XlaMagicsError
from xla_magics.events import DeviceMemory
from xla_magics.figures import join_names
from xla_magics.processes import describe_exit
from xla_magics.runtime import hardware
from xla_magics.runtime.hardware import Layout
from xla_magics.transfer.ledger import Ledger

KERNEL_HOLDS_TPU = (
    "The notebook's own process holds the TPU, and only one process can. Restart the kernel, and "
    "use the device (torch_xla.device(), .to('xla'), JAX) only inside %%tpu_step."
)
# Big, and known to start no thread and take no device when imported.
_SHARED_IMPORTS = frozenset(
    {
        "accelerate",
        "lightning",
        "pandas",
        "pytorch_lightning",
        "scipy",
        "sklearn",
        "timm",
        "torchvision",
        "transformers",
    }
)
_ANSWER_SECONDS = 0.3


class Pool:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.group: Group | None = None
        self.lock = threading.RLock()  # whoever holds it reads the cores' channels
        self.is_damaged = False  # a core has failed: fit to pull from, not to run on
        self.module_files: dict[str, tuple[str, float]] = {}
        self._readings: dict[int, tuple[float, DeviceMemory]] = {}
        self._variables: dict[str, str] = {}

    @property
    def layout(self) -> Layout | None:
        return self.group.layout if self.group else None

    def pids(self) -> list[int]:
        group = self.group
        return [process.pid for process in group.living if process.pid] if group else []

    def reason_to_restart(self, layout: Layout) -> str | None:
        if not (self.group and self.layout):
            return None
        self._drain()
        for process in self.group.processes:
            if process.exit_code is not None:
                return f"Rank {process.ranks[0]} {describe_exit(process.exit_code)}."
        if self.is_damaged:
            return "A core failed in the last run."
        if layout != self.layout:
            return f"This cell asks for {_describe(layout)}, not {_describe(self.layout)}."
        return None

    def outdated(self) -> str | None:
        """What has changed that a running process would not notice."""
        if self.group is None:
            return None
        now = hardware.start_up_variables(os.environ)
        changed = sorted({name for name, _ in now.items() ^ self._variables.items()})
        for name, (path, modified) in self.module_files.items():
            if not os.path.exists(path) or os.path.getmtime(path) != modified:
                changed.append(name)
        return f"{join_names(changed[:5])} changed after the cores started." if changed else None

    def start(
        self, layout: Layout, modules: Iterable[str], presses: Presses, say: Callable[[str], None]
    ) -> None:
        hardware.check_installation()
        if layout.tpu and hardware.kernel_holds_tpu():
            raise XlaMagicsError(KERNEL_HOLDS_TPU)
        environment = hardware.core_environment(layout, os.environ)
        environment.pop("MPLBACKEND", None)  # the kernel's would bring ipykernel along
        if self.group and (
            self.group.environment != environment or not self.group.has_launcher or self.outdated()
        ):
            self.close()
        say(_announcement(layout))
        if self.group is None:
            self._variables = hardware.start_up_variables(os.environ)
            self.group = Group(environment)
        preload = sorted(name for name in modules if name.partition(".")[0] in _SHARED_IMPORTS)
        self.group.fork(layout, tuple(preload))
        try:
            self._await_start(self.group, layout, presses)
        except BaseException:
            self.close()
            raise

    def stop_cores(self) -> list[str]:
        """Returns the names that are lost with them."""
        with self.lock:
            if self.group:
                self.group.kill_cores()
            self.is_damaged, self._readings = False, {}
            return self._ledger.record_restart()

    def close(self) -> list[str]:
        with self.lock:
            if self.group:
                self.group.close()
            self.group, self.module_files = None, {}
            return self.stop_cores()

    def pull(self, name: str, rank: int) -> Value:
        with self.lock, counting_presses() as presses:
            assert self.group
            waiting = {rank for process in self.group.living for rank in process.ranks}
            if rank not in waiting:
                raise XlaMagicsError(f"There is no running rank {rank} to pull `{name}` from.")
            self.group.send(Pull(name, rank, uuid.uuid4().hex))
            value = Value()
            while waiting:
                for event in self.group.receive(0.1):
                    if isinstance(event, Pulled):
                        waiting.discard(event.rank)
                        value = event.value if event.rank == rank else value
                    elif isinstance(event, Died) and rank in event.process.ranks:
                        died = describe_exit(event.process.exit_code or 0)
                        loss = describe_loss(self.stop_cores())
                        raise XlaMagicsError(f"Rank {rank} {died}. {loss}")
                    elif isinstance(event, Died):
                        waiting -= set(event.process.ranks)
                if presses.count > 1:  # a pull cannot be abandoned halfway, so one press waits
                    raise XlaMagicsError(f"Stopped. {describe_loss(self.stop_cores())}")
            return value

    def note_reading(self, rank: int, memory: DeviceMemory | None) -> None:
        if memory and self._readings.get(rank, (0, None))[1] is not memory:
            self._readings[rank] = time.monotonic(), memory

    def readings(self, newer_than: float) -> dict[int, DeviceMemory]:
        """By core. While a cell runs, its supervisor does the asking."""
        if self.lock.acquire(blocking=False):
            try:
                self._poll()
            finally:
                self.lock.release()
        oldest, layout = time.monotonic() - newer_than, self.layout
        fresh = {rank: m for rank, (at, m) in dict(self._readings).items() if at > oldest}
        if layout and layout.spmd and fresh:  # every shard of a tensor is the same size
            return dict.fromkeys(range(layout.cores), fresh[0])
        return fresh

    def _poll(self) -> None:
        if self.group and self.layout:
            self.group.send(Poll(memory=True), only_if_answering=True)
            deadline = time.monotonic() + _ANSWER_SECONDS
            while any(p.unanswered for p in self.group.living) and time.monotonic() < deadline:
                self._take(self.group.receive(0.05))

    def _drain(self) -> None:
        """What an idle core prints belongs to no cell."""
        assert self.group
        deadline = time.monotonic() + _ANSWER_SECONDS
        while (events := self.group.receive(0)) and time.monotonic() < deadline:
            self._take(events)

    def _take(self, events: list[Any]) -> None:
        for event in events:
            if isinstance(event, Status):
                self.note_reading(event.rank, event.memory)

    def _await_start(self, group: Group, layout: Layout, presses: Presses) -> None:
        while sum(len(process.ranks) for process in group.processes if process.pid) < layout.ranks:
            if presses.count:
                raise XlaMagicsError("Stopped while the cores were starting.")
            for event in group.receive(0.05):
                if isinstance(event, StartFailed):
                    raise _start_error(event.reason)
                if isinstance(event, Died):
                    said = event.process.stderr or group.launcher_stderr
                    died = describe_exit(event.process.exit_code or 0)
                    raise _start_error(f"A process {died}.\n{said[-2000:]}")


def _start_error(reason: str) -> XlaMagicsError:
    message = f"The cores could not start. {reason.strip()}"
    diagnosis = explain(message)
    if diagnosis.kind == "setup":
        message += "\n" + " ".join([diagnosis.cause, *(a.text for a in diagnosis.advice[:1])])
    return XlaMagicsError(message)


def _describe(layout: Layout) -> str:
    return f"--cores {layout.cores}{' --spmd' * layout.spmd}"


def _announcement(layout: Layout) -> str:
    if layout.tpu:
        return f"Starting {layout.cores} of the {layout.tpu.name}'s {layout.tpu.cores} cores."
    if layout.cores == 1:
        return "No TPU here: this is a rehearsal on 1 CPU process."
    kind = "processes" if layout.processes > 1 else "devices"
    return f"No TPU here: this is a rehearsal on {layout.cores} CPU {kind}."
