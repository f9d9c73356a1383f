"""How a state is loaded into an optimizer, and into one that wraps another."""

from collections.abc import Iterator
from typing import Any

import torch

from xla_magics.sharing.values.arrays import is_optimizer
from xla_magics.sharing.values.identity import is_users_class


def load_state_dict(part: Any, state: Any) -> None:
    """Load any part's state. An optimizer in it keeps the lists and dicts that it has.

    torch replaces them. A wrapper such as SAM shares them with the optimizer that steps, and a
    scheduler's rates would then no longer reach that one.
    """
    optimizers = [*optimizers_in(part)]
    groups = [vars(each).get("param_groups") for each in optimizers]
    states = [vars(each).get("state") for each in optimizers]
    part.load_state_dict(state)
    for optimizer, old_groups, old_state in zip(optimizers, groups, states, strict=True):
        if old_groups is not None and len(old_groups) == len(optimizer.param_groups):
            for old, new in zip(old_groups, optimizer.param_groups, strict=True):
                _refill(old, new)
            optimizer.param_groups = old_groups
        if isinstance(old_state, dict):
            _refill(old_state, optimizer.state)
            optimizer.state = old_state


def optimizers_in(part: object) -> Iterator[torch.optim.Optimizer]:
    """The part itself if it is an optimizer, and the optimizers that it wraps."""
    found = [part]
    for holder in found:
        if is_optimizer(holder):
            yield holder
        for each in getattr(holder, "__dict__", {}).values():
            if is_optimizer(each) and not any(each is known for known in found):
                found.append(each)


def have_the_same_groups(one: Any, other: Any) -> bool:
    """Whether both are optimizers with one set of rates, as a wrapper and its inner one are."""
    if not (is_optimizer(one) and is_optimizer(other)):
        return False
    return [id(group) for group in one.param_groups] == [id(group) for group in other.param_groups]


def saves_its_state(optimizer: torch.optim.Optimizer) -> bool:
    """Whether an optimizer's `state_dict` is sure to include its `state`.

    It is not where the user has written that method.
    """
    kind = type(optimizer)
    return kind.state_dict is torch.optim.Optimizer.state_dict or not is_users_class(kind)


def _refill(old: dict[Any, Any], new: dict[Any, Any]) -> None:
    """Give `old` the items of `new`, in place."""
    if new is not old:
        old.clear()
        old.update(new)
