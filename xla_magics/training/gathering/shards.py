"""Works out which samples each core's predictions are of, and refuses where that is not certain."""

import copy
import math
from collections.abc import Sequence, Sized
from typing import Any

from xla_magics.errors import XlaMagicsError
from xla_magics.training.gathering.sampler_pass import SamplerPass

_LATEST = "If they are from the last pass, add latest=True."


def find_shards(
    source: Any, passes: Sequence[Sequence[SamplerPass]], latest: bool
) -> tuple[int, list[list[int]]]:
    """Return the data set's length, and each rank's indices.

    `source` is a sampler, a data set or a length, and `passes` has each rank's recorded ones.
    """
    ranks = len(passes)
    recorded = [[_in_common_rows(each, passes) for each in own] for own in passes]
    # A loader that gives a core all its samples does not say which part of the whole they are.
    passes = [
        [each for each in own if ranks == 1 or len(each.indices) < max(each.length, 2)]
        for own in recorded
    ]
    asked_for = [[each for each in own if each.is_asked_for] for own in passes]
    if all(asked_for) and len({own[0].length for own in asked_for}) == 1:
        return asked_for[0][0].length, [_indices_meant(own, latest) for own in asked_for]
    length, shards = _as_dealt_now(source, ranks)
    for rank, own in enumerate(passes):
        candidates = [each for each in own if each.length == length]
        alike = [each for each in candidates if list(each.indices) == shards[rank]]
        if hasattr(source, "num_replicas") and not latest:  # a copy of the sampler that was used
            candidates = alike or candidates
        if not (alike or latest) and any(each.has_trained for each in candidates):
            raise XlaMagicsError(
                f"A sampler shuffled these {length} samples for training, and gather cannot tell "
                f"whether the predictions follow it. Give it the loader that made them. {_LATEST}"
            )
        if candidates:
            shards[rank] = _indices_meant(candidates, latest)
        elif ranks > 1 and not hasattr(source, "num_replicas"):
            _refuse_to_assume(rank, len(shards[rank]), length, recorded[rank])
    return length, shards


def _in_common_rows(own: SamplerPass, passes: Sequence[Sequence[SamplerPass]]) -> SamplerPass:
    """Return a pass by the row numbers of a data set that all cores have, not of a core's part."""
    while whole := own.in_whole:
        is_common = all(any(_has_rows(each, own.rows) for each in other) for other in passes)
        is_reordered_source = whole.is_of_the_source and whole.length == own.length
        if is_common and not is_reordered_source:
            break
        own = whole
    return own


def _has_rows(level: SamplerPass | None, rows: bytes) -> bool:
    """Whether a pass's data set, or a larger one that it was cut from, is the subset `rows`."""
    return level is not None and (level.rows == rows or _has_rows(level.in_whole, rows))


def _refuse_to_assume(rank: int, share: int, length: int, recorded: Sequence[SamplerPass]) -> None:
    """Refuse where a loader may have made the predictions, from rows that are not known."""
    if any(len(each.indices) == share and each.length != length for each in recorded):
        raise XlaMagicsError(
            f"A loader gave rank {rank} {share} samples of another data set, so gather cannot tell "
            f"which of these {length} they are. Load the whole data set with a DistributedSampler, "
            "or each core's rows as Subset(data, rows), and give gather that loader."
        )


def _indices_meant(candidates: Sequence[SamplerPass], latest: bool) -> list[int]:
    """Return the last pass's indices. Unless `latest`, refuse if another order could be meant."""
    last = candidates[-1]
    if not latest and any(each.indices != last.indices for each in candidates):
        raise XlaMagicsError(
            f"The cores went over {last.length} samples in several orders, and gather cannot tell "
            f"which the predictions follow. Give it the loader that made them. {_LATEST}"
        )
    if not latest and any(each.has_rivals for each in candidates):
        raise XlaMagicsError(
            f"The sampler gave its {last.length} samples in several orders, and gather cannot tell "
            f"which the predictions follow. Call it straight after their pass. {_LATEST}"
        )
    return list(last.indices)


def _as_dealt_now(source: Any, ranks: int) -> tuple[int, list[list[int]]]:
    """Return the length, and each rank's indices as this sampler would deal them now.

    Without a sampler, they are those of a DistributedSampler that does not shuffle.
    """
    if hasattr(source, "num_replicas"):
        if source.num_replicas != ranks:
            raise XlaMagicsError(f"The sampler is for {source.num_replicas} cores, not {ranks}.")
        samplers = [copy.copy(source) for _ in range(ranks)]
        for rank, sampler in enumerate(samplers):
            sampler.rank = rank
        return len(source.dataset), [list(sampler) for sampler in samplers]
    kind = type(source).__name__
    is_sampler = "Sampler" in kind or hasattr(source, "batch_sampler")
    is_in_order = ranks == 1 and kind == "SequentialSampler"
    is_data_or_length = not is_sampler and isinstance(source, int | Sized)
    if not (is_in_order or is_data_or_length):
        raise XlaMagicsError(
            "gather needs the loader, its DistributedSampler, the data set or its length, to know "
            f"which core saw which sample; it got a {kind}."
        )
    length = source if isinstance(source, int) else len(source)
    padded = [index % length for index in range(math.ceil(length / ranks) * ranks)]
    return length, [padded[rank::ranks] for rank in range(ranks)]
