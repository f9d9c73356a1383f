"""A core's prints and displays, on their way to the kernel."""

import builtins
import getpass
import io
import logging
import os
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from xla_magics.base.figures import KIB
from xla_magics.base.patching import replace
from xla_magics.cluster.messages import Bar, Display, Text
from xla_magics.cluster.worker import displays
from xla_magics.cluster.worker.current import current_core
from xla_magics.errors import XlaMagicsError
from xla_magics.integrations.registry import INTEGRATIONS

# Lines go at once, so that a crash cannot swallow the last ones; only a flood is batched.
_DIRECT_LINES_PER_SECOND = 200
_MOST_BATCHED = 256 * KIB


class Outbox:
    """A process's one channel to the kernel, so that text and messages keep their order."""

    def __init__(self, kernel: Connection) -> None:
        self._kernel = kernel
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._rank = -1
        self._waiting: list[tuple[int, str, list[str]]] = []  # rank, stream and pieces of text
        self._size = 0  # of the text that is waiting
        self._second = 0  # the latest in which a line was written
        self._lines = 0  # in that second

    def adopt(self, rank: int) -> None:
        """Note a rank of this process. Threads that are no core's own write as the lowest."""
        self._rank = rank if self._rank < 0 else min(rank, self._rank)

    def rank(self) -> int:
        """Return the rank that the calling thread writes as."""
        return core.rank if (core := current_core()) else self._rank

    def send(self, message: object = None) -> None:
        """Send the text that is waiting, and then the message if there is one."""
        # Kept, because the kernel may answer with the next run, and its new gate, at once.
        core = current_core()
        gate = None if core is None else core.gate
        if gate:
            gate.protection += 1  # half a message would garble the channel
        try:
            with self._lock:
                waiting, self._waiting = self._waiting, []
                self._size = 0
                for rank, stream, parts in waiting:
                    self._kernel.send(Text(rank, stream, "".join(parts)))
                if message is not None:
                    self._kernel.send(message)
        finally:
            if gate:
                gate.protection -= 1

    def flush(self) -> None:
        if self._waiting:
            self.send()

    def write(self, stream: str, text: str) -> None:
        if os.getpid() != self._pid:  # a DataLoader worker has only the descriptors
            os.write(1 if stream == "stdout" else 2, text.encode(errors="replace"))
            return
        with self._lock:
            rank = self.rank()
            if not self._waiting or self._waiting[-1][:2] != (rank, stream):
                self._waiting.append((rank, stream, []))
            self._waiting[-1][2].append(text)
            self._size += len(text)
            if self._size > _MOST_BATCHED or ("\n" in text and self._may_send_directly()):
                self.send()

    def display(self, *fields: Any) -> None:
        if os.getpid() == self._pid:
            self.send(Display(self.rank(), *fields))

    def bar(self, key: int, text: str | None) -> bool:
        """Send a progress bar's text. Return False in a DataLoader worker, which has no channel."""
        is_own = os.getpid() == self._pid
        if is_own:
            self.send(Bar(self.rank(), key, text))
        return is_own

    def _may_send_directly(self) -> bool:
        """Count a line, and return whether this second has had few enough to send it at once."""
        second = int(time.monotonic())
        self._lines = self._lines + 1 if second == self._second else 0
        self._second = second
        return self._lines < _DIRECT_LINES_PER_SECOND


class _Stream(io.TextIOBase):
    """A `sys.stdout` or `sys.stderr` that writes to the outbox."""

    encoding = "utf-8"

    def __init__(self, outbox: Outbox, name: str, original: Any) -> None:
        self._outbox = outbox
        self._name = name
        self.buffer = original.buffer

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        self._outbox.write(self._name, text)
        return len(text)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return int(self.buffer.fileno())


def install(kernel: Connection) -> Outbox:
    """Send this process's prints, logs, displays and progress bars to the kernel."""
    outbox = Outbox(kernel)
    replaced = {
        sys.stdout: _Stream(outbox, "stdout", sys.stdout),
        sys.stderr: _Stream(outbox, "stderr", sys.stderr),
    }
    replace(sys, stdout=replaced[sys.stdout], stderr=replaced[sys.stderr])
    # These took the streams when the launcher imported them.
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        for handler in getattr(logger, "handlers", ()):
            if type(handler) is logging.StreamHandler and handler.stream in replaced:
                handler.setStream(replaced[handler.stream])
    # Python's would read the process's own input, where no answer from the notebook can come.
    replace(builtins, input=_refuse_input)
    replace(getpass, getpass=_refuse_input)
    displays.install(outbox.display)
    for library in INTEGRATIONS:
        library.redirect_progress_bars(outbox.bar)
    return outbox


def _refuse_input(*_: object, **__: object) -> NoReturn:
    raise XlaMagicsError(
        "The cores cannot read input. Ask in an ordinary cell, and use the variable here."
    )
