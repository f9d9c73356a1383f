"""Tensors on the device, as the shared objects' books need them."""

from collections.abc import Hashable
from typing import Any

import torch_xla
import torch_xla.runtime as xr
from torch_xla import _XLAC

from xla_magics.sharing.values.arrays import overwrite, swap, version
from xla_magics.xla.sharding import parse, splits
from xla_magics.xla.spmd import follow_placement, mark_placement


class XlaDevice:
    def __init__(self, spmd: bool) -> None:
        self.own = torch_xla.device()
        self._kind = f"{xr.global_runtime_device_count()} in SPMD:" if spmd else "alone:"

    def mark(self, tensor: Any) -> Hashable:
        """A write gives it a new id, also through `.data`. A buffer's address is used again."""
        return _XLAC._xla_get_tensor_id(tensor), version(tensor)

    def is_readable(self, tensor: Any) -> bool:
        return is_readable(tensor)

    def sharding(self, tensor: Any) -> str:
        return mark_placement(self._kind + str(_XLAC._get_xla_sharding_spec(tensor)))

    def move(self, tensor: Any, sharding: str | None = None) -> None:
        """It stays on the host if it was placed for other cores: whole, it might not fit."""
        if sharding is None or sharding.startswith(self._kind):
            swap(tensor, shard(tensor.detach().to(self.own), sharding or ""))

    def write(self, tensor: Any, values: Any) -> None:
        if (tensor.dtype, tensor.shape) == (values.dtype, values.shape):
            tensor.detach().copy_(values)
        else:
            sharding = self.sharding(tensor) if tensor.shape == values.shape else ""
            overwrite(tensor, shard(values.to(self.own), sharding))


def is_readable(tensor: Any) -> bool:
    """Not destroyed, and not waiting for a graph, which might wait for a collective."""
    try:
        is_pending = _XLAC._check_tensor_need_materialization([tensor])[0]
        return not (is_pending or _XLAC._is_placecholder(tensor))
    except RuntimeError:
        return False


def shard(tensor: Any, spec: str) -> Any:
    if splits(spec):
        follow_placement(spec)
        _XLAC._xla_mark_sharding(tensor, parse(spec))
    return tensor
