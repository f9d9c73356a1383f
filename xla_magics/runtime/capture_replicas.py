"""Make one CPU process trace what rank 0 of a TPU would, collectives included."""

from typing import Any

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr

from xla_magics.runtime import frameworks
from xla_magics.runtime.start import data_mesh


def become_rank_zero(cores: int, spmd: bool) -> dict[str, Any]:
    """Returns the names that `%%tpu_step` gives to a cell."""
    xm.xla_device_hw = lambda device: "TPU"  # or torch_xla.amp.autocast switches itself off
    frameworks.install(1 if spmd else cores)
    if spmd:
        xr.use_spmd()
        return {"device": torch_xla.device(), "rank": 0, "world_size": 1, "mesh": data_mesh()}
    xr._WORLD_SIZE, xr._ORDINAL = cores, 0

    def rendezvous(payload: bytes = b"", ordinals: Any = None, tag: Any = None) -> list[bytes]:
        torch_xla.sync()
        return [payload] * cores

    xm.xla_rendezvous = rendezvous
    xm.collective_broadcast = lambda *args, **kwargs: None  # callers read the real values back
    return {"device": torch_xla.device(), "rank": 0, "world_size": cores}
