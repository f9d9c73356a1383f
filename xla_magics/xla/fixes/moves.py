"""Makes `.to(device)` keep a model's parameters, as it does for a GPU.

For an XLA device, torch 2.8 makes new parameters, which unties tied weights and leaves an optimizer
with the old ones.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch_xla import _XLAC

from xla_magics.base.patching import wrap
from xla_magics.sharing.values.arrays import swap
from xla_magics.xla import memory, sharding
from xla_magics.xla.device import is_readable

# Gives a context in which a tensor changes its device, but not its values.
Moving = Callable[[torch.Tensor], contextlib.AbstractContextManager[object]]


def install(moving: Moving = contextlib.nullcontext) -> None:
    @wrap(torch.nn.Module, "_apply")
    def convert(
        original: Callable[..., Any], module: torch.nn.Module, *args: Any, **kwargs: Any
    ) -> Any:
        before = {n: (old, old.device) for n, old in module._parameters.items() if old is not None}
        _register(module)
        result = original(module, *args, **kwargs)
        for name, (old, device) in before.items():
            new = module._parameters.get(name)
            if new is old or type(new) is not torch.nn.Parameter:
                continue
            if "xla" in (device.type, new.device.type) and device != new.device:
                if old.device != new.device:  # else it is tied to one that has just moved
                    with moving(old):
                        swap(old, new)
                module._parameters[name] = old
        return result

    @wrap(torch.nn.Module, "__setstate__")
    def copy(original: Callable[..., Any], module: torch.nn.Module, state: Any) -> None:
        """Register a copy of a model, such as an EMA, which is on the device without a move."""
        original(module, state)
        _register(module)

    torch.nn.modules.module.register_module_buffer_registration_hook(_register)

    @wrap(torch.optim.Optimizer, "load_state_dict")
    def load(
        original: Callable[..., Any], optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any
    ) -> None:
        """Shard the loaded state at once. The next graph would put it whole on each core."""
        original(optimizer, *args, **kwargs)
        move_state(optimizer, moving)


def _register(module: torch.nn.Module, *_: object) -> None:
    """Remember a module, so that `memory.live_tensors` finds its weights."""
    memory.modules[id(module)] = module


def move_state(optimizer: torch.optim.Optimizer, moving: Moving = contextlib.nullcontext) -> None:
    """Put an optimizer's state where its weights are, if those have moved since it was made."""
    for weight, state in optimizer.state.items():
        if not (torch.is_tensor(weight) and isinstance(state, dict)):
            continue
        for part in filter(torch.is_tensor, state.values()):
            if part.dim() and part.is_xla != weight.is_xla:
                moved = part.detach().to(weight.device)
                with moving(part):
                    swap(part, moved)
            if part.is_xla and part.shape == weight.shape:
                _follow_sharding(part, weight)


def _follow_sharding(part: torch.Tensor, weight: torch.Tensor) -> None:
    """Shard a state tensor like its weight. Where a step made it, the compiler has done that."""
    spec = _XLAC._get_xla_sharding_spec(weight)
    if sharding.splits(spec) and sharding.shard_count(part) == 1 and is_readable(part):
        _XLAC._xla_mark_sharding(part, sharding.parse(spec))
