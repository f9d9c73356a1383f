"""The cores' predictions, put back in the data set's order."""

import copy
import math
import sys
from collections.abc import Collection, Mapping, Sequence, Set, Sized
from typing import Any

from xla_magics.errors import XlaMagicsError

_NOT_BY_SAMPLE = (str, bytes, Set, Mapping)


def gather(predictions: Any, source: Any) -> Any:
    """One prediction for each sample, in the data set's order, without the sampler's padding.

    Inside `%%tpu_step`, call it on every core with that core's predictions: a tensor, an array, a
    DataFrame, a list of batches, a list of items, or a dict of any of these. In the notebook, give
    it the list that `--out` made. `source` is the loader or its DistributedSampler; if that does
    not shuffle, the data set or its length will do.
    """
    from xla_magics.runtime import current_core  # late, so that `explain` needs no cloudpickle

    core = current_core()
    if core is None:
        by_rank = predictions
        if not isinstance(by_rank, list | tuple) or not by_rank:
            raise XlaMagicsError("In the notebook, gather takes the list by rank that --out makes.")
    else:
        by_rank = core.exchange(predictions) if core.layout.ranks > 1 else [predictions]
    shuffled = core.shuffled if core else _shuffled_before(by_rank)
    length, shards = _shards(source, len(by_rank), shuffled)
    # Padding comes last in the order that the cores take turns in, so the first copy wins.
    places: dict[int, int] = {}
    for position in range(len(shards[0])):
        for rank, shard in enumerate(shards):
            places.setdefault(shard[position], rank * len(shard) + position)
    if len(places) < length:
        raise XlaMagicsError(
            f"The sampler left out {length - len(places)} of {length} samples: use drop_last=False."
        )
    return _in_order(by_rank, len(shards[0]), [places[index] for index in range(length)])


def _shuffled_before(by_rank: Any) -> Collection[int]:
    """The lengths of the data sets that the cores had shuffled when `--out` made this list."""
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    if not (shell and "xla_magics" in shell.meta):
        return ()
    by_name = shell.meta["xla_magics"].session.shuffled
    return next((by_name[name] for name in by_name if shell.user_ns.get(name) is by_rank), ())


def _shards(source: Any, world_size: int, shuffled: Collection[int]) -> tuple[int, list[list[int]]]:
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
    if length in shuffled:
        raise XlaMagicsError(
            f"A DistributedSampler shuffled these {length} samples, as it does by default. Give "
            "gather the loader or its sampler, or make the sampler with shuffle=False."
        )
    padded = [index % length for index in range(math.ceil(length / world_size) * world_size)]
    return length, [padded[rank::world_size] for rank in range(world_size)]


def _in_order(by_rank: Sequence[Any], expected: int, order: list[int], under: str = "") -> Any:
    """`order` indexes the ranks' predictions, laid end to end."""
    if any(len(own) != expected for own in by_rank if isinstance(own, list | tuple)):
        by_rank = [*map(_as_columns, by_rank)]
    if all(isinstance(own, Mapping) for own in by_rank):
        return {
            key: _in_order([own[key] for own in by_rank], expected, order, f" under {key!r}")
            for key in _same_keys(by_rank)
        }
    for rank, own in enumerate(by_rank):
        is_sequence = isinstance(own, Sized) and not isinstance(own, _NOT_BY_SAMPLE)
        if not is_sequence or getattr(own, "shape", None) == ():
            raise XlaMagicsError(
                f"gather takes a prediction for each sample, and rank {rank} gave a "
                f"{type(own).__name__}{under}. Use a tensor, an array, a DataFrame or a list."
            )
    if all(isinstance(own, list | tuple) and own for own in by_rank):
        by_rank = _as_rows(by_rank, expected)
    for rank, own in enumerate(by_rank):
        if len(own) != expected:
            raise XlaMagicsError(
                f"Rank {rank} has {len(own)} predictions{under}, and its sampler gave it "
                f"{expected} samples. Predict each sample once, with drop_last=False."
            )
    joined = _join(by_rank)
    if not hasattr(joined, "iloc"):
        return [joined[place] for place in order] if isinstance(joined, list) else joined[order]
    return (
        joined.iloc[order].reset_index(drop=True) if _is_numbered(by_rank) else joined.iloc[order]
    )


def _as_columns(own: Any) -> Any:
    """A list of batches that are dicts, as a dict of lists. Anything else stays as it is."""
    if not (isinstance(own, list | tuple) and own and all(isinstance(b, Mapping) for b in own)):
        return own
    columns = {key: [batch[key] for batch in own] for key in _same_keys(own)}
    return {
        key: _join(parts) if all(isinstance(part, list) for part in parts) else parts
        for key, parts in columns.items()
    }


def _as_rows(by_rank: Sequence[Any], expected: int) -> Sequence[Any]:
    """Lists of batches or of items: all ranks' are read the same way."""
    parts = [part for own in by_rank for part in own]
    sizes = {tuple(getattr(part, "shape", ()))[:1] for part in parts}
    is_one_each = all(len(own) == expected for own in by_rank)
    if () not in sizes and (sizes == {(1,)} or not is_one_each):
        return [_join(own) for own in by_rank]
    if all(hasattr(part, "shape") and not hasattr(part, "iloc") for part in parts):
        return [_join([_as_batch(part) for part in own]) for own in by_rank]
    return by_rank


def _same_keys(mappings: Sequence[Mapping[Any, Any]]) -> list[Any]:
    if any(mapping.keys() != mappings[0].keys() for mapping in mappings):
        raise XlaMagicsError(
            "gather takes dicts with the same keys, and a column of predictions under each. For a "
            "dict with a key for each sample, give it a list of (key, prediction) pairs."
        )
    return list(mappings[0])


def _is_numbered(frames: Sequence[Any]) -> bool:
    """Indexed by row numbers, which are the same on every core, and not by ids."""
    return all(list(frame.index) == list(range(len(frame))) for frame in frames)


def _as_batch(item: Any) -> Any:
    return item[None] if item.shape or hasattr(item, "detach") else item.__array__()[None]


def _join(parts: Sequence[Any]) -> Any:
    """End to end: as a list of rows, where they differ in kind or in shape."""
    parts = [part.detach().cpu() if hasattr(part, "detach") else part for part in parts]
    torch, numpy, pandas = map(sys.modules.get, ("torch", "numpy", "pandas"))
    if pandas and all(hasattr(part, "iloc") for part in parts):
        return pandas.concat(parts, ignore_index=_is_numbered(parts))
    if len({getattr(part, "shape", ())[1:] for part in parts}) == 1:
        if torch and all(map(torch.is_tensor, parts)):
            return torch.cat(parts)
        if numpy and all(isinstance(part, numpy.ndarray) for part in parts):
            return numpy.concatenate(parts)
    if any(hasattr(part, "iloc") for part in parts):
        raise XlaMagicsError("gather cannot join a DataFrame or a Series with other values.")
    return [row for part in parts for row in part]
