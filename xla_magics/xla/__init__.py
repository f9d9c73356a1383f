"""All that touches torch_xla, behind these calls and the `Core` that they give.

Importing this imports neither torch nor torch_xla, so the kernel may.
"""

import importlib
import os
import sys
import threading
from collections.abc import Callable, Collection
from types import CodeType
from typing import TYPE_CHECKING, Any

from xla_magics.base.hardware import Layout
from xla_magics.training.events import DeviceMemory

if TYPE_CHECKING:
    from xla_magics.cluster.worker.core import Core as Core
    from xla_magics.training.gathering.pass_recorder import Passes

_cores: dict[int, "Core"] = {}  # by thread
os.register_at_fork(after_in_child=_cores.clear)  # a DataLoader worker is no core


def load() -> Any:
    """The slow imports, for a process that is about to fork. They take no device."""
    return importlib.import_module(".startup", __name__)


def prepare() -> None:
    """What the cores can share of their start, for the process that forks them."""
    load().prepare()


def is_started() -> bool:
    torch_xla: Any = sys.modules.get("torch_xla")  # which another thread may be importing
    return hasattr(torch_xla, "sync") and torch_xla._XLAC._xla_runtime_is_initialized()


def run_without_device(code: CodeType, namespace: dict[str, Any], given: Collection[str]) -> int:
    """In the kernel. Returns the line that needed the device, or a `given` name; else 0."""
    from xla_magics.xla import kernel_device_guard

    __tracebackhide__ = True
    return kernel_device_guard.run(code, namespace, given)


def record_passes() -> "Passes":
    """In the kernel, for `gather`. It patches torch, and needs no torch_xla."""
    from xla_magics.training.gathering import pass_recorder

    recorded = pass_recorder.Passes()
    pass_recorder.install(lambda: recorded)
    return recorded


def start(layout: Layout, index: int, folder: str, serve: "Callable[[Core], None]") -> None:
    """Call `serve` on the thread of each device that process `index` holds."""
    load().start(layout, index, folder, lambda core: serve(_cores.setdefault(core.thread, core)))


def current_core() -> "Core | None":
    """The core whose thread this is."""
    return _cores.get(threading.get_ident())


def nearest_core() -> "Core | None":
    """Also from autograd's thread, where DistributedDataParallel calls its collectives."""
    return current_core() or (next(iter(_cores.values())) if len(_cores) == 1 else None)


def shard(model: Any) -> str | None:
    """Returns what to tell the user, or None where the cell does not run under SPMD."""
    if not (is_started() and sys.modules["torch_xla.runtime"].is_spmd()):
        return None
    from xla_magics.xla import spmd

    return spmd.shard(model)


def read_own_memory(is_idle: bool) -> dict[int, DeviceMemory] | None:
    """For a kernel that has started XLA itself. None where only an idle one could tell."""
    from xla_magics.xla.memory import read_own_devices

    return read_own_devices(is_idle)
