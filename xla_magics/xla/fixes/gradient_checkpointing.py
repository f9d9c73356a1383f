"""Has torch_xla's gradient checkpointing do the work of torch's, which in 2.8 fails on XLA.

torch_xla's puts a barrier before the recomputation, without which the compiler would merge it with
the forward pass. It follows only tensors that are arguments or results of their own, so those
inside a container are taken out for it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch_xla.utils.checkpoint import checkpoint

from xla_magics.base.patching import Wrapping
from xla_magics.errors import XlaMagicsError

_OPTIONS = ("use_reentrant", "context_fn", "determinism_check", "debug", "early_stop")


def wrappings() -> list[Wrapping]:
    """Return this fix, to give to `wrap_everywhere`."""
    return [(torch.utils.checkpoint, "checkpoint", _checkpoint)]


def _checkpoint(original: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
    keywords = {name: value for name, value in kwargs.items() if name not in _OPTIONS}
    keeps_draws = keywords.pop("preserve_rng_state", True)
    call, arguments = function, args
    if isinstance(function, functools.partial):  # as transformers passes a layer's keywords
        call = function.func
        arguments = (*function.args, *args)
        keywords = function.keywords | keywords
    leaves, layout = tree_flatten((arguments, keywords))
    device = next((leaf.device for leaf in leaves if torch.is_tensor(leaf) and leaf.is_xla), None)
    if device is None:
        return original(function, *args, **kwargs)
    if not torch.is_grad_enabled():
        return call(*arguments, **keywords)
    layouts = []

    def run(anchor: torch.Tensor, *flat: Any) -> tuple[Any, ...]:
        positional, named = tree_unflatten(flat, layout)
        results, result_layout = tree_flatten(call(*positional, **named))
        layouts.append(result_layout)
        for result in results:
            _check_is_followed(result)
        return anchor * 1, *results

    # Where no input needs a gradient, as above frozen layers, the block's weights would get none.
    anchor = torch.zeros((), device=device, requires_grad=True)
    with _casting_afresh():
        _, *results = checkpoint(run, anchor, *leaves, preserve_rng_state=keeps_draws)
    return tree_unflatten(results, layouts[0])


@contextlib.contextmanager
def _casting_afresh() -> Iterator[None]:
    """Switch off autocast's cache meanwhile.

    The first pass has no gradients, and autocast would reuse its casts where gradients are due.
    """
    was_caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_caching)


def _check_is_followed(result: Any) -> None:
    """Refuse a result whose tensors are inside an object, where torch_xla would not find them."""
    if torch.is_tensor(result):
        return
    parts = getattr(result, "__dict__", {}).values()
    if any(torch.is_tensor(part) and part.is_floating_point() for part in parts):
        raise XlaMagicsError(
            f"A checkpointed function returned a `{type(result).__name__}`, whose tensors would "
            "get no gradients on XLA. Return them in a tuple or a dict."
        )
