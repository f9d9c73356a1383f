"""Hashes of the first batches, which show whether the cores train on the same data."""

from typing import Any

import torch
import xxhash
from torch.utils._pytree import tree_leaves

HASHED_BATCHES = 4


def tensors_in(batch: Any) -> list[Any]:
    return [*filter(torch.is_tensor, tree_leaves(dict(batch) if hasattr(batch, "keys") else batch))]


def hash_tensors(batch: Any) -> tuple[int, ...]:
    tensors = [t for t in tensors_in(batch) if t.is_cpu and t.layout == torch.strided]
    flat = (tensor.detach().flatten() for tensor in tensors)
    samples = (values[:: 1 + len(values) // 1024].tolist() for values in flat)
    return tuple(xxhash.xxh3_64_intdigest(repr(sample).encode()) for sample in samples)
