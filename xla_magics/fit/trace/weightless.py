"""Have models built, loaded and saved as shapes alone, so that one of any size fits in RAM.

Each large weight is an *empty weight*: an ordinary CPU tensor on pages that were never written.
Unlike a tensor on the meta device, it passes through every library, and an operation that we missed
costs only RAM.

The patches here fix no fault. torch 2.8 and 2.9 have no mode, short of the meta device, in which a
weight takes no memory, so each stops one of the ways in which torch would touch a weight's pages.
"""

import os
import zipfile
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from xla_magics.base.patching import replace, wrap, wrap_everywhere
from xla_magics.sharing.values import empty_weights

# The methods that initialisers write with. Any other write is made, and costs only its RAM.
_INITIALISING_WRITES = (
    *("add_", "sub_", "mul_", "div_", "clamp_", "erfinv_"),
    *("fill_", "zero_", "bernoulli_", "normal_", "uniform_"),
)


def install(on_saving: Callable[[], None]) -> None:
    """`on_saving` is called before an empty weight, or a large device tensor, is pickled."""
    _build_empty_weights()
    _save_shapes(on_saving)
    _load_lazily()


def _build_empty_weights() -> None:
    # In deterministic mode, `torch.empty` would write to every page of a weight.
    replace(torch.utils.deterministic, fill_uninitialized_memory=False)

    @wrap(nn.Parameter, "__new__")
    def new(
        original: Callable[..., nn.Parameter],
        cls: type[nn.Parameter],
        data: Any = None,
        requires_grad: bool = True,
    ) -> nn.Parameter:
        """Give a large parameter an empty weight, in place of the data that it would keep."""
        if empty_weights.may_be_empty(data) and data.is_cpu and not empty_weights.is_empty(data):
            data = empty_weights.make(data.shape, data.dtype)
        return original(cls, data, requires_grad)

    @wrap(torch.Tensor, *_INITIALISING_WRITES)
    def write(
        original: Callable[..., torch.Tensor], tensor: torch.Tensor, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        """Skip a write to an empty weight, such as each layer's constructor makes."""
        if empty_weights.is_empty(tensor):
            return tensor
        return original(tensor, *args, **kwargs)

    @wrap(torch.Tensor, "copy_")
    def copy(
        original: Callable[..., torch.Tensor],
        tensor: torch.Tensor,
        source: object,
        *args: Any,
        **kwargs: Any,
    ) -> torch.Tensor:
        """Skip a copy into an empty weight, as by `load_state_dict`, or from one to the device."""
        if empty_weights.is_empty(tensor) or (tensor.is_xla and empty_weights.is_empty(source)):
            return tensor
        return original(tensor, source, *args, **kwargs)

    @wrap(torch.Tensor, "clone", "__deepcopy__")
    def duplicate(
        original: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """Duplicate an empty weight as another one, where torch would write out its zeros."""
        if empty_weights.is_empty(tensor) and not tensor.requires_grad:
            return empty_weights.make(tensor.shape, tensor.dtype)
        return original(tensor, *args, **kwargs)

    @wrap(nn.Module, "to_empty")
    def to_empty(
        _original: object,
        module: nn.Module,
        *,
        device: torch.device | str | int | None,
        recurse: bool = True,
    ) -> Any:
        """Make each tensor on the host and move it, where torch would call `empty_like`.

        On the device they are then a graph's arguments, as the weights to be loaded would be.
        """

        def make(old: torch.Tensor) -> torch.Tensor:
            if empty_weights.may_be_empty(old):
                on_host: torch.Tensor = empty_weights.make(old.shape, old.dtype)
            else:
                on_host = torch.zeros(old.shape, dtype=old.dtype, device="cpu")
            return on_host.to(device or old.device)

        return module._apply(make, recurse)


def _save_shapes(on_saving: Callable[[], None]) -> None:
    # So that `torch.load`, with `weights_only`, accepts what `reduce` writes.
    torch.serialization.add_safe_globals([empty_weights.make])

    @wrap(torch.Tensor, "__reduce_ex__")
    def reduce(original: Callable[..., Any], tensor: torch.Tensor, protocol: int) -> Any:
        """Pickle a tensor that has no real values as its shape, where torch would write them."""
        is_large_on_device = empty_weights.may_be_empty(tensor) and tensor.is_xla
        if not (is_large_on_device or empty_weights.is_empty(tensor)):
            return original(tensor, protocol)
        on_saving()
        return empty_weights.make, (tuple(tensor.shape), tensor.dtype)


def _load_lazily() -> None:
    def load(original: Callable[..., Any], f: object, *args: Any, **kwargs: Any) -> Any:
        """Map a checkpoint, which `torch.load` would by default read whole.

        One that is only copied into empty weights is then never read.
        """
        if isinstance(f, str | os.PathLike) and zipfile.is_zipfile(f):
            kwargs.setdefault("mmap", True)
        return original(f, *args, **kwargs)

    wrap_everywhere([(torch, "load", load)])
