"""Finds the core that the calling thread belongs to.

A patch serves a whole process, and on a v2 or v3 one process has two cores on two threads. So each
patch is given one of these functions, and asks it at every call.
"""

import os
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xla_magics.cluster.worker.core import Core
    from xla_magics.cluster.worker.core_run import CoreRun

_cores: dict[int, "Core"] = {}  # by thread
os.register_at_fork(after_in_child=_cores.clear)  # a DataLoader worker is no core


def register(core: "Core") -> None:
    _cores[core.thread] = core


def current_core() -> "Core | None":
    """Return the core whose thread this is."""
    return _cores.get(threading.get_ident())


def current_run() -> "CoreRun | None":
    """Return the run that is in progress on this thread's core."""
    core = _cores.get(threading.get_ident())
    return None if core is None else core.run


def nearest_core() -> "Core | None":
    """Return this thread's core or, on any other thread, the process's only one.

    DistributedDataParallel calls its collectives on autograd's thread, and a rehearsal carries
    them on XLA's.
    """
    core = current_core()
    if core is None and len(_cores) == 1:
        [core] = _cores.values()
    return core
