"""The host's RAM and CPU, as the container sees them."""

import contextlib
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")

# For each version: the limit, the usage, and the cache that the system drops when it needs room.
_V2 = "memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")
_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")


@dataclass(frozen=True)
class HostMemory:
    used: int
    limit: int


@dataclass(frozen=True)
class HostShares:
    """Proportional set sizes: a shared page is divided among those who map it."""

    kernel: int
    cores: int
    workers: int


def read_memory() -> HostMemory:
    """Against the tightest limit above this process, else against the machine's RAM."""
    machine = psutil.virtual_memory()
    tightest = HostMemory(machine.total - machine.available, machine.total)
    for folder, (limit_file, usage_file, cache_keys) in _cgroups():
        with contextlib.suppress(OSError, ValueError):  # "max" is no number, and no limit
            limit = int((folder / limit_file).read_text())
            if limit < tightest.limit:
                stat = _table(folder / "memory.stat")
                cache = sum(stat.get(key, 0) for key in cache_keys)
                tightest = HostMemory(max(0, int((folder / usage_file).read_text()) - cache), limit)
    return tightest


def oom_kills() -> int | None:
    """How many processes the system has killed for memory since it started."""
    with contextlib.suppress(OSError, ValueError):
        return _table(Path("/proc/vmstat")).get("oom_kill")
    return None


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


def _cgroups() -> Iterator[tuple[Path, tuple[str, str, tuple[str, ...]]]]:
    with contextlib.suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers == "" or "memory" in controllers.split(","):
                root, files = (CGROUPS / "memory", _V1) if controllers else (CGROUPS, _V2)
                own = Path(path.lstrip(os.sep))
                yield from ((root / level, files) for level in (own, *own.parents))


def _table(path: Path) -> dict[str, int]:
    return {key: int(value) for key, value in map(str.split, path.read_text().splitlines())}
