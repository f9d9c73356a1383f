"""Every collective passes the core's gate, on a TPU and in a rehearsal alike."""

import functools
from typing import Any

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm

from xla_magics.base.patching import wrap
from xla_magics.runtime import nearest_core

# Each with the position of its `groups` argument.
_COLLECTIVES = {
    "all_reduce": 3,
    "all_gather": 2,
    "reduce_scatter": 5,
    "all_to_all": 4,
    "collective_broadcast": 2,
    "collective_permute": None,
    "xla_rendezvous": None,
}


def install() -> None:
    for name in _COLLECTIVES:
        wrap(xm, name)(functools.partial(_through_gate, name))
    wrap(xm, "reduce_gradients", "broadcast_master_param")(_unless_independent)

    @wrap(xm, "is_master_ordinal")
    def is_master(original: Any, *args: Any, **kwargs: Any) -> bool:
        return is_independent() or bool(original(*args, **kwargs))

    @wrap(dist, "init_process_group")
    def init_once(original: Any, backend: Any = None, *args: Any, **kwargs: Any) -> None:
        # The cores outlive the cell, and the cell is run again.
        if not (dist.is_initialized() and backend in (None, dist.get_backend())):
            original(backend, *args, **kwargs)


def is_independent() -> bool:
    return bool((core := nearest_core()) and core.independent)


def _unless_independent(original: Any, *args: Any, **kwargs: Any) -> Any:
    return None if is_independent() else original(*args, **kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _through_gate(name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
    core = nearest_core()
    if core is None or core.probe is None or core.gate.phase == "collective":
        return original(*args, **kwargs)
    position = _COLLECTIVES[name]
    groups = args[position] if position and len(args) > position else kwargs.get("groups")
    collective = core.enter_collective(name.removeprefix("xla_"), groups)
    with core.gate.during("collective"):
        if name == "xla_rendezvous":
            torch_xla.sync()  # its own first act, and the only one of its syncs that ends a step
        core.launches.trace(collective)
        with core.probe.uncounted():
            result = original(*args, **kwargs)
    for tensors in (each for each in (*args, *kwargs.values()) if type(each) is list):
        core.keeper.replica.suspect(tensors)  # a list is reduced in place
    if name == "collective_broadcast":
        core.keeper.weights.accept_as_unchanged(args[0] if args else kwargs["tensors"])
    return result
