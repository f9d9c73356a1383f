"""Count, from shapes, what a core would hold at a step boundary."""

import os
import weakref
from collections.abc import Iterable

import torch
import torch_xla.runtime as xr
from torch_xla import _XLAC

from xla_magics.base.environment import BFLOAT16_SWITCHES
from xla_magics.base.figures import MIB
from xla_magics.fit.trace.loaders import Loaders
from xla_magics.fit.trace.modules import Modules
from xla_magics.fit.trace_records import AUTOCAST, BFLOAT16, FLOAT32
from xla_magics.training.events import Shapes
from xla_magics.xla.boundary import Boundary, instances_of, tensor_ids, total_bytes
from xla_magics.xla.graph_records import Holdings
from xla_magics.xla.memory import gradients_of
from xla_magics.xla.sharding import shard_count, splits
from xla_magics.xla.weight_history import optimizer_state

_LARGE_BYTES = 4 * MIB  # from this size, a tensor that is not sharded is worth a caveat
_MOST_INPUT_SHAPES = 4


class HoldingsCounter:
    """Sorts the device's tensors into weights, optimizer state and inputs, and adds each up.

    Under SPMD it also notes the large weights and inputs that are whole on every core.
    """

    def __init__(self, modules: Modules, loaders: Loaders) -> None:
        self._modules = modules
        self._loaders = loaders
        # The optimizers that have made an update.
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self.weight_ids: set[int] | None = (
            None  # a cache, which the recorder drops at each boundary
        )
        # The rest is only for SPMD.
        self._models: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._uploaded: set[object] = set()  # the buffers of the models' own tensors
        self.unsharded_weights: dict[str, int] = {}  # their sizes, by name
        self.unsharded_inputs: dict[tuple[int, ...], None] = {}  # their shapes, in order
        self.batch_shards = 1  # the most parts that an input's first dimension was split into

    def count(self, boundary: Boundary) -> tuple[Holdings, Shapes, bool]:
        """Return the holdings, the largest inputs' shapes, and whether the graph reads any data."""
        weights = self._weights()
        prefetched = self._loaders.prefetched_bytes
        gradients = gradients_of(weights)
        state = [
            tensor
            for optimizer in self.optimizers
            for tensor in optimizer_state(optimizer)
            if tensor.is_xla
        ]
        model_ids = _ids_of([*weights, *gradients, *state])
        data = [
            tensor
            for number, tensor in zip(boundary.argument_ids, boundary.arguments, strict=True)
            if number not in model_ids
            and tensor.dim() > 0
            and _buffer_key(tensor) not in self._uploaded
        ]
        # A placeholder is the result of an earlier step, and so is no input.
        inputs = [tensor for tensor in data if not _XLAC._is_placecholder(tensor)]
        holdings = Holdings(
            weights=total_bytes(weights),
            optimizer=total_bytes(state),
            trainable=total_bytes(weight for weight in weights if weight.requires_grad),
            inputs=total_bytes(inputs) + prefetched,
            prefetched=prefetched,
            prefetched_batches=self._loaders.prefetched_batches,
            untouched=boundary.untouched_bytes + prefetched,
        )
        if xr.is_spmd() and (data or self._modules.roots or self.optimizers):
            self._note_unsharded(weights, inputs)
        largest = sorted(inputs, key=torch.numel, reverse=True)[:_MOST_INPUT_SHAPES]
        return holdings, tuple(tuple(tensor.shape) for tensor in largest), bool(data)

    def note_model(self, model: torch.nn.Module) -> None:
        """Remember the buffers of a model's tensors, so that they are not taken for inputs.

        Under SPMD a tensor is uploaded when it is first used, and its buffer then has no id.
        """
        if xr.is_spmd() and model not in self._models:
            self._models.add(model)
            tensors = [each for each in (*model.parameters(), *model.buffers()) if each.is_xla]
            _, uploaded = _XLAC._get_tensors_xla_device_data_node(tensors)
            self._uploaded.update(map(_buffer_key, uploaded))

    def is_weight(self, tensor_id: int) -> bool:
        if self.weight_ids is None or not self._modules.roots:
            self.weight_ids = _ids_of(self._weights())
        return tensor_id in self.weight_ids

    def precision(self) -> str:
        """Return the cell's precision. It is bfloat16 if most of the weights' bytes are."""
        is_switched_to_bfloat16 = any(os.environ.get(name) == "1" for name in BFLOAT16_SWITCHES)
        weights = self._weights()
        in_bfloat16 = total_bytes(each for each in weights if each.dtype == torch.bfloat16)
        if is_switched_to_bfloat16 or 2 * in_bfloat16 > total_bytes(weights):
            return BFLOAT16
        return AUTOCAST if self._modules.saw_autocast else FLOAT32

    def _note_unsharded(self, weights: list[torch.Tensor], inputs: list[torch.Tensor]) -> None:
        roots = self._modules.roots
        names = {id(weight): name for root in roots for name, weight in root.named_parameters()}
        self.unsharded_weights |= {
            names.get(id(weight)) or f"Tensor{list(weight.shape)}": weight.nbytes
            for weight in weights
            if weight.nbytes >= _LARGE_BYTES and shard_count(weight) == 1
        }
        input_splits = [splits(_XLAC._get_xla_sharding_spec(tensor)) for tensor in inputs]
        self.batch_shards = max([self.batch_shards, *(each[0] for each in input_splits if each)])
        for tensor in inputs:
            # Token ids are small, yet what is computed from them is not. So where no input is
            # sharded, any with two dimensions counts as large.
            is_large = tensor.nbytes >= _LARGE_BYTES or (tensor.dim() > 1 and not any(input_splits))
            if is_large and len(tensor) > 1 and shard_count(tensor) == 1:
                self.unsharded_inputs[tuple(tensor.shape)] = None

    def _weights(self) -> list[torch.Tensor]:
        """Return every parameter on the device, and the buffers of the modules that were called."""
        found = instances_of(torch.nn.Parameter)
        found += [buffer for module in self._modules.roots for buffer in module.buffers()]
        return list({id(each): each for each in found if each.is_xla}.values())


def _ids_of(tensors: Iterable[torch.Tensor]) -> set[int]:
    return {number for tensor in tensors for number in tensor_ids(tensor)}


def _buffer_key(tensor: torch.Tensor) -> object:
    """Identify a tensor's buffer: by its address and its shape, since an address is used again."""
    return _XLAC._get_tensors_handle([tensor])[0], tensor.shape
