"""Models are built, loaded and saved as shapes: each large weight is a blank."""

import functools
import importlib
import importlib.util
import json
import os
import struct
import tempfile
import zipfile
from collections.abc import Callable
from typing import Any

import torch
from wrapt import register_post_import_hook

from xla_magics.base.patching import Wrapper, replace, wrap, wrap_everywhere
from xla_magics.sharing.values import arrays, empty_weights

# What initialisers write with. Any other write is made, and costs only its RAM.
_WRITES = "add_ bernoulli_ clamp_ div_ erfinv_ fill_ mul_ normal_ sub_ uniform_ zero_"


class _NotLoaded(dict[str, Any]):
    """In place of pretrained weights."""


def install(on_saving: Callable[[], None]) -> None:
    _make_no_weights()
    _save_shapes(on_saving)
    register_post_import_hook(_skip_transformers, "transformers.modeling_utils")
    register_post_import_hook(_skip_timm, "timm.models._builder")
    register_post_import_hook(_skip_torchvision, "torchvision.models._api")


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

    def save_file(original: Any, tensors: Any, filename: Any, metadata: Any = None) -> None:
        if any(map(empty_weights.is_blank, tensors.values())):
            on_saving()
            original = _save_with_holes
        original(tensors, filename, metadata)

    wrappers: list[tuple[Any, str, Wrapper]] = [(torch, "load", load)]
    if importlib.util.find_spec("safetensors"):
        wrappers.append((importlib.import_module("safetensors.torch"), "save_file", save_file))
    wrap_everywhere(wrappers)


def _save_with_holes(tensors: dict[str, Any], path: Any, metadata: Any) -> None:
    """A safetensors file in which the blanks take no room."""
    save = importlib.import_module("safetensors.torch").save
    empty = save({name: tensor.new_empty(0) for name, tensor in tensors.items()}, metadata)
    header, end = json.loads(empty[8:]), 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        header[name].update(shape=tensor.shape, data_offsets=[end, end := end + tensor.nbytes])
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        start = file.write(struct.pack("<Q", len(text)) + text)
        for name, tensor in tensors.items():
            if not empty_weights.is_blank(tensor):
                file.seek(start + header[name]["data_offsets"][0])
                file.write(arrays.raw(tensor).tobytes())
        file.truncate(start + end)


def _skip_transformers(module: Any) -> None:
    """`from_pretrained` runs as ever, on a checkpoint that lacks every weight."""

    def resolve(*args: Any, **kwargs: Any) -> tuple[list[str], None]:
        path = os.path.join(tempfile.mkdtemp(), "model.safetensors")
        save_file = importlib.import_module("safetensors.torch").save_file
        # Where the config names no dtype, that of the first tensor counts.
        save_file({"none": torch.zeros(1, device="cpu")}, path, {"format": "pt"})
        return [path], None

    if hasattr(module, "_get_resolved_checkpoint_files"):  # since 4.50
        replace(module, _get_resolved_checkpoint_files=resolve)


def _skip_timm(module: Any) -> None:
    replace(module, load_pretrained=lambda *args, **kwargs: None)


def _skip_torchvision(module: Any) -> None:
    replace(module.WeightsEnum, get_state_dict=lambda *args, **kwargs: _NotLoaded())

    @wrap(torch.nn.Module, "load_state_dict")
    def load(original: Any, model: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(state_dict, _NotLoaded):
            return original(model, {}, strict=False)
        return original(model, state_dict, *args, **kwargs)
