"""Finds the tensors in a batch, whatever containers hold them."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves


def tensors_in(batch: Any) -> list[torch.Tensor]:
    """Return a batch's tensors. Anything with `keys` is read as a dict, as a tokenizer's is."""
    tree = dict(batch) if hasattr(batch, "keys") else batch
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]
