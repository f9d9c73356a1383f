"""`xla_magics.shard`: a model's weights, and then each batch, split over the cores."""

from collections.abc import Callable
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_xla import _XLAC
from torch_xla.distributed.parallel_loader import ParallelLoader

from xla_magics.base.figures import format_bytes
from xla_magics.base.patching import wrap
from xla_magics.xla import sharding
from xla_magics.xla.memory import bytes_per_core, tensor_bytes


class _ByRows:
    """Splits each tensor of a batch by rows, once `shard` has switched it on.

    It takes the place of a `ShardingSpec`, which takes tensors of only one number of dimensions.
    """

    minibatch = False  # torch_xla reads this of a `ShardingSpec`
    is_on = False

    def xla_spec(self, tensor: torch.Tensor) -> Any:
        import torch_xla.distributed.spmd as xs

        if not tensor.dim():
            return None
        cores = xr.global_runtime_device_count()
        mesh = xs.Mesh(range(cores), (cores,))
        return xs.ShardingSpec(mesh, (0, *[None] * (tensor.dim() - 1))).xla_spec(tensor)


_batches = _ByRows()
_WITH_BATCHES = " and the batches"


def mark_placement(placement: str) -> str:
    """Add to a weight's placement that the batches are split, for wherever it is put back."""
    return placement + _WITH_BATCHES if _batches.is_on and sharding.splits(placement) else placement


def follow_placement(placement: str) -> None:
    """Split the batches from here on, if `mark_placement` has marked this placement."""
    _batches.is_on |= placement.endswith(_WITH_BATCHES)


def install() -> None:
    @wrap(ParallelLoader, "send_cpu_data_to_device")
    def send(original: Callable[..., Any], loader: Any, batches: Any, device: torch.device) -> Any:
        """Split the batches. torch_xla 2.8 does so only with the loader's `input_sharding`."""
        if _batches.is_on and loader._input_sharding is None:
            return xm.send_cpu_data_to_device(batches, device, _batches)
        return original(loader, batches, device)

    @wrap(xm, "send_cpu_data_to_device")
    def send_unless_state(
        original: Callable[..., Any], datas: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Leave an optimizer's saved state on the host, so that loading it can split it.

        Trainers pass it to this function, which in torch_xla 2.8 puts it whole on each core.
        """
        is_state = isinstance(datas, dict) and "param_groups" in datas
        return datas if is_state and xr.is_spmd() else original(datas, *args, **kwargs)


def shard(model: torch.nn.Module) -> str:
    """Move a model to the cores with each matrix split, and return what to tell the user."""
    cores, device = xr.global_runtime_device_count(), torch_xla.device()
    for module in model.modules():
        # One at a time: a moved weight is a second copy on the host until it is split and sent.
        module._apply(lambda tensor: tensor.to(device), recurse=False)
        for weight in module.parameters(recurse=False):
            if (
                weight.dim() > 1
                and max(weight.shape) >= cores
                and sharding.shard_count(weight) == 1
            ):
                split(weight, _best_axis(weight.shape, cores))
    _batches.is_on = True
    tensors = [*model.parameters(), *model.buffers()]
    each, whole = sum(map(bytes_per_core, tensors)), tensor_bytes(tensors)
    return (
        f"Sharded over {cores} cores: each holds {format_bytes(each)} of the model's "
        f"{format_bytes(whole)} (from the shapes)."
    )


def split(tensor: torch.Tensor, axis: int) -> None:
    """Cut one axis of a tensor over all cores."""
    spec = sharding.along(axis, tensor.dim(), xr.global_runtime_device_count())
    _XLAC._xla_mark_sharding(tensor, sharding.parse(spec))


def _best_axis(sizes: torch.Size, cores: int) -> int:
    """Return the longest axis that needs no padding, or else the longest."""
    return max(range(len(sizes)), key=lambda axis: (sizes[axis] % cores == 0, sizes[axis]))
