"""Lines that save memory, in the user's names. A trace runs them as they are printed."""

import re
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from xla_magics.base.frames import function_locals, notebook_frames
from xla_magics.errors import XlaMagicsError
from xla_magics.fit.trace_jobs import Remedy
from xla_magics.integrations.registry import INTEGRATIONS

_EACH_BLOCK = """\
for block in {blocks}:  # {where}
    block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)"""
_IMPORTS = "import functools\nfrom torch.utils.checkpoint import checkpoint\n"


class _Found(NamedTuple):
    name: str
    value: Any
    place: str


class Remedies:
    def __init__(self, remedy: Remedy) -> None:
        self._remedy, self.code = remedy, ""
        self._checkpointed: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def before_call(self, model: nn.Module) -> None:
        is_due = self._remedy == "checkpointing" and torch.is_grad_enabled()
        if is_due and model not in self._checkpointed:
            found = _variable(lambda each: isinstance(each, nn.Module) and model in each.modules())
            self._checkpointed.update(found.value.modules())
            self._run(_checkpointing(found), found)

    def after_update(self, optimizer: Any) -> None:
        if self._remedy == "gradients":
            found = _variable(lambda each: each is optimizer)
            where = f"right after its step{found.place}, before any sync"
            self._run(f"{found.name}.zero_grad()  # {where}", found)

    def _run(self, code: str, found: _Found) -> None:
        exec(code, {found.name: found.value})
        self.code = self.code if code in self.code else f"{self.code}\n{code}".strip()


def _checkpointing(found: _Found) -> str:
    where = f"before training{found.place}"
    members = {
        re.sub(r"\.(\d+)", r"[\1]", path): module
        for path, module in found.value.named_modules(prefix=found.name)
    }
    for path, module in members.items():
        for library in INTEGRATIONS:
            if call := library.checkpointing_call(module):
                return f"{path}.{call}  # {where}"
    stacks = [path for path, m in members.items() if isinstance(m, nn.ModuleList | nn.Sequential)]
    if not stacks:
        raise XlaMagicsError("The model has no list of blocks.")
    blocks = max(stacks, key=lambda path: len(list(members[path].parameters())))
    return _IMPORTS + _EACH_BLOCK.format(blocks=blocks, where=where)


def _variable(is_it: Callable[[Any], bool]) -> _Found:
    """In the outermost scope that has one."""
    for frame in reversed(list(notebook_frames())):
        function = frame.f_code.co_name
        names = [*frame.f_globals.items()] if function == "<module>" else function_locals(frame)
        for name, value in names:
            if name != "self" and is_it(value):
                return _Found(name, value, "" if function == "<module>" else f" in `{function}`")
    raise XlaMagicsError("No variable holds it.")
