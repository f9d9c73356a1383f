"""The work of a matrix product. Field numbers are from XLA's hlo.proto and xla_data.proto."""

import math
from typing import Any

from xla_magics.base import wire
from xla_magics.fit.hlo.merging import GraphNode

_WINDOW, _DOT, _FEATURE_GROUPS, _BATCH_GROUPS = 15, 30, 50, 58
_LEFT_CONTRACTED, _LEFT_BATCH, _BASE_DILATION = 1, 3, 6
_PASSES = {1: 3, 2: 6}  # in bfloat16, for the precisions HIGH and HIGHEST


def operations(node: GraphNode, side: int) -> float:
    """On a matrix unit of `side` by `side`, which a narrower operand leaves partly idle."""

    def filled(size: float) -> int:
        return math.ceil(size / side) * side

    if not node.array.elements:
        return 0
    settings = wire.last_values(node.instruction.settings)
    left, right = (each.array for each in node.inputs)
    if node.opcode == "dot":
        axes = wire.last_values(settings.get(_DOT, b""))
        depth, batch = (
            math.prod(left.dims[axis] for axis in wire.unpack(axes.get(kind, b"")))
            for kind in (_LEFT_CONTRACTED, _LEFT_BATCH)
        )
        columns, groups = right.elements // max(depth * batch, 1), 1
    else:
        batch, columns = 1, node.array.dims[node.instruction.axes[1]]
        depth = math.ceil(right.elements / columns / _holes(settings))
        groups = settings.get(_FEATURE_GROUPS, 1) * settings.get(_BATCH_GROUPS, 1)
    rows = node.array.elements // max(batch * columns, 1)
    if groups > 1:  # they lie side by side, as blocks on a diagonal
        work = rows * groups * filled(columns / groups) * depth
    else:  # either operand may be the one that stays in the unit
        work = batch * filled(depth) * min(rows * filled(columns), filled(rows) * columns)
    passes = _PASSES.get(node.instruction.precision, 1) if left.dtype == "f32" else 1
    return 2 * work * passes


def _holes(settings: dict[int, Any]) -> int:
    """A stride's backward pass spreads its input out, and the zeros between are skipped."""
    axes = (wire.last_values(each) for _, each, _ in wire.fields(settings.get(_WINDOW, b"")))
    return math.prod(axis.get(_BASE_DILATION, 1) for axis in axes)
