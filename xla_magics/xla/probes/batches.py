"""Hashes of the first batches, which show whether the cores train on the same data."""

import re

import torch
import xxhash
from torch_xla import _XLAC

from xla_magics.training.batches import tensors_in

HASHED_BATCHES = 4
_SLICING = re.compile(r"::(select|generic_slice|index|split)")
_MOST_OPERATIONS = 30
_HASHED_VALUES = 1024  # of each tensor, at most


def hash_tensors(batch: object) -> tuple[int, ...]:
    """Return a hash for each of a batch's dense tensors on the host, from evenly spaced values."""
    hashes = []
    for tensor in tensors_in(batch):
        if tensor.is_cpu and tensor.layout == torch.strided:
            values = tensor.detach().flatten()
            sample = values[:: 1 + len(values) // _HASHED_VALUES].tolist()
            hashes.append(xxhash.xxh3_64_intdigest(repr(sample).encode()))
    return tuple(hashes)


def is_plain_slice(batch: torch.Tensor) -> bool:
    """Whether a pending batch is only cut from a tensor on the device, and so quick to compute."""
    graph = _XLAC._get_xla_tensors_text([batch])
    return graph.count("\n") <= _MOST_OPERATIONS and bool(_SLICING.search(graph))
