"""XLA's text for a sharding, such as `{devices=[2,4]<=[8]}`, and torch_xla's object for it."""

import math
import re
from typing import Any

import numpy
from torch_xla import _XLAC

_TILES = re.compile(r"devices=\[([\d,]+)\](?:<=\[([\d,]+)\](?:T\(([\d,]+)\))?|([\d,]+))")
_REPLICATED, _TILED, _PARTIAL = 0, 3, 5  # torch_xla's ShardingType


def splits(spec: str) -> list[int]:
    """Return into how many parts each dimension is cut.

    Empty for a tensor that is whole on each core.
    """
    found = _TILES.search(spec)
    counts = [*map(int, found[1].split(","))] if found else []
    return counts[:-1] if "last_tile_dim_replicate" in spec else counts


def shard_count(tensor: Any) -> int:
    """Return into how many different parts a tensor is cut."""
    return math.prod(splits(_XLAC._get_xla_sharding_spec(tensor)))


def along(axis: int, dimensions: int, cores: int) -> str:
    """Return the text of the sharding that cuts one axis over all cores."""
    counts = ",".join(str(cores if each == axis else 1) for each in range(dimensions))
    return f"devices=[{counts}]<=[{cores}]"


def parse(spec: str) -> Any:
    """Return torch_xla's `OpSharding` for a sharding's text."""
    found = _TILES.search(spec)
    if not found:
        return _XLAC.OpSharding([], [], [], _REPLICATED)
    shape, counted, order, listed = map(_numbers, found.groups())
    # The cores are either listed, or counted up in some shape, which may then be transposed.
    ids = listed or numpy.arange(math.prod(counted)).reshape(counted).transpose(order or None)
    tiles = numpy.reshape(ids, shape)
    if "last_tile_dim_replicate" not in spec:
        return _XLAC.OpSharding(tiles.tolist(), [], [], _TILED)
    replicas = tiles.reshape(-1, shape[-1])
    groups = numpy.arange(len(replicas)).reshape(shape[:-1])
    return _XLAC.OpSharding(tiles.tolist(), groups.tolist(), replicas.tolist(), _PARTIAL)


def _numbers(text: str | None) -> list[int]:
    return [int(number) for number in text.split(",")] if text else []
