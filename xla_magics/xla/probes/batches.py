"""Hashes of the first batches, which show whether the cores train on the same data."""

import re
from typing import Any

import torch
import xxhash
from torch.utils._pytree import tree_leaves
from torch_xla import _XLAC

from xla_magics.xla import current_core

HASHED_BATCHES = 4
_SLICING = re.compile(r"::(select|generic_slice|index|split)")
_MOST_OPERATIONS = 30


def tensors_in(batch: Any) -> list[Any]:
    return [*filter(torch.is_tensor, tree_leaves(dict(batch) if hasattr(batch, "keys") else batch))]


def hash_tensors(batch: Any) -> tuple[int, ...]:
    tensors = [t for t in tensors_in(batch) if t.is_cpu and t.layout == torch.strided]
    flat = (tensor.detach().flatten() for tensor in tensors)
    samples = (values[:: 1 + len(values) // 1024].tolist() for values in flat)
    return tuple(xxhash.xxh3_64_intdigest(repr(sample).encode()) for sample in samples)


def is_plain_slice(batch: Any) -> bool:
    """Of a tensor on the device: it is quick to compute alone, and waits for no other core."""
    if (core := current_core()) is None or core.launches.are_pending:
        return False
    graph = _XLAC._get_xla_tensors_text([batch])
    return graph.count("\n") <= _MOST_OPERATIONS and bool(_SLICING.search(graph))
