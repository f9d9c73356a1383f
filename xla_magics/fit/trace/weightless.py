"""Models are built, loaded and saved as shapes: each large weight is a blank."""

import functools
import os
import zipfile
from collections.abc import Callable
from typing import Any

import torch

from xla_magics.base.patching import wrap, wrap_everywhere
from xla_magics.sharing.values import empty_weights

# What initialisers write with. Any other write is made, and costs only its RAM.
_WRITES = "add_ bernoulli_ clamp_ div_ erfinv_ fill_ mul_ normal_ sub_ uniform_ zero_"


def install(on_saving: Callable[[], None]) -> None:
    _make_no_weights()
    _save_shapes(on_saving)


def _make_no_weights() -> None:
    # In deterministic mode, `torch.empty` would write to every page of a weight.
    torch.utils.deterministic.fill_uninitialized_memory = False

    @wrap(torch.nn.Parameter, "__new__")
    def new(original: Any, cls: type, data: Any = None, requires_grad: bool = True) -> Any:
        if empty_weights.is_worth_it(data) and data.is_cpu and not empty_weights.is_blank(data):
            data = empty_weights.make(data.shape, data.dtype)
        return original(cls, data, requires_grad)

    @wrap(torch.Tensor, *_WRITES.split())
    def write(original: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return tensor if empty_weights.is_blank(tensor) else original(tensor, *args, **kwargs)

    @wrap(torch.Tensor, "copy_")
    def copy(original: Any, tensor: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        if empty_weights.is_blank(tensor) or (tensor.is_xla and empty_weights.is_blank(source)):
            return tensor
        return original(tensor, source, *args, **kwargs)

    @wrap(torch.Tensor, "clone", "__deepcopy__")
    def duplicate(original: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if empty_weights.is_blank(tensor) and not tensor.requires_grad:
            return empty_weights.make(tensor.shape, tensor.dtype)
        return original(tensor, *args, **kwargs)

    @wrap(torch.nn.Module, "to_empty")
    def to_empty(_: Any, module: Any, *, device: Any, recurse: bool = True) -> Any:
        """On the device they are arguments, as the weights that will be loaded into them."""

        def make(old: Any) -> Any:
            new = (
                empty_weights.make
                if empty_weights.is_worth_it(old)
                else functools.partial(torch.zeros, device="cpu")
            )
            return new(old.shape, dtype=old.dtype).to(device or old.device)

        return module._apply(make, recurse)


def _save_shapes(on_saving: Callable[[], None]) -> None:
    torch.serialization.add_safe_globals([empty_weights.make])

    @wrap(torch.Tensor, "__reduce_ex__")
    def reduce(original: Any, tensor: Any, protocol: int) -> Any:
        is_absent = empty_weights.is_worth_it(tensor) and tensor.is_xla
        if not (is_absent or empty_weights.is_blank(tensor)):
            return original(tensor, protocol)
        on_saving()
        return empty_weights.make, (tuple(tensor.shape), tensor.dtype)

    def load(original: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        """A checkpoint that is only copied into blanks is then never read."""
        if isinstance(f, str | os.PathLike) and zipfile.is_zipfile(f):
            kwargs.setdefault("mmap", True)
        return original(f, *args, **kwargs)

    wrap_everywhere([(torch, "load", load)])
