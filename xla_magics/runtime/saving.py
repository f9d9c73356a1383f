"""Checkpoints: a stop waits for them, and a core that dies in `xm.save` leaves the one before."""

import os
import shutil
from pathlib import Path
from typing import Any

import torch
import torch_xla.core.xla_model as xm

from xla_magics.base.patching import wrap
from xla_magics.protocol.events import Stopped
from xla_magics.runtime import current_core
from xla_magics.runtime.probes.habits import note_written


def install() -> None:
    wrap(torch, "save")(_announced)
    wrap(xm, "save")(_announced)
    wrap(xm, "save")(_atomic)


def _announced(original: Any, *args: Any, **kwargs: Any) -> Any:
    core = current_core()
    if core and core.launches.is_mismatched:  # its values are not real
        raise Stopped
    if core is None or core.gate.phase != "running":
        return original(*args, **kwargs)
    target = args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("file_or_path"))
    path = target if isinstance(target, str | os.PathLike) else getattr(target, "name", None)
    with core.gate.during("saving"):
        core.saving = os.path.abspath(path) if isinstance(path, str | os.PathLike) else None
        try:
            core.announce()  # now, because writing may not let the status thread run
            result = original(*args, **kwargs)
            if original.__module__.startswith("torch."):  # `xm.save` writes only on the master
                note_written(core.saving)
            if core.saving and core.launches.is_mismatched:
                core.note(f"Do not load {core.saving}: the cores parted while it was written.")
            return result
        finally:
            core.saving = None


def _atomic(original: Any, data: Any, file_or_path: Any, *args: Any, **kwargs: Any) -> None:
    core, is_path = current_core(), isinstance(file_or_path, str | os.PathLike)
    path = Path(os.path.realpath(file_or_path)) if is_path else None
    if core is None or path is None or (path.exists() and not path.is_file()):
        original(data, file_or_path, *args, **kwargs)
        return
    partial = path.with_name(f"{path.name}.rank{core.rank}.partial")
    partial.unlink(missing_ok=True)  # a dead core's
    core.gate.protection += 1  # a stop must not come between writing and renaming
    try:
        original(data, partial, *args, **kwargs)
        if partial.exists() and not core.launches.is_mismatched:  # only the master writes
            if path.exists():
                shutil.copymode(path, partial)
            partial.replace(path)
            note_written(path)
    finally:
        core.gate.protection -= 1
        partial.unlink(missing_ok=True)
