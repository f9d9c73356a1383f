"""Tensors and arrays on the move. Nothing here imports torch unless a value already needs it."""

import ctypes
import itertools
import pickle
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

_SEARCH_DEPTH = 4
_SEARCH_WIDTH = 200
_ATOMS = (str, bytes, int, float, type(None), ModuleType, FunctionType)


def reduce_array(value: Any) -> Any:
    """A reduction that leaves the data to protocol 5's buffers, or NotImplemented."""
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if numpy and type(value) is numpy.ndarray and not value.flags.forc:
        return numpy.ascontiguousarray(value).__reduce_ex__(5)
    if torch is None:
        return NotImplemented
    if isinstance(value, torch.Tensor):
        # Unpickled as it is, an XLA tensor would take the device. A parameter's data comes next.
        if value.device.type == "xla" and not isinstance(value, torch.nn.Parameter):
            return value.detach().cpu().requires_grad_(value.requires_grad).__reduce_ex__(5)
    elif isinstance(value, torch.storage.TypedStorage):
        return _typed_storage, (value._untyped_storage, value.dtype)
    elif isinstance(value, torch.UntypedStorage) and value.device.type == "cpu" and len(value):
        memory = (ctypes.c_ubyte * len(value)).from_address(value.data_ptr())
        memory.owner = value  # type: ignore[attr-defined]
        return _untyped_storage, (pickle.PickleBuffer(memory),)
    return NotImplemented


def _typed_storage(storage: Any, dtype: Any) -> Any:
    import torch

    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _untyped_storage(buffer: Any) -> Any:
    import torch

    data = torch.frombuffer(buffer, dtype=torch.uint8)
    # A shared mapping stays where it is; a private copy becomes an ordinary, resizable storage.
    return (data.clone() if isinstance(buffer, bytearray) else data).untyped_storage()


def is_trainable(value: Any) -> bool:
    """Whether training changes this object in place."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    kind = type(value)  # isinstance would wake lazy proxies through __class__
    if issubclass(kind, torch.Tensor):
        return issubclass(kind, torch.nn.Parameter) or (value.requires_grad and value.is_leaf)
    return issubclass(
        kind, (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
    )


def trainables_in(value: Any) -> list[Any]:
    """The modules, weights, optimizers and schedulers in a value, in a repeatable order."""
    found: dict[int, Any] = {}
    for outer in _search(value, _SEARCH_DEPTH, set()):
        found[id(outer)] = outer
        if isinstance(outer, sys.modules["torch"].nn.Module):
            for inner in itertools.chain(outer.modules(), outer.parameters()):
                found[id(inner)] = inner
        for group in vars(outer).get("param_groups", ()):
            found.update((id(weight), weight) for weight in group["params"])
    return list(found.values())


def _search(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    kind = type(value)
    if issubclass(kind, _ATOMS) or id(value) in seen:
        return
    if is_trainable(value):
        yield value
        return
    if depth == 0 or (issubclass(kind, type) and value.__module__ != "__main__"):
        return
    seen.add(id(value))
    if issubclass(kind, dict):
        children: Any = dict.values(value)
    elif issubclass(kind, list | tuple):
        children = value
    else:
        try:
            children = object.__getattribute__(value, "__dict__").values()
        except (AttributeError, TypeError):
            return
    for child in list(itertools.islice(children, _SEARCH_WIDTH)):
        yield from _search(child, depth - 1, seen)
