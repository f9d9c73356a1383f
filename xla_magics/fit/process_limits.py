"""Share the host's cores and RAM among our child processes, and stop them before it runs out."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator

import psutil

from xla_magics.base.figures import GIB
from xla_magics.base.host_memory import read_memory
from xla_magics.errors import XlaMagicsError

_RESERVE_BYTES = 1 * GIB
_TYPICAL_COMPILE_BYTES = 4 * GIB
_POLL_SECONDS = 0.1


class Cancelled(Exception):
    """The user stopped the cell, or another candidate failed."""


class NoAnswer(XlaMagicsError):
    """A child process could not say what a graph needs."""


class OutOfRam(Exception):
    def __init__(self, used_bytes: int, had_company: bool) -> None:
        self.used_bytes = used_bytes
        self.had_company = had_company


class ProcessLimits:
    def __init__(self, ram_limit: int | None = None, jobs: int | None = None) -> None:
        self.ram_limit = ram_limit  # for each process
        room = read_memory().free // _TYPICAL_COMPILE_BYTES
        self.jobs = jobs or max(1, min(len(os.sched_getaffinity(0)), room))
        self.cancelled = threading.Event()
        self._changed = threading.Condition()
        self._free = self.jobs
        self._watched: list[int] = []

    @contextlib.contextmanager
    def slot(self, alone: bool = False) -> Iterator[None]:
        count = self.jobs if alone else 1
        with self._changed:
            self._changed.wait_for(lambda: self._free >= count)
            self._free -= count
        try:
            if self.cancelled.is_set():
                raise Cancelled
            yield
        finally:
            with self._changed:
                self._free += count
                self._changed.notify_all()

    def watch(self, pid: int, finished: Callable[[float], bool], limit: int | None = None) -> None:
        """Wait until `finished(timeout)`. After an exception, the caller ends the process.

        `limit` holds where the user has set none.
        """
        limit = self.ram_limit or limit
        self._watched.append(pid)
        try:
            while not finished(_POLL_SECONDS):
                if self.cancelled.is_set():
                    raise Cancelled
                # When the host is short, the newest gives way: it has the least work to lose.
                short = self._watched[-1] == pid and read_memory().free < _RESERVE_BYTES
                if short or limit is not None:
                    used = _resident_bytes(pid)
                    if short or used > (limit or 0):
                        raise OutOfRam(used, had_company=short and len(self._watched) > 1)
        finally:
            self._watched.remove(pid)


def _resident_bytes(pid: int) -> int:
    """Of the largest in the process's family: a fork shares its parent's pages."""
    try:
        process = psutil.Process(pid)
        return max(each.memory_info().rss for each in [process, *process.children()])
    except psutil.Error:
        return 0
