"""Taking the devices, in a process forked from the launcher."""

import functools
import os
import sys
from collections.abc import Callable

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch.utils.data.dataloader import _BaseDataLoaderIter
from torch_xla._internal import pjrt

from xla_magics.base.hardware import Layout
from xla_magics.base.installation import is_tested
from xla_magics.base.patching import wrap
from xla_magics.cluster.worker import core_listener
from xla_magics.cluster.worker.core import Core
from xla_magics.training import draws, observer, seeds
from xla_magics.training.accumulation import hooks
from xla_magics.training.accumulation.accumulator import Accumulator
from xla_magics.xla import collectives, current_core, loaders, rehearsal, saving
from xla_magics.xla.fixes import gradient_checkpointing, started_process
from xla_magics.xla.probes import counters, habits


@functools.cache
def prepare() -> None:
    """These search every module. In a fork, that would copy the pages that the cores share."""
    habits.hook_writes()
    gradient_checkpointing.install()
    hooks.hook_clipping(_accumulator)


def start(layout: Layout, index: int, folder: str, serve: Callable[[Core], None]) -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // layout.processes))
    if layout.tpu is None:
        rehearsal.install(layout, index, folder)
    # It took the stream when the launcher imported it.
    wrap(xm, "master_print")(lambda original, *a, **k: original(*a, **{"fd": sys.stdout, **k}))
    observer.install(core_listener.CoreListener(), hooks.AccumulationListener(_accumulator))
    core_listener.install()
    saving.install()
    habits.install()
    collectives.install()
    loaders.install()
    hooks.install(_accumulator)
    observer.publish_batches(_BaseDataLoaderIter, "__next__", lambda each: each._index_sampler)
    seeds.install(_seeds, layout.is_threaded)
    if layout.ranks > 1:
        draws.install(_seeds)
    started_process.install(layout.ranks, layout.spmd, collectives.is_independent)

    def serve_device() -> None:
        # The first conversion fixes XLA_USE_BF16 for good, and frameworks set it in passing.
        torch.zeros(1).to(torch_xla.device())
        if not is_tested():
            counters.check(torch_xla.device())
        rank = 0 if layout.spmd else xr.global_ordinal()
        # xm.is_master_ordinal() goes by this, and a TPU's ranks need not follow its processes.
        os.environ["PJRT_LOCAL_PROCESS_RANK"] = str(rank // (layout.ranks // layout.processes))
        serve(Core(rank, layout, folder))

    if layout.is_threaded:
        pjrt._run_thread_per_device(
            index, layout.processes, serve_device, pjrt.initialize_multiprocess
        )
        return
    # With one device, stay on the main thread: only it can be interrupted by a signal.
    if layout.spmd:
        xr.use_spmd()
    elif layout.cores == 1:
        pjrt.initialize_singleprocess()
    elif layout.tpu:
        pjrt.initialize_multiprocess(index, layout.processes)
        xr._init_world_size_ordinal()
    serve_device()


def _seeds() -> seeds.Seeds | None:
    return core.seeds if (core := current_core()) else None


def _accumulator() -> Accumulator | None:
    return core.accumulator if (core := current_core()) else None
