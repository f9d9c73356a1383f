"""Who uses the host's RAM, and how busy its CPU is."""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import psutil


@dataclass(frozen=True)
class HostShares:
    """The bytes of RAM that the kernel, the cores and their DataLoader workers each use.

    They are proportional set sizes: a shared page is divided among the processes that map it.
    """

    kernel: int
    cores: int
    workers: int


def read_shares(core_pids: Collection[int], launcher_pid: int | None) -> HostShares:
    """Return how the RAM is divided among the kernel and its descendants.

    This is slow, since the system walks every page table.
    """
    kernel = psutil.Process()
    sizes = {"kernel": 0, "cores": 0, "workers": 0}
    for process in (kernel, *kernel.children(recursive=True)):
        with contextlib.suppress(psutil.Error):  # the process has ended meanwhile
            if process.pid in core_pids or process.pid == launcher_pid:
                part = "cores"
            elif process.name() == "pt_data_worker" or process.ppid() in core_pids:
                part = "workers"
            else:
                part = "kernel"
            sizes[part] += process.memory_full_info().pss
    return HostShares(**sizes)


class CpuMeter:
    """Measures the share of the host's CPU that was busy over a period."""

    def __init__(self) -> None:
        self._last = _cpu_seconds()

    def read(self, restart: bool = True) -> float | None:
        """Return the busy percentage since the last restart, or None if no time has passed."""
        now = _cpu_seconds()
        busy = now.busy - self._last.busy
        total = now.total - self._last.total
        if restart:
            self._last = now
        return min(100.0, max(0.0, 100 * busy / total)) if total > 0 else None


class _CpuSeconds(NamedTuple):
    """The time that all of the host's CPUs have spent since it started."""

    busy: float
    total: float


def _cpu_seconds() -> _CpuSeconds:
    times = psutil.cpu_times()
    total = sum(times) - times.guest - times.guest_nice  # Linux counts these as user time too
    return _CpuSeconds(busy=total - times.idle - times.iowait, total=total)
