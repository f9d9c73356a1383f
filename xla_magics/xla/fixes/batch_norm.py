"""Makes batch norm on the device behave as torch's does.

torch_xla 2.8 keeps a biased running variance. In eval mode, its backward pass aborts the process:
see https://github.com/pytorch/xla/issues/3361.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from xla_magics.base.patching import wrap

# Is told of each call of a layer on the device: its running mean, and whether it trains.
BeforeLayer = Callable[[torch.Tensor, bool], None]


def install(before_layer: BeforeLayer) -> None:
    wrap(torch.nn.functional, "batch_norm")(functools.partial(_batch_norm, before_layer))
    wrap(torch.nn.functional, "instance_norm")(_instance_norm)


def _batch_norm(  # the names are torch's, for callers that use keywords
    before_layer: BeforeLayer,
    original: Callable[..., Any],
    input: torch.Tensor,
    running_mean: torch.Tensor,
    running_var: torch.Tensor,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> torch.Tensor:
    def normalise(variance: torch.Tensor) -> torch.Tensor:
        return original(input, running_mean, variance, weight, bias, training, momentum, eps)

    if not getattr(running_var, "is_xla", False):
        return normalise(running_var)
    if not torch.compiler.is_compiling():
        before_layer(running_mean, training)
    if training:
        samples = input.numel() // running_var.numel()
        return _with_unbiased_variance(normalise, running_var, samples, momentum)
    parts = filter(torch.is_tensor, (input, weight, bias))
    if not (torch.is_grad_enabled() and any(part.requires_grad for part in parts)):
        return normalise(running_var)
    # With fixed statistics it is a scale and a shift, whose backward pass works.
    shape = (-1, *[1] * (input.dim() - 2))
    scale = (running_var + eps).rsqrt() * (1 if weight is None else weight)
    result = (input - running_mean.view(shape)) * scale.view(shape)
    return (result if bias is None else result + bias.view(shape)).to(input.dtype)


def _instance_norm(
    original: Callable[..., Any],
    input: torch.Tensor,
    running_mean: torch.Tensor | None = None,
    running_var: torch.Tensor | None = None,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> torch.Tensor:
    def normalise(variance: torch.Tensor) -> torch.Tensor:
        return original(input, running_mean, variance, weight, bias, use_input_stats, momentum, eps)

    if not (use_input_stats and getattr(running_var, "is_xla", False)):
        return normalise(running_var)
    return _with_unbiased_variance(normalise, running_var, math.prod(input.shape[2:]), momentum)


def _with_unbiased_variance(
    normalise: Callable[[torch.Tensor], torch.Tensor],
    running_var: torch.Tensor,
    samples: int,
    momentum: float,
) -> torch.Tensor:
    """Run a training call on a biased copy of the running variance, and correct the result."""
    if samples < 2 or not momentum:  # torch refuses the first, and the second updates nothing
        return normalise(running_var)
    bias = (samples - 1) / samples
    biased = running_var * bias
    result = normalise(biased)
    running_var.copy_(biased / bias)
    return result
