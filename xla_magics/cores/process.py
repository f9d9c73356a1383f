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
from multiprocessing.connection import Connection
from typing import Any

from xla_magics.cores import capture
from xla_magics.cores.messages import Poll, Pull, Ready, Run, StartFailed, Stop
from xla_magics.cores.worker import Worker
from xla_magics.runtime import core as cores
from xla_magics.runtime import start
from xla_magics.runtime.gate import Stopped
from xla_magics.runtime.hardware import Layout
from xla_magics.transfer.pickling import Side
from xla_magics.transfer.snapshot import new_main_module

_FLUSH_SECONDS = 0.1
_INTERRUPT = signal.SIGUSR2


def main(
    layout: Layout, index: int, folder: str, channel: int, stdout: int, stderr: int, stacks: int
) -> None:
    for source, target in ((stdout, 1), (stderr, 2)):
        os.dup2(source, target)
        os.close(source)
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)  # answers even while C++ holds the GIL
    process = Process(layout, folder, Connection(channel))
    try:
        start.start(layout, index, folder, process.serve)
    except BaseException as error:
        process.outbox.send(StartFailed("".join(traceback.format_exception_only(error))))


class Process:
    def __init__(self, layout: Layout, folder: str, kernel: Connection) -> None:
        self._layout, self._folder, self._kernel = layout, folder, kernel
        self.outbox = capture.install(kernel)
        self._workers: dict[Worker, queue.SimpleQueue[Run | Pull]] = {}
        signal.signal(_INTERRUPT, _raise_if_ordered)
        threading.Thread(target=self._listen, name="xla_magics", daemon=True).start()

    def serve(self, rank: int) -> None:
        """Runs on a device's thread for the life of the process."""
        main = new_main_module()
        shares_process = self._layout.ranks > self._layout.processes
        sys.modules["__main__"] = _MainOfThisThread("__main__") if shares_process else main
        core = cores.Core(rank, self._layout, Side(vars(main), self._folder))
        worker, inbox = Worker(core, self.outbox), queue.SimpleQueue[Run | Pull]()
        self._workers = {**self._workers, worker: inbox}
        self.outbox.adopt(rank)
        self.outbox.send(Ready(rank))
        try:
            while True:
                worker.handle(inbox.get())
        except BaseException:
            traceback.print_exc(file=sys.__stderr__)
            os._exit(1)

    def _listen(self) -> None:
        try:
            while True:
                if self._kernel.poll(_FLUSH_SECONDS):
                    self._dispatch(self._kernel.recv())
                self.outbox.flush()
        except (EOFError, ConnectionError):
            os._exit(0)
        except BaseException:
            traceback.print_exc(file=sys.__stderr__)
            os._exit(1)

    def _dispatch(self, message: Any) -> None:
        for worker, inbox in self._workers.items():
            if isinstance(message, Poll):
                if message.hold:
                    worker.core.gate.hold()
                self.outbox.send(worker.status(message))
            elif isinstance(message, Stop):
                worker.core.gate.give(message.order)
                if message.order.now:
                    _interrupt(worker.core)
            else:
                if isinstance(message, Run):
                    worker.expect_run()
                inbox.put(message)


class _MainOfThisThread(types.ModuleType):
    """pickle looks for notebook classes in `__main__`, and each device thread has its own."""

    def __getattr__(self, name: str) -> Any:
        core = cores.current()
        if core is None or name not in core.side.namespace:
            raise AttributeError(name)
        return core.side.namespace[name]


def _interrupt(core: cores.Core) -> None:
    if core.thread == threading.main_thread().ident:
        signal.pthread_kill(core.thread, _INTERRUPT)  # also ends a sleep
    elif core.gate.claim_interrupt():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(core.thread), ctypes.py_object(Stopped)
        )


def _raise_if_ordered(*_: Any) -> None:
    if (core := cores.current()) and core.gate.claim_interrupt():
        raise Stopped
