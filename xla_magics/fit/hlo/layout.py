"""How many bytes an array takes in HBM: OpenXLA's pages on tiled layouts and on error 1000."""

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

_LANES, _SUBLANES, _WORD_BYTES = 128, 8, 4
_AS_GIVEN = UNFUSED | {"parameter"}
_KEEP_A_LAYOUT = (FUSIBLE | VIEWS | WINDOWS | RESIZES) - {"broadcast"}


class Tiling(NamedTuple):
    """The two dimensions that lie in the tiles. A reshape loses track of where they are."""

    sizes: tuple[int, int]
    axes: tuple[int, int] | None


class Layouts:
    def __init__(self, flat: FlatGraph, fusion: Fusion) -> None:
        self._results, self._epilogues = set(flat.results), fusion.epilogues
        self._tilings = _tilings(flat.nodes)
        self._rounded = _rounded([n for n in flat.nodes if n not in self._results], fusion.readers)

    def stored(self, node: GraphNode) -> tuple[HloArray, int]:
        """As it lies in memory, and its bytes. A step's results have no reader to follow."""
        if node in self._results:
            return node.array, padded_bytes(node.array)
        array = node.array._replace(dtype="bf16") if node in self._rounded else node.array
        size = padded_bytes(array, self._tilings.get(node))
        # Not in any source: the recorded steps with dropout leave no room for a byte an element.
        is_packed = array.dtype == "pred" and node in self._epilogues
        return array, size // 8 if is_packed else size


def _tilings(nodes: Sequence[GraphNode]) -> dict[GraphNode, Tiling]:
    """The matrix unit decides for its results, and what is computed from them follows."""
    found: dict[GraphNode, Tiling] = {}
    for node in nodes:
        dims, axes = node.array.dims, None
        if node.opcode == "convolution":
            axes = node.instruction.axes[0], node.instruction.axes[1]
        elif node.opcode == "dot" and len(dims) > 1 and min(dims[-2:]) > 1:
            axes = len(dims) - 2, len(dims) - 1
        elif node.opcode in _KEEP_A_LAYOUT and (tiling := _inherit(node, found)):
            found[node] = tiling
        if axes:
            found[node] = Tiling((dims[axes[0]], dims[axes[1]]), axes)
    return found


def _inherit(node: GraphNode, found: Mapping[GraphNode, Tiling]) -> Tiling | None:
    dims, kept = node.array.dims, None
    for each in node.inputs:
        if (tiling := found.get(each)) is None:
            continue
        if tiling.axes and node.opcode != "reshape" and len(each.array.dims) == len(dims):
            first, second = tiling.axes
            if node.opcode == "transpose":
                first, second = map(node.instruction.axes.index, tiling.axes)
            if min(dims[first], dims[second]) > 1 or each.array.elements == node.array.elements:
                return Tiling((dims[first], dims[second]), (first, second))
        if each.array.elements == node.array.elements:
            kept = kept or Tiling(tiling.sizes, None)
    return kept


def _rounded(
    nodes: Sequence[GraphNode], readers: Mapping[GraphNode, Sequence[GraphNode]]
) -> set[GraphNode]:
    """Those whose readers all round them to bfloat16 anyway (XLA's BFloat16Propagation)."""
    found: set[GraphNode] = set()

    def rounds(reader: GraphNode) -> bool:
        if reader.opcode in MATRIX_PRODUCTS:
            return not reader.instruction.precision
        if reader.opcode == "convert":
            return reader.array.dtype == "bf16"
        return reader.opcode in MOVES and reader in found

    for node in reversed(nodes):
        is_free = node.array.dtype == "f32" and node.opcode not in _AS_GIVEN
        if is_free and readers.get(node) and all(map(rounds, readers[node])):
            found.add(node)
    return found


@functools.lru_cache(maxsize=4096)
def padded_bytes(array: HloArray, tiling: Tiling | None = None) -> int:
    """With no tiling, the compiler is free to take the two dimensions that waste least."""
    sizes = tiling.sizes if tiling else [size for size in array.dims if size > 1]
    if not (array.elements and array.width):
        return 0
    if len(sizes) < 2:
        return _round_up(array.elements, _LANES) * array.width
    return (
        min(
            array.elements
            * _rows(rows, array.width)
            * _round_up(columns, _LANES)
            // (rows * columns)
            for rows, columns in itertools.permutations(sizes, 2)
        )
        * array.width
    )


def _rows(count: int, width: int) -> int:
    """Few rows get a smaller tile. Narrow types are packed, several rows to a word."""
    tile = min(_SUBLANES, 1 << (count - 1).bit_length())
    return _round_up(count, max(tile, _WORD_BYTES // width))


def _round_up(count: int, tile: int) -> int:
    return -(-count // tile) * tile
