"""Follow the cell's modules: name what each traces, and switch autocast on around them."""

import functools
import weakref
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch_xla import _XLAC

from xla_magics.protocol.hlo import scope_name


class Modules:
    def __init__(self, force_autocast: bool) -> None:
        self._force_autocast = force_autocast
        self._autocast: torch.autocast | None = None
        self._paths: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._scopes: list[Any] = []  # a scope lasts as long as its object
        self._backward_scope: Any = None
        self.roots: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.saw_autocast = False

    def install(self) -> None:
        nn.modules.module.register_module_forward_pre_hook(self._enter)
        nn.modules.module.register_module_forward_hook(self._leave, always_call=True)

    def end_forward(self) -> None:
        """Forced autocast covers the model and the loss, as the `with` block that we advise."""
        if self._autocast is not None:
            self._autocast.__exit__(None, None, None)
            self._autocast = None

    @property
    def has_batch_norm(self) -> bool:
        return any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in self._paths)

    def _enter(self, module: nn.Module, inputs: Any) -> None:
        if module not in self._paths:
            self.roots.add(module)
            for path, member in module.named_modules(prefix=type(module).__name__):
                self._paths[member] = path
        outermost = not self._scopes and self._backward_scope is None
        if self._force_autocast and outermost and not torch.is_autocast_enabled("xla"):
            self._autocast = torch.autocast("xla", dtype=torch.bfloat16)
            self._autocast.__enter__()
        self.saw_autocast |= torch.is_autocast_enabled("xla")
        self._scopes.append(_XLAC.profiler.scope_pusher(scope_name(self._paths[module], False)))

    def _leave(self, module: nn.Module, inputs: Any, outputs: Any) -> None:
        self._scopes.pop()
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
        self._backward_scope = _XLAC.profiler.scope_pusher(scope_name(path, True))

    def _leave_backward(self, inputs: Any, outputs: Any) -> None:
        self._backward_scope = None
