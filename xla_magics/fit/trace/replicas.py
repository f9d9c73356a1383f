"""Makes one CPU process trace what rank 0 of a TPU would, collectives included."""

from collections.abc import Callable
from typing import Any

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr

from xla_magics.base.patching import replace, wrap_everywhere
from xla_magics.integrations.registry import INTEGRATIONS
from xla_magics.xla.fixes import common, gradient_checkpointing
from xla_magics.xla.given_names import given_names


def become_rank_zero(cores: int, spmd: bool, independent: bool) -> dict[str, Any]:
    """Patch this process to act as rank 0, and return the names that `%%tpu_step` gives a cell.

    torch_xla 2.8 cannot be told of cores that are not there. So its count of them is replaced, and
    so is each call that would need another core's values.
    """
    replace(xm, xla_device_hw=lambda device: "TPU")  # or torch_xla.amp.autocast switches itself off
    common.install(
        1 if spmd else cores,
        spmd,
        is_independent=lambda: independent,
        is_cell_thread=lambda: False,
        note=lambda text: None,
        before_batch_norm=lambda running_mean, is_training: None,
    )
    for library in INTEGRATIONS:
        library.patch_file_writers(note_written=lambda path: None)
    wrap_everywhere(gradient_checkpointing.wrappings())
    if spmd:
        xr.use_spmd()
        return given_names(0, 1, with_mesh=True)
    replace(xr, _WORLD_SIZE=cores, _ORDINAL=0)
    if independent:
        replace(xm, reduce_gradients=lambda *args, **kwargs: None)

    def rendezvous(payload: bytes = b"", ordinals: Any = None, tag: Any = None) -> list[bytes]:
        torch_xla.sync()
        return [payload] * cores

    def mesh_reduce(tag: Any, data: Any, reduce_fn: Callable[..., Any]) -> Any:
        on_host = xm._maybe_convert_to_cpu(data)
        torch_xla.sync()
        return reduce_fn([on_host] * cores)

    replace(xm, mesh_reduce=mesh_reduce)
    # After a broadcast, its callers read the real values back.
    replace(xm, xla_rendezvous=rendezvous, collective_broadcast=lambda *args, **kwargs: None)
    return given_names(0, cores, with_mesh=False)
