"""`xla_magics.shard`: a model's weights, and then each batch, split over the cores."""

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
    """In the place of a `ShardingSpec`, which takes tensors of only one number of dimensions."""

    minibatch = is_on = False

    def xla_spec(self, tensor: torch.Tensor) -> Any:
        import torch_xla.distributed.spmd as xs

        if not tensor.dim():
            return None
        mesh = xs.Mesh(range(cores := xr.global_runtime_device_count()), (cores,))
        return xs.ShardingSpec(mesh, (0, *[None] * (tensor.dim() - 1))).xla_spec(tensor)


_batches = _ByRows()
_WITH_BATCHES = " and the batches"


def mark_placement(placement: str) -> str:
    """So that the batches are still split wherever this weight is put back."""
    return placement + _WITH_BATCHES if _batches.is_on and sharding.splits(placement) else placement


def follow_placement(placement: str) -> None:
    _batches.is_on |= placement.endswith(_WITH_BATCHES)


def install() -> None:
    @wrap(ParallelLoader, "send_cpu_data_to_device")
    def send(original: Any, loader: Any, batches: Any, device: Any) -> Any:
        if _batches.is_on and loader._input_sharding is None:
            return xm.send_cpu_data_to_device(batches, device, _batches)
        return original(loader, batches, device)

    @wrap(xm, "send_cpu_data_to_device")
    def send_unless_state(original: Any, datas: Any, *args: Any, **kwargs: Any) -> Any:
        """Trainers send an optimizer's saved state whole to each core. Loading it splits it."""
        is_state = isinstance(datas, dict) and "param_groups" in datas
        return datas if is_state and xr.is_spmd() else original(datas, *args, **kwargs)


def shard(model: torch.nn.Module) -> str:
    """Returns what to tell the user."""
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
    spec = sharding.along(axis, tensor.dim(), xr.global_runtime_device_count())
    _XLAC._xla_mark_sharding(tensor, sharding.parse(spec))


def _best_axis(sizes: torch.Size, cores: int) -> int:
    """The longest that needs no padding, if there is one."""
    return max(range(len(sizes)), key=lambda axis: (sizes[axis] % cores == 0, sizes[axis]))
