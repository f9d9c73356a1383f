"""Connects torch_xla's part of a training loop to the features in `training`.

torch_xla 2.8 and 2.9 have no hook for any of these calls, so each is wrapped.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch_xla.core.xla_model as xm
from torch_xla import _XLAC
from torch_xla.distributed.parallel_loader import PerDeviceLoader

from xla_magics.base.import_patches import on_import
from xla_magics.base.patching import wrap
from xla_magics.training import observer
from xla_magics.training.accumulation import hooks


def observe_loop(*listeners: observer.Listener) -> None:
    """Install the observer, and have it report syncs and `MpDeviceLoader`'s batches too."""
    observer.install(*listeners)
    observer.publish_syncs(_XLAC, "_xla_step_marker")
    observer.publish_batches(PerDeviceLoader, "next", lambda batches: batches._loader._cpu_loader)


def hold_back_updates(current: hooks.CurrentAccumulator) -> None:
    """Let `--accumulate` hold back each optimizer's step, and the all-reduce before it."""
    hooks.hook_steps(current)
    hooks.hook_reduction(xm, "reduce_gradients", current)


def wrap_step_closures(around: Callable[[observer.Run], Any]) -> None:
    """Hand `around` the call that runs the closures of `xm.add_step_closure` after a sync."""
    wrap(xm, "_run_step_closures")(around)


def observe_fsdp(before_sharding: Callable[[torch.nn.Module], None]) -> None:
    """Call `before_sharding` with each module whose weights FSDP is about to replace by shards."""

    def patch(fsdp: ModuleType) -> None:
        @wrap(fsdp.XlaFullyShardedDataParallel, "__init__")
        def shard(
            original: Callable[..., Any],
            wrapper: object,
            module: torch.nn.Module,
            *args: Any,
            **kwargs: Any,
        ) -> None:
            before_sharding(module)
            original(wrapper, module, *args, **kwargs)

    on_import("torch_xla.distributed.fsdp.xla_fully_sharded_data_parallel", patch)
