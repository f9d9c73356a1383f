"""The clean parent of the cores: it imports, forks and reaps, and runs none of the user's code.

The kernel is never forked. One CPU `backward()` or large matmul in an earlier cell leaves autograd
and OpenMP threads that break or hang a forked child. The launcher only imports and patches, so the
cores share its pages, and restart in under a second. It never unpickles the user's objects, because
that would run the user's code.

The cores die with the launcher, and the launcher with the kernel, even after SIGKILL. They are only
ever ended by process id.
"""

import contextlib
import os
import shutil
import signal
import tempfile
import traceback
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import recv_handle

import psutil

from xla_magics import xla
from xla_magics.base.processes import (
    adopt_orphans,
    die_with_parent,
    importing_for_forks,
    kill_group,
)
from xla_magics.cluster.messages import Exited, Fork, Forked, Kill, StartFailed
from xla_magics.cluster.worker import core_process
from xla_magics.integrations.preload import preload

DESCRIPTORS_PER_PROCESS = 4
_PARENT_CHECK_SECONDS = 0.5


def main(kernel_pid: int, descriptor: str) -> None:
    """Serve the kernel on the channel with this descriptor, for as long as the kernel lives."""
    adopt_orphans()  # a dead core's DataLoader workers are ours to reap
    launcher = Launcher(Connection(int(descriptor)))
    try:
        # End of file is not enough: the kernel's own forks inherit its end of the channel.
        while os.getppid() == kernel_pid:
            launcher.serve()
    except (EOFError, ConnectionError):
        pass
    finally:
        launcher.close()
        os._exit(0)


class Launcher:
    """Forks and kills the core processes at the kernel's word, and reports each one's exit."""

    def __init__(self, kernel: Connection) -> None:
        self._kernel = kernel
        self._cores: set[int] = set()
        self._folder = ""
        # A child's exit writes to this pipe, which ends the wait in `serve`.
        self._wakeup_reader, self._wakeup_writer = os.pipe2(os.O_NONBLOCK)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wakeup_writer, warn_on_full_buffer=False)

    def serve(self) -> None:
        """Wait a moment for a message or a child's exit, and handle what has come."""
        ready = wait([self._kernel, self._wakeup_reader], _PARENT_CHECK_SECONDS)
        if self._wakeup_reader in ready:
            os.read(self._wakeup_reader, 4096)
        self._reap()
        if self._kernel in ready:
            message = self._kernel.recv()
            if isinstance(message, Kill):
                self._kill()
            else:
                self._fork(message)

    def close(self) -> None:
        self._kill()
        with contextlib.suppress(ChildProcessError):
            while self._cores:
                self._cores.discard(os.wait()[0])
        shutil.rmtree(self._folder, ignore_errors=True)

    def _fork(self, request: Fork) -> None:
        descriptors = [
            [recv_handle(self._kernel) for _ in range(DESCRIPTORS_PER_PROCESS)]
            for _ in range(request.layout.processes)
        ]
        try:
            with importing_for_forks():
                _import_shared(request.preload)
        except Exception as error:
            self._kernel.send(StartFailed("".join(traceback.format_exception_only(error))))
            raise EOFError from None  # which ends `main`
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder = tempfile.mkdtemp(prefix="xla_magics-")
        pids = [self._fork_one(request, index, descriptors) for index in range(len(descriptors))]
        for descriptor in (fd for own in descriptors for fd in own):
            os.close(descriptor)
        self._cores.update(pids)
        self._kernel.send(Forked(tuple(pids)))

    def _fork_one(self, request: Fork, index: int, descriptors: list[list[int]]) -> int:
        """Fork the process with this index, which keeps only its own descriptors. Return its id."""
        launcher_pid = os.getpid()
        if pid := os.fork():
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)  # so that one signal ends a core with its workers
            return pid
        try:
            os.setpgid(0, 0)
            die_with_parent(launcher_pid)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._kernel.close()
            others = [fd for own in descriptors if own is not descriptors[index] for fd in own]
            for descriptor in (*others, self._wakeup_reader, self._wakeup_writer):
                os.close(descriptor)
            core_process.main(request.layout, index, self._folder, *descriptors[index])
        finally:
            os._exit(1)

    def _kill(self) -> None:
        for pid in self._cores:
            kill_group(pid)
        # One that a cell started in a session of its own can hold the chips too.
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()

    def _reap(self) -> None:
        """Collect the children that have ended, and tell the kernel of those that were cores."""
        with contextlib.suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                pid = ended.si_pid
                if pid in self._cores:
                    kill_group(pid)  # before reaping, while its id cannot be reused
                code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                if pid in self._cores:
                    self._cores.remove(pid)
                    self._kernel.send(Exited(pid, code))


def _import_shared(modules: tuple[str, ...]) -> None:
    """Do the slow imports, and the patches, that the cores then share."""
    from xla_magics.cluster.worker import wiring  # late, so that its failure can be reported

    imported = preload(modules)
    wiring.install_before_fork()
    if xla.is_started():
        raise RuntimeError(
            f"importing {', '.join(imported)} took the device before the cores could"
        )
