"""Reads an HloModuleProto into plain records.

The field numbers are from XLA's hlo.proto and xla_data.proto.
"""

import functools
import math
from typing import NamedTuple

from xla_magics.base import wire

# Fields of a module, and of one entry among its donors.
_COMPUTATION = 3
_ENTRY_ID = 6
_DONORS = 18
_DONOR_PARAMETER = 1

# Fields of a computation.
_INSTRUCTION = 2
_COMPUTATION_ID = 5
_ROOT_ID = 6

# Fields of an instruction.
_NAME = 1
_OPCODE = 2
_SHAPE = 3
_METADATA = 7
_PARAMETER_NUMBER = 9
_TUPLE_INDEX = 13
_DIMENSIONS = 14
_CONVOLUTION = 16
_TARGET = 28
_ID = 35
_OPERANDS = 36
_CALLED = 38
_SHARDING = 40
_PRECISION = 51
# These name an instruction or link it to others. All the other fields are its `settings`.
_NOT_SETTINGS = {_NAME, _METADATA, _ID, _OPERANDS, _CALLED, _SHARDING}

# Fields inside an instruction's metadata, precision and convolution.
_OP_NAME = 2
_OPERAND_PRECISIONS = 1
_OUTPUT_BATCH = 9
_OUTPUT_FEATURE = 10

# Fields of a shape.
_ELEMENT_TYPE = 2
_SIZES = 3
_TUPLE_SHAPES = 4

# Values of XLA's PrimitiveType. Those that are not listed are a byte wide or less.
_TUPLE = 13
_TYPES = {1: "pred", 2: "s8", 3: "s16", 4: "s32", 5: "s64", 6: "u8", 7: "u16", 8: "u32", 9: "u64"}
_TYPES |= {10: "f16", 11: "f32", 12: "f64", 15: "c64", 16: "bf16", 17: "token", 18: "c128"}
_WIDTHS = {  # the bytes of one element, where that is not 1
    "token": 0,
    **dict.fromkeys(["s16", "u16", "f16", "bf16"], 2),
    **dict.fromkeys(["s32", "u32", "f32"], 4),
    **dict.fromkeys(["s64", "u64", "f64", "c64"], 8),
    "c128": 16,
}


class HloArray(NamedTuple):
    """The type and the dimensions of an array. It prints as XLA does: `f32[8,128]`."""

    dtype: str
    dims: tuple[int, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.dims)

    @property
    def width(self) -> int:
        """The bytes of one element."""
        return _WIDTHS.get(self.dtype, 1)

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.dims))}]"


Shape = HloArray | list["Shape"]  # a list stands for a tuple


class Instruction(NamedTuple):
    """One operation of a computation, with those of its fields that the estimate reads."""

    id: int
    opcode: str  # or a custom call's target
    shape: Shape
    operands: tuple[int, ...]  # the ids of instructions
    called: tuple[int, ...]  # the ids of computations
    number: int  # of a parameter, or of a tuple's element
    axes: tuple[int, ...]  # a transpose's order, or a convolution's batch and feature dimensions
    precision: int  # of a matrix product: 0 rounds to bfloat16, 1 is HIGH and 2 HIGHEST
    settings: bytes  # the encoded fields that decide its result, apart from its operands
    origin: int | None  # the number that `traced_module.prepare` tagged it with


class Computation(NamedTuple):
    """One function of a module: the main one, a loop's body, a reduction's sum, and so on."""

    instructions: list[Instruction]  # each comes after its operands
    root: int  # the id of the instruction that gives its result


class Module(NamedTuple):
    """A whole program, with its computations by id."""

    computations: dict[int, Computation]
    entry: int  # the id of the main computation
    donors: frozenset[int]  # the parameters whose buffers the results may take over


def read(proto: bytes) -> Module:
    """Return the module that an encoded HloModuleProto holds."""
    computations = {}
    for number, value, _ in wire.fields(proto):
        if number == _COMPUTATION:
            values = wire.last_values(value)
            instructions = [
                _read_instruction(member)
                for field, member, _ in wire.fields(value)
                if field == _INSTRUCTION
            ]
            computation = Computation(instructions, root=values.get(_ROOT_ID, 0))
            computations[values.get(_COMPUTATION_ID, 0)] = computation
    entry = wire.last_values(proto).get(_ENTRY_ID, 0)
    return Module(computations, entry, donors_of(proto))


def donors_of(proto: bytes) -> frozenset[int]:
    """Return the numbers of the parameters whose buffers the module's results may take over."""
    entries = wire.fields(wire.last_values(proto).get(_DONORS, b""))
    return frozenset(wire.last_values(each).get(_DONOR_PARAMETER, 0) for _, each, _ in entries)


def _read_instruction(proto: bytes) -> Instruction:
    values = {}
    settings = []
    for number, value, encoding in wire.fields(proto):
        values[number] = value
        if number not in _NOT_SETTINGS:
            settings.append(encoding)
    axes = tuple(wire.unpack(values.get(_DIMENSIONS, b"")))
    if _CONVOLUTION in values:
        numbers = wire.last_values(values[_CONVOLUTION])
        axes = numbers.get(_OUTPUT_BATCH, 0), numbers.get(_OUTPUT_FEATURE, 0)
    label = wire.last_values(values.get(_METADATA, b"")).get(_OP_NAME, b"")
    origin = label.rpartition(b"origin")[2]
    # There is one for each operand, and each is encoded in one byte.
    precisions = wire.last_values(values.get(_PRECISION, b"")).get(_OPERAND_PRECISIONS, b"")
    return Instruction(
        id=values.get(_ID, 0),
        opcode=(values.get(_TARGET) or values[_OPCODE]).decode(),
        shape=read_shape(values[_SHAPE]),
        operands=tuple(wire.unpack(values.get(_OPERANDS, b""))),
        called=tuple(wire.unpack(values.get(_CALLED, b""))),
        number=values.get(_PARAMETER_NUMBER) or values.get(_TUPLE_INDEX, 0),
        axes=axes,
        precision=max(precisions, default=0),
        settings=b"".join(settings),
        origin=int(origin) if origin.isdigit() else None,
    )


@functools.lru_cache(maxsize=4096)
def read_shape(proto: bytes) -> Shape:
    """Return the array, or the tuple of shapes, that an encoded ShapeProto describes."""
    values = wire.last_values(proto)
    kind = values.get(_ELEMENT_TYPE, 0)
    if kind == _TUPLE:
        return [read_shape(each) for field, each, _ in wire.fields(proto) if field == _TUPLE_SHAPES]
    return HloArray(_TYPES.get(kind, "f8"), tuple(wire.unpack(values.get(_SIZES, b""))))
