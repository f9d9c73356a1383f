"""XLA's autocast: a rule that it lacks, and `--bf16`, which puts each forward pass under it."""

import threading
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from xla_magics.base.operator_kernels import replace_kernels

# `outermost` is the model that is in its forward pass. It is held by id, since torch.compile fails
# on a second path to a model. `autocast` is the context that we entered for it, if we did.
_thread = threading.local()


def cover_attention() -> None:
    """Make autocast give attention's inputs one type, for which torch_xla 2.8 has no rule.

    Rotary embeddings leave the query and the key in float32, and attention takes only one dtype.
    """
    attention = torch.ops.aten.scaled_dot_product_attention.default

    def attend(
        query: torch.Tensor, key: torch.Tensor, value: Any, *args: Any, **kwargs: Any
    ) -> Any:
        dtype = torch.get_autocast_dtype("xla")
        return attention.decompose(query.to(dtype), key.to(dtype), value.to(dtype), *args, **kwargs)

    replace_kernels("AutocastXLA", scaled_dot_product_attention=attend)


class Autocast:
    """`--bf16`: puts each model's forward pass under autocast, from when it is made until `close`.

    The results are float32 again, as the loss and NumPy expect.
    """

    def __init__(self) -> None:
        self.was_used = False
        self._hooks = [
            nn.modules.module.register_module_forward_pre_hook(self._enter),
            nn.modules.module.register_module_forward_hook(_leave, always_call=True),
        ]

    def close(self) -> str | None:
        """Switch it off, and return what the user should know."""
        if getattr(_thread, "outermost", None) is not None:  # a stop skips torch's hooks
            _end_autocast()
        for hook in self._hooks:
            hook.remove()
        if self.was_used:
            return None
        return "`--bf16` did nothing: no model with float32 weights ran on `device`."

    def _enter(self, module: nn.Module, _: object) -> None:
        if getattr(_thread, "outermost", None) is not None:
            self.was_used = True  # on a v2 or v3, the other thread's hook may have come first
        elif any(each.is_xla and each.dtype == torch.float32 for each in module.parameters()):
            self.was_used = True
            _thread.outermost = id(module)
            _thread.autocast = None
            if not torch.is_autocast_enabled("xla"):
                # The cache would reuse a weight that was cast under `no_grad`, with no gradient.
                _thread.autocast = torch.autocast("xla", torch.bfloat16, cache_enabled=False)
                _thread.autocast.__enter__()


def _end_autocast() -> bool:
    """End the outermost forward pass, and return whether its autocast was ours, not the user's."""
    _thread.outermost = None
    if _thread.autocast is not None:
        _thread.autocast.__exit__(None, None, None)
    return _thread.autocast is not None


def _leave(module: nn.Module, _: object, outputs: Any) -> Any:
    """Return the outermost model's outputs in float32, or None to leave them as they are."""
    if getattr(_thread, "outermost", None) != id(module) or not _end_autocast():
        return None
    if not any(getattr(leaf, "dtype", None) == torch.bfloat16 for leaf in tree_leaves(outputs)):
        return None
    return tree_map_only(torch.Tensor, _widen, outputs)


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor
