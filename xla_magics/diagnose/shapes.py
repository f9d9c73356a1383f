"""What XLA's shapes and layouts tell: sizes, padding, attention, and the batch."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from xla_magics.diagnose.model import Allocation

_SHAPE = re.compile(r"([a-z]+(\d*)\w*)\[([\d,]*)\]")
_LAYOUT = re.compile(r"\{([\d,]+)(?::T\((\d+(?:,\d+)?)\))?")
_DEFAULT_TILE = "8,128"
# A TPU stores a tensor in tiles of 8 rows and 128 columns.
_SUBLANES = 8
_LANES = 128
_LARGEST_LIKELY_BATCH = 4096


def divide_rounding_up(number: int, divisor: int) -> int:
    return -(-number // divisor)


def _round_up(number: int, multiple: int) -> int:
    return divide_rounding_up(number, multiple) * multiple


@dataclass(frozen=True)
class Shape:
    """A tensor's type and dimensions, with the tiles that a TPU stores it in."""

    dtype: str
    item_bytes: float
    dims: tuple[int, ...]
    tiles: tuple[int, ...]  # each dimension is stored rounded up to a multiple of its tile

    @classmethod
    def parse(cls, shape: str | None, layout: str | None = None) -> "Shape | None":
        """Read a shape such as `f32[64,512]` and a layout such as `{1,0:T(8,128)}`, if valid."""
        if not (match := _SHAPE.fullmatch(shape or "")):
            return None
        dims = tuple(int(dim) for dim in match[3].split(",") if dim)
        tiles = [1] * len(dims)
        if order := _LAYOUT.match(layout or ""):
            fastest_first = (int(axis) for axis in order[1].split(",") if axis)
            tile = reversed((order[2] or _DEFAULT_TILE).split(","))
            for axis, size in zip(fastest_first, tile, strict=False):
                if axis < len(dims):
                    tiles[axis] = max(1, int(size))
        bits = int(match[2] or 8)  # `pred` names no width, and takes a byte
        return cls(dtype=match[1], item_bytes=bits / 8, dims=dims, tiles=tuple(tiles))

    @property
    def padded_dims(self) -> tuple[int, ...]:
        return tuple(_round_up(dim, tile) for dim, tile in zip(self.dims, self.tiles, strict=True))

    @property
    def size_bytes(self) -> int:
        return round(math.prod(self.dims) * self.item_bytes)

    @property
    def padded_bytes(self) -> int:
        return round(math.prod(self.padded_dims) * self.item_bytes)

    @property
    def most_padded_axis(self) -> int | None:
        """The axis that padding grows by the largest factor, or None if none is padded."""
        growth = [
            padded / max(1, dim) for dim, padded in zip(self.dims, self.padded_dims, strict=True)
        ]
        return growth.index(max(growth)) if growth and max(growth) > 1 else None

    @property
    def attention_length(self) -> int | None:
        """The sequence length, if this looks like attention scores.

        Those are [batch, heads, length, length], or have the batch and the heads folded into one.
        """
        if len(self.dims) not in (3, 4, 5):
            return None
        length = self.dims[-1]
        if length != self.dims[-2] or length < 128:
            return None
        if len(self.dims) == 3:
            return length if length >= 512 else None
        # Square feature maps look alike, but have more channels than a model has heads, and
        # the compiler usually stores their channels or their batch innermost.
        heads = self.dims[-3]
        is_innermost = _LANES in self.tiles[-2:] or max(self.tiles) == 1
        return length if is_innermost and 3 < heads <= min(64, length / 8) else None


def shape_of(allocation: Allocation) -> Shape | None:
    return Shape.parse(allocation.shape, allocation.layout)


def infer_batch(allocations: Sequence[Allocation]) -> int | None:
    """Return the first dimension that most of the large activations share, if there is one."""
    leading: Counter[int] = Counter()
    shapes = [shape for allocation in allocations if (shape := shape_of(allocation))]
    for shape in shapes:
        # Matrices may be weights, and [n, length, length] has the heads folded into n.
        if len(shape.dims) > 3 or (len(shape.dims) == 3 and not shape.attention_length):
            leading[shape.dims[0]] += 1
    if not leading:
        return None
    batch, votes = leading.most_common(1)[0]
    agree = votes >= 2 and votes >= 0.75 * leading.total() and votes >= len(shapes) / 2
    return batch if agree and 0 < batch <= _LARGEST_LIKELY_BATCH else None


def share_after_cut(allocations: Sequence[Allocation], batch: int, smaller: int) -> float:
    """Return the share of the activations that is left at a smaller batch.

    A TPU stores a feature map with either its batch or its channels rounded up to 128. With few
    channels it chooses the batch, and then a cut from 128 to 32 can save nothing.
    """
    shapes = [(each.size_bytes, shape_of(each)) for each in allocations]
    maps = [shape for _, shape in shapes if shape and is_feature_map(shape, batch)]
    padded = next((shape for shape in maps if shape.tiles[0] == _LANES), None)
    if padded is None:
        return smaller / batch
    channels_last = padded.tiles[1] == 1 and padded.tiles[-1] > 1
    channel_axis = -1 if channels_last else 1
    left = 0.0
    for size, shape in shapes:
        if shape and is_feature_map(shape, batch):
            channels = shape.dims[channel_axis]
            area = min(_padded_area(smaller, channels), _padded_area(channels, smaller))
            left += min(size, shape.size_bytes * area / (batch * channels))
        else:
            left += size * smaller / batch
    return max(smaller / batch, left / max(1, sum(size for size, _ in shapes)))


def is_feature_map(shape: Shape, batch: int) -> bool:
    """Whether a shape looks like a convolution's output for this batch."""
    return len(shape.dims) > 3 and shape.dims[0] == batch and 0 not in shape.dims


def _padded_area(rows: int, columns: int) -> int:
    """Return how many items a matrix takes once it is padded to whole tiles."""
    padded_rows = rows if rows < _SUBLANES else _round_up(rows, _SUBLANES)
    return padded_rows * _round_up(columns, _LANES)


def mostly_half_precision(allocations: Sequence[Allocation]) -> bool:
    """Whether the listed tensors have more bytes in 16-bit floats than in float32."""
    sizes: Counter[str] = Counter()
    for allocation in allocations:
        if shape := shape_of(allocation):
            sizes[shape.dtype] += allocation.size_bytes
    return sizes["bf16"] + sizes["f16"] > sizes["f32"]
