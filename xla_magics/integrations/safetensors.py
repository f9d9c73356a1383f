"""safetensors: saving device tensors, and a trace's weights that have no values.

Each patch is needed by safetensors 0.8.
"""

import functools
import importlib
import importlib.util
import json
import struct
from collections.abc import Callable, Iterable
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from xla_magics.base.import_patches import on_import
from xla_magics.base.patching import Original, wrap_everywhere
from xla_magics.base.type_checks import is_a
from xla_magics.integrations.interface import Integration, NativeFileCall, TraceControls

if TYPE_CHECKING:
    from torch import Tensor, nn

# A file begins with the length of its JSON header, which is padded with spaces.
_HEADER_LENGTH = struct.Struct("<Q")
_HEADER_ALIGNMENT = 8


class Safetensors(Integration):
    """The file format in which Hugging Face's libraries save weights."""

    packages = ("safetensors",)

    def patch_file_writers(self, note_written: Callable[[Any], None]) -> None:
        on_import(
            "safetensors.torch",
            functools.partial(_report_written_files, note_written),
            "You will not be told if several cores write the same safetensors file.",
        )
        on_import(
            "safetensors.torch",
            _save_from_the_host,
            "safetensors may fail to save tensors that are on the cores. Call `.cpu()` first.",
        )

    def patch_for_trace(self, trace: TraceControls) -> None:
        on_import(
            "safetensors.torch",
            functools.partial(_save_empty_weights, trace),
            "Saving a model in `%%tpu_fit` may take as much RAM and disk as its weights.",
        )

    def native_file_calls(self) -> Iterable[NativeFileCall]:
        if not importlib.util.find_spec("safetensors"):
            return ()
        module = importlib.import_module("safetensors")
        return (
            NativeFileCall(module, "serialize_file", position=1, keyword="filename", writes=True),
            NativeFileCall(module, "safe_open", position=0, keyword="filename", writes=False),
        )


def state_on_the_host(model: "nn.Module") -> dict[str, Any]:
    """Return a model's `state_dict()`, with its tensors on the host.

    Tied weights share their copy, which is how a library knows to save them once.
    """

    @functools.cache
    def copy(tensor: "Tensor") -> "Tensor":
        return tensor.detach().cpu()

    state = model.state_dict(keep_vars=True)
    return {
        name: copy(each) if is_a(each, "torch", "Tensor") else each for name, each in state.items()
    }


def _report_written_files(note_written: Callable[[Any], None], module: ModuleType) -> None:
    """Report the path of each saved file. It is opened by native code, which has no hook."""

    def save_file(
        original: Original, tensors: object, filename: object, *args: Any, **kwargs: Any
    ) -> Any:
        note_written(filename)
        return original(tensors, filename, *args, **kwargs)

    wrap_everywhere([(module, "save_file", save_file)])


def _save_from_the_host(module: ModuleType) -> None:
    """Copy device tensors to the host before they are saved.

    safetensors reads a tensor's memory, and a device tensor has none on the host.
    """

    def on_the_host(value: Any) -> Any:
        return value.cpu() if getattr(value, "is_xla", False) else value

    def save(original: Original, tensors: object, *args: Any, **kwargs: Any) -> Any:
        if isinstance(tensors, dict):
            tensors = {name: on_the_host(value) for name, value in tensors.items()}
        return original(tensors, *args, **kwargs)

    def save_model(original: Original, model: "nn.Module", *args: Any, **kwargs: Any) -> Any:
        # All that `save_model` asks of a model is its `state_dict()`.
        stand_in = SimpleNamespace(state_dict=functools.partial(state_on_the_host, model))
        return original(stand_in, *args, **kwargs)

    wrap_everywhere(
        [(module, "save", save), (module, "save_file", save), (module, "save_model", save_model)]
    )


def _save_empty_weights(trace: TraceControls, module: ModuleType) -> None:
    """Save a trace's empty weights without reading them. safetensors would write every byte."""

    def save_file(
        original: Original,
        tensors: dict[str, "Tensor"],
        filename: str,
        metadata: dict[str, str] | None = None,
    ) -> None:
        if any(trace.is_empty_weight(tensor) for tensor in tensors.values()):
            trace.note_saving()
            _save_with_holes(trace, tensors, filename, metadata)
        else:
            original(tensors, filename, metadata)

    wrap_everywhere([(module, "save_file", save_file)])


def _save_with_holes(
    trace: TraceControls, tensors: dict[str, "Tensor"], path: str, metadata: dict[str, str] | None
) -> None:
    """Write a sparse safetensors file, in which the empty weights take no room."""
    header = _header_for(tensors, metadata)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _HEADER_ALIGNMENT)
    with open(path, "wb") as file:
        data_start = file.write(_HEADER_LENGTH.pack(len(text)) + text)
        for name, tensor in tensors.items():
            if not trace.is_empty_weight(tensor):
                offset, _ = header[name]["data_offsets"]
                file.seek(data_start + offset)
                file.write(trace.bytes_of(tensor))
        file.truncate(data_start + sum(tensor.nbytes for tensor in tensors.values()))


def _header_for(tensors: dict[str, "Tensor"], metadata: dict[str, str] | None) -> dict[str, Any]:
    """Return the header of a file that holds these tensors, without reading their values."""
    # safetensors names the types itself, given tensors of no length.
    save = importlib.import_module("safetensors.torch").save
    empty_file = save({name: tensor.new_empty(0) for name, tensor in tensors.items()}, metadata)
    header: dict[str, Any] = json.loads(empty_file[_HEADER_LENGTH.size :])
    offset = 0
    # The widest elements come first, which keeps every tensor aligned.
    for name in sorted(tensors, key=lambda name: -tensors[name].itemsize):
        tensor = tensors[name]
        header[name].update(shape=tensor.shape, data_offsets=[offset, offset + tensor.nbytes])
        offset += tensor.nbytes
    return header
