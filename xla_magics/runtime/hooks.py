"""Ties torch's and torch_xla's steps and updates to the core that makes them."""

from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from wrapt import register_post_import_hook

from xla_magics.base.patching import wrap
from xla_magics.runtime import current_core, moves


def install() -> None:
    _hook_step_boundaries()
    _hook_training()
    moves.install()
    register_post_import_hook(
        _hook_sharding, "torch_xla.distributed.fsdp.xla_fully_sharded_data_parallel"
    )


def _hook_step_boundaries() -> None:
    @wrap(torch_xla._XLAC, "_xla_step_marker")
    def mark_step(original: Any, *args: Any, **kwargs: Any) -> None:
        core = current_core()
        if core is None or core.probe is None:
            original(*args, **kwargs)
            return
        with core.gate.during("sync"):
            core.keeper.replica.release()
            core.launches.before_sync()
            core.probe.timer.before_sync()
            try:
                original(*args, **kwargs)
            except Exception:
                core.xla_failed = True  # even if the cell catches it, the step's tensors are gone
                raise
            # torch_xla does this after the step's closures, so not when a stop comes out of them.
            torch_xla._XLAC._set_all_reduce_token(str(core.device), None)
            core.keeper.checkpoint = None  # its buffers are donated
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
            core.stops.after_boundary()
        return context


def _hook_training() -> None:
    first_steps: set[int] = set()

    def before_update(optimizer: Any, *_: Any) -> None:
        if (core := current_core()) and core.probe:
            core.gate.before_update()
            core.passes.updates += 1
            if core.probe.update(optimizer):
                first_steps.add(id(optimizer))
                core.note_continuation(core.keeper.first_update(optimizer))
            if core.keeper.checkpoint:
                core.keeper.checkpoint.before_update(optimizer)

    def after_update(optimizer: Any, *_: Any) -> None:
        if (core := current_core()) and core.probe:
            core.gate.after_update()
            if id(optimizer) in first_steps:
                first_steps.remove(id(optimizer))
                core.probe.model.describe_optimizer(optimizer)
                core.statistics.after_first_update(optimizer)

    register_optimizer_step_pre_hook(before_update)
    register_optimizer_step_post_hook(after_update)

    @wrap(torch.autograd, "backward")
    def backward(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if (core := current_core()) and core.probe and getattr(tensors, "is_xla", False):
            core.probe.backward()
            core.gate.has_gradients = True
        original(tensors, *args, **kwargs)


def _hook_sharding(module: Any) -> None:
    @wrap(module.XlaFullyShardedDataParallel, "__init__")
    def shard(original: Any, wrapper: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        if core := current_core():
            core.keeper.replica.note_sharded(module)
        original(wrapper, module, *args, **kwargs)
