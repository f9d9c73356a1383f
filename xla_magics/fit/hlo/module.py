"""An HloModuleProto as records. Field numbers are from XLA's hlo.proto and xla_data.proto."""

import functools
import math
from typing import NamedTuple

from xla_magics.base import wire

_COMPUTATION, _ENTRY_ID, _DONORS = 3, 6, 18
_INSTRUCTION, _COMPUTATION_ID, _ROOT_ID = 2, 5, 6
_NAME, _OPCODE, _SHAPE, _METADATA, _ID, _OPERANDS, _CALLED = 1, 2, 3, 7, 35, 36, 38
_PARAMETER_NUMBER, _TUPLE_INDEX, _DIMENSIONS, _CONVOLUTION, _TARGET = 9, 13, 14, 16, 28
_SHARDING, _PRECISION = 40, 51
_OP_NAME, _OUTPUT_BATCH, _OUTPUT_FEATURE = 2, 9, 10
_ELEMENT_TYPE, _SIZES, _TUPLE_SHAPES, _TUPLE = 2, 3, 4, 13
_NO_PART_OF_THE_RESULT = {_NAME, _METADATA, _ID, _OPERANDS, _CALLED, _SHARDING}

# By PrimitiveType. The rest are a byte wide or less.
_TYPES = {1: "pred", 2: "s8", 3: "s16", 4: "s32", 5: "s64", 6: "u8", 7: "u16", 8: "u32", 9: "u64"}
_TYPES |= {10: "f16", 11: "f32", 12: "f64", 15: "c64", 16: "bf16", 17: "token", 18: "c128"}
_WIDTHS = {"16": 2, "32": 4, "64": 8, "28": 16, "en": 0}  # by how the type's name ends


class HloArray(NamedTuple):
    dtype: str
    dims: tuple[int, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.dims)

    @property
    def width(self) -> int:
        return _WIDTHS.get(self.dtype[-2:], 1)

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.dims))}]"


Shape = HloArray | list["Shape"]


class Instruction(NamedTuple):
    id: int
    opcode: str  # or a custom call's target
    shape: Shape
    operands: tuple[int, ...]
    called: tuple[int, ...]  # computations
    number: int  # of a parameter, or of a tuple's element
    axes: tuple[int, ...]  # a transpose's order, or a convolution's batch and feature dimensions
    precision: int  # of a matrix product: 0 rounds to bfloat16, 1 is HIGH and 2 HIGHEST
    settings: bytes  # all else that the result depends on
    origin: int | None


class Computation(NamedTuple):
    instructions: list[Instruction]  # operands first
    root: int


class Module(NamedTuple):
    computations: dict[int, Computation]
    entry: int
    donors: frozenset[int]  # the parameters whose buffers the results may take over


def read(proto: bytes) -> Module:
    computations = {}
    for number, value, _ in wire.fields(proto):
        if number == _COMPUTATION:
            members, values = list(wire.fields(value)), wire.last_values(value)
            instructions = [_instruction(each) for kind, each, _ in members if kind == _INSTRUCTION]
            computation = Computation(instructions, values.get(_ROOT_ID, 0))
            computations[values.get(_COMPUTATION_ID, 0)] = computation
    return Module(computations, wire.last_values(proto).get(_ENTRY_ID, 0), donors_of(proto))


def donors_of(proto: bytes) -> frozenset[int]:
    entries = wire.fields(wire.last_values(proto).get(_DONORS, b""))
    return frozenset(wire.last_values(each).get(1, 0) for _, each, _ in entries)


def _instruction(proto: bytes) -> Instruction:
    values, settings = {}, []
    for number, value, encoding in wire.fields(proto):
        values[number] = value
        if number not in _NO_PART_OF_THE_RESULT:
            settings.append(encoding)
    axes = tuple(wire.unpack(values.get(_DIMENSIONS, b"")))
    if _CONVOLUTION in values:
        numbers = wire.last_values(values[_CONVOLUTION])
        axes = numbers.get(_OUTPUT_BATCH, 0), numbers.get(_OUTPUT_FEATURE, 0)
    label = wire.last_values(values.get(_METADATA, b"")).get(_OP_NAME, b"")
    origin = label.rpartition(b"origin")[2]
    return Instruction(
        id=values.get(_ID, 0),
        opcode=(values.get(_TARGET) or values[_OPCODE]).decode(),
        shape=read_shape(values[_SHAPE]),
        operands=tuple(wire.unpack(values.get(_OPERANDS, b""))),
        called=tuple(wire.unpack(values.get(_CALLED, b""))),
        number=values.get(_PARAMETER_NUMBER) or values.get(_TUPLE_INDEX, 0),
        axes=axes,
        precision=max(wire.last_values(values.get(_PRECISION, b"")).get(1, b""), default=0),
        settings=b"".join(settings),
        origin=int(origin) if origin.isdigit() else None,
    )


@functools.lru_cache(maxsize=4096)
def read_shape(proto: bytes) -> Shape:
    values = wire.last_values(proto)
    if (kind := values.get(_ELEMENT_TYPE, 0)) == _TUPLE:
        return [read_shape(each) for field, each, _ in wire.fields(proto) if field == _TUPLE_SHAPES]
    return HloArray(_TYPES.get(kind, "f8"), tuple(wire.unpack(values.get(_SIZES, b""))))
