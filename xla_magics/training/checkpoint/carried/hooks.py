"""Notices when a loop adds or removes a hook. Hooks are code, so a save cannot hold one."""

import functools
from collections.abc import Iterable

import torch

from xla_magics.base.frames import is_users_code
from xla_magics.sharing.values.identity import is_users_class
from xla_magics.training.checkpoint.carried.baseline import Mark

_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_post_accumulate_grad_hooks",
)


class HookCounts:
    """How many hooks each model and weight had when the loop, the epoch and the pass began."""

    def __init__(self, marks: Iterable[Mark]) -> None:
        self._marks = [
            mark for mark in marks if issubclass(mark.kind, (torch.nn.Module, torch.Tensor))
        ]
        self._at_the_start = self._at_the_epoch = self._at_the_pass = self._count()

    def begin_epoch(self) -> None:
        self._at_the_epoch = self._count()

    def begin_pass(self) -> None:
        self._at_the_pass = self._count()

    def changed(self, is_in_a_pass: bool) -> list[Mark]:
        """The models and weights that would have other hooks in a resumed run.

        A resume in a pass runs the epoch's first lines again, so what those do is not lost.
        """
        now = self._count()
        spans = [(self._at_the_start, now)]
        if is_in_a_pass:
            spans = [(self._at_the_start, self._at_the_epoch), (self._at_the_pass, now)]
        return [mark for mark in now if any(old[mark] != new[mark] for old, new in spans)]

    def _count(self) -> dict[Mark, int]:
        """The number of the user's hooks on each object that is still alive."""
        counts = {}
        for mark in self._marks:
            holder = mark.reference() if mark.reference else None
            if holder is not None:
                counts[mark] = _count_on(holder)
        return counts


def _count_on(holder: object) -> int:
    count = 0
    for name in _HOOK_TABLES:
        if table := getattr(holder, name, None):
            count += sum(_is_the_users(hook) for hook in table.values())
    return count


def _is_the_users(hook: object) -> bool:
    """Whether the user wrote this hook.

    A library may add its own on a model's first call, as it will again in a resumed run.
    """
    function = hook.func if isinstance(hook, functools.partial) else hook
    if code := getattr(function, "__code__", None):
        return is_users_code(code)
    return is_users_class(type(function))
