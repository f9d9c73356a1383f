"""Who uses the host's RAM, and how busy its CPU is."""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class HostShares:
    """Proportional set sizes: a shared page is divided among those who map it."""

    kernel: int
    cores: int
    workers: int


def read_shares(core_pids: Collection[int], launcher_pid: int | None) -> HostShares:
    """Slow, since the system walks every page table."""
    kernel = psutil.Process()
    sizes = {"kernel": 0, "cores": 0, "workers": 0}
    for process in (kernel, *kernel.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            if process.pid in core_pids or process.pid == launcher_pid:
                part = "cores"
            elif process.name() == "pt_data_worker" or process.ppid() in core_pids:
                part = "workers"
            else:
                part = "kernel"
            sizes[part] += process.memory_full_info().pss
    return HostShares(**sizes)


class CpuMeter:
    """The share of the host's CPU that was busy between two readings."""

    def __init__(self) -> None:
        self._last = _cpu_seconds()

    def read(self, restart: bool = True) -> float | None:
        now = _cpu_seconds()
        busy, total = now[0] - self._last[0], now[1] - self._last[1]
        if restart:
            self._last = now
        return min(100.0, max(0.0, 100 * busy / total)) if total > 0 else None


def _cpu_seconds() -> tuple[float, float]:
    times = psutil.cpu_times()
    total = sum(times) - times.guest - times.guest_nice
    return total - times.idle - times.iowait, total
