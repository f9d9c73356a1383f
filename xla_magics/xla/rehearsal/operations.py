"""torch_xla's collectives as nodes of the graph, which call the transport when they execute.

The public methods keep the signatures of the `xm` functions that they replace. Broadcasts,
`optimizer_step` and torch.distributed's back end are torch_xla's own, on top of these. The
safeguards have checked the arguments.
"""

import dataclasses
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeAlias

import torch
import torch_xla
from torch_xla import _XLAC

from xla_magics.base.patching import replace, wrap
from xla_magics.xla.collective_checks import listed
from xla_magics.xla.rehearsal import ffi
from xla_magics.xla.rehearsal.gloo_transport import GATHER, GlooTransport, TracedCollective

_NAMES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "collective_permute")

Groups = Sequence[Sequence[int]] | None
Tensors: TypeAlias = torch.Tensor | Sequence[torch.Tensor]


class Operations:
    """One core's replacements for the collectives of `xm`."""

    def __init__(self, rank: int, world_size: int, transport: GlooTransport) -> None:
        self._rank = rank
        self._world = tuple(range(world_size))
        self._transport = transport
        # As with torch_xla's token, each collective of a step follows the one before.
        self._token: torch.Tensor | None = None
        # A result of the last graph that had a collective, which the next graph's first follows.
        self._graph_token: torch.Tensor | None = None

    def install(self, xm: ModuleType) -> None:
        replace(xm, **{name: getattr(self, name) for name in _NAMES})
        wrap(_XLAC, "_xla_step_marker", "_xla_sync_live_tensors")(self._end_step)
        wrap(_XLAC, "_clear_pending_irs")(self._forget_step)
        for name in ("reduce", GATHER):  # two, since a graph's hash leaves out the results' shapes
            ffi.register(f"xla_magics_{name}", self._transport.run)

    def all_reduce(
        self,
        reduce_type: str,
        inputs: Tensors,
        scale: float = 1.0,
        groups: Groups = None,
        pin_layout: bool = True,
    ) -> Tensors:
        output = None if torch.is_tensor(inputs) else inputs
        totals = self._node("all_reduce", reduce_type, inputs, groups, output, scale)
        return _deliver(totals, inputs, output)

    def all_gather(
        self,
        value: Tensors,
        dim: int = 0,
        groups: Groups = None,
        output: Tensors | None = None,
        pin_layout: bool = True,
        *_ids: object,
        **_named_ids: object,
    ) -> Tensors:
        stacks = self._node(f"all_gather {dim}", GATHER, value, groups, output)
        joined = [torch.cat([*stack], dim) for stack in stacks]
        return _deliver(joined, value, output)

    def reduce_scatter(
        self,
        reduce_type: str,
        input: Tensors,
        scale: float,
        scatter_dim: int,
        shard_count: int,
        groups: Groups = None,
        output: Tensors | None = None,
        *_layout: object,
        **_options: object,
    ) -> Tensors:
        totals = self._node("reduce_scatter", reduce_type, input, groups, output, scale)
        place = self._members(groups).index(self._rank)
        shards = [total.chunk(shard_count, scatter_dim)[place].clone() for total in totals]
        return _deliver(shards, input, output)

    def all_to_all(
        self,
        value: torch.Tensor,
        split_dimension: int,
        concat_dimension: int,
        split_count: int,
        groups: Groups = None,
        pin_layout: bool = True,
    ) -> Tensors:
        [stack] = self._node("all_to_all", GATHER, value, groups)
        place = self._members(groups).index(self._rank)
        mine = [part.chunk(split_count, split_dimension)[place] for part in stack]
        return torch.cat(mine, concat_dimension)

    def collective_permute(self, value: torch.Tensor, pairs: Sequence[Sequence[int]]) -> Tensors:
        [stack] = self._node("collective_permute", GATHER, value, None)
        source = next((source for source, target in pairs if target == self._rank), len(stack))
        # By an index that is data: a core that is sent nothing must still launch the collective.
        padded = torch.cat([stack, torch.zeros_like(stack[:1])])
        return padded.index_select(0, _upload([source]))[0].clone()

    def _node(
        self,
        what: str,
        kind: str,
        value: Tensors,
        groups: Groups,
        output: Tensors | None = None,
        scale: float = 1,
    ) -> list[torch.Tensor]:
        """Add a collective to the graph, and return its result for each tensor.

        That is the tensor's reduction, or for a gather every member's tensor, stacked.
        """
        tensors, members = listed(value), self._members(groups)
        traced = self._transport.being_traced()
        operands = ", ".join(f"{str(t.dtype).removeprefix('torch.')}{[*t.shape]}" for t in tensors)
        collective = dataclasses.replace(traced, members=members, operands=operands, kind=kind)
        # The header is an operand, since a constant would compile anew for every step.
        header = self._transport.header(
            TracedCollective(collective, what, scale, is_in_place=output is not None)
        )
        follows = self._graph_token if self._token is None else self._token
        stacked = [len(members)] if kind == GATHER else []
        *results, self._token = _XLAC._xla_custom_call(
            [_upload(header), *tensors, _upload([0]) if follows is None else follows],
            f"xla_magics_{GATHER if kind == GATHER else 'reduce'}",
            [*([*stacked, *tensor.shape] for tensor in tensors), [1]],
            [*(tensor.dtype for tensor in tensors), torch.int32],
            False,  # has side effects
            "",  # the back end's configuration
            ffi.API_VERSION,
            {},  # attributes
        )
        return list(results)

    def _end_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        if self._token is not None:
            # Kept, the token would launch a collective that nothing needs, which a TPU does not.
            self._token = None
            # This makes the CPU, which can run two graphs at once, run them in order.
            earlier = _upload([0]) if self._graph_token is None else self._graph_token
            self._graph_token = earlier + 1
        original(*args, **kwargs)

    def _forget_step(self, original: Callable[..., Any], *args: Any) -> None:
        self._token = self._graph_token = None  # torch.compile leaves them without values
        original(*args)

    def _members(self, groups: Groups) -> tuple[int, ...]:
        """Return the ranks of the group that this core is in."""
        return next(tuple(group) for group in groups or [self._world] if self._rank in group)


def _upload(numbers: list[int]) -> torch.Tensor:
    return torch.tensor(numbers, dtype=torch.int32, device="cpu").to(torch_xla.device())


def _deliver(results: list[torch.Tensor], like: Tensors, output: Tensors | None) -> Tensors:
    """Return the results in `output` if there is one, or else singly or listed, as `like` is."""
    if output is None:
        return results[0] if torch.is_tensor(like) else results
    with torch.no_grad():
        for target, result in zip(listed(output), results, strict=True):
            target.copy_(result)
    return output
