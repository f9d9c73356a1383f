"""One XLA device, as the shared objects and the loop's features see it."""

from collections.abc import Hashable

import torch
import torch_xla
import torch_xla.runtime as xr
from torch_xla import _XLAC
from torch_xla.experimental import is_eager_mode

from xla_magics.sharing.values.arrays import overwrite, swap, version
from xla_magics.xla.sharding import parse, splits
from xla_magics.xla.spmd import follow_placement, mark_placement


class XlaDevice:
    """The calling thread's device.

    It meets both `sharing`'s `Device` and `training`'s `LoopDevice`.
    """

    def __init__(self, spmd: bool) -> None:
        self.own = torch_xla.device()
        # Begins each sharding's text, since a sharding suits only the same arrangement of cores.
        self._kind = f"{xr.global_runtime_device_count()} in SPMD:" if spmd else "alone:"

    def mark(self, tensor: torch.Tensor) -> Hashable:
        """Return a value that differs after a write.

        A write gives a tensor a new id, also through `.data`. Its buffer's address would not do,
        since that is used again.
        """
        return _XLAC._xla_get_tensor_id(tensor), version(tensor)

    def is_readable(self, tensor: torch.Tensor) -> bool:
        return is_readable(tensor)

    def sharding(self, tensor: torch.Tensor) -> str:
        """Return how a tensor is split, and over which cores, as text that `move` takes."""
        return mark_placement(self._kind + str(_XLAC._get_xla_sharding_spec(tensor)))

    def move(self, tensor: torch.Tensor, sharding: str | None = None) -> None:
        """Move a tensor to the device in place.

        It stays on the host if it was split for other cores: whole, it might not fit.
        """
        if sharding is None or sharding.startswith(self._kind):
            swap(tensor, shard(tensor.detach().to(self.own), sharding or ""))

    def write(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        """Give a tensor on the device these values, which may have another shape or type."""
        if (tensor.dtype, tensor.shape) == (values.dtype, values.shape):
            tensor.detach().copy_(values)
        else:
            sharding = self.sharding(tensor) if tensor.shape == values.shape else ""
            overwrite(tensor, shard(values.to(self.own), sharding))

    def placement_of(self, tensor: torch.Tensor) -> str:
        """Return XLA's text for a tensor's sharding.

        A checkpoint keeps it, because the compiler shards an optimizer's state as it likes, and the
        order of a sum follows the shards.
        """
        return str(_XLAC._get_xla_sharding_spec(tensor))

    def place(self, tensor: torch.Tensor, placement: str) -> torch.Tensor:
        return shard(tensor.to(self.own), placement)

    def sync(self) -> None:
        torch_xla.sync()

    def seed(self, seed: int) -> None:
        torch_xla.manual_seed(seed, self.own)

    def is_eager(self) -> bool:
        """Whether torch_xla runs each operation at once, so that a loop needs no sync."""
        return bool(is_eager_mode())

    def drop_all_reduce_token(self) -> None:
        """Keep the next step's collectives from being chained to those of the last."""
        _XLAC._set_all_reduce_token(str(self.own), None)


def is_readable(tensor: torch.Tensor) -> bool:
    """Whether a tensor has its data: it is not destroyed, and waits for no graph.

    To read one that waits would launch its graph, which might wait for a collective.
    """
    try:
        is_pending = _XLAC._check_tensor_need_materialization([tensor])[0]
        return not (is_pending or _XLAC._is_placecholder(tensor))
    except RuntimeError:
        return False


def shard(tensor: torch.Tensor, spec: str) -> torch.Tensor:
    """Split a tensor on the device as `spec` says, and return it."""
    if splits(spec):
        follow_placement(spec)
        _XLAC._xla_mark_sharding(tensor, parse(spec))
    return tensor
