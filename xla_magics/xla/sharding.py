"""XLA's text for a sharding, such as `{devices=[2,4]<=[8]}`, and torch_xla's object for it."""

import math
import re
from typing import Any

import numpy
from torch_xla import _XLAC

_TILES = re.compile(r"devices=\[([\d,]+)\](?:<=\[([\d,]+)\](?:T\(([\d,]+)\))?|([\d,]+))")
_REPLICATED, _TILED, _PARTIAL = 0, 3, 5  # torch_xla's ShardingType


def splits(spec: str) -> list[int]:
    """Into how many parts each dimension is cut. Empty for a tensor that is whole on each core."""
    found = _TILES.search(spec)
    counts = [*map(int, found[1].split(","))] if found else []
    return counts[:-1] if "last_tile_dim_replicate" in spec else counts


def shard_count(tensor: Any) -> int:
    return math.prod(splits(_XLAC._get_xla_sharding_spec(tensor)))


def along(axis: int, dimensions: int, cores: int) -> str:
    """The text that cuts one axis over all cores."""
    counts = ",".join(str(cores if each == axis else 1) for each in range(dimensions))
    return f"devices=[{counts}]<=[{cores}]"


def parse(spec: str) -> Any:
    if not (found := _TILES.search(spec)):
        return _XLAC.OpSharding([], [], [], _REPLICATED)
    numbers: Any = (part and [*map(int, part.split(","))] for part in found.groups())
    shape, counted, order, listed = numbers
    ids = listed or numpy.arange(numpy.prod(counted)).reshape(counted).transpose(order)
    tiles = numpy.reshape(ids, shape)
    if "last_tile_dim_replicate" not in spec:
        return _XLAC.OpSharding(tiles.tolist(), [], [], _TILED)
    replicas = tiles.reshape(-1, shape[-1])
    groups = numpy.arange(len(replicas)).reshape(shape[:-1])
    return _XLAC.OpSharding(tiles.tolist(), groups.tolist(), replicas.tolist(), _PARTIAL)
