"""The device tensors that are alive, and which of them torch_xla would donate to a step."""

import contextlib
import gc
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import FunctionCtx
from torch.utils._pytree import tree_leaves
from torch_xla import _XLAC

from xla_magics.xla.memory import bytes_per_core, gradients_of


@dataclass(frozen=True)
class Boundary:
    """The device's tensors at a step boundary."""

    results: list[torch.Tensor]  # pending: what the graph computes
    donors: list[int]  # parameters of the graph whose buffers its results may take over
    argument_ids: list[int]  # the tensor id of each of `arguments`
    arguments: list[torch.Tensor]  # the buffers that the graph reads
    untouched_bytes: int  # of the buffers that are alive, and no part of the graph


def inspect_boundary(live: Sequence[torch.Tensor], read: torch.Tensor | None = None) -> Boundary:
    """Return what a sync would compile, or else a read of one tensor, which donates nothing."""
    pending = _XLAC._check_tensor_need_materialization(live)
    results = [tensor for tensor, waits in zip(live, pending, strict=True) if waits]
    if read is not None:
        results = [read]
    ids, arguments = _XLAC._get_tensors_xla_device_data_node(results)
    # GetBufferDonorIndexForStepMarker: an input is donated when its own tensor is a result.
    replaced = set(map(_alias_id, results)) if read is None else set()
    donors = [number for number, tensor_id in enumerate(ids) if tensor_id in replaced]
    settled = [tensor for tensor, waits in zip(live, pending, strict=True) if not waits]
    buffers = dict(zip(_XLAC._get_tensors_handle(settled), settled, strict=True))
    for handle in _XLAC._get_tensors_handle(arguments):
        buffers.pop(handle, None)
    return Boundary(results, donors, ids, arguments, untouched_bytes=total_bytes(buffers.values()))


def tensors_by_age() -> list[torch.Tensor]:
    """Return all live device tensors, oldest first. torch_xla has this list, but no call for it."""
    held = list(_reachable(instances_of(torch.Tensor), unpacks=True))
    return _by_age([*held, *map(_base_of, filter(_is_view, held))])


def without_touching(tensors: list[torch.Tensor]) -> tuple[list[torch.Tensor], int]:
    """Like `tensors_by_age` for these tensors, but safe for a step that will really run.

    Asking a view for its base could change that step. So the bases that Python cannot name are left
    out, and their bytes are returned as well. What autograd has saved is left out too, since
    unpacking it runs the user's hooks.
    """
    held = list(_reachable(tensors, unpacks=False))
    return _by_age(held), total_bytes(t for t in held if _is_view(t) and t._base is None)


def _reachable(waiting: list[torch.Tensor], unpacks: bool) -> Iterator[torch.Tensor]:
    """Yield these device tensors, their gradients and bases, and if `unpacks`, what was saved."""
    seen: dict[int, Any] = {}
    while waiting:
        tensor = waiting.pop()
        if id(tensor) in seen or not tensor.is_xla:
            continue
        seen[id(tensor)] = tensor
        yield tensor
        # These are held from C++, and may have no Python object yet.
        waiting.extend(gradients_of([tensor]))
        if tensor._base is not None:
            waiting.append(tensor._base)
        elif unpacks:
            waiting.extend(_saved_for_backward(tensor.grad_fn, seen))


def _by_age(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Return the tensors unwrapped, each once, oldest first.

    To look at the wrapper of an outdated view would add its update to the graph.
    """
    found = {_XLAC._xla_get_tensor_id(inner): inner for inner in map(unwrap, tensors)}
    return [found[tensor_id] for tensor_id in sorted(found)]


def unwrap(tensor: torch.Tensor) -> torch.Tensor:
    """Return the XLA tensor inside functionalization's wrapper."""
    return torch._from_functional_tensor(tensor) if torch._is_functional_tensor(tensor) else tensor


def _is_view(tensor: torch.Tensor) -> bool:
    return torch._is_functional_tensor(tensor) and not torch._is_functional_tensor_base(tensor)


def instances_of(kind: type) -> list[Any]:
    """Return every object of this type that the garbage collector tracks."""
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def tensor_ids(tensor: torch.Tensor) -> set[int]:
    """Return the ids under which a tensor's buffer can appear among a graph's arguments."""
    return {_XLAC._xla_get_tensor_id(tensor), _alias_id(tensor)}


def total_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """Return the size of these tensors on one core."""
    return sum(map(bytes_per_core, tensors))


def _base_of(view: torch.Tensor) -> torch.Tensor:
    """Return a view's base, which the view keeps alive, and which on XLA is a second buffer.

    So a Linear's gradient and a language model's logits are held twice. Python cannot name such a
    base, but a tensor that shares its storage and is out of date takes the base as its value.
    """
    for mutations in (0, 1):  # the storage's count of mutations differs from one of these
        probe = torch.empty(0, dtype=view.dtype, device=view.device)
        if mutations:
            torch._functionalize_commit_update(probe)
            torch._functionalize_sync(probe)
        before = _XLAC._xla_get_tensor_id(probe)
        torch._functionalize_unsafe_set(probe, view)
        torch._functionalize_sync(probe)
        if _XLAC._xla_get_tensor_id(probe) != before:
            break
    return torch._from_functional_tensor(probe)


def _alias_id(tensor: torch.Tensor) -> int:
    """Return the id of the tensor whose buffer this one may take over."""
    description: str = _XLAC._get_xla_tensor_debug_info(tensor)
    return int(description.partition("AliasID:")[2].split()[0])


def _saved_for_backward(root: Any, seen: dict[int, Any]) -> Iterator[torch.Tensor]:
    """Yield the tensors that autograd has saved, from the node `root` back to the inputs."""
    nodes = [root]
    while nodes:
        node = nodes.pop()
        if node is None or id(node) in seen:
            continue
        seen[id(node)] = node
        if isinstance(node, FunctionCtx):
            names = ["saved_tensors"]
        else:
            raw = (name for name in dir(node) if name.startswith("_raw_saved_"))
            names = [name.removeprefix("_raw") for name in raw]
        for name in names:
            with contextlib.suppress(RuntimeError):  # freed by backward()
                yield from filter(torch.is_tensor, tree_leaves(getattr(node, name)))
        nodes.extend(following for following, _ in node.next_functions)
