"""Starts the launcher and the core processes, and turns what they send into events.

The kernel is never forked to make a core, and never given the TPU. One CPU `backward()` or large
matmul in an earlier cell breaks or hangs a forked child, and a process that has held the TPU cannot
launch again. So the kernel starts a fresh launcher, and the launcher forks the cores. Processes are
only ever ended by their id.
"""

import codecs
import contextlib
import os
import pickle
import select
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle

import psutil

from xla_magics.base.figures import KIB
from xla_magics.base.hardware import Layout
from xla_magics.base.processes import start_child
from xla_magics.cluster.messages import Exited, Fork, Forked, Kill, Poll, Ready, Status, Text

_KEPT_STDERR = 256 * KIB  # an abort leaves its reason only there
_KEPT_LAUNCHER_STDERR = 8 * KIB
_READ_SIZE = 64 * KIB
_EXIT_SECONDS = 5.0


@dataclass(eq=False)
class Process:
    """The kernel's record of one core process: how to reach it, and what it last wrote."""

    channel: Connection
    pipes: dict[str, int]  # stdout, stderr and stacks
    pid: int = 0
    ranks: list[int] = field(default_factory=list)
    exit_code: int | None = None
    stderr: str = ""
    stacks: str = ""
    start_output: str = ""  # all that it wrote before it had a rank
    unanswered: int = 0  # statuses asked for and not yet received

    def keep(self, name: str, text: str) -> None:
        """Appends to `stderr`, `stacks` or `start_output`, and keeps only the end of it."""
        setattr(self, name, (getattr(self, name) + text)[-_KEPT_STDERR:])


@dataclass(frozen=True)
class CoreDied:
    """The event that a core process has exited."""

    process: Process


class CoreProcesses:
    """The launcher and its cores. It outlives them, so a restart does not import torch again."""

    def __init__(self, environment: Mapping[str, str], dying: list[psutil.Process]) -> None:
        """`dying` collects the processes that are killed, which hold the chips until they go."""
        self.environment = dict(environment)
        self.dying = dying
        self.layout: Layout | None = None
        self.processes: list[Process] = []
        self.launcher_stderr = ""
        self._poller = select.poll()
        self._readers: dict[int, Callable[[], list[object]]] = {}
        ours, theirs = socket.socketpair()
        with theirs:
            end = theirs.fileno()
            self.launcher = start_child(
                "xla_magics.cluster.worker.launcher",
                end,
                self.environment,
                pass_fds=[end],
                stderr=subprocess.PIPE,
            )
        self._channel = Connection(ours.detach())
        assert self.launcher.stderr
        self._watch(self.launcher.stderr.fileno(), self._read_launcher_stderr)
        self._watch(self._channel.fileno(), self._read_launcher)

    @property
    def living(self) -> list[Process]:
        return [process for process in self.processes if process.exit_code is None]

    def fork(self, layout: Layout, preload: tuple[str, ...]) -> None:
        """Asks the launcher to import these modules and fork the cores. It does not wait."""
        self.layout = layout
        self._channel.send(Fork(layout, preload))
        for _ in range(layout.processes):
            ours, theirs = socket.socketpair()
            pipes = {name: os.pipe() for name in ("stdout", "stderr", "stacks")}
            for descriptor in (theirs.detach(), *(write for _, write in pipes.values())):
                send_handle(self._channel, descriptor, self.launcher.pid)
                os.close(descriptor)
            read_ends = {name: read for name, (read, _) in pipes.items()}
            self._adopt(Process(Connection(ours.detach()), read_ends))

    def send(self, message: object, only_if_answering: bool = False) -> None:
        """Sends a message to every living process.

        `only_if_answering` skips one that owes an answer, so that a stuck one's channel never
        fills.
        """
        stream = pickle.dumps(message)
        for process in self.living:
            if not (only_if_answering and process.unanswered):
                with contextlib.suppress(ConnectionError):  # its death arrives as an event
                    process.channel.send_bytes(stream)
                    if isinstance(message, Poll):
                        process.unanswered += len(process.ranks)

    def receive(self, timeout: float) -> list[object]:
        """Returns the messages and deaths that have come, waiting up to `timeout` seconds."""
        events = []
        for descriptor, _ in self._poller.poll(timeout * 1000):
            if descriptor in self._readers:
                events += self._readers[descriptor]()
        return events

    def dump_stacks(self, process: Process) -> None:
        """Asks a process for its Python stacks, which then arrive in `process.stacks`."""
        if process.exit_code is None and process.ranks:
            process.stacks = ""
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGUSR1)

    def kill_cores(self) -> None:
        """Ends the core processes and their children, and keeps the launcher."""
        if self.processes and self.launcher.poll() is None:
            with contextlib.suppress(ConnectionError, psutil.Error):
                self.dying += psutil.Process(self.launcher.pid).children(recursive=True)
                self._channel.send(Kill())
        deadline = time.monotonic() + _EXIT_SECONDS
        while self.living and time.monotonic() < deadline:
            self.receive(0.05)
        for process in self.processes:
            for descriptor in (process.channel.fileno(), *process.pipes.values()):
                self._unwatch(descriptor)
            process.channel.close()
            for descriptor in process.pipes.values():
                os.close(descriptor)
        self.processes, self.layout = [], None

    def close(self) -> None:
        """Ends the cores and the launcher."""
        if any(process.pid for process in self.processes) or not self.processes:
            self.kill_cores()
            end = socket.socket(fileno=os.dup(self._channel.fileno()))
            with end, contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)  # closing is not enough if the kernel has forked
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.launcher.wait(_EXIT_SECONDS)
        self.launcher.kill()  # if it is still importing
        self.launcher.wait()
        self.kill_cores()
        self._channel.close()
        assert self.launcher.stderr
        self.launcher.stderr.close()

    def _adopt(self, process: Process) -> None:
        """Starts listening to a new process's channel and pipes."""
        self.processes.append(process)
        self._watch(process.channel.fileno(), lambda: self._read_channel(process))
        for name, descriptor in process.pipes.items():
            os.set_blocking(descriptor, False)
            self._watch(descriptor, self._pipe_reader(process, name))

    def _watch(self, descriptor: int, reader: Callable[[], list[object]]) -> None:
        self._readers[descriptor] = reader
        self._poller.register(descriptor, select.POLLIN)

    def _unwatch(self, descriptor: int) -> None:
        if self._readers.pop(descriptor, None):
            self._poller.unregister(descriptor)

    def _read_channel(self, process: Process) -> list[object]:
        try:
            message = process.channel.recv()
        except (EOFError, OSError):
            self._unwatch(process.channel.fileno())
            return []
        if isinstance(message, Ready):
            process.ranks = sorted([*process.ranks, message.rank])
        elif isinstance(message, Text) and not process.ranks:
            process.keep("start_output", message.text)
        elif isinstance(message, Status) and message.answers_poll:
            process.unanswered -= 1
        return [message]

    def _pipe_reader(self, process: Process, name: str) -> Callable[[], list[object]]:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")

        def read() -> list[object]:
            try:
                data = os.read(process.pipes[name], _READ_SIZE)
            except BlockingIOError:
                return []
            if not data:
                self._unwatch(process.pipes[name])
            text = decoder.decode(data)
            if name != "stdout":
                process.keep(name, text)
            if not process.ranks:
                process.keep("start_output", text)
            if name == "stacks" or not text or not process.ranks:
                return []
            return [Text(process.ranks[0], name, text)]

        return read

    def _read_launcher(self) -> list[object]:
        try:
            message = self._channel.recv()
        except (EOFError, OSError):  # its cores die with it
            self._unwatch(self._channel.fileno())
            return [
                event
                for process in self.living
                for event in self._record_exit(process, -signal.SIGKILL)
            ]
        if isinstance(message, Forked):
            for process, pid in zip(self.processes, message.pids, strict=True):
                process.pid = pid
            return []
        if isinstance(message, Exited):
            ended = [process for process in self.living if process.pid == message.pid]
            return [
                event for process in ended for event in self._record_exit(process, message.code)
            ]
        return [message]

    def _record_exit(self, process: Process, code: int) -> list[object]:
        """Returns all that a dead process had still to say, followed by its `CoreDied`."""
        events = []
        for descriptor in (process.channel.fileno(), *process.pipes.values()):
            waiting = select.poll()
            waiting.register(descriptor, select.POLLIN)
            while descriptor in self._readers and waiting.poll(0):
                events += self._readers[descriptor]()
        process.exit_code = code
        return [*events, CoreDied(process)]

    def _read_launcher_stderr(self) -> list[object]:
        assert self.launcher.stderr
        data = os.read(self.launcher.stderr.fileno(), _READ_SIZE)
        if not data:
            self._unwatch(self.launcher.stderr.fileno())
        text = self.launcher_stderr + data.decode(errors="replace")
        self.launcher_stderr = text[-_KEPT_LAUNCHER_STDERR:]
        return []
