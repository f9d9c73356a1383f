"""Reads how much of the host's RAM is in use, within the limit of the container that we run in."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


class _CgroupFiles(NamedTuple):
    """Where one version of Linux's control groups keeps its figures for memory."""

    limit: str
    usage: str
    cache_keys: tuple[str, ...]  # in memory.stat: what the system drops when it needs room


_V2 = _CgroupFiles(
    limit="memory.max",
    usage="memory.current",
    cache_keys=("active_file", "inactive_file", "slab_reclaimable"),
)
_V1 = _CgroupFiles(
    limit="memory.limit_in_bytes",
    usage="memory.usage_in_bytes",
    cache_keys=("total_active_file", "total_inactive_file"),
)


@dataclass(frozen=True)
class HostMemory:
    """The bytes of RAM in use, not counting caches, and the most that may be used."""

    used: int
    limit: int

    @property
    def free(self) -> int:
        return self.limit - self.used


def read_memory() -> HostMemory:
    """Return the use and limit of this process's tightest control group, or else the machine's."""
    machine = psutil.virtual_memory()
    tightest = HostMemory(used=machine.total - machine.available, limit=machine.total)
    for folder, files in _cgroups():
        with contextlib.suppress(OSError, ValueError):  # a group with no limit has "max" for one
            limit = int((folder / files.limit).read_text())
            if limit < tightest.limit:
                counters = _read_counters(folder / "memory.stat")
                cache = sum(counters.get(key, 0) for key in files.cache_keys)
                usage = int((folder / files.usage).read_text())
                tightest = HostMemory(used=max(0, usage - cache), limit=limit)
    return tightest


def oom_kills() -> int | None:
    """Return how many processes the system has killed for memory since it started, if it tells."""
    with contextlib.suppress(OSError, ValueError):
        return _read_counters(Path("/proc/vmstat")).get("oom_kill")
    return None


def _cgroups() -> Iterator[tuple[Path, _CgroupFiles]]:
    """Yield the folder of each control group for memory that this process is in, at any level."""
    with contextlib.suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers == "":
                root, files = CGROUPS, _V2
            elif "memory" in controllers.split(","):
                root, files = CGROUPS / "memory", _V1
            else:
                continue
            own = Path(path.lstrip(os.sep))
            for level in (own, *own.parents):
                yield root / level, files


def _read_counters(path: Path) -> dict[str, int]:
    """Read a file that has a name and a number on each line."""
    rows = (line.split() for line in path.read_text().splitlines())
    return {name: int(value) for name, value in rows}
