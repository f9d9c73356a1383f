"""Placeholders, which are device tensors with no data, and their shardings.

In a trace, each weight and each result of a step is a placeholder. torch_xla 2.8 keeps a sharding
with a tensor's data, so a placeholder must be given its sharding in another way.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch_xla.core.xla_builder as xb
import torch_xla.runtime as xr
from torch_xla import _XLAC

from xla_magics.base.patching import wrap
from xla_magics.sharing.values.arrays import swap
from xla_magics.xla import sharding, spmd
from xla_magics.xla.boundary import unwrap
from xla_magics.xla.device import XlaDevice


def make(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Return a placeholder, which a graph takes as an argument."""
    # torch_xla is asked how it would store the type, since XLA_USE_BF16 changes that.
    stored = xb.tensor_shape(torch.empty(shape, dtype=dtype, device="xla"))
    return _XLAC._xla_create_placeholder_tensor(stored.shape).to(dtype)


def install() -> None:
    @wrap(_XLAC, "_xla_mark_sharding")
    def mark(original: Callable[..., None], tensor: torch.Tensor, op_sharding: object) -> None:
        """Shard a placeholder ourselves: torch_xla 2.8 would read its data, to split that."""
        if _has_no_data(tensor):
            shard(tensor, op_sharding)
        else:
            original(tensor, op_sharding)


def shard(tensor: torch.Tensor, op_sharding: object) -> None:
    """Give a sharding to a tensor that has no data.

    A tensor hands its sharding to its node in the graph. So a second tensor is given the sharding,
    and is then made to share the first one's node.
    """
    if torch._is_functional_tensor(tensor):
        torch._functionalize_sync(tensor)
    inner = unwrap(tensor)
    transport = unwrap(torch.empty_like(tensor))
    _XLAC._xla_clear_sharding(inner)
    _XLAC._xla_annotate_custom_sharding(transport, op_sharding)
    _XLAC._get_xla_sharding_spec(transport)
    with torch.no_grad():
        torch.ops.aten._copy_from(inner, transport)
    _XLAC._get_xla_sharding_specs([transport, inner])


def replicate(tensors: Iterable[torch.Tensor]) -> None:
    """Mark each placeholder that has no sharding as replicated, as an upload would have.

    Otherwise the compiler would be free to shard their updates.
    """
    for tensor in tensors:
        if tensor.is_xla and not _XLAC._get_xla_sharding_spec(tensor) and _has_no_data(tensor):
            shard(tensor, sharding.parse("{replicated}"))


def keep_shardings(tensors: Sequence[torch.Tensor], specs: Sequence[str]) -> None:
    """Give the results of a step that was not run the shardings that they would have had."""
    for tensor, spec in zip(tensors, specs, strict=True):
        if sharding.splits(spec) or (spec and tensor.dim()):
            shard(tensor, sharding.parse(spec))


class TracedDevice(XlaDevice):
    """The device to which a trace moves the notebook's tensors."""

    def move(self, tensor: Any, spec: str | None = None) -> None:
        """Move a tensor to the device in place, and shard it as `spec` says that it was.

        The cores that held it may be fewer than the target's, as in a rehearsal. Its most divided
        axis is then split over all of the target's.
        """
        spec = spec or ""
        moved = tensor.detach().to(self.own)
        splits = sharding.splits(spec)
        if splits and xr.is_spmd():
            spmd.follow_placement(spec)
            if not spec.startswith(self._kind):
                cores = xr.global_runtime_device_count()
                spec = sharding.along(splits.index(max(splits)), len(splits), cores)
            if math.prod(splits) > 1:
                _XLAC._xla_mark_sharding(moved, sharding.parse(spec))
        swap(tensor, moved)


def _has_no_data(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a placeholder, or a copy of one."""
    if _XLAC._is_placecholder(tensor):
        return True
    # A copy of a placeholder has only its node. Asking any other tensor would upload it.
    if "xla::device_data" not in _XLAC._get_xla_tensor_debug_info(tensor):
        return False
    _, inputs = _XLAC._get_tensors_xla_device_data_node([tensor])
    return any(map(_XLAC._is_placecholder, inputs))
