"""Big buffers: hashed to notice changes, and handed to all cores as one copy in shared memory."""

import contextlib
import mmap
import os
import uuid
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import xxhash

from xla_magics.base.figures import MIB

THREADS = min(8, os.cpu_count() or 1)
_CHUNK = 32 * MIB
_ALIGNMENT = 64
_SEGMENT_BYTES = 64 * MIB
# The last byte of a page's entry in /proc/self/pagemap: absent, or present and still the file's.
_UNWRITTEN_PAGE = bytes(flags for flags in range(256) if flags & 0x20 or not flags & 0xC0)


def digest(data: memoryview | bytes) -> bytes:
    if len(data) <= _CHUNK:
        return xxhash.xxh3_128_digest(data)
    view = memoryview(data)
    chunks = [view[start : start + _CHUNK] for start in range(0, len(view), _CHUNK)]
    with ThreadPoolExecutor(THREADS) as pool:  # xxhash releases the GIL
        return xxhash.xxh3_128_digest(b"".join(pool.map(xxhash.xxh3_128_digest, chunks)))


@dataclass(unsafe_hash=True)
class Address:
    path: str = field(compare=False)
    name: str  # a path is used again once its descriptor has been closed

    def hold(self) -> None:
        """For a process that is about to lose its right to open another's descriptors."""
        self.path = f"/proc/self/fd/{os.open(self.path, os.O_RDWR)}"


class Segment:
    """A memory file, closed with its last reference. Unlike /dev/shm it has no size limit."""

    def __init__(self) -> None:
        self._fd, self.size = os.memfd_create("xla_magics"), 0
        self.path, self.name = f"/proc/{os.getpid()}/fd/{self._fd}", uuid.uuid4().hex
        weakref.finalize(self, os.close, self._fd)

    def append(self, data: memoryview) -> "Extent":
        extent, written = Extent(self, self.size, len(data)), 0
        self.size += len(data) + -len(data) % _ALIGNMENT
        while written < len(data):
            written += os.pwrite(self._fd, data[written:], extent.offset + written)
        return extent

    def __reduce__(self) -> Any:
        return Address, (self.path, self.name)


class ReadableMemory:
    """This process's own memory, for an ancestor to read: it saves filling a memory file."""

    name = ""

    def __init__(self, owner: Any) -> None:
        self.path, self._owner = f"/proc/{os.getpid()}/mem", owner

    def __reduce__(self) -> Any:
        return Address, (self.path, self.name)


def can_borrow_from(pid: int) -> bool:
    """A sandbox may forbid it."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/mem", "rb"):
        return True
    return False


@dataclass(frozen=True)
class Extent:
    segment: Segment | ReadableMemory | Address
    offset: int
    size: int

    def read_into(self, memory: memoryview) -> memoryview:
        with open(self.segment.path, "rb", buffering=0) as file:
            done = 0
            while done < self.size:
                if not (count := os.preadv(file.fileno(), [memory[done:]], self.offset + done)):
                    raise ProcessLookupError(self.segment.path)
                done += count
        return memory


class Segments(list[Segment]):
    """Those of one shipment. Small buffers lie apart, so that none keeps a big one alive."""

    def __init__(self) -> None:
        self._open: dict[bool, Segment] = {}

    def put(self, data: memoryview) -> Extent:
        segment = self._open.get(is_small := len(data) < MIB)
        if segment is None or segment.size + len(data) > _SEGMENT_BYTES:
            self.append(segment := Segment())
            self._open[is_small] = segment
        return segment.append(data)


class Mappings:
    """Each segment is mapped once, so that two views of the same bytes stay one memory."""

    def __init__(self, access: int = mmap.ACCESS_COPY) -> None:
        self._access = access
        self._open = weakref.WeakValueDictionary[str, mmap.mmap]()
        self._latest: mmap.mmap | None = None

    def view(self, extent: Extent) -> memoryview:
        if not extent.size:
            return memoryview(bytearray())
        if extent.segment.name == ReadableMemory.name:
            return extent.read_into(memoryview(bytearray(extent.size)))
        if (mapping := self._open.get(extent.segment.name)) is None:
            with open(extent.segment.path, "r+b") as file:
                mapping = mmap.mmap(file.fileno(), 0, access=self._access)
            self._open[extent.segment.name] = mapping
        if self._access != mmap.ACCESS_COPY:
            self._latest = mapping  # its views are brief, and the next is usually its neighbour
        return memoryview(mapping)[extent.offset : extent.offset + extent.size]


def is_unwritten(address: int, size: int) -> bool:
    """Of a copy-on-write mapping. Hashing it instead would read every page, on every core."""
    first, last = address // mmap.PAGESIZE, (address + size - 1) // mmap.PAGESIZE
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as pages:
            entries = os.pread(pages.fileno(), 8 * (last + 1 - first), 8 * first)
    except OSError:  # some sandboxes hide it
        return False
    return bool(entries) and not entries[7::8].translate(None, _UNWRITTEN_PAGE)
