"""Follow the cell's modules: name what each traces."""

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
    def __init__(self, on_call: Callable[[nn.Module, int], None]) -> None:
        """`on_call` gets each model that is called on the device, with a serial number."""
        self._on_call, self._numbers = on_call, itertools.count()
        self._serials: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self._paths: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._scopes: list[Any] = []  # a scope lasts as long as its object
        self._backward_scope: Any = None
        self._stage_scope: Any = None
        self.roots: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.saw_autocast = self.has_batch_norm = False
        self.gives_names = True
        self.rows: int | None = None  # of the first tensor that the latest call was given

    def install(self) -> None:
        nn.modules.module.register_module_forward_pre_hook(self._enter)
        nn.modules.module.register_module_forward_hook(self._leave, always_call=True)

    def begin_stage(self, stage: str) -> None:
        """Scopes are a stack, so the stage cannot change while a module is at work."""
        if not self._scopes and self._backward_scope is None:
            self._stage_scope = None
            if stage != FORWARD:
                self._stage_scope = _XLAC.profiler.scope_pusher(scope_name(stage))

    def _enter(self, module: nn.Module, inputs: Any) -> None:
        if module not in self._paths:
            self.roots.add(module)
            for path, member in module.named_modules(prefix=type(module).__name__):
                self._paths[member] = path
                self.has_batch_norm |= isinstance(member, nn.modules.batchnorm._BatchNorm)
        outermost = not self._scopes and self._backward_scope is None
        if outermost and has_weights_on_device(module):  # a loss or a metric is no model
            self._on_call(module, self._serials.setdefault(module, next(self._numbers)))
            self.rows = None
        if self.rows is None:
            self.rows = next((len(t) for t in inputs if torch.is_tensor(t) and t.dim()), None)
        name = scope_name(FORWARD, self._paths[module])
        self._scopes.append(_XLAC.profiler.scope_pusher(name) if self.gives_names else None)

    def _leave(self, module: nn.Module, inputs: Any, outputs: Any) -> None:
        del self._scopes[-1:]  # `_enter` may have ended the trace
        self.saw_autocast |= torch.is_autocast_enabled("xla")  # --bf16's begins after `_enter`
        if not self.gives_names:
            return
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

    def _enter_backward(self, path: str, gradients: Any) -> None:
        self._backward_scope = None  # scopes are a stack: close before opening
        self._backward_scope = _XLAC.profiler.scope_pusher(scope_name(BACKWARD, path))

    def _leave_backward(self, inputs: Any, outputs: Any) -> None:
        self._backward_scope = None
