"""Hashes big buffers to notice changes, and hands them to all cores as one copy in shared memory.

The kernel writes a buffer into a memory file, which each core maps copy-on-write. For the way back,
the kernel reads straight from the core's memory where the system allows that, and otherwise from a
memory file too.
"""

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
# /proc/self/pagemap has an entry for each page. Its last byte has these flags.
_ENTRY_BYTES = 8
_IS_THE_FILES = 0x20
_IS_PRESENT_OR_SWAPPED = 0xC0
# The values of that byte for a page that is absent, or is still the file's own.
_UNWRITTEN_PAGE = bytes(
    flags for flags in range(256) if flags & _IS_THE_FILES or not flags & _IS_PRESENT_OR_SWAPPED
)


def digest(data: memoryview | bytes) -> bytes:
    """Returns a 128-bit hash of the bytes. A big buffer is hashed in several threads."""
    if len(data) <= _CHUNK:
        return xxhash.xxh3_128_digest(data)
    view = memoryview(data)
    chunks = [view[start : start + _CHUNK] for start in range(0, len(view), _CHUNK)]
    with ThreadPoolExecutor(THREADS) as pool:  # xxhash releases the GIL
        return xxhash.xxh3_128_digest(b"".join(pool.map(xxhash.xxh3_128_digest, chunks)))


@dataclass(unsafe_hash=True)
class Address:
    """Where another process opens a `Segment` or a `ReadableMemory`. Both unpickle as this."""

    path: str = field(compare=False)
    name: str  # identifies it, since a path is used again once its descriptor has been closed

    def hold(self) -> None:
        """Open the file now, before this process loses its right to open another's descriptors."""
        self.path = f"/proc/self/fd/{os.open(self.path, os.O_RDWR)}"


class Segment:
    """A memory file, closed with its last reference. Unlike /dev/shm it has no size limit."""

    def __init__(self) -> None:
        self._fd = os.memfd_create("xla_magics")
        self.size = 0
        self.path = f"/proc/{os.getpid()}/fd/{self._fd}"
        self.name = uuid.uuid4().hex
        weakref.finalize(self, os.close, self._fd)

    def append(self, data: memoryview) -> "Extent":
        """Write the bytes at the end of the file, and return where they lie."""
        extent = Extent(self, self.size, len(data))
        padding = -len(data) % _ALIGNMENT
        self.size += len(data) + padding
        written = 0
        while written < len(data):
            written += os.pwrite(self._fd, data[written:], extent.offset + written)
        return extent

    def __reduce__(self) -> Any:
        return Address, (self.path, self.name)


class ReadableMemory:
    """This process's own memory, for an ancestor to read: it saves filling a memory file."""

    name = ""

    def __init__(self, owner: object) -> None:
        self.path = f"/proc/{os.getpid()}/mem"
        self._owner = owner  # keeps the memory alive until it has been read

    def __reduce__(self) -> Any:
        return Address, (self.path, self.name)


def can_borrow_from(pid: int) -> bool:
    """Whether this process may read that one's memory. A sandbox may forbid it."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/mem", "rb"):
        return True
    return False


@dataclass(frozen=True)
class Extent:
    """A range of bytes in a memory file, or in a process's own memory."""

    segment: Segment | ReadableMemory | Address
    offset: int
    size: int

    def read_into(self, memory: memoryview) -> memoryview:
        """Copy the bytes into `memory` and return it. Raises if their process has gone."""
        with open(self.segment.path, "rb", buffering=0) as file:
            done = 0
            while done < self.size:
                if not (count := os.preadv(file.fileno(), [memory[done:]], self.offset + done)):
                    raise ProcessLookupError(self.segment.path)
                done += count
        return memory


class Segments(list[Segment]):
    """The memory files of one shipment.

    Small buffers lie apart from big ones, so that no small one keeps a big one alive.
    """

    def __init__(self) -> None:
        self._open: dict[bool, Segment] = {}  # the latest for small buffers, and for big ones

    def put(self, data: memoryview) -> Extent:
        """Copy the bytes into a segment that has room, and return where they lie."""
        is_small = len(data) < MIB
        segment = self._open.get(is_small)
        if segment is None or segment.size + len(data) > _SEGMENT_BYTES:
            segment = self._open[is_small] = Segment()
            self.append(segment)
        return segment.append(data)


class Mappings:
    """The segments that this process has mapped, copy-on-write unless `access` says otherwise.

    Each is mapped once, so that two views of the same bytes stay one memory.
    """

    def __init__(self, access: int = mmap.ACCESS_COPY) -> None:
        self._access = access
        self._open = weakref.WeakValueDictionary[str, mmap.mmap]()
        self._latest: mmap.mmap | None = None

    def view(self, extent: Extent) -> memoryview:
        """Returns the extent's bytes: in a mapping, or as a copy if another process lent them."""
        if not extent.size:
            return memoryview(bytearray())
        if extent.segment.name == ReadableMemory.name:
            return extent.read_into(memoryview(bytearray(extent.size)))
        if (mapping := self._open.get(extent.segment.name)) is None:
            with open(extent.segment.path, "r+b") as file:
                mapping = mmap.mmap(file.fileno(), 0, access=self._access)
            self._open[extent.segment.name] = mapping
        if self._access != mmap.ACCESS_COPY:
            self._latest = mapping  # kept open: the next view is usually in the same segment
        return memoryview(mapping)[extent.offset : extent.offset + extent.size]


def is_unwritten(address: int, size: int) -> bool:
    """Whether the page table shows no write to this range of a copy-on-write mapping.

    A core hashes an array only if it shows one: hashing reads every page, on every core.
    """
    first_page = address // mmap.PAGESIZE
    last_page = (address + size - 1) // mmap.PAGESIZE
    count = last_page + 1 - first_page
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as pages:
            entries = os.pread(pages.fileno(), _ENTRY_BYTES * count, _ENTRY_BYTES * first_page)
    except OSError:  # some sandboxes hide it
        return False
    flags = entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES]
    written = flags.translate(None, delete=_UNWRITTEN_PAGE)
    return bool(entries) and not written
