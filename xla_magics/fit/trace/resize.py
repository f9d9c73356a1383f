"""Trace 2-D upsampling as a custom call, which is what torch_xla's resize_ops.cpp does on a TPU.

On the CPU device, torch_xla 2.8 turns the forward pass into gathers, and runs the backward pass
outside the graph. The kernels here are needed for as long as it chooses by the device.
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
        kernels = {
            name: functools.partial(_forward, mode),
            f"{name}_backward": functools.partial(_backward, mode),
        }
        replace_kernels("XLA", with_keyset=False, namespace="aten", **kernels)


def _forward(mode: str, image: torch.Tensor, size: Sequence[int], *options: Any) -> torch.Tensor:
    return _resize(f"Resize{mode}", image, size, *options)


def _backward(
    mode: str,
    gradient: torch.Tensor,
    _output_size: Sequence[int],
    input_shape: Sequence[int],
    *options: Any,
) -> torch.Tensor:
    return _resize(f"Resize{mode}Grad", gradient, input_shape[2:], *options)


def _resize(call: str, image: torch.Tensor, size: Sequence[int], *options: Any) -> torch.Tensor:
    """Bring an image or its gradient to `size`, by the custom call named `call`.

    The options are the operator's own: the scales, after `align_corners` if it is bilinear.
    """
    align_corners = half_pixel = False
    if "Bilinear" in call:
        align_corners = options[0]
        half_pixel = not align_corners
    count, channels, old_height, old_width = image.shape
    height, width = size
    is_gradient = call.endswith("Grad")
    if (old_height, old_width) == (height, width):
        return image.clone()
    if (old_height, old_width) == (1, 1) and not is_gradient:
        return image.expand(count, channels, height, width).clone()
    config = f'"{align_corners:d}{half_pixel:d}"'
    resize = functools.partial(_custom_call, call, config)
    image = image.permute(0, 3, 2, 1)  # the call takes the channels last
    if is_gradient and min(old_height / height, old_width / width) > _SPLIT_FACTOR:
        image = resize(image, [count, old_height, height, channels])
    return resize(image, [count, width, height, channels]).permute(0, 3, 2, 1)


def _custom_call(name: str, config: str, image: torch.Tensor, shape: list[int]) -> torch.Tensor:
    has_side_effect = False
    api_version = 1
    (result,) = _XLAC._xla_custom_call(
        [image], name, [shape], [image.dtype], has_side_effect, config, api_version, {}
    )
    return result
