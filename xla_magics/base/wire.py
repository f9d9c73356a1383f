"""Just enough of the protocol buffer wire format: XLA's schemas ship in no package that we need."""

from collections.abc import Iterable, Iterator
from typing import Any

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5


def number(field: int, value: int) -> bytes:
    return _varint(field << 3 | _VARINT) + _varint(value)


def nested(field: int, *parts: bytes) -> bytes:
    body = b"".join(parts)
    return _varint(field << 3 | _BYTES) + _varint(len(body)) + body


def packed(field: int, values: Iterable[int]) -> bytes:
    return nested(field, *map(_varint, values))


def fields(message: bytes) -> Iterator[tuple[int, Any, bytes]]:
    """Each field's number, its value (an int or bytes), and its whole encoding."""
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
                size = {_FIXED64: 8, _FIXED32: 4}[kind]
            value = message[position : position + size]
            position += size
        yield key >> 3, value, message[start:position]


def last_values(message: bytes) -> dict[int, Any]:
    return {field: value for field, value, _ in fields(message)}


def unpack(body: bytes) -> Iterator[int]:
    position = 0
    while position < len(body):
        value, position = _read_varint(body, position)
        yield value


def _varint(value: int) -> bytes:
    value %= 1 << 64
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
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
