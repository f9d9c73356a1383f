"""Ties torch's and torch_xla's steps and updates to the core that makes them."""

from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from xla_magics.base.patching import wrap
from xla_magics.runtime import current_core


def install() -> None:
    _hook_step_boundaries()
    _hook_training()


def _hook_step_boundaries() -> None:
    @wrap(torch_xla._XLAC, "_xla_step_marker")
    def mark_step(original: Any, *args: Any, **kwargs: Any) -> None:
        core = current_core()
        if core is None or core.probe is None:
            original(*args, **kwargs)
            return
        with core.gate.during("sync"):
            core.launches.before_sync()
            core.probe.timer.before_sync()
            try:
                original(*args, **kwargs)
            except Exception:
                core.xla_failed = True  # even if the cell catches it, the step's tensors are gone
                raise
            # torch_xla does this after the step's closures, so not when a stop comes out of them.
            torch_xla._XLAC._set_all_reduce_token(str(core.device), None)
            core.probe.boundary()
            core.meter.after_sync()

    @wrap(xm, "_run_step_closures")
    def run_closures(original: Any) -> Any:
        core = current_core()
        if core is None or core.probe is None:
            return original()
        with core.probe.uncounted():
            context = original()
        if core.gate.phase == "running":
            core.gate.after_boundary()
        return context


def _hook_training() -> None:
    first_steps: set[int] = set()

    def before_update(optimizer: Any, *_: Any) -> None:
        if (core := current_core()) and core.probe:
            core.gate.before_update()
            core.gate.protection += 1
            core.shuffled.clear()
            if core.probe.update(optimizer):
                first_steps.add(id(optimizer))
                core.note_continuation(core.weights.first_update(optimizer))

    def after_update(optimizer: Any, *_: Any) -> None:
        if (core := current_core()) and core.probe:
            core.gate.protection -= 1
            if id(optimizer) in first_steps:
                first_steps.remove(id(optimizer))
                core.probe.model.describe_optimizer(optimizer)

    register_optimizer_step_pre_hook(before_update)
    register_optimizer_step_post_hook(after_update)

    @wrap(torch.autograd, "backward")
    def backward(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if (core := current_core()) and core.probe and getattr(tensors, "is_xla", False):
            core.probe.backward()
        original(tensors, *args, **kwargs)

    @wrap(torch.nn.Module, "_apply")
    def convert(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        before = dict(module._parameters)
        result = original(module, *args, **kwargs)
        if core := current_core():
            for name, old in before.items():
                if (new := module._parameters.get(name)) is not old:
                    core.weights.follow_move(old, new)
        return result
