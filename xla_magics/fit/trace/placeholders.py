"""Device tensors with no data, and their shardings, which torch_xla keeps only with data."""

import math
from collections.abc import Iterable, Sequence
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
    stored = xb.tensor_shape(torch.empty(shape, dtype=dtype, device="xla"))  # see XLA_USE_BF16
    return _XLAC._xla_create_placeholder_tensor(stored.shape).to(dtype)


def install() -> None:
    @wrap(_XLAC, "_xla_mark_sharding")
    def mark(original: Any, tensor: torch.Tensor, how: Any) -> None:
        (shard if _has_no_data(tensor) else original)(tensor, how)


def shard(tensor: torch.Tensor, how: Any) -> None:
    """A tensor hands its sharding to its node, so a second one on the same node can bring it."""
    if torch._is_functional_tensor(tensor):
        torch._functionalize_sync(tensor)
    inner, transport = map(unwrap, (tensor, torch.empty_like(tensor)))
    _XLAC._xla_clear_sharding(inner)
    _XLAC._xla_annotate_custom_sharding(transport, how)
    _XLAC._get_xla_sharding_spec(transport)
    with torch.no_grad():
        torch.ops.aten._copy_from(inner, transport)
    _XLAC._get_xla_sharding_specs([transport, inner])


def replicate(tensors: Iterable[torch.Tensor]) -> None:
    """As an upload would have, so that the compiler is not free to shard their updates."""
    for tensor in tensors:
        if tensor.is_xla and not _XLAC._get_xla_sharding_spec(tensor) and _has_no_data(tensor):
            shard(tensor, sharding.parse("{replicated}"))


def keep_shardings(tensors: Sequence[torch.Tensor], specs: Sequence[str]) -> None:
    """For the results of a step that was not run."""
    for tensor, spec in zip(tensors, specs, strict=True):
        if sharding.splits(spec) or (spec and tensor.dim()):
            shard(tensor, sharding.parse(spec))


class TracedDevice(XlaDevice):
    def move(self, tensor: Any, spec: str | None = None) -> None:
        """The cores that held it may be fewer than the target's, as in a rehearsal."""
        moved, splits = tensor.detach().to(self.own), sharding.splits(spec or "")
        cores = xr.global_runtime_device_count()
        if splits and xr.is_spmd():
            spmd.follow_placement(spec or "")
            if not (spec or "").startswith(self._kind):
                spec = sharding.along(splits.index(max(splits)), len(splits), cores)
            if math.prod(splits) > 1:
                _XLAC._xla_mark_sharding(moved, sharding.parse(spec or ""))
        swap(tensor, moved)


def _has_no_data(tensor: torch.Tensor) -> bool:
    if _XLAC._is_placecholder(tensor):
        return True
    # A copy of a placeholder has only its node. Asking any other tensor would upload it.
    if "xla::device_data" not in _XLAC._get_xla_tensor_debug_info(tensor):
        return False
    return any(map(_XLAC._is_placecholder, _XLAC._get_tensors_xla_device_data_node([tensor])[1]))
