"""safetensors: saving device tensors, and a trace's weights that have no values."""

import functools
import importlib
import importlib.util
import json
import struct
import types
from collections.abc import Callable, Iterable
from typing import Any

from xla_magics.base.patching import on_import, wrap_everywhere
from xla_magics.base.type_checks import is_a
from xla_magics.integrations.interface import Integration, NativeFileCall, TraceControls


class Safetensors(Integration):
    """The file format in which Hugging Face's libraries save weights."""

    packages = ("safetensors",)

    def patch_file_writers(self, note_written: Callable[[Any], None]) -> None:
        on_import("safetensors.torch", functools.partial(_report_written_files, note_written))
        on_import("safetensors.torch", _save_from_the_host)

    def patch_for_trace(self, trace: TraceControls) -> None:
        on_import("safetensors.torch", functools.partial(_save_empty_weights, trace))

    def native_file_calls(self) -> Iterable[NativeFileCall]:
        if not importlib.util.find_spec("safetensors"):
            return ()
        module = importlib.import_module("safetensors")
        return (
            NativeFileCall(module, "serialize_file", 1, "filename", writes=True),
            NativeFileCall(module, "safe_open", 0, "filename", writes=False),
        )


def _report_written_files(note_written: Callable[[Any], None], module: Any) -> None:
    def save_file(original: Any, tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        note_written(filename)
        return original(tensors, filename, *args, **kwargs)

    wrap_everywhere([(module, "save_file", save_file)])


def _save_empty_weights(trace: TraceControls, module: Any) -> None:
    def save_file(original: Any, tensors: Any, filename: Any, metadata: Any = None) -> None:
        if any(map(trace.is_empty_weight, tensors.values())):
            trace.note_saving()
            _save_with_holes(trace, tensors, filename, metadata)
        else:
            original(tensors, filename, metadata)

    wrap_everywhere([(module, "save_file", save_file)])


def _save_from_the_host(module: Any) -> None:
    """safetensors reads a tensor's memory, and a device tensor has none on the host."""

    def save(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(tensors, dict):
            tensors = {n: t.cpu() if getattr(t, "is_xla", False) else t for n, t in tensors.items()}
        return original(tensors, *args, **kwargs)

    def save_model(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        state = functools.partial(state_on_the_host, model)
        return original(types.SimpleNamespace(state_dict=state), *args, **kwargs)

    names = {"save": save, "save_file": save, "save_model": save_model}
    wrap_everywhere((module, name, wrapper) for name, wrapper in names.items())


def state_on_the_host(model: Any) -> dict[str, Any]:
    """Tied weights share their copy, which is how a library knows to save them once."""
    copy = functools.cache(lambda tensor: tensor.detach().cpu())
    state = model.state_dict(keep_vars=True)
    return {
        name: copy(each) if is_a(each, "torch", "Tensor") else each for name, each in state.items()
    }


def _save_with_holes(
    trace: TraceControls, tensors: dict[str, Any], path: Any, metadata: Any
) -> None:
    """A safetensors file in which the empty weights take no room."""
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
            if not trace.is_empty_weight(tensor):
                file.seek(start + header[name]["data_offsets"][0])
                file.write(trace.bytes_of(tensor))
        file.truncate(start + end)
