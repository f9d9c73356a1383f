"""The user's hooks on models and weights. They are code, so a save cannot hold one."""

import functools
from collections.abc import Iterable
from typing import Any

import torch

from xla_magics.base.frames import is_users_code
from xla_magics.sharing.values.identity import is_users_class
from xla_magics.training.checkpoint.carried.baseline import Mark

_TABLES = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_post_accumulate_grad_hooks",
)


class HookCounts:
    """How many hooks each model and weight had when the loop, the epoch and the pass began."""

    def __init__(self, marks: Iterable[Mark]) -> None:
        self._marks = [m for m in marks if issubclass(m.kind, (torch.nn.Module, torch.Tensor))]
        self._at_the_start = self._at_the_epoch = self._at_the_pass = self._count()

    def begin_epoch(self) -> None:
        self._at_the_epoch = self._count()

    def begin_pass(self) -> None:
        self._at_the_pass = self._count()

    def changed(self, is_in_a_pass: bool) -> list[Mark]:
        """Those that a resumed run would give other hooks. It runs the epoch's first lines anew."""
        now = self._count()
        spans = [(self._at_the_start, now)]
        if is_in_a_pass:
            spans = [(self._at_the_start, self._at_the_epoch), (self._at_the_pass, now)]
        return [mark for mark in now if any(old[mark] != new[mark] for old, new in spans)]

    def _count(self) -> dict[Mark, int]:
        """An object that is gone is left out."""
        holders = ((mark, mark.reference and mark.reference()) for mark in self._marks)
        return {mark: _count_on(holder) for mark, holder in holders if holder is not None}


def _count_on(holder: Any) -> int:
    tables = filter(None, (getattr(holder, name, None) for name in _TABLES))
    return sum(_is_the_users(hook) for table in tables for hook in table.values())


def _is_the_users(hook: Any) -> bool:
    """A library may add its own on a model's first call, as it will in a resumed run."""
    function = hook.func if isinstance(hook, functools.partial) else hook
    if code := getattr(function, "__code__", None):
        return is_users_code(code)
    return is_users_class(type(function))
