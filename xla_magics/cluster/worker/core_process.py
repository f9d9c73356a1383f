"""A core process: one thread talks to the kernel, and each device's thread runs its cells."""

import ctypes
import faulthandler
import os
import queue
import signal
import sys
import threading
import traceback
import types
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from xla_magics.base.finalizers import noticing_dropped
from xla_magics.base.hardware import Layout
from xla_magics.cluster.messages import Poll, Ready, Run, StartFailed
from xla_magics.cluster.worker import output
from xla_magics.cluster.worker.current import current_core
from xla_magics.cluster.worker.worker import Order, Worker
from xla_magics.training.cue_records import Cue
from xla_magics.training.events import StopOrder, Stopped

if TYPE_CHECKING:
    from xla_magics.cluster.worker.core import Core

_FLUSH_SECONDS = 0.1
_INTERRUPT = signal.SIGUSR2


def main(
    layout: Layout, index: int, folder: str, channel: int, stdout: int, stderr: int, stacks: int
) -> None:
    """Take this process's devices and serve the kernel. The last four are file descriptors."""
    from xla_magics.cluster.worker import wiring  # which the launcher has imported by now

    for source, target in ((stdout, 1), (stderr, 2)):
        os.dup2(source, target)
        os.close(source)
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)  # answers even while C++ holds the GIL
    process = CoreProcess(Connection(channel), layout.ranks // layout.processes)
    try:
        with noticing_dropped(Stopped, _take_back_stop):
            wiring.start_cores(layout, index, folder, process.outbox.send, process.serve)
    except BaseException as error:
        process.outbox.send(StartFailed("".join(traceback.format_exception_only(error))))


class CoreProcess:
    """The kernel's channel to one process, with a thread that listens beside the cells."""

    def __init__(self, kernel: Connection, threads: int) -> None:
        self._kernel = kernel
        self._all_received = threading.Barrier(threads)
        self.outbox = output.install(kernel)
        self._workers: dict[Worker, queue.SimpleQueue[Order]] = {}
        signal.signal(_INTERRUPT, _raise_if_ordered)
        threading.Thread(
            target=_for_ever, args=[self._listen], name="xla_magics", daemon=True
        ).start()

    def serve(self, core: "Core") -> None:
        """Carry out a core's orders on its device's thread, for the life of the process."""
        is_threaded = core.layout.is_threaded
        sys.modules["__main__"] = _MainOfThisThread("__main__") if is_threaded else core.main
        worker = Worker(core, self.outbox, self._all_received)
        inbox = queue.SimpleQueue[Order]()
        self._workers = {**self._workers, worker: inbox}  # a new dict: the listener reads the old
        self.outbox.adopt(core.rank)
        self.outbox.send(Ready(core.rank))
        _for_ever(lambda: worker.handle(inbox.get()))

    def _listen(self) -> None:
        if self._kernel.poll(_FLUSH_SECONDS):
            self._dispatch(self._kernel.recv())
        self.outbox.flush()

    def _dispatch(self, message: Order | Poll | Cue | StopOrder) -> None:
        """Answer a poll, a cue or a stop at once, and queue any other order for the cores."""
        for worker, inbox in self._workers.items():
            core = worker.core
            if isinstance(message, Poll):
                if message.hold:
                    core.gate.hold()
                core.send_logged()
                self.outbox.send(core.status(message))
            elif isinstance(message, Cue):
                core.cues.give(message)
                core.gate.release()
            elif isinstance(message, StopOrder):
                core.gate.give(message)
                if message.now:
                    _interrupt(core)
            else:
                if isinstance(message, Run):
                    core.expect_run(message.cell.filename)
                inbox.put(message)


class _MainOfThisThread(types.ModuleType):
    """A `__main__` that shows each device thread its own names, where pickle looks for classes."""

    def __getattr__(self, name: str) -> Any:
        core = current_core()
        if core is None or name not in core.namespace:
            raise AttributeError(name)
        return core.namespace[name]


def _for_ever(work: Callable[[], None]) -> None:
    """Repeat `work`, and end the process when it fails."""
    try:
        while True:
            work()
    except (EOFError, ConnectionError):  # the kernel has gone
        os._exit(0)
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
        os._exit(1)


def _interrupt(core: "Core") -> None:
    """Raise `Stopped` on a core's thread, if its gate says that it may stop where it stands."""
    if core.thread == threading.main_thread().ident:
        signal.pthread_kill(core.thread, _INTERRUPT)  # also ends a sleep
    elif core.gate.claim_interrupt():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(core.thread), ctypes.py_object(Stopped)
        )


def _raise_if_ordered(*_: object) -> None:
    """Handle the signal that `_interrupt` sends to the main thread."""
    if (core := current_core()) and core.gate.claim_interrupt():
        raise Stopped


def _take_back_stop() -> None:
    """Order a stop again, since it was raised in a finalizer, where Python drops errors."""
    if core := current_core():
        core.gate.take_back_stop()
