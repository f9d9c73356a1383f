"""A batch norm in eval mode, through which torch_xla's backward pass aborts the process.

See https://github.com/pytorch/xla/issues/3361. With fixed statistics it is a scale and a shift.
"""

from typing import Any

import torch

from xla_magics.base.patching import wrap
from xla_magics.runtime import current_core


def install() -> None:
    wrap(torch.nn.functional, "batch_norm")(_batch_norm)


def _batch_norm(  # the names are torch's, for callers that use keywords
    original: Any,
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    is_watched = not torch.compiler.is_compiling() and getattr(running_mean, "is_xla", False)
    if is_watched and (core := current_core()):
        core.statistics.before_layer(running_mean, training)
    is_frozen = not training and running_mean is not None and torch.is_grad_enabled()
    parts = filter(torch.is_tensor, (input, weight, bias))
    if not (is_frozen and any(part.is_xla and part.requires_grad for part in parts)):
        return original(input, running_mean, running_var, weight, bias, training, momentum, eps)
    shape = (-1, *[1] * (input.dim() - 2))
    scale = (running_var + eps).rsqrt() * (1 if weight is None else weight)
    result = (input - running_mean.view(shape)) * scale.view(shape)
    return (result if bias is None else result + bias.view(shape)).to(input.dtype)
