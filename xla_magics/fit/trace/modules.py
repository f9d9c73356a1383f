"""Follow the cell's modules, so that each traced operation is named by its module and stage."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch_xla import _XLAC

from xla_magics.base.type_checks import has_weights_on_device
from xla_magics.fit.hlo.traced_module import scope_name
from xla_magics.fit.trace_records import BACKWARD, FORWARD


class Modules:
    """Hooks every module's forward and backward pass, and opens a profiler's scope around each.

    torch_xla writes the open scopes into each instruction that it traces. A scope stays open for as
    long as its object lives, and scopes must close in the reverse order of their opening.
    """

    def __init__(self, on_call: Callable[[nn.Module, int], None]) -> None:
        """`on_call` gets each model that is called on the device, with a serial number."""
        self._on_call = on_call
        self._numbers = itertools.count()
        self._serials: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self._paths: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._scopes: list[object] = []  # one for each module that is in its forward pass
        self._backward_scope: object = None
        self._stage_scope: object = None
        # The modules that were called before any module that holds them.
        self.roots: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.saw_autocast = False
        self.has_batch_norm = False
        self.gives_names = True  # the stopwatch switches this off, since naming is slow
        self.rows: int | None = None  # of the first tensor that the latest call was given

    def install(self) -> None:
        nn.modules.module.register_module_forward_pre_hook(self._enter)
        nn.modules.module.register_module_forward_hook(self._leave, always_call=True)

    def begin_stage(self, stage: str) -> None:
        """Tag what follows with this stage, unless a module's scope is open above the last one."""
        if not self._is_in_a_module:
            self._stage_scope = None
            if stage != FORWARD:
                self._stage_scope = _XLAC.profiler.scope_pusher(scope_name(stage))

    @property
    def _is_in_a_module(self) -> bool:
        return bool(self._scopes) or self._backward_scope is not None

    def _add_root(self, root: nn.Module) -> None:
        self.roots.add(root)
        for path, member in root.named_modules(prefix=type(root).__name__):
            self._paths[member] = path
            self.has_batch_norm |= isinstance(member, nn.modules.batchnorm._BatchNorm)

    def _enter(self, module: nn.Module, inputs: tuple[object, ...]) -> None:
        if module not in self._paths:
            self._add_root(module)
        # A loss or a metric has no weights, and so is no model.
        if not self._is_in_a_module and has_weights_on_device(module):
            self._on_call(module, self._serials.setdefault(module, next(self._numbers)))
            self.rows = None
        if self.rows is None:
            self.rows = _rows_of(inputs)
        name = scope_name(FORWARD, self._paths[module])
        self._scopes.append(_XLAC.profiler.scope_pusher(name) if self.gives_names else None)

    def _leave(self, module: nn.Module, inputs: object, outputs: object) -> None:
        del self._scopes[-1:]  # there may be none, if `_enter` ended the trace
        # This is checked on the way out, because the autocast of --bf16 begins after `_enter`.
        self.saw_autocast |= torch.is_autocast_enabled("xla")
        if self.gives_names:
            self._hook_backward(module, outputs)

    def _hook_backward(self, module: nn.Module, outputs: object) -> None:
        """Have each new autograd node behind a module's outputs run inside that module's scope."""
        enter = functools.partial(self._enter_backward, self._paths[module])
        # What is untagged here was made by this module, or just before it by its caller.
        nodes: list[Any] = [leaf.grad_fn for leaf in tree_leaves(outputs) if torch.is_tensor(leaf)]
        while nodes:
            node = nodes.pop()
            if node is not None and node.next_functions and "module" not in node.metadata:
                node.metadata["module"] = True
                node.register_prehook(enter)
                node.register_hook(self._leave_backward)
                nodes.extend(following for following, _ in node.next_functions)

    def _enter_backward(self, path: str, gradients: object) -> None:
        self._backward_scope = None  # scopes are a stack: close before opening
        self._backward_scope = _XLAC.profiler.scope_pusher(scope_name(BACKWARD, path))

    def _leave_backward(self, inputs: object, outputs: object) -> None:
        self._backward_scope = None


def _rows_of(inputs: tuple[object, ...]) -> int | None:
    """Return the length of the first tensor among the inputs that is not a scalar."""
    for value in inputs:
        if isinstance(value, torch.Tensor) and value.dim():
            return len(value)
    return None
