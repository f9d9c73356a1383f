"""The cores' predictions, put back in the data set's order."""

import itertools
import sys
from collections.abc import Mapping, Sequence, Set, Sized
from typing import Any

from xla_magics.errors import XlaMagicsError
from xla_magics.integrations.interface import TableLibrary
from xla_magics.integrations.registry import is_table, library_of_table
from xla_magics.training.gathering.sampler_pass import SamplerPass, sampler_of
from xla_magics.training.gathering.shards import find_shards

_NOT_BY_SAMPLE = (str, bytes, Set, Mapping)


def gather(predictions: Any, source: Any, *, latest: bool = False) -> Any:
    """One prediction for each sample, in the data set's order, without the sampler's padding.

    Inside `%%tpu_step`, call it on every core with that core's predictions: a tensor, an array, a
    DataFrame, a list of batches, a list of items, or a dict of any of these. In the notebook, give
    it the list that `--out` made. `source` is the loader, its sampler, the data set or its length.
    Where the cores went over the data in several orders, `latest` says that the last one is meant.
    """
    from xla_magics.training.context import current  # late, so that `explain` stays quick to import

    sampler, context = sampler_of(source), current()
    if context is None or context.is_trace:
        by_rank = predictions
        if not isinstance(by_rank, list | tuple) or not by_rank:
            raise XlaMagicsError("In the notebook, gather takes the list by rank that --out makes.")
        passes = _passes_before(by_rank)
    else:
        everyone = context.exchange("gather", (predictions, context.passes(sampler)))
        by_rank, passes = zip(*everyone, strict=True)
    length, shards = find_shards(sampler, passes, latest)
    return _in_order(by_rank, [len(shard) for shard in shards], _places_of_samples(length, shards))


def _places_of_samples(length: int, shards: list[list[int]]) -> list[int]:
    """Return where each sample's prediction is, with the ranks' predictions laid end to end."""
    starts = [0, *itertools.accumulate(map(len, shards))]
    # Padding comes last in the order that the cores take turns in, so the first copy wins.
    places: dict[int, int] = {}
    for position, indices in enumerate(itertools.zip_longest(*shards)):
        for start, index in zip(starts, indices, strict=False):
            if index is not None:
                places.setdefault(index, start + position)
    if missing := sum(index not in places for index in range(length)):
        raise XlaMagicsError(
            f"The cores were not given {missing} of the {length} samples. Use drop_last=False; "
            "to predict for a part of the data, give every core the same Subset with a "
            "DistributedSampler."
        )
    return [places[index] for index in range(length)]


def _passes_before(by_rank: Any) -> Sequence[Sequence[SamplerPass]]:
    """Return each core's passes from the run whose `--out` made this list.

    If the user has rebuilt the list, they are those behind every `--out` list of its length.
    """
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    if not (shell and "xla_magics" in shell.meta):
        return [()] * len(by_rank)
    by_name = shell.meta["xla_magics"].session.passes
    names = [name for name in by_name if len(by_name[name]) == len(by_rank)]
    names = [name for name in names if name in shell.user_ns or name == names[-1]]
    names = [name for name in names if shell.user_ns.get(name) is by_rank] or names
    return [
        [each for name in names for each in by_name[name][rank]] for rank in range(len(by_rank))
    ]


def _in_order(by_rank: Sequence[Any], counts: list[int], order: list[int], under: str = "") -> Any:
    """Return the ranks' predictions, joined and put in the data set's order.

    `order` indexes the predictions laid end to end, and each rank has `counts` of them. `under`
    names a dict's key, for messages.
    """
    is_one_each = all(
        isinstance(own, list | tuple) and len(own) == count
        for own, count in zip(by_rank, counts, strict=True)
    )
    parts = [part for own in by_rank if isinstance(own, list | tuple) for part in own]
    are_batches = bool(parts) and (not is_one_each or all(map(_is_batch_of_one, parts)))
    if are_batches and all(isinstance(part, tuple) for part in parts):
        by_place = [[dict(enumerate(batch)) for batch in own] for own in by_rank]
        return tuple(_in_order(by_place, counts, order, under).values())
    if are_batches:
        by_rank = [*map(_as_columns, by_rank)]
    if all(isinstance(own, Mapping) for own in by_rank):
        return {
            key: _in_order([own[key] for own in by_rank], counts, order, f" under {key!r}")
            for key in _same_keys(by_rank)
        }
    _check_are_sequences(by_rank, under)
    if all(isinstance(own, list | tuple) and own for own in by_rank):
        by_rank = _as_rows(by_rank, is_one_each)
    _check_counts(by_rank, counts, under)
    if library := _library_of_tables(by_rank):
        return library.join_in_order(by_rank, order)
    joined = _join(by_rank)
    return [joined[place] for place in order] if isinstance(joined, list) else joined[order]


def _check_are_sequences(by_rank: Sequence[object], under: str) -> None:
    for rank, own in enumerate(by_rank):
        is_sequence = isinstance(own, Sized) and not isinstance(own, _NOT_BY_SAMPLE)
        if not is_sequence or getattr(own, "shape", None) == ():
            raise XlaMagicsError(
                f"gather takes a prediction for each sample, and rank {rank} gave a "
                f"{type(own).__name__}{under}. Use a tensor, an array, a DataFrame or a list."
            )


def _check_counts(by_rank: Sequence[Sized], counts: list[int], under: str) -> None:
    for rank, (own, count) in enumerate(zip(by_rank, counts, strict=True)):
        if len(own) != count:
            raise XlaMagicsError(
                f"Rank {rank} has {len(own)} predictions{under}, and its sampler gave it "
                f"{count} samples. Give gather one for each sample, from one whole pass."
            )


def _library_of_tables(parts: Sequence[Any]) -> TableLibrary | None:
    """Return the library of these tables, or None unless every part is one."""
    return library_of_table(parts[0]) if parts and all(map(is_table, parts)) else None


def _is_batch_of_one(part: Any) -> bool:
    """Whether this is a dict or a tuple of columns with one row each, not a sample's record."""
    if not isinstance(part, Mapping | tuple):
        return False
    columns = part.values() if isinstance(part, Mapping) else part
    sizes = {
        (len(column),) if isinstance(column, list | tuple) else _first_size(column)
        for column in columns
    }
    return sizes == {(1,)}


def _first_size(part: Any) -> tuple[int, ...]:
    """Return the first size of an array as a tuple, which is empty for anything else."""
    return tuple(getattr(part, "shape", ()))[:1]


def _as_columns(own: Any) -> Any:
    """Return a list of batches that are dicts as a dict of lists, and anything else as it is."""
    if not (isinstance(own, list | tuple) and own and all(isinstance(b, Mapping) for b in own)):
        return own
    columns = {key: [batch[key] for batch in own] for key in _same_keys(own)}
    return {
        key: _join(parts) if all(isinstance(part, list | tuple) for part in parts) else parts
        for key, parts in columns.items()
    }


def _as_rows(by_rank: Sequence[Any], is_one_each: bool) -> Sequence[Any]:
    """Return each rank's list of batches or of items with a row for each sample.

    All ranks' lists are read the same way.
    """
    parts = [part for own in by_rank for part in own]
    sizes = set(map(_first_size, parts))
    if () not in sizes and (sizes == {(1,)} or not is_one_each):
        return [_join(own) for own in by_rank]
    if all(hasattr(part, "shape") and not is_table(part) for part in parts):
        return [_join([_as_batch(part) for part in own]) for own in by_rank]
    return by_rank


def _same_keys(mappings: Sequence[Mapping[Any, Any]]) -> list[Any]:
    """Return the keys of these dicts, which must all have the same."""
    if any(mapping.keys() != mappings[0].keys() for mapping in mappings):
        raise XlaMagicsError(
            "gather takes dicts with the same keys, and a column of predictions under each. For a "
            "dict with a key for each sample, give it a list of (key, prediction) pairs."
        )
    return list(mappings[0])


def _as_batch(item: Any) -> Any:
    """Return one sample's tensor, array or NumPy scalar as a batch of one."""
    return item[None] if item.shape or hasattr(item, "detach") else item.__array__()[None]


def _join(parts: Sequence[Any]) -> Any:
    """Return the parts end to end: as a list of rows, where they differ in kind or in shape."""
    parts = [part.detach().cpu() if hasattr(part, "detach") else part for part in parts]
    if library := _library_of_tables(parts):
        return library.join(parts)
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if len({getattr(part, "shape", ())[1:] for part in parts}) == 1:
        if torch and all(map(torch.is_tensor, parts)):
            return torch.cat(parts)
        if numpy and all(isinstance(part, numpy.ndarray) for part in parts):
            return numpy.concatenate(parts)
    if any(map(is_table, parts)):
        raise XlaMagicsError("gather cannot join a DataFrame or a Series with other values.")
    return [row for part in parts for row in part]
