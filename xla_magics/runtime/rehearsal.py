"""torch_xla's collectives carried by gloo, for CPU processes that stand in for TPU cores.

The methods keep the signatures of the `xm` functions that they replace.
"""

import contextlib
import datetime
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
import xxhash
from torch_xla._internal import rendezvous

from xla_magics.base.patching import replace
from xla_magics.errors import XlaMagicsError
from xla_magics.protocol.events import PeerLostError

_PATIENCE = datetime.timedelta(days=1)  # the kernel, not gloo, decides that a core has stalled
_OPERATIONS = {
    "sum": dist.ReduceOp.SUM,
    "mul": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
    "and": dist.ReduceOp.BAND,
    "or": dist.ReduceOp.BOR,
}
# gloo lacks these types, and a TPU adds 16-bit floats in 32 bits.
_CARRIERS = {
    torch.bfloat16: torch.float32,
    torch.float16: torch.float32,
    torch.bool: torch.uint8,
    torch.int16: torch.int32,
}
_NAMES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "collective_permute")
_CALLS = (*_NAMES, "rendezvous")
_step_marker = torch_xla._XLAC._xla_step_marker  # as it is before our hook, so never counted

Groups = Sequence[Sequence[int]] | None


def install(rank: int, world_size: int, folder: str) -> None:
    os.environ.update(
        PJRT_LOCAL_PROCESS_RANK=str(rank),
        PJRT_LOCAL_PROCESS_COUNT=str(world_size),
        LOCAL_RANK=str(rank),  # where Accelerate looks for it off a TPU
    )
    counts = ("process_count", "global_device_count", "global_runtime_device_count")
    replace(xr, _ORDINAL=rank, _WORLD_SIZE=world_size, process_index=lambda: rank)
    replace(xr, **dict.fromkeys(counts, lambda: world_size))
    store = dist.FileStore(os.path.join(folder, "store"), world_size)
    replace(rendezvous, _store=dist.PrefixStore("user", store))  # in place of a TCP port
    rehearsal = Rehearsal(rank, world_size, store)
    replace(xm, **{name: getattr(rehearsal, name) for name in (*_NAMES, "xla_rendezvous")})


class Rehearsal:
    def __init__(self, rank: int, world_size: int, store: Any) -> None:
        self._rank, self._world, self._store = rank, tuple(range(world_size)), store
        self._connect = functools.cache(self._connect_to)

    def all_reduce(
        self,
        reduce_type: str,
        inputs: Any,
        scale: float = 1.0,
        groups: Groups = None,
        pin_layout: bool = True,
    ) -> Any:
        tensors = [inputs] if torch.is_tensor(inputs) else list(inputs)
        results = self._reduce("all_reduce", reduce_type, tensors, scale, groups)
        return _deliver(results, inputs, None if torch.is_tensor(inputs) else inputs)

    def all_gather(
        self,
        value: Any,
        dim: int = 0,
        groups: Groups = None,
        output: Any = None,
        *_layout: Any,
        **_options: Any,
    ) -> Any:
        tensors = [value] if torch.is_tensor(value) else value
        parts = self._gather("all_gather", tensors, groups)
        results = [torch.cat([torch.atleast_1d(part) for part in row], dim) for row in parts]
        return _deliver(results, value, output)

    def reduce_scatter(
        self,
        reduce_type: str,
        input: Any,
        scale: float,
        scatter_dim: int,
        shard_count: int,
        groups: Groups = None,
        output: Any = None,
        *_layout: Any,
        **_options: Any,
    ) -> Any:
        tensors = [input] if torch.is_tensor(input) else input
        totals = self._reduce("reduce_scatter", reduce_type, tensors, scale, groups)
        place = self._members(groups).index(self._rank)
        results = [_split(total, shard_count, scatter_dim)[place] for total in totals]
        return _deliver(results, input, output)

    def all_to_all(
        self,
        value: Any,
        split_dimension: int,
        concat_dimension: int,
        split_count: int,
        groups: Groups = None,
        pin_layout: bool = True,
    ) -> Any:
        [parts] = self._gather("all_to_all", [value], groups)
        place = self._members(groups).index(self._rank)
        mine = [_split(part, split_count, split_dimension)[place] for part in parts]
        return torch.cat(mine, concat_dimension).to(value.device)

    def collective_permute(self, value: Any, pairs: Sequence[Sequence[int]]) -> Any:
        [parts] = self._gather("collective_permute", [value], None)
        sent = (parts[source] for source, target in pairs if target == self._rank)
        return next(sent, torch.zeros_like(parts[0])).to(value.device)

    def xla_rendezvous(
        self, payload: bytes = b"", ordinals: Sequence[int] | None = None, tag: str | None = None
    ) -> list[bytes]:
        if ordinals and len(ordinals) != len(self._world):
            raise ValueError("A rendezvous must include every core")
        if not isinstance(payload, bytes):
            raise TypeError(f"A rendezvous payload is bytes, not {type(payload).__name__}")
        torch_xla.sync()
        sizes = self._agree("rendezvous", [], self._world, len(payload))
        padded = bytearray(payload.ljust(max(*sizes, 1), b"\0"))
        parts = self._exchange(torch.frombuffer(padded, dtype=torch.uint8), self._world)
        return [part.numpy()[:size].tobytes() for part, size in zip(parts, sizes, strict=True)]

    def _reduce(
        self, call: str, kind: str, tensors: list[Any], scale: float, groups: Groups
    ) -> list[Any]:
        members, values = self._members(groups), _on_host(tensors)
        self._agree(call, values, members)
        options = dist.AllreduceOptions()
        options.reduceOp = _OPERATIONS[kind]
        for dtype in sorted({value.dtype for value in values}, key=str):
            indices = [index for index, value in enumerate(values) if value.dtype == dtype]
            flat = torch.cat([values[index].flatten() for index in indices])
            flat = flat.to(_CARRIERS.get(dtype, dtype))
            with _peers():
                self._connect(members).allreduce([flat], options).wait()
            flat = (flat if scale == 1 else flat * scale).to(dtype)
            pieces = flat.split([values[index].numel() for index in indices])
            for index, piece in zip(indices, pieces, strict=True):
                values[index] = piece.view(values[index].shape)
        return values

    def _gather(self, call: str, tensors: list[Any], groups: Groups) -> list[list[Any]]:
        members, values = self._members(groups), _on_host(tensors)
        self._agree(call, values, members)
        carried = (value.to(_CARRIERS.get(value.dtype, value.dtype)) for value in values)
        return [
            [part.to(value.dtype) for part in self._exchange(carrier.contiguous(), members)]
            for value, carrier in zip(values, carried, strict=True)
        ]

    def _agree(
        self, call: str, values: list[Any], members: tuple[int, ...], size: int = 0
    ) -> list[int]:
        """Cores in different collectives would hang a TPU, and abort gloo."""
        shapes = [(tuple(value.shape), value.dtype) for value in values]
        header = [_CALLS.index(call), xxhash.xxh32_intdigest(repr(shapes).encode()), size]
        headers = [row.tolist() for row in self._exchange(torch.tensor(header), members)]
        for rank, theirs in zip(members, headers, strict=True):
            if theirs[0] != header[0]:
                problem = f"is in {call} while rank {rank} is in {_CALLS[theirs[0]]}"
                advice = "Every core must run the same number of steps"
            elif theirs[1] != header[1]:
                problem = f"gives {call} other shapes than rank {rank} does"
                advice = "Pad the tensors to one shape, or use xla_magics.gather"
            else:
                continue
            raise XlaMagicsError(f"Rank {self._rank} {problem}, which would hang a TPU. {advice}.")
        return [theirs[2] for theirs in headers]

    def _exchange(self, value: Any, members: tuple[int, ...]) -> list[Any]:
        parts = [torch.empty_like(value) for _ in members]
        if value.numel():
            with _peers():
                self._connect(members).allgather([parts], [value]).wait()
        return parts

    def _members(self, groups: Groups) -> tuple[int, ...]:
        for group in groups or [self._world]:
            if self._rank in group:
                return tuple(group)
        raise ValueError(f"Rank {self._rank} is in none of the groups {groups}")

    def _connect_to(self, members: tuple[int, ...]) -> Any:
        store = dist.PrefixStore(f"rehearsal{members}", self._store)
        store.set_timeout(_PATIENCE)
        with _without_native_stdout():  # where gloo announces each connection
            return dist.ProcessGroupGloo(store, members.index(self._rank), len(members), _PATIENCE)


@contextlib.contextmanager
def _without_native_stdout() -> Iterator[None]:
    with open(os.dup(1), "wb") as saved, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(saved.fileno(), 1)


@contextlib.contextmanager
def _peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerLostError(str(error)) from None


def _on_host(tensors: list[Any]) -> list[Any]:
    if not tensors:
        return []
    if not all(tensor.is_xla for tensor in tensors):
        raise RuntimeError("A collective takes XLA tensors: move them with .to(device)")
    # All live tensors, or the step's next sync would compute the forward pass again.
    _step_marker(str(tensors[0].device), [], wait=False, reset_scope=False)
    return [tensor.detach().cpu() for tensor in tensors]


def _split(tensor: Any, count: int, dim: int) -> Any:
    if tensor.shape[dim] % count:
        raise ValueError(f"Dimension {dim} has size {tensor.shape[dim]}: not a multiple of {count}")
    return tensor.chunk(count, dim)


def _deliver(results: list[Any], like: Any, output: Any) -> Any:
    """Into `output` if there is one; else as new tensors, one or a list as `like` is."""
    if output is None:
        if torch.is_tensor(like):
            return results[0].to(like.device)
        return [result.to(source.device) for result, source in zip(results, like, strict=True)]
    with torch.no_grad():
        targets = [output] if torch.is_tensor(output) else output
        for target, result in zip(targets, results, strict=True):
            target.copy_(result)
    return output
