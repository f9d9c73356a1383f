"""Counts the arithmetic of a matrix product or a convolution, as a TPU's matrix unit does it.

The field numbers are from XLA's hlo.proto and xla_data.proto.
"""

import math
from typing import Any

from xla_magics.base import wire
from xla_magics.fit.hlo.merging import GraphNode

# Fields of an instruction.
_WINDOW = 15
_DOT = 30
_FEATURE_GROUPS = 50
_BATCH_GROUPS = 58

# Fields of a dot's dimension numbers, and of one dimension of a window.
_LEFT_CONTRACTED = 1
_LEFT_BATCH = 3
_BASE_DILATION = 6

# How many passes in bfloat16 a float32 product takes, at the precisions HIGH and HIGHEST.
_PASSES = {1: 3, 2: 6}


def operations(node: GraphNode, side: int) -> float:
    """Return how many multiplications and additions a "dot" or "convolution" node costs.

    The node is seen as `batch` products, each of `rows` by `depth` with `depth` by `columns`. The
    matrix unit is `side` by `side`, and a narrower operand costs as much as one that fills it.
    """

    def padded(size: float) -> int:
        return math.ceil(size / side) * side

    if not node.array.elements:
        return 0
    settings = wire.last_values(node.instruction.settings)
    left, right = (each.array for each in node.inputs)
    if node.opcode == "dot":
        axes = wire.last_values(settings.get(_DOT, b""))
        depth = math.prod(left.dims[axis] for axis in wire.unpack(axes.get(_LEFT_CONTRACTED, b"")))
        batch = math.prod(left.dims[axis] for axis in wire.unpack(axes.get(_LEFT_BATCH, b"")))
        columns = right.elements // max(depth * batch, 1)
        groups = 1
    else:
        batch = 1
        _, feature_axis = node.instruction.axes
        columns = node.array.dims[feature_axis]
        depth = math.ceil(right.elements / columns / _input_dilation(settings))
        groups = settings.get(_FEATURE_GROUPS, 1) * settings.get(_BATCH_GROUPS, 1)
    rows = node.array.elements // max(batch * columns, 1)
    if groups > 1:  # the groups lie side by side, as blocks on a diagonal
        work = rows * groups * padded(columns / groups) * depth
    else:  # either operand may be the one that stays in the unit
        work = batch * padded(depth) * min(rows * padded(columns), padded(rows) * columns)
    passes = _PASSES.get(node.instruction.precision, 1) if left.dtype == "f32" else 1
    return 2 * work * passes


def _input_dilation(settings: dict[int, Any]) -> int:
    """Return the factor by which a convolution's input is spread out with zeros.

    The backward pass of a strided convolution spreads its input so, and the zeros cost no work.
    """
    axes = (wire.last_values(each) for _, each, _ in wire.fields(settings.get(_WINDOW, b"")))
    return math.prod(axis.get(_BASE_DILATION, 1) for axis in axes)
