"""Works out how many bytes an array takes in HBM, where it is padded to fill whole tiles.

The rules are from OpenXLA's pages on tiled layouts and on error 1000.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from xla_magics.fit.hlo.fusion import Fusion
from xla_magics.fit.hlo.merging import FlatGraph, GraphNode
from xla_magics.fit.hlo.module import HloArray
from xla_magics.fit.hlo.operations import (
    FUSIBLE,
    MATRIX_PRODUCTS,
    MOVES,
    RESIZES,
    UNFUSED,
    VIEWS,
    WINDOWS,
)

# A full tile is 8 rows (sublanes) by 128 columns (lanes) of 4-byte words.
_LANES = 128
_SUBLANES = 8
_WORD_BYTES = 4

# The compiler cannot narrow the type of what these give.
_KEEP_THEIR_TYPE = UNFUSED | {"parameter"}
# These lay out their result like their operand.
_KEEP_A_LAYOUT = (FUSIBLE | VIEWS | WINDOWS | RESIZES) - {"broadcast"}


class Tiling(NamedTuple):
    """The two dimensions of an array that lie in the tiles, as their rows and columns."""

    sizes: tuple[int, int]
    axes: tuple[int, int] | None  # None where we have lost track of them, as after a reshape


class StoredArray(NamedTuple):
    """An array in the type that it has in HBM, and its bytes there."""

    array: HloArray
    size: int


class Layouts:
    """The type and the tiling that the compiler would choose for each value of a graph."""

    def __init__(self, flat: FlatGraph, fusion: Fusion) -> None:
        self._results = set(flat.results)
        self._epilogues = fusion.epilogues
        self._tilings = _tilings(flat.nodes)
        temporaries = [node for node in flat.nodes if node not in self._results]
        self._in_bfloat16 = _kept_as_bfloat16(temporaries, fusion.readers)

    def stored(self, node: GraphNode) -> StoredArray:
        """Return a node's array as it lies in memory, with its size."""
        if node in self._results:  # no reader in this graph has a say in its type or tiling
            return StoredArray(node.array, padded_bytes(node.array))
        array = node.array._replace(dtype="bf16") if node in self._in_bfloat16 else node.array
        size = padded_bytes(array, self._tilings.get(node))
        # We take such a mask to have one bit for each element. No source says so, but the recorded
        # steps with dropout leave no room for a byte each.
        is_packed = array.dtype == "pred" and node in self._epilogues
        return StoredArray(array, size // 8 if is_packed else size)


def _tilings(nodes: Sequence[GraphNode]) -> dict[GraphNode, Tiling]:
    """Return the tiling of each node for which the compiler has no free choice.

    The matrix unit decides the tiling of its results, and what is computed from them follows.
    """
    found: dict[GraphNode, Tiling] = {}
    for node in nodes:
        dims = node.array.dims
        axes = None
        if node.opcode == "convolution":
            axes = node.instruction.axes[0], node.instruction.axes[1]
        elif node.opcode == "dot" and len(dims) > 1 and min(dims[-2:]) > 1:
            axes = len(dims) - 2, len(dims) - 1
        elif node.opcode in _KEEP_A_LAYOUT:
            tiling = _inherited_tiling(node, found)
            if tiling:
                found[node] = tiling
        if axes:
            found[node] = Tiling((dims[axes[0]], dims[axes[1]]), axes)
    return found


def _inherited_tiling(node: GraphNode, found: Mapping[GraphNode, Tiling]) -> Tiling | None:
    """Return the tiling that a node takes from an input, preferring one whose axes are known."""
    dims = node.array.dims
    without_axes = None
    for operand in node.inputs:
        tiling = found.get(operand)
        if tiling is None:
            continue
        is_as_large = operand.array.elements == node.array.elements
        if tiling.axes and node.opcode != "reshape" and len(operand.array.dims) == len(dims):
            first, second = tiling.axes
            if node.opcode == "transpose":
                first = node.instruction.axes.index(first)
                second = node.instruction.axes.index(second)
            if min(dims[first], dims[second]) > 1 or is_as_large:
                return Tiling((dims[first], dims[second]), (first, second))
        if is_as_large and without_axes is None:
            without_axes = Tiling(tiling.sizes, axes=None)
    return without_axes


def _kept_as_bfloat16(
    nodes: Sequence[GraphNode], readers: Mapping[GraphNode, Sequence[GraphNode]]
) -> set[GraphNode]:
    """Return the float32 nodes that are kept as bfloat16, since all their readers round them.

    This follows XLA's BFloat16Propagation.
    """
    found: set[GraphNode] = set()

    def rounds(reader: GraphNode) -> bool:
        if reader.opcode in MATRIX_PRODUCTS:
            return not reader.instruction.precision
        if reader.opcode == "convert":
            return reader.array.dtype == "bf16"
        return reader.opcode in MOVES and reader in found

    for node in reversed(nodes):
        may_be_narrowed = node.array.dtype == "f32" and node.opcode not in _KEEP_THEIR_TYPE
        if may_be_narrowed and readers.get(node) and all(map(rounds, readers[node])):
            found.add(node)
    return found


@functools.lru_cache(maxsize=4096)
def padded_bytes(array: HloArray, tiling: Tiling | None = None) -> int:
    """Return the bytes that an array takes in HBM, with the padding of its tiles.

    With no tiling given, the compiler is free to take the two dimensions that waste least.
    """
    sizes = tiling.sizes if tiling else [size for size in array.dims if size > 1]
    if not (array.elements and array.width):
        return 0
    if len(sizes) < 2:
        return _round_up(array.elements, _LANES) * array.width
    choices = itertools.permutations(sizes, 2)
    return min(_padded_elements(array, rows, columns) for rows, columns in choices) * array.width


def _padded_elements(array: HloArray, rows: int, columns: int) -> int:
    """Return an array's elements with padding, if dimensions of these sizes lie in the tiles."""
    padded_plane = _padded_rows(rows, array.width) * _round_up(columns, _LANES)
    return array.elements * padded_plane // (rows * columns)


def _padded_rows(count: int, width: int) -> int:
    """Return a count of rows, rounded up to whole tiles, for elements of `width` bytes.

    A few rows get a smaller tile. Narrow types are packed, several rows to a word.
    """
    next_power_of_two = 1 << (count - 1).bit_length()
    tile = min(_SUBLANES, next_power_of_two)
    return _round_up(count, max(tile, _WORD_BYTES // width))


def _round_up(count: int, tile: int) -> int:
    return (count + tile - 1) // tile * tile
