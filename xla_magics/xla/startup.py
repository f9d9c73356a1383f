"""Takes the devices, in a process that was forked from the launcher."""

import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_xla._internal import pjrt

from xla_magics.base.hardware import Layout
from xla_magics.base.installation import is_tested
from xla_magics.base.patching import wrap
from xla_magics.xla.probes import counters


def share_cpus(layout: Layout) -> None:
    """Give this process its share of the host's CPUs, unless the user has set a number."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // layout.processes))


def redirect_master_print() -> None:
    """Make `xm.master_print` write to the current `sys.stdout`.

    In torch_xla 2.8 and 2.9 its default is the stream that the launcher had when it imported it.
    """

    @wrap(xm, "master_print")
    def master_print(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        kwargs.setdefault("fd", sys.stdout)
        original(*args, **kwargs)


def take_devices(layout: Layout, index: int, serve: Callable[[int], None]) -> None:
    """Call `serve` with a rank, on the thread of each device that process `index` holds."""

    def serve_device() -> None:
        # The first conversion fixes XLA_USE_BF16 for good, and frameworks set it in passing.
        torch.zeros(1).to(torch_xla.device())
        if not is_tested():
            counters.check(torch_xla.device())
        rank = 0 if layout.spmd else xr.global_ordinal()
        # xm.is_master_ordinal() goes by this, and a TPU's ranks need not follow its processes
        # (pytorch/xla issue 3824).
        os.environ["PJRT_LOCAL_PROCESS_RANK"] = str(rank // (layout.ranks // layout.processes))
        serve(rank)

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
