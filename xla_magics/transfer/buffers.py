"""Big buffers: hashed to notice changes, and handed to all cores as one copy in shared memory."""

import collections
import mmap
import os
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import xxhash

from xla_magics.base.figures import MIB

_CHUNK = 32 * MIB
_ALIGNMENT = 64


def digest(data: memoryview | bytes) -> bytes:
    if len(data) <= _CHUNK:
        return xxhash.xxh3_128_digest(data)
    view = memoryview(data)
    chunks = [view[start : start + _CHUNK] for start in range(0, len(view), _CHUNK)]
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:  # xxhash releases the GIL
        return xxhash.xxh3_128_digest(b"".join(pool.map(xxhash.xxh3_128_digest, chunks)))


@dataclass(frozen=True)
class Extent:
    path: str
    offset: int
    size: int


class Segment:
    """A memory file, closed with its last reference. Unlike /dev/shm it has no size limit."""

    def __init__(self) -> None:
        self._fd = os.memfd_create("xla_magics")
        self._end = 0
        weakref.finalize(self, os.close, self._fd)
        self.extents: dict[tuple[bytes, int], Extent] = {}

    def append(self, key: tuple[bytes, int], data: memoryview) -> None:
        written = 0
        while written < len(data):
            written += os.pwrite(self._fd, data[written:], self._end + written)
        self.extents[key] = Extent(f"/proc/{os.getpid()}/fd/{self._fd}", self._end, len(data))
        self._end += len(data) + -len(data) % _ALIGNMENT


def share(
    buffers: Sequence[memoryview], existing: Sequence[Segment]
) -> tuple[tuple[Extent, ...], set[Segment]]:
    """Where each buffer lies, and the segments to keep. Only new content is copied."""
    extents, used, fresh = [], set(), None
    repeats = collections.Counter[bytes]()
    for buffer in buffers:
        content = digest(buffer)
        repeats[content] += 1
        key = content, repeats[content]  # two equal arrays must not become one
        segment = next((segment for segment in existing if key in segment.extents), None)
        if segment is None:
            segment = fresh = fresh or Segment()
            segment.append(key, buffer)
        extents.append(segment.extents[key])
        used.add(segment)
    return tuple(extents), used


def open_extents(extents: Sequence[Extent]) -> list[memoryview]:
    """Copy-on-write views: a core that writes gets pages of its own."""
    mappings = {}
    for path in {extent.path for extent in extents}:
        with open(path, "rb") as file:
            mappings[path] = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    return [mappings[e.path][e.offset : e.offset + e.size] for e in extents]
