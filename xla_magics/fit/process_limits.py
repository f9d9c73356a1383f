"""Share the host's cores and RAM among our child processes, and stop them before it runs out."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator

import psutil

from xla_magics.base.figures import GIB
from xla_magics.base.host_memory import read_memory
from xla_magics.errors import XlaMagicsError

_RESERVE_BYTES = 1 * GIB  # a child is stopped when the host has less RAM than this left
_TYPICAL_COMPILE_BYTES = 4 * GIB
_POLL_SECONDS = 0.1


class Cancelled(Exception):
    """The work was given up, because the user stopped the cell or another candidate failed."""


class NoAnswer(XlaMagicsError):
    """A child process could not say what a graph needs."""


class OutOfRam(Exception):
    """A child process took too much of the host's RAM.

    `had_company` says that the host ran short while other children were at work, so this one may
    succeed if it is run alone.
    """

    def __init__(self, used_bytes: int, had_company: bool) -> None:
        self.used_bytes = used_bytes
        self.had_company = had_company


class ProcessLimits:
    """Limits how many compiles run at once, and how much RAM each child process may take.

    Setting `cancelled` makes `slot` and `watch` raise `Cancelled`, on every thread.
    """

    def __init__(self, ram_limit: int | None = None, jobs: int | None = None) -> None:
        self.ram_limit = ram_limit  # for each process
        compiles_in_ram = read_memory().free // _TYPICAL_COMPILE_BYTES
        self.jobs = jobs or max(1, min(len(os.sched_getaffinity(0)), compiles_in_ram))
        self.cancelled = threading.Event()
        self._changed = threading.Condition()
        self._free_slots = self.jobs
        self._watched: list[int] = []  # process ids, the oldest first

    @contextlib.contextmanager
    def slot(self, alone: bool = False) -> Iterator[None]:
        """Wait for one of the `jobs` slots, or for all of them if `alone`, and hold it."""
        count = self.jobs if alone else 1
        with self._changed:
            self._changed.wait_for(lambda: self._free_slots >= count)
            self._free_slots -= count
        try:
            if self.cancelled.is_set():
                raise Cancelled
            yield
        finally:
            with self._changed:
                self._free_slots += count
                self._changed.notify_all()

    def watch(self, pid: int, finished: Callable[[float], bool], limit: int | None = None) -> None:
        """Wait until `finished(timeout)` is true, and meanwhile watch the process's RAM.

        It raises `OutOfRam` or `Cancelled`, and the caller must then end the process. `limit` is
        the most bytes that the process may take, where the user has set no limit.
        """
        limit = self.ram_limit or limit
        self._watched.append(pid)
        try:
            while not finished(_POLL_SECONDS):
                if self.cancelled.is_set():
                    raise Cancelled
                # When the host is short, the newest gives way: it has the least work to lose.
                if self._watched[-1] == pid and read_memory().free < _RESERVE_BYTES:
                    raise OutOfRam(_resident_bytes(pid), had_company=len(self._watched) > 1)
                if limit is not None:
                    used = _resident_bytes(pid)
                    if used > limit:
                        raise OutOfRam(used, had_company=False)
        finally:
            self._watched.remove(pid)


def _resident_bytes(pid: int) -> int:
    """Return the RAM of the process or of its largest child, whichever is more.

    A sum would count twice the pages that a fork shares with its parent.
    """
    try:
        process = psutil.Process(pid)
        return max(each.memory_info().rss for each in [process, *process.children()])
    except psutil.Error:  # it has just ended
        return 0
