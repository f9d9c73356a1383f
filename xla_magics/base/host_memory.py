"""The host's RAM, as the container sees it."""

import contextlib
import os
from collections.abc import Iterator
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

    @property
    def free(self) -> int:
        return self.limit - self.used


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
