"""Carries a collective by gloo, on XLA's thread, once all its members agree on which it is.

The members first compare which collective this is, whether it is a repeat, and its shapes. What
each needs for that comes in a header, which is an operand of the custom call, because a constant
would compile every step anew.
"""

import contextlib
import dataclasses
import datetime
import functools
import math
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
import xxhash

from xla_magics.errors import XlaMagicsError
from xla_magics.xla.launch_records import Collective
from xla_magics.xla.launches import Launches

GATHER = "gather"
_GLOO_TIMEOUT = datetime.timedelta(days=1)  # the kernel, not gloo, decides that a core has stalled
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
_WIDER_TYPES = {
    torch.bfloat16: torch.float32,
    torch.float16: torch.float32,
    torch.bool: torch.int32,
    torch.int16: torch.int32,
    torch.uint16: torch.int64,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
}


class RehearsedCore(Protocol):
    """What a rehearsal's collectives need of a core."""

    launches: Launches  # a new one for each run

    def line(self) -> int | None:
        """Return the line at which the cell stands."""

    def stop_after_mismatch(self) -> None:
        """Stop the cell wherever it stands, and tell the kernel."""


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
    read_step: int = -1  # the latest step whose collectives a read launched before its sync
    read_line: int | None = None  # of that read


class GlooTransport:
    """One core's end of a rehearsal's collectives."""

    def __init__(
        self, rank: int, store: dist.Store, nearest_core: Callable[[], RehearsedCore | None]
    ) -> None:
        self._rank = rank
        self._store = store
        self._nearest_core = nearest_core
        self._connect = functools.cache(self._connect_to)
        self._numbers: dict[TracedCollective, int] = {}
        self._calls: list[TracedCollective] = []
        self._groups: dict[tuple[int, ...], _Group] = {}
        self._launches: Launches | None = None  # of the run that the groups belong to

    def being_traced(self) -> Collective:
        """Return the collective that has just passed the core's gate."""
        core = self._nearest_core()
        traced = None if core is None else core.launches.traced
        if traced is None:
            raise XlaMagicsError("A collective can only be called by a core, while its cell runs.")
        return traced

    def header(self, call: TracedCollective) -> list[int]:
        """Return the numbers that `run` needs: which call, its place in its group, and its step.

        The members follow only for their count, which shapes the results.
        """
        core = self._nearest_core()
        assert core
        launches = core.launches
        if call not in self._numbers:
            self._numbers[call] = len(self._calls)
            self._calls.append(call)
        if self._launches is not launches:  # a new run: no graph of an earlier one is still going
            self._launches = launches
            self._groups = {}
        group = self._groups.setdefault(call.collective.members, _Group())
        group.traced += 1
        return [self._numbers[call], group.traced, launches.syncs, *call.collective.members]

    def run(self, operands: list[torch.Tensor], results: list[torch.Tensor]) -> None:
        """Execute a custom call. Its first operand is the header, and its last only a token."""
        try:
            self._run(operands[0].tolist(), operands[1:-1], results[:-1])
        except BaseException:
            time.sleep(_BYSTANDER_SECONDS)  # if another core has died, the kernel ends this one
            traceback.print_exc(file=sys.__stderr__)
            os._exit(1)

    def _run(
        self, header: list[int], values: list[torch.Tensor], results: list[torch.Tensor]
    ) -> None:
        """Carry the collective if all members mean the same one. If not, stop, and give NaN."""
        call_number, number, step = header[:3]
        core, call = self._nearest_core(), self._calls[call_number]
        assert core
        launches, members = core.launches, call.collective.members
        if not launches.is_mismatched:
            collective, identity = self._identify(call, number, step, core)
            with launches.running(collective):
                identities = self._gather(torch.tensor(identity, device="cpu"), members)
                if (identities == identities[0]).all():
                    self._carry(call, values, results)
                    return
                launches.is_mismatched = True
            core.stop_after_mismatch()
        launches.is_spoiled |= call.is_in_place
        for result in results:
            result.fill_(math.nan if result.is_floating_point() else 0)

    def _identify(
        self, call: TracedCollective, number: int, step: int, core: RehearsedCore
    ) -> tuple[Collective, list[int]]:
        """Return the collective as it is launched, and the numbers that its members must agree on.

        An extra launch can meet the others' next collective, of the same shape and line, so the
        numbers include how many came before it.
        """
        group = self._groups[call.collective.members]
        if step == core.launches.syncs and group.read_step != step:  # the cell waits in its read
            group.read_step, group.read_line = step, core.line()
        is_repeat = number <= group.newest
        if not is_repeat:
            group.newest = number
            group.distinct += 1
        read_line = group.read_line if group.read_step == step else None
        collective = dataclasses.replace(call.collective, read_line=read_line, is_repeat=is_repeat)
        text = f"{call.operation} {call.collective.kind} {collective.operands}"
        return collective, [
            group.distinct,
            group.newest - number,
            xxhash.xxh32_intdigest(text.encode()),
        ]

    def _carry(
        self, call: TracedCollective, values: list[torch.Tensor], results: list[torch.Tensor]
    ) -> None:
        """Fill the results, with one call of gloo for all the values of each dtype."""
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
                    flat.to(_WIDER_TYPES.get(dtype, dtype)), call.collective.kind, members
                )
                if call.scale != 1:  # torch_xla rounds the total and the scale to the tensors' type
                    scale = torch.tensor(call.scale, dtype=torch.float32, device="cpu")
                    flat = flat.to(dtype) * scale.to(dtype)
            pieces = flat.split([value.numel() for value, _ in pairs], -1)
            for piece, (_, result) in zip(pieces, pairs, strict=True):
                result.copy_(piece.reshape(result.shape))

    def _gather(self, flat: torch.Tensor, members: tuple[int, ...]) -> Any:
        """Return every member's values, as the rows of one tensor."""
        stack = flat.new_empty(len(members), len(flat))
        self._connect(members).allgather([list(stack)], [flat]).wait()
        return stack

    def _reduce(self, flat: torch.Tensor, kind: str, members: tuple[int, ...]) -> Any:
        if kind in ("min", "max") and flat.is_floating_point():  # gloo would drop some ranks' NaN
            return getattr(self._gather(flat, members), f"a{kind}")(0)
        options = dist.AllreduceOptions()
        options.reduceOp = _OPERATIONS[kind]
        real = torch.view_as_real(flat) if flat.is_complex() else flat
        self._connect(members).allreduce([real], options).wait()
        return flat

    def _connect_to(self, members: tuple[int, ...]) -> Any:
        """Return a gloo group of these ranks, once all of them have come."""
        store = dist.PrefixStore(f"rehearsal{members}", self._store)
        store.set_timeout(_GLOO_TIMEOUT)
        store.set(f"here {self._rank}", "")
        store.wait([f"here {rank}" for rank in members], _GLOO_TIMEOUT)
        with _without_native_stdout():  # where gloo announces each connection
            return dist.ProcessGroupGloo(
                store, members.index(self._rank), len(members), _GLOO_TIMEOUT
            )


@contextlib.contextmanager
def _without_native_stdout() -> Iterator[None]:
    with open(os.dup(1), "wb") as saved, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(saved.fileno(), 1)
