"""Checks and corrections that stand before the collectives.

The same ones stand before a chip's collectives, a rehearsal's and a trace's, so that all three
agree, and a rehearsal checks no argument of its own. With torch_xla 2.8 and 2.9, they:

- refuse the arguments that `collective_checks` finds;
- refuse a step that mixes pinned and unpinned layouts, which XLA cannot compile;
- keep a view and its base in step, since the collectives bypass functionalization;
- refuse a backward pass through a collective, which would silently drop the gradient.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_xla.utils.utils import getenv_as

from xla_magics.base.patching import wrap
from xla_magics.errors import XlaMagicsError
from xla_magics.xla.collective_checks import CollectiveCall, Gradients, listed

# Taken on import: a rehearsal replaces the functions.
SIGNATURES = {
    name: inspect.signature(getattr(xm, name))
    for name in (
        *("all_reduce", "all_gather", "reduce_scatter", "all_to_all"),
        *("collective_broadcast", "collective_permute"),
    )
}


def bind(name: str, *args: Any, **kwargs: Any) -> CollectiveCall:
    """Return a call of the collective `xm.<name>`, with its arguments by name."""
    bound = SIGNATURES[name].bind(*args, **kwargs)
    bound.apply_defaults()
    return CollectiveCall(name, bound.arguments, xr.world_size())


class Safeguards:
    """The wrappers of the collectives. `here` names the user's line, and `note` tells the user."""

    def __init__(self, here: Callable[[], str], note: Callable[[str], None]) -> None:
        self._here = here
        self._note = note
        # For each device, whether the step's first all-reduce pins its layout, and where it is.
        self._first: dict[torch.device, tuple[bool, str]] = {}

    def install(self) -> None:
        for name in SIGNATURES:
            wrap(xm, name)(functools.partial(torch.compiler.disable(self._call), name))
        # So that a message can name `xm.optimizer_step`, and not the all-reduce inside it.
        wrap(xm, "_fetch_gradients")(lambda original, optimizer: Gradients(original(optimizer)))
        wrap(torch_xla._XLAC, "_set_all_reduce_token")(self._set_token)

    def _call(self, name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = bind(name, *args, **kwargs)
        is_alone = call.world_size == 1 and not getenv_as("XLA_ALWAYS_ALLREDUCE", bool, False)
        # SPMD's groups are of devices, and torch_xla skips an all-reduce of one core.
        if xr.is_spmd() or (is_alone and name in ("all_reduce", "collective_broadcast")):
            return original(*args, **kwargs)
        what = "xm.optimizer_step" if isinstance(call.value, Gradients) else name
        place = f"`{what}` at {self._here()}"
        if problem := call.problem() or self._mixed_layouts(call, place):
            raise XlaMagicsError(f"{place} {problem}.")
        inputs = _with_aliases(call.tensors, call)
        targets = inputs if call.targets is call.value else _with_aliases(call.targets, call)
        for tensor in (*inputs, *targets):
            torch._sync(tensor)
        result = original(*args, **kwargs)
        for target in targets:
            self._write_through(target, call, place)
        if call.targets or result is None or (is_alone and call.is_all_reduce):
            return result
        pairs = zip(call.tensors, listed(result), strict=True)
        results = [_without_gradient(tensor, each, place) for tensor, each in pairs]
        return results[0] if call.is_single else results

    def _mixed_layouts(self, call: CollectiveCall, place: str) -> str | None:
        """Return the problem, if this all-reduce and the step's first differ in `pin_layout`."""
        if not call.is_all_reduce:
            return None
        is_pinned = bool(call.given["pin_layout"])
        was_pinned, other = self._first.setdefault(call.tensors[0].device, (is_pinned, place))
        if is_pinned == was_pinned:
            return None
        return (
            f"shares a step with {other}, and only one of them pins its layout, which XLA cannot "
            f"compile. torch.distributed never does. Pass `pin_layout=False` to "
            f"{place if is_pinned else other}, or call `torch_xla.sync()` between the two"
        )

    def _set_token(self, original: Callable[..., Any], device: str, token: Any) -> None:
        """Forget the step's first all-reduce when a sync drops the token that chains them."""
        if token is None:
            self._first.pop(torch_xla.device(), None)
        original(device, token)

    def _write_through(self, target: torch.Tensor, call: CollectiveCall, place: str) -> None:
        """Pass what a collective wrote to a tensor on to its base and its views."""
        torch._functionalize_commit_update(target)
        if _is_a_part(target) and not isinstance(call.value, Gradients):
            self._note(
                f"{place} writes to a view. xla_magics passes that on to the view's base, and "
                "torch_xla alone does not: for a script, use a `.clone()` and copy it back."
            )


def _with_aliases(tensors: Sequence[torch.Tensor], call: CollectiveCall) -> list[Any]:
    """Return those of a call's tensors that may have a base or views to keep in step.

    Functionalization would do that, but torch_xla's collectives bypass it. A gradient with a buffer
    of its own is left out: nothing else reads it, so that graph stays torch_xla's.
    """
    functional = filter(torch._is_functional_tensor, tensors)
    return [*filter(_is_a_part, functional)] if isinstance(call.value, Gradients) else [*functional]


def _is_a_part(tensor: torch.Tensor) -> bool:
    """Whether a tensor is a view of part of a larger one."""
    return bool(tensor.nbytes < tensor.untyped_storage().nbytes())


def _without_gradient(tensor: torch.Tensor, result: torch.Tensor, place: str) -> Any:
    """Return a collective's result, made to raise if a backward pass reaches it."""
    is_tracked = tensor.requires_grad and torch.is_grad_enabled()
    return _RefuseBackward.apply(tensor, [result], place) if is_tracked else result


class _RefuseBackward(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, result: list[torch.Tensor], place: str) -> Any:
        context.place = place
        return result[0].detach()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        raise XlaMagicsError(
            f"The backward pass has reached {context.place}, where torch_xla would silently drop "
            "the gradient. Use `all_reduce` or `all_gather` of `torch_xla.core.functions`, or give "
            "the collective `.detach()` of its tensor if no gradient is meant to pass."
        )
