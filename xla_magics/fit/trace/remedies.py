"""Write lines that save memory, in the user's own names, and run them inside a trace.

The text that is run is the text that the advice prints, so a line that fails never gets a figure.
"""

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


class _UserVariable(NamedTuple):
    name: str
    value: Any
    place: str  # " in `train`", or empty at the top level of a cell


class Remedies:
    """Applies one remedy to the cell as it is traced, and keeps the lines that it ran in `code`."""

    def __init__(self, remedy: Remedy) -> None:
        self._remedy = remedy
        self.code = ""
        self._checkpointed: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def before_call(self, model: nn.Module) -> None:
        """Switch on gradient checkpointing before a model first trains, if that is the remedy."""
        is_due = self._remedy == "checkpointing" and torch.is_grad_enabled()
        if is_due and model not in self._checkpointed:
            variable = _find_variable(
                lambda each: isinstance(each, nn.Module) and model in each.modules()
            )
            self._checkpointed.update(variable.value.modules())
            self._run(_checkpointing_code(variable), variable)

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        """Drop the gradients right after an update, if that is the remedy."""
        if self._remedy == "gradients":
            variable = _find_variable(lambda each: each is optimizer)
            where = f"right after its step{variable.place}, before any sync"
            self._run(f"{variable.name}.zero_grad()  # {where}", variable)

    def _run(self, code: str, variable: _UserVariable) -> None:
        exec(code, {variable.name: variable.value})
        if code not in self.code:
            self.code = f"{self.code}\n{code}".strip()


def _checkpointing_code(variable: _UserVariable) -> str:
    """Return a library's own call for this model, or else lines for its largest list of blocks."""
    where = f"before training{variable.place}"
    # Each module, by the expression that reaches it: `model.layers.0` is `model.layers[0]`.
    members = {
        re.sub(r"\.(\d+)", r"[\1]", path): module
        for path, module in variable.value.named_modules(prefix=variable.name)
    }
    for path, module in members.items():
        for library in INTEGRATIONS:
            if call := library.checkpointing_call(module):
                return f"{path}.{call}  # {where}"
    stacks = [
        path
        for path, module in members.items()
        if isinstance(module, nn.ModuleList | nn.Sequential)
    ]
    if not stacks:
        raise XlaMagicsError("The model has no list of blocks.")
    blocks = max(stacks, key=lambda path: len(list(members[path].parameters())))
    return _IMPORTS + _EACH_BLOCK.format(blocks=blocks, where=where)


def _find_variable(is_wanted: Callable[[object], bool]) -> _UserVariable:
    """Return a variable of the user's with a wanted value, from the outermost scope with one."""
    for frame in reversed(list(notebook_frames())):
        function = frame.f_code.co_name
        is_top_level = function == "<module>"
        names = [*frame.f_globals.items()] if is_top_level else function_locals(frame)
        for name, value in names:
            if name != "self" and is_wanted(value):
                return _UserVariable(name, value, "" if is_top_level else f" in `{function}`")
    raise XlaMagicsError("No variable holds it.")
