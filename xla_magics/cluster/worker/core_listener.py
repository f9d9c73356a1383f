"""Ties torch's and torch_xla's steps and updates to the core that makes them."""

from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
from torch.optim import Optimizer
from wrapt import register_post_import_hook

from xla_magics.base.patching import wrap
from xla_magics.cluster.worker.core import Core
from xla_magics.training.observer import Listener, Run
from xla_magics.xla import current_core, loaders
from xla_magics.xla.fixes import moves


def install() -> None:
    @wrap(xm, "_run_step_closures")
    def run_closures(original: Any) -> Any:
        core = current_core()
        if core is None or core.probe is None:
            return original()
        with core.probe.uncounted():
            device_context = original()
        if core.gate.phase == "running":
            core.stops.after_boundary()
        return device_context

    moves.install()
    register_post_import_hook(
        _hook_sharding, "torch_xla.distributed.fsdp.xla_fully_sharded_data_parallel"
    )


class CoreListener(Listener):
    def __init__(self) -> None:
        self._first_steps: set[int] = set()

    def batch(self, run: Run, batches: Any, source: Any) -> Any:
        if (core := _eager_core()) and core.probe:
            core.probe.before_sync()
            core.probe.boundary()
            core.stops.after_boundary()
        if not ((core := current_core()) and core.probe):
            return run()
        loading = core.probe.activity.loading
        try:
            batch = run()
        except StopIteration:
            loading.in_pass = None
            core.seeds.draws.end_pass(batches)
            raise
        core.note_batch(batches, batch)
        loading.taken, loading.in_pass = loading.taken + 1, loaders.place_in_pass(batches)
        return batch

    def backward(self, run: Run, roots: list[torch.Tensor]) -> None:
        is_on_device = any(getattr(root, "is_xla", False) for root in roots)
        if (core := current_core()) and core.probe and is_on_device:
            core.probe.backward()
            core.gate.has_gradients = True
        run()

    def before_update(self, optimizer: Optimizer) -> None:
        if (core := current_core()) and core.probe:
            core.gate.before_update()
            core.passes.updates += 1
            if core.probe.update(optimizer):
                self._first_steps.add(id(optimizer))
                core.note_continuation(core.objects.first_update(optimizer))
            if core.objects.checkpoint:
                core.objects.checkpoint.before_update(optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        if (core := current_core()) and core.probe:
            core.gate.after_update()
            core.statistics.after_update()
            if id(optimizer) in self._first_steps:
                self._first_steps.remove(id(optimizer))
                core.probe.model.describe_optimizer(optimizer)
            if _eager_core():
                core.stops.after_boundary()

    def sync(self, run: Run) -> None:
        core = current_core()
        if core is None or core.probe is None or core.context is None:
            run()
            return
        with core.gate.during("sync"):
            core.objects.core_heap.release()
            core.launches.before_sync()
            core.probe.before_sync()
            try:
                core.context.logged_values.before_sync()
                run()
            except Exception:
                core.xla_failed = True  # even if the cell catches it, the step's tensors are gone
                raise
            # torch_xla does this after the step's closures, so not when a stop comes out of them.
            torch_xla._XLAC._set_all_reduce_token(str(core.device), None)
            core.objects.checkpoint = None  # its buffers are donated
            core.context.logged_values.after_sync()
            core.probe.boundary()
            core.meter.after_sync()


def _eager_core() -> Core | None:
    """In eager mode no sync need end a step, so a batch or an update does."""
    core = current_core() if torch_xla.experimental.is_eager_mode() else None
    return core if core and core.gate.phase == "running" else None


def _hook_sharding(module: Any) -> None:
    @wrap(module.XlaFullyShardedDataParallel, "__init__")
    def shard(original: Any, wrapper: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        if core := current_core():
            core.objects.core_heap.note_sharded(module)
        original(wrapper, module, *args, **kwargs)
