"""Taking the devices, in a process forked from the launcher."""

import os
from collections.abc import Callable
from typing import Any

import numpy
import torch
import torch_xla
import torch_xla.runtime as xr
from torch_xla._internal import pjrt

from xla_magics.runtime import collectives, core, frameworks, loaders, rehearsal, seeds
from xla_magics.runtime.hardware import Layout


def start(layout: Layout, index: int, folder: str, serve: Callable[[int], None]) -> None:
    """Call `serve(rank)` on the thread of each device that process `index` holds."""
    shares_process = layout.ranks > layout.processes
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // layout.processes))
    if layout.tpu is None:
        os.environ["CPU_NUM_DEVICES"] = str(layout.cores // layout.processes)
        if layout.processes > 1:
            rehearsal.install(index, layout.cores, folder)
    core.install()
    collectives.install()
    loaders.install()
    seeds.install(lambda: here.seeds if (here := core.current()) else None, shares_process)
    frameworks.install(cores=layout.ranks, is_independent=collectives.is_independent)

    def serve_device() -> None:
        # The first conversion fixes XLA_USE_BF16 for good, and frameworks set it in passing.
        torch.zeros(1).to(torch_xla.device())
        serve(0 if layout.spmd else xr.global_ordinal())

    if shares_process:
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


def data_mesh() -> Any:
    import torch_xla.distributed.spmd as xs

    count = xr.global_runtime_device_count()
    mesh = xs.Mesh(numpy.arange(count), (count,), ("data",))
    xs.set_global_mesh(mesh)
    return mesh
