"""Makes CPU processes stand in for a TPU's cores, with the same graphs, launches and hangs.

torch_xla 2.8 and 2.9 have no collectives between CPU processes, and between threads they abort
(pytorch/xla issue 9089). So a rehearsal's collective is a custom call into Python, through XLA's
FFI, and gloo carries it. That call needs the GIL, so nothing may wait for a graph while holding it:
the patches below are for the calls that do.
"""

import os
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_xla import _XLAC
from torch_xla._internal import rendezvous
from torch_xla.amp import autocast_mode

from xla_magics.base.hardware import Layout
from xla_magics.base.operator_kernels import replace_kernels
from xla_magics.base.patching import replace, wrap
from xla_magics.xla.probes import counters
from xla_magics.xla.rehearsal.functional import carry_functional_collectives
from xla_magics.xla.rehearsal.gloo_transport import GlooTransport, RehearsedCore
from xla_magics.xla.rehearsal.operations import Operations


def install(
    layout: Layout, index: int, folder: str, nearest_core: Callable[[], RehearsedCore | None]
) -> None:
    """Make process `index` one core of a rehearsal. `nearest_core` must answer on any thread."""
    os.environ["CPU_NUM_DEVICES"] = str(layout.cores // layout.processes)
    # torch_xla's autocast switches itself off on any other device.
    replace(autocast_mode, xm=types.SimpleNamespace(xla_device_hw=lambda device: "TPU"))
    if layout.processes == 1:
        return
    size = layout.cores
    rank = (index + 1) % size  # a TPU's ranks do not follow its processes either
    os.environ.update(PJRT_LOCAL_PROCESS_RANK=str(index), PJRT_LOCAL_PROCESS_COUNT=str(size))
    counts = ("process_count", "global_device_count", "global_runtime_device_count")
    replace(xr, _ORDINAL=rank, _WORLD_SIZE=size, process_index=lambda: rank)
    replace(xr, **dict.fromkeys(counts, lambda: size))
    store = dist.FileStore(os.path.join(folder, "store"), size)
    replace(rendezvous, _store=dist.PrefixStore("user", store))  # in place of a TCP port
    Operations(rank, size, GlooTransport(rank, store, nearest_core)).install(xm)
    carry_functional_collectives()
    replace_kernels("XLA", _local_scalar_dense=_read_without_the_gil)
    wrap(torch.Tensor, "numpy")(_numpy_without_the_gil)
    wrap(torch, "asarray")(_asarray_without_the_gil)
    wrap(_XLAC, "_run_cached_graph", "_get_graph_hash")(_after_the_running_graph)


def _after_the_running_graph(original: Callable[..., Any], *args: Any) -> Any:
    """Wait for the running graph first. torch.compile's calls would wait for it with the GIL."""
    _XLAC._xla_wait_device_ops([])
    return original(*args)


def _read_without_the_gil(tensor: torch.Tensor) -> Any:
    """Read one number. torch keeps the GIL for such a read, as in `torch.zeros(count)`."""
    counters.count_scalar_read()
    return _XLAC._xla_get_cpu_tensors([tensor])[0].item()


def _numpy_without_the_gil(
    original: Callable[..., Any], tensor: torch.Tensor, *, force: bool = False
) -> Any:
    """Move the tensor to the host first. Only this and `asarray` copy a whole one with the GIL."""
    return original(tensor.detach().cpu() if force and tensor.is_xla else tensor, force=force)


def _asarray_without_the_gil(original: Callable[..., Any], obj: Any, **options: Any) -> Any:
    if torch.is_tensor(obj) and obj.is_xla and options.get("copy") is not False:
        obj = obj.to(options.get("device"))
    return original(obj, **options)
