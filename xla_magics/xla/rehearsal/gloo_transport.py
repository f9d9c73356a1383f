"""Carries a collective by gloo, on XLA's thread, once all its members agree on which it is."""

import contextlib
import dataclasses
import datetime
import functools
import math
import os
import sys
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import xxhash

from xla_magics.training.events import StopOrder
from xla_magics.xla import nearest_core
from xla_magics.xla.launch_records import Collective

if TYPE_CHECKING:
    from xla_magics.cluster.worker.core import Core

GATHER = "gather"
_PATIENCE = datetime.timedelta(days=1)  # the kernel, not gloo, decides that a core has stalled
_BYSTANDER_SECONDS = 5.0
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
    torch.bool: torch.int32,
    torch.int16: torch.int32,
    torch.uint16: torch.int64,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
}


@dataclass(frozen=True)
class TracedCollective:
    """A collective as it was traced."""

    collective: Collective
    operation: str
    scale: float
    is_in_place: bool


@dataclass
class _Group:
    """Where this core stands in the collectives of one set of members."""

    traced: int = 0
    newest: int = 0  # the highest traced number that has been launched
    distinct: int = 0  # how many have been launched, each counted once
    read: tuple[int, int | None] = (
        -1,
        None,
    )  # the step whose were launched by a read, and its line


class GlooTransport:
    def __init__(self, rank: int, store: Any) -> None:
        self._rank, self._store = rank, store
        self._connect = functools.cache(self._connect_to)
        self._numbers: dict[TracedCollective, int] = {}
        self._calls: list[TracedCollective] = []
        self._groups: dict[tuple[int, ...], _Group] = {}
        self._run_of: object = None

    def header(self, call: TracedCollective, core: "Core") -> list[int]:
        """What `run` needs. The members are there for their number, which shapes the results."""
        if self._numbers.setdefault(call, len(self._calls)) == len(self._calls):
            self._calls.append(call)
        if self._run_of is not core.launches:  # no graph of an earlier run is still going
            self._run_of, self._groups = core.launches, {}
        group = self._groups.setdefault(call.collective.members, _Group())
        group.traced += 1
        return [self._numbers[call], group.traced, core.launches.syncs, *call.collective.members]

    def run(self, operands: list[Any], results: list[Any]) -> None:
        try:
            self._run(operands[0].tolist(), operands[1:-1], results[:-1])
        except BaseException:
            time.sleep(_BYSTANDER_SECONDS)  # if another core has died, the kernel ends this one
            traceback.print_exc(file=sys.__stderr__)
            os._exit(1)

    def _run(self, header: list[int], values: list[Any], results: list[Any]) -> None:
        core, call = nearest_core(), self._calls[header[0]]
        assert core
        launches, members = core.launches, call.collective.members
        if not launches.is_mismatched:
            collective, identity = self._identify(call, header[1], header[2], core)
            with launches.running(collective):
                identities = self._gather(torch.tensor(identity, device="cpu"), members)
                if (identities == identities[0]).all():
                    self._carry(call, values, results)
                    return
                launches.is_mismatched = True
            core.gate.give(StopOrder(max_collectives=0, max_updates=0, now=True, again=True))
            core.announce()
        launches.is_spoiled |= call.is_in_place
        for result in results:
            result.fill_(math.nan if result.is_floating_point() else 0)

    def _identify(
        self, call: TracedCollective, number: int, step: int, core: "Core"
    ) -> tuple[Collective, Any]:
        """An extra launch can meet the others' next collective, of the same shape and line."""
        group = self._groups[call.collective.members]
        if step == core.launches.syncs and group.read[0] != step:  # the cell waits in its read
            group.read = step, core.line()
        is_repeat = number <= group.newest
        if not is_repeat:
            group.newest, group.distinct = number, group.distinct + 1
        read_line = group.read[1] if group.read[0] == step else None
        collective = dataclasses.replace(call.collective, read_line=read_line, is_repeat=is_repeat)
        text = f"{call.operation} {call.collective.kind} {collective.operands}"
        return collective, [
            group.distinct,
            group.newest - number,
            xxhash.xxh32_intdigest(text.encode()),
        ]

    def _carry(self, call: TracedCollective, values: list[Any], results: list[Any]) -> None:
        members = call.collective.members
        for dtype in sorted({value.dtype for value in values}, key=str):
            pairs = [pair for pair in zip(values, results, strict=True) if pair[0].dtype == dtype]
            flat = torch.cat([value.flatten() for value, _ in pairs])
            if not flat.numel():
                continue
            if call.collective.kind == GATHER:
                flat = self._gather(flat.view(torch.uint8), members).view(dtype)
            else:
                flat = self._reduce(
                    flat.to(_CARRIERS.get(dtype, dtype)), call.collective.kind, members
                )
                if call.scale != 1:  # torch_xla rounds the total and the scale to the tensors' type
                    scale = torch.tensor(call.scale, dtype=torch.float32, device="cpu")
                    flat = flat.to(dtype) * scale.to(dtype)
            pieces = flat.split([value.numel() for value, _ in pairs], -1)
            for piece, (_, result) in zip(pieces, pairs, strict=True):
                result.copy_(piece.reshape(result.shape))

    def _gather(self, flat: Any, members: tuple[int, ...]) -> Any:
        stack = flat.new_empty(len(members), len(flat))
        self._connect(members).allgather([list(stack)], [flat]).wait()
        return stack

    def _reduce(self, flat: Any, kind: str, members: tuple[int, ...]) -> Any:
        if kind in ("min", "max") and flat.is_floating_point():  # gloo would drop some ranks' NaN
            return getattr(self._gather(flat, members), f"a{kind}")(0)
        options = dist.AllreduceOptions()
        options.reduceOp = _OPERATIONS[kind]
        real = torch.view_as_real(flat) if flat.is_complex() else flat
        self._connect(members).allreduce([real], options).wait()
        return flat

    def _connect_to(self, members: tuple[int, ...]) -> Any:
        store = dist.PrefixStore(f"rehearsal{members}", self._store)
        store.set_timeout(_PATIENCE)
        store.set(f"here {self._rank}", "")
        store.wait([f"here {rank}" for rank in members], _PATIENCE)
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
