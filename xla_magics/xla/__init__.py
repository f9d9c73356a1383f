"""All that touches torch_xla: the device, its memory, collectives, fixes and the rehearsal.

Only this package and the fit's tracer import torch_xla. Importing this file imports neither torch
nor torch_xla, so the kernel may, and it uses only the calls below. It also reads the plain records
in `graph_records` and `launch_records`.
"""

import sys
from collections.abc import Collection
from types import CodeType
from typing import TYPE_CHECKING, Any

from xla_magics.training.events import DeviceMemory

if TYPE_CHECKING:
    from xla_magics.training.gathering.pass_recorder import Passes


def is_started() -> bool:
    """Whether this process has started the XLA runtime, and so may hold the chips."""
    torch_xla: Any = sys.modules.get("torch_xla")  # which another thread may be importing
    return hasattr(torch_xla, "sync") and torch_xla._XLAC._xla_runtime_is_initialized()


def run_without_device(code: CodeType, namespace: dict[str, Any], given: Collection[str]) -> int:
    """Run code in the kernel, and stop it before it would start XLA.

    Returns the line that needed the device or one of the `given` names, and 0 if none did.
    """
    from xla_magics.xla import kernel_device_guard

    __tracebackhide__ = True
    return kernel_device_guard.run(code, namespace, given)


def record_passes() -> "Passes":
    """Begin to record the samplers in the kernel, for `gather` under `--cores 0`.

    These are the kernel's only patches of a loop. They need no torch_xla, and the caller takes them
    out when the cell ends.
    """
    from xla_magics.training.gathering import pass_recorder

    recorded = pass_recorder.Passes()
    pass_recorder.install(lambda: recorded)
    return recorded


def shard(model: Any) -> str | None:
    """Split a model over the cores, and return what to tell the user. None if SPMD is not on."""
    if not (is_started() and sys.modules["torch_xla.runtime"].is_spmd()):
        return None
    from xla_magics.xla import spmd

    return spmd.shard(model)


def read_own_memory(is_idle: bool) -> dict[int, DeviceMemory] | None:
    """Return each device's memory, in a kernel that has started XLA itself.

    Returns None where only an idle kernel could tell, and this one is not.
    """
    from xla_magics.xla.memory import read_own_devices

    return read_own_devices(is_idle)
