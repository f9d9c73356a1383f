"""Installs the features' patches in a core process, and gives each what it needs of its core.

The features in `training` and `xla` know nothing of `Core`. Each declares a small protocol, which
`Core` or `CoreRun` meets, or takes a few callables. The order matters where two patches wrap the
same function: the later one is called first.

Importing this imports torch and torch_xla, which is slow but takes no device.
"""

import contextlib
import functools
from collections.abc import Callable

import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from xla_magics.base.hardware import Layout
from xla_magics.base.patching import wrap_everywhere
from xla_magics.cluster.worker.core import Core
from xla_magics.cluster.worker.core_listener import CoreListener, run_step_closures
from xla_magics.cluster.worker.current import current_core, current_run, nearest_core, register
from xla_magics.training import draws, observer, seeds
from xla_magics.training.accumulation import hooks
from xla_magics.training.accumulation.accumulator import Accumulator
from xla_magics.xla import collectives, loaders, loop_hooks, rehearsal, saving, startup
from xla_magics.xla.fixes import common, gradient_checkpointing, moves
from xla_magics.xla.probes import generation, gpu_code, written_files


@functools.cache
def install_before_fork() -> None:
    """Install the patches that search every module.

    The launcher does this: in a core, the search would copy the pages that the cores share.
    """
    wrap_everywhere(
        [
            *written_files.wrappings(current_run),
            *gradient_checkpointing.wrappings(),
            *hooks.clipping_wrappings(_accumulator),
        ]
    )
    written_files.observe_libraries(current_run)


def start_cores(
    layout: Layout,
    index: int,
    folder: str,
    send: Callable[[object], None],
    serve: Callable[[Core], None],
) -> None:
    """Call `serve` with a new core, on the thread of each device that process `index` holds."""
    startup.share_cpus(layout)
    _install_after_fork(layout, index, folder)

    def serve_rank(rank: int) -> None:
        core = Core(rank, layout, folder, send)
        register(core)
        serve(core)

    startup.take_devices(layout, index, serve_rank)


def _install_after_fork(layout: Layout, index: int, folder: str) -> None:
    if layout.tpu is None:
        rehearsal.install(layout, index, folder, nearest_core)
    startup.redirect_master_print()
    loop_hooks.observe_loop(CoreListener(), hooks.AccumulationListener(_accumulator))
    loop_hooks.wrap_step_closures(run_step_closures)
    moves.install(_moving)
    loop_hooks.observe_fsdp(_before_sharding)
    saving.install(current_core)
    gpu_code.install(current_run)
    generation.install(current_run)
    collectives.install(current_core, nearest_core)
    loaders.install(current_core)
    loop_hooks.hold_back_updates(_accumulator)
    observer.publish_batches(_BaseDataLoaderIter, "__next__", lambda each: each._index_sampler)
    seeds.install(_seeds, layout.is_threaded)
    if layout.ranks > 1:
        draws.install(_seeds)
    common.install(
        layout.ranks,
        layout.spmd,
        is_independent=_is_independent,
        is_cell_thread=lambda: current_core() is not None,
        note=_note,
        before_batch_norm=_before_batch_norm,
    )


def _seeds() -> seeds.Seeds | None:
    core = current_core()
    return None if core is None else core.seeds


def _accumulator() -> Accumulator | None:
    run = current_run()
    return None if run is None else run.accumulator


def _is_independent() -> bool:
    core = nearest_core()
    return core is not None and core.is_independent


def _note(text: str) -> None:
    if core := current_core():
        core.note(text)


def _moving(tensor: torch.Tensor) -> contextlib.AbstractContextManager[object]:
    core = current_core()
    return contextlib.nullcontext() if core is None else core.objects.moving(tensor)


def _before_sharding(module: torch.nn.Module) -> None:
    if core := current_core():
        core.objects.note_sharded(module)


def _before_batch_norm(running_mean: torch.Tensor, is_training: bool) -> None:
    if core := current_core():
        core.batch_norm.before_layer(running_mean, is_training)
