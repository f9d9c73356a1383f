"""Finds a function that a loaded library has but does not export, by its ELF symbol table."""

import ctypes
import mmap
import re
import struct

import numpy

_SYMBOL_TABLE = 2  # the type of that section
_HEADER = struct.Struct("<40xQ12xH")  # where the sections are listed, and how many there are
_SECTION = struct.Struct("<4xI16xQQI20x")  # its type, offset, size and linked section
_SYMBOL = numpy.dtype([("name", "<u4"), ("kind", "<u4"), ("address", "<u8"), ("size", "<u8")])


def find_function(path: str, name: str, exported: str) -> int | None:
    """Return the address of the function `name` in the loaded library at `path`, or None.

    `exported` is any function that the library does export, which shows where it was loaded.
    """
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
        start, count = _HEADER.unpack_from(image)
        sections = list(_SECTION.iter_unpack(image[start : start + count * _SECTION.size]))
        tables = [section for section in sections if section[0] == _SYMBOL_TABLE]
        if not tables:
            return None
        _, offset, size, link = tables[0]
        symbols = numpy.frombuffer(image[offset : offset + size], _SYMBOL)
        _, first, length, _ = sections[link]  # the symbols' names
        addresses = []
        for wanted in (name, exported):
            spelt = re.compile(wanted.encode() + b"\0").finditer(image, first, first + length)
            places = [found.start() - first for found in spelt]
            addresses += symbols["address"][numpy.isin(symbols["name"], places)][:1].tolist()
    loaded_at = ctypes.cast(ctypes.CDLL(path)[exported], ctypes.c_void_p).value
    return loaded_at + addresses[0] - addresses[1] if len(addresses) == 2 else None
