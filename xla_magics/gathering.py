"""The cores' predictions, put back in the data set's order."""

import copy
import math
import sys
from collections.abc import Sized
from typing import Any

from xla_magics.errors import XlaMagicsError


def gather(predictions: Any, source: Any) -> Any:
    """One prediction for each sample, in the data set's order, without the sampler's padding.

    Inside `%%tpu_step`, call it on every core with that core's predictions: a tensor, an array, a
    list of batches or a list of items. In the notebook, give it the list that `--out` made.
    `source` is the loader or its DistributedSampler; if that does not shuffle, the data set or
    its length will do.
    """
    from xla_magics.runtime import current_core  # late, so that `explain` needs no cloudpickle

    core = current_core()
    if core is None:
        by_rank = predictions
        if not isinstance(by_rank, list | tuple) or not by_rank:
            raise XlaMagicsError("In the notebook, gather takes the list by rank that --out makes.")
    else:
        by_rank = core.exchange(predictions) if core.layout.ranks > 1 else [predictions]
    length, shards = _shards(source, len(by_rank))
    rows = [
        _rows(own, len(shard), rank)
        for rank, (own, shard) in enumerate(zip(by_rank, shards, strict=True))
    ]
    # Padding comes last in the order that the cores take turns in, so the first copy wins.
    places: dict[int, int] = {}
    for position in range(len(shards[0])):
        for rank, shard in enumerate(shards):
            places.setdefault(shard[position], rank * len(shard) + position)
    if len(places) < length:
        raise XlaMagicsError(
            f"The sampler left out {length - len(places)} of {length} samples: use drop_last=False."
        )
    order, joined = [places[index] for index in range(length)], _join(rows)
    return [joined[place] for place in order] if isinstance(joined, list) else joined[order]


def _shards(source: Any, world_size: int) -> tuple[int, list[list[int]]]:
    """The data set's length, and the indices that each rank was given."""
    source = getattr(source, "_loader", source)  # inside an MpDeviceLoader
    if hasattr(source, "batch_sampler"):
        source = getattr(source.batch_sampler, "sampler", source.sampler)
        if world_size == 1 and type(source).__name__ == "SequentialSampler":
            source = len(source)
    if hasattr(source, "num_replicas"):
        if source.num_replicas != world_size:
            raise XlaMagicsError(
                f"The sampler is for {source.num_replicas} cores, not {world_size}."
            )
        samplers = [copy.copy(source) for _ in range(world_size)]
        for rank, sampler in enumerate(samplers):
            sampler.rank = rank
        return len(source.dataset), [list(sampler) for sampler in samplers]
    if "Sampler" in type(source).__name__ or not isinstance(source, int | Sized):
        raise XlaMagicsError(
            "gather needs the loader, its DistributedSampler, the data set or its length, to know "
            f"which core saw which sample; it got a {type(source).__name__}."
        )
    length = source if isinstance(source, int) else len(source)
    padded = [index % length for index in range(math.ceil(length / world_size) * world_size)]
    return length, [padded[rank::world_size] for rank in range(world_size)]


def _rows(predictions: Any, expected: int, rank: int) -> Any:
    if isinstance(predictions, list | tuple) and predictions and hasattr(predictions[0], "shape"):
        are_batches = all(part.shape for part in predictions)
        if not (are_batches and sum(map(len, predictions)) == expected):
            predictions = (
                [part[None] for part in predictions]
                if len(predictions) == expected
                else predictions
            )
        if all(part.shape for part in predictions):
            predictions = _join(list(predictions))
    if len(predictions) != expected:
        raise XlaMagicsError(
            f"Rank {rank} has {len(predictions)} predictions, and its sampler gave it {expected} "
            "samples. Predict each sample once, with drop_last=False."
        )
    return predictions


def _join(parts: list[Any]) -> Any:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and torch.is_tensor(parts[0]):
        return torch.cat([part.detach().cpu() for part in parts])
    if numpy and isinstance(parts[0], numpy.ndarray):
        return numpy.concatenate(parts)
    return [item for part in parts for item in part]
