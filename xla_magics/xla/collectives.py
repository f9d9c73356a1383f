"""Every collective passes the core's gate, on a TPU and in a rehearsal alike."""

import functools
from typing import Any

import torch
import torch.distributed as dist
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr

from xla_magics.base.frames import name_line
from xla_magics.base.patching import wrap
from xla_magics.xla import current_core, nearest_core
from xla_magics.xla.safeguards import SIGNATURES, Safeguards, bind


def install() -> None:
    for name in SIGNATURES:
        wrap(xm, name)(functools.partial(_through_gate, name))
    Safeguards(_here, _note).install()
    wrap(xm, "reduce_gradients", "broadcast_master_param")(_unless_independent)

    wrap(xm, "xla_rendezvous")(_rendezvous)
    wrap(xm, "mesh_reduce")(_mesh_reduce)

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


def _here() -> str:
    line = (core := nearest_core()) and core.line()
    return name_line(line) if line else "a line outside the cell"


def _note(text: str) -> None:
    if core := nearest_core():
        core.note(text)


def _unless_independent(original: Any, *args: Any, **kwargs: Any) -> Any:
    return None if is_independent() else original(*args, **kwargs)


def _rendezvous(original: Any, payload: Any = b"", ordinals: Any = None, tag: Any = None) -> Any:
    """Over the host: a core that waits for another on the device cannot be interrupted."""
    core = current_core()
    is_global = not ordinals or len(ordinals) == xr.global_device_count()
    if core is None or not (isinstance(payload, bytes) and is_global):
        return original(payload, ordinals, tag)  # which raises for those arguments
    return core.exchange("rendezvous", payload)


def _mesh_reduce(original: Any, tag: Any, data: Any, reduce_fn: Any) -> Any:
    """torch_xla's loads with `weights_only`, which refuses NumPy's values."""
    if core := current_core():
        return reduce_fn(core.exchange("rendezvous", data))
    return original(tag, data, reduce_fn)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _through_gate(name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
    core = nearest_core()
    if core is None or core.probe is None or core.gate.phase == "collective":
        return original(*args, **kwargs)
    call = bind(name, *args, **kwargs)
    collective = core.enter_collective(name, call.given.get("groups"))
    written = call.tensors if name == "collective_broadcast" else call.targets
    if core.context:
        core.context.logged_values.before_collective(written)
    with core.gate.during("collective"):
        core.launches.trace(collective)
        with core.probe.uncounted():
            result = original(*args, **kwargs)
    core.objects.core_heap.suspect(written)
    if name == "collective_broadcast":
        core.objects.weights.accept_as_unchanged(call.value)
    return result
