"""Trace 2-D upsampling as torch_xla's resize_ops.cpp does for a TPU: as a custom call.

On the CPU device its forward pass becomes gathers and its backward pass leaves the graph.
"""

import functools
import warnings
from collections.abc import Sequence

import torch
from torch_xla import _XLAC

_SPLIT_FACTOR = 3  # a gradient that shrinks by more is resized one side at a time
_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    kernels = {
        "upsample_nearest2d": _nearest,
        "upsample_nearest2d_backward": _nearest_backward,
        "upsample_bilinear2d": _bilinear,
        "upsample_bilinear2d_backward": _bilinear_backward,
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about replacing a kernel
        for name, kernel in kernels.items():
            _library.impl(name, kernel, "XLA")


def _nearest(image: torch.Tensor, size: Sequence[int], *scales: float) -> torch.Tensor:
    return _resize("ResizeNearest", image, size, False, False)


def _nearest_backward(
    gradient: torch.Tensor, size: Sequence[int], input_shape: Sequence[int], *scales: float
) -> torch.Tensor:
    return _resize("ResizeNearestGrad", gradient, input_shape[2:], False, False)


def _bilinear(
    image: torch.Tensor, size: Sequence[int], align_corners: bool, *scales: float
) -> torch.Tensor:
    return _resize("ResizeBilinear", image, size, align_corners, not align_corners)


def _bilinear_backward(
    gradient: torch.Tensor,
    size: Sequence[int],
    input_shape: Sequence[int],
    align_corners: bool,
    *scales: float,
) -> torch.Tensor:
    return _resize(
        "ResizeBilinearGrad", gradient, input_shape[2:], align_corners, not align_corners
    )


def _resize(
    call: str, image: torch.Tensor, size: Sequence[int], align_corners: bool, half_pixel: bool
) -> torch.Tensor:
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
    results: list[torch.Tensor] = _XLAC._xla_custom_call(
        [image], name, [shape], [image.dtype], False, config, 1, {}
    )
    return results[0]
