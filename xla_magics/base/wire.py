"""Reads and writes just enough of the protocol buffer wire format for XLA's messages.

XLA's schemas ship in no package that we need, so callers name each field by its number.
"""

from collections.abc import Iterable, Iterator
from typing import Any

# The wire types. A field begins with a key, whose low 3 bits are its type and the rest its number.
_VARINT = 0
_FIXED64 = 1
_BYTES = 2
_FIXED32 = 5
_FIXED_SIZES = {_FIXED64: 8, _FIXED32: 4}


def number(field: int, value: int) -> bytes:
    """Encode a field that holds an integer."""
    return _varint(field << 3 | _VARINT) + _varint(value)


def nested(field: int, *parts: bytes) -> bytes:
    """Encode a field that holds a string, or a message made of these encoded fields."""
    body = b"".join(parts)
    return _varint(field << 3 | _BYTES) + _varint(len(body)) + body


def packed(field: int, values: Iterable[int]) -> bytes:
    """Encode a repeated field of integers."""
    return nested(field, *map(_varint, values))


def fields(message: bytes) -> Iterator[tuple[int, Any, bytes]]:
    """Yield each field's number, its value (an int or bytes), and its whole encoding."""
    position = 0
    value: int | bytes
    while position < len(message):
        start = position
        key, position = _read_varint(message, position)
        kind = key & 7
        if kind == _VARINT:
            value, position = _read_varint(message, position)
        else:
            if kind == _BYTES:
                size, position = _read_varint(message, position)
            else:
                size = _FIXED_SIZES[kind]
            value = message[position : position + size]
            position += size
        yield key >> 3, value, message[start:position]


def last_values(message: bytes) -> dict[int, Any]:
    """Return a message's values by field number. Of a repeated field, only the last is kept."""
    return {field: value for field, value, _ in fields(message)}


def unpack(body: bytes) -> Iterator[int]:
    """Yield the integers in the value of a field that was encoded like `packed`."""
    position = 0
    while position < len(body):
        value, position = _read_varint(body, position)
        yield value


def _varint(value: int) -> bytes:
    """Encode an integer 7 bits to a byte, lowest first. A byte's top bit says that more follow."""
    value %= 1 << 64  # a negative number is written as its two's complement
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    """Return the integer that is encoded at a position, and the position after it."""
    value = data[position]
    if value < 0x80:
        return value, position + 1
    value = shift = 0
    while True:
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
