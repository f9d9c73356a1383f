"""The names that a cell is given, on a core and in a trace."""

from typing import Any

import numpy
import torch_xla
import torch_xla.runtime as xr

from xla_magics.source import scripts


def given_names(rank: int, world_size: int, with_mesh: bool) -> dict[str, Any]:
    """Return `device`, `rank` and `world_size`, and if asked for, a `mesh` that is made global."""
    names = {
        "device": torch_xla.device(),
        "rank": rank,
        "world_size": world_size,
        scripts.RUNNER: scripts.run,
    }
    if with_mesh:
        import torch_xla.distributed.spmd as xs

        count = xr.global_runtime_device_count()
        names["mesh"] = xs.Mesh(numpy.arange(count), (count,), ("data",))
        xs.set_global_mesh(names["mesh"])
    return names
