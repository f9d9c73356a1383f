"""Finds the calls of a collective on which torch_xla crashes, fails late, or gives a wrong result.

Each check returns a problem with its fix, as the end of a sentence that begins with the call, or
None. tests/integration/xla/test_same_as_torch_xla.py compares them with torch_xla itself.
"""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

_REDUCTIONS = ("sum", "mul", "min", "max", "and", "or")


class Gradients(list[torch.Tensor]):
    """An optimizer's gradients on their way to an all-reduce, told apart by their type."""


@dataclass(frozen=True)
class CollectiveCall:
    """One call of a collective of `xm`, with its arguments."""

    name: str
    given: Mapping[str, Any]  # by torch_xla's names, with its defaults
    world_size: int

    @property
    def value(self) -> Any:
        """The tensor or the tensors that it was given, under whichever name."""
        names = ("inputs", "input", "value", "tensors")
        return next(self.given[name] for name in names if name in self.given)

    @property
    def tensors(self) -> Sequence[Any]:
        return listed(self.value)

    @property
    def is_single(self) -> bool:
        """Whether it was given one tensor, and not a list."""
        return isinstance(self.value, torch.Tensor)

    @property
    def is_all_reduce(self) -> bool:
        """Whether torch_xla's graph has an all-reduce for it.

        A pinned gather sums padded tensors.
        """
        if self.name == "all_gather":
            is_returned = self.is_single and self.given["output"] is None
            return is_returned and bool(self.given["pin_layout"])
        return self.name in ("all_reduce", "collective_broadcast")

    @property
    def targets(self) -> Sequence[Any]:
        """The tensors that it writes to."""
        if self.name == "all_reduce" and not self.is_single:
            return self.tensors
        return [] if self.given.get("output") is None else listed(self.given["output"])

    def problem(self) -> str | None:
        """Return the first problem that a check finds, or None."""
        for check in _CHECKS:
            if problem := check(self):
                return problem
        return None


def listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _check_operands(call: CollectiveCall) -> str | None:
    if isinstance(call.value, Gradients) and not call.value:
        return (
            "has no gradient to average, which crashes torch_xla. Call `loss.backward()` before "
            "the optimizer's step, on every core, and `zero_grad()` after it"
        )
    kinds = {
        "all_reduce": (torch.Tensor, list, tuple),
        "collective_broadcast": (list, tuple),
        "all_to_all": (torch.Tensor,),
        "collective_permute": (torch.Tensor,),
    }.get(call.name, (torch.Tensor, list))
    if not isinstance(call.value, kinds):
        names = " or a ".join(kind.__name__ for kind in kinds)
        return f"takes a {names}, not a {type(call.value).__name__}"
    if not call.tensors:
        return "got an empty list, which crashes torch_xla. Skip the call on every core"
    if not all(torch.is_tensor(each) and each.is_xla for each in (*call.tensors, *call.targets)):
        return "takes XLA tensors: move them with `.to(device)`"
    if call.is_all_reduce:
        return None
    # torch_xla makes its token from the first tensor of each dtype.
    firsts = {tensor.dtype: tensor for tensor in reversed(call.tensors)}
    if not all(tensor.numel() for tensor in firsts.values()):
        return "got a tensor with no elements, which crashes torch_xla. Skip the call on every core"
    if call.name in ("all_gather", "reduce_scatter") and not call.is_single:
        return "of a list needs `pin_layout=False`" if call.given["pin_layout"] else None
    return None


def _check_reduction(call: CollectiveCall) -> str | None:
    kind, scale = call.given.get("reduce_type", "sum"), call.given.get("scale", 1)
    if kind not in _REDUCTIONS:
        return f"reduces with one of {', '.join(_REDUCTIONS)}, not {kind!r}"
    for dtype in dict.fromkeys(tensor.dtype for tensor in call.tensors):
        is_whole = not (dtype.is_floating_point or dtype.is_complex)
        if (kind in ("and", "or") and not is_whole) or (dtype.is_complex and kind != "sum"):
            return f"cannot reduce {dtype} with {kind!r}"
        if is_whole and scale % 1:
            return (
                f"would cut `scale={scale:g}` to {int(scale)} for {dtype}. "
                "Pass `.float()` of the tensor, or scale the result"
            )
    return None


def _check_groups(call: CollectiveCall) -> str | None:
    groups, ranks = call.given.get("groups"), [*range(call.world_size)]
    if groups is not None and not groups and call.name == "all_gather" and call.is_all_reduce:
        return "fails on empty `groups`. For all cores, leave `groups` out"
    if not groups:
        return None
    if not (isinstance(groups, list) and all(isinstance(each, Sequence) for each in groups)):
        return f"takes `groups` as a list of lists, such as {[ranks]}, not {groups}"
    if sorted(rank for group in groups for rank in group) != ranks or not all(groups):
        return (
            f"needs each of the {len(ranks)} ranks in exactly one of its groups, and XLA does not "
            f"compile {groups}. Call the `xm` function on every core, with all the groups"
        )
    if not call.is_all_reduce and len(set(map(len, groups))) > 1:
        return f"needs groups of one size, not {groups}"
    return None


def _check_gather(call: CollectiveCall) -> str | None:
    if call.name != "all_gather":
        return None
    if any(tensor.dim() == 0 for tensor in call.tensors):
        return "fails on a tensor with no dimensions: gather `value.reshape(1)`"
    counts = collections.Counter(tensor.dtype for tensor in call.tensors)
    if len(counts) > 1 and 1 in counts.values():
        return "crashes torch_xla on this mix of dtypes: make one call for each"
    return _check_dimension(call, "dim", counts_back=call.is_single)


def _check_split(call: CollectiveCall) -> str | None:
    if call.name == "reduce_scatter":
        dims, count = ["scatter_dim"], "shard_count"
    elif call.name == "all_to_all":
        dims, count = ["split_dimension", "concat_dimension"], "split_count"
    else:
        return None
    for dim in dims:
        if problem := _check_dimension(call, dim):
            return problem
    members = _group_size(call)
    if call.given[count] != members:
        return f"needs `{count}={members}`, one part for each core, not {call.given[count]}"
    for size in (tensor.shape[call.given[dims[0]]] for tensor in call.tensors):
        if size % members:
            return f"splits a dimension of size {size}, which is not a multiple of {members}"
    return None


def _check_output(call: CollectiveCall) -> str | None:
    if call.given.get("output") is None:
        return None
    wanted = []
    for tensor in call.tensors:
        shape = [*tensor.shape]
        if call.name == "all_gather":
            shape[call.given["dim"]] *= _group_size(call)
        else:
            shape[call.given["scatter_dim"]] //= _group_size(call)
        wanted.append(f"{tensor.dtype}{shape}")
    found = [f"{target.dtype}{[*target.shape]}" for target in call.targets]
    if found != wanted or torch.is_tensor(call.given["output"]) != call.is_single:
        return f"needs an `output` of {', '.join(wanted)}, not {', '.join(found)}"
    return None


def _check_pairs(call: CollectiveCall) -> str | None:
    for ranks in zip(*call.given.get("pairs", ()), strict=True):
        if len({*ranks} & {*range(call.world_size)}) < len(ranks):
            return f"takes each of the {call.world_size} ranks once at most on each side of `pairs`"
    return None


def _check_dimension(call: CollectiveCall, name: str, counts_back: bool = False) -> str | None:
    """Check the argument `name`, a dimension, which may be negative only if `counts_back`."""
    dim, count = call.given[name], min(tensor.dim() for tensor in call.tensors)
    lowest = -count if counts_back else 0
    if lowest <= dim < count:
        return None
    if -count <= dim < 0:
        return f"fails on a negative `{name}`: write {count + dim} for {dim}"
    return f"got `{name}={dim}` for a tensor with {count} dimensions"


def _group_size(call: CollectiveCall) -> int:
    groups = call.given["groups"]
    return len(groups[0]) if groups else call.world_size


_CHECKS = (
    _check_operands,
    _check_reduction,
    _check_groups,
    _check_gather,
    _check_split,
    _check_output,
    _check_pairs,
)
