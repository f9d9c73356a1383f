"""What a core would hold at a step boundary, counted from shapes."""

import os
import weakref

import torch
from torch_xla import _XLAC

from xla_magics.base.environment import BFLOAT16_SWITCHES
from xla_magics.protocol.events import Shapes
from xla_magics.protocol.graphs import AUTOCAST, BFLOAT16, FLOAT32, Holdings
from xla_magics.runtime.tracing.loaders import Loaders
from xla_magics.runtime.tracing.modules import Modules
from xla_magics.runtime.tracing.tensors import Boundary, instances_of, tensor_ids, total_bytes
from xla_magics.runtime.weights import optimizer_state


class Census:
    def __init__(self, modules: Modules, loaders: Loaders) -> None:
        self._modules, self._loaders = modules, loaders
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self.weight_ids: set[int] | None = None  # until the next boundary

    def count(self, boundary: Boundary) -> tuple[Holdings, Shapes, bool]:
        """Also the largest inputs' shapes, and whether the graph reads any data."""
        weights, prefetched = self._weights(), self._loaders.prefetched_bytes
        gradients = [each.grad for each in weights if each.is_leaf and each.grad is not None]
        state = [t for each in self.optimizers for t in optimizer_state(each) if t.is_xla]
        owned = set().union(*map(tensor_ids, [*weights, *gradients, *state]))
        data = [
            tensor
            for number, tensor in zip(boundary.argument_ids, boundary.arguments, strict=True)
            if number not in owned and tensor.dim() > 0
        ]
        # A placeholder is the result of an earlier step.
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
        largest = sorted(inputs, key=torch.numel, reverse=True)[:4]
        return holdings, tuple(tuple(tensor.shape) for tensor in largest), bool(data)

    def is_weight(self, tensor_id: int) -> bool:
        if self.weight_ids is None or not self._modules.roots:
            self.weight_ids = set().union(*map(tensor_ids, self._weights()))
        return tensor_id in self.weight_ids

    def precision(self) -> str:
        halved = any(os.environ.get(name) == "1" for name in BFLOAT16_SWITCHES)
        weights = self._weights()
        in_bfloat16 = total_bytes(each for each in weights if each.dtype == torch.bfloat16)
        if halved or 2 * in_bfloat16 > total_bytes(weights):
            return BFLOAT16
        return AUTOCAST if self._modules.saw_autocast else FLOAT32

    def _weights(self) -> list[torch.Tensor]:
        found = instances_of(torch.nn.Parameter)
        found += [buffer for module in self._modules.roots for buffer in module.buffers()]
        return list({id(each): each for each in found if each.is_xla}.values())
