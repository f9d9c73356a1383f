"""HLO graphs that are small enough to work out by hand."""

import itertools

import pytest

from xla_magics.base import wire
from xla_magics.fit.hlo import estimate

TYPES = {"pred": 1, "u32": 8, "f32": 11, "bf16": 16}
SQUARE, ROW = (1024, 1024), (1024,)
ONE = 4 * 1024**2  # a float32 square
SWAP = wire.packed(14, [1, 0])
ids = itertools.count(1)


def shape_of(dtype, dims):
    if isinstance(dims, list):
        return wire.number(2, 13) + b"".join(wire.nested(4, shape_of(dtype, d)) for d in dims)
    return wire.number(2, TYPES[dtype]) + wire.packed(3, dims)


class Computation:
    """Writes the fields of hlo.proto that the estimate reads."""

    def __init__(self):
        self.id, self._instructions, self._parameters = next(ids), [], itertools.count()

    def op(self, opcode, *operands, dims=SQUARE, dtype="f32", more=b""):
        self._last = next(ids)
        fields = wire.nested(2, opcode.encode()), wire.nested(3, shape_of(dtype, dims)), more
        links = wire.number(35, self._last), wire.packed(36, operands)
        self._instructions.append(wire.nested(2, *fields, *links))
        return self._last

    def parameter(self, **shape):
        return self.op("parameter", more=wire.number(9, next(self._parameters)), **shape)

    def product(self):
        return self.op("dot", self.parameter(), self.parameter())

    def element(self, whole, index, **shape):
        return self.op("get-tuple-element", whole, more=wire.number(13, index), **shape)

    def sums(self, value):
        return self.op("reduce", value, dims=ROW)

    def used_again(self, value):
        """By a reader that waits for the first, as a backward pass would."""
        late = self.op("broadcast", self.sums(value))
        return self.sums(self.op("multiply", value, late))

    def proto(self):
        return wire.nested(
            3, *self._instructions, wire.number(5, self.id), wire.number(6, self._last)
        )

    def module(self, *results, donors=(), bodies=()):
        self.op("tuple", *results, dims=[])
        given = wire.nested(18, *(wire.nested(1, wire.number(1, each)) for each in donors))
        parts = [each.proto() for each in (*bodies, self)]
        return b"".join(parts) + wire.number(6, self.id) + given

    def size(self, *results, **options):
        return estimate.estimate(self.module(*results, **options))

    def squares(self, *results, **options):
        return pytest.approx(self.size(*results, **options).memory.temporaries / ONE, abs=0.02)
