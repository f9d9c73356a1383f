"""Trace 2-D upsampling as torch_xla's resize_ops.cpp does for a TPU: as a custom call.

On the CPU device its forward pass becomes gathers and its backward pass leaves the graph.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch_xla import _XLAC

from xla_magics.base.operator_kernels import replace_kernels

_SPLIT_FACTOR = 3  # a gradient that shrinks by more is resized one side at a time


def install() -> None:
    for mode in ("Nearest", "Bilinear"):
        name = f"upsample_{mode.lower()}2d"
        forward, backward = (functools.partial(each, mode) for each in (_forward, _backward))
        replace_kernels("XLA", False, "aten", **{name: forward, f"{name}_backward": backward})


def _forward(mode: str, image: torch.Tensor, size: Sequence[int], *options: Any) -> torch.Tensor:
    return _resize(f"Resize{mode}", image, size, *options)


def _backward(mode: str, gradient: Any, _: Any, shape: Sequence[int], *options: Any) -> Any:
    return _resize(f"Resize{mode}Grad", gradient, shape[2:], *options)


def _resize(call: str, image: torch.Tensor, size: Sequence[int], *options: Any) -> torch.Tensor:
    """The options are the scales, after `align_corners` if it is bilinear."""
    align_corners = "Bilinear" in call and options[0]
    half_pixel = "Bilinear" in call and not options[0]
    count, channels, old_height, old_width = image.shape
    height, width = size
    is_gradient = call.endswith("Grad")
    if (old_height, old_width) == (height, width):
        return image.clone()
    if (old_height, old_width) == (1, 1) and not is_gradient:
        return image.expand(count, channels, height, width).clone()
    resize = functools.partial(_custom_call, call, f'"{align_corners:d}{half_pixel:d}"')
    image = image.permute(0, 3, 2, 1)
    if is_gradient and min(old_height / height, old_width / width) > _SPLIT_FACTOR:
        image = resize(image, [count, old_height, height, channels])
    return resize(image, [count, width, height, channels]).permute(0, 3, 2, 1)


def _custom_call(name: str, config: str, image: torch.Tensor, shape: list[int]) -> torch.Tensor:
    return _XLAC._xla_custom_call([image], name, [shape], [image.dtype], False, config, 1, {})[0]
