"""The order in which a core was given a data set's samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class SamplerPass:
    """The latest whole pass of one sampler."""

    length: int  # of the data set
    indices: Sequence[int]
    has_trained: bool
    has_rivals: bool  # it gave other orders before, which predictions may be from
    is_asked_for: bool = False  # by the loader or the sampler that `gather` was given
    # Where the data set is some rows of a larger one, as a `Subset` is:
    rows: bytes = b""  # a digest of which
    in_whole: "SamplerPass | None" = None  # the same pass, by the larger one's row numbers
    is_of_the_source: bool = False  # `gather` was given this very data set


def sampler_of(source: Any) -> Any:
    """Return what decides the order of a loader's samples.

    Anything but a loader is returned as is.
    """
    source = getattr(source, "_loader", source)  # inside an MpDeviceLoader
    if not hasattr(source, "batch_sampler"):
        return source
    batches = source.sampler if source.batch_sampler is None else source.batch_sampler
    sampler = getattr(batches, "sampler", batches)
    if hasattr(sampler, "__weakref__"):
        return sampler
    # A record holds its sampler weakly, so for a plain list of indices the loader stands in.
    return getattr(source, "base_dataloader", source)
