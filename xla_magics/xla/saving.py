"""Checkpoints: a stop waits for them, and a save that breaks off leaves the file before it."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch_xla.core.xla_model as xm

from xla_magics.base.patching import wrap
from xla_magics.cluster.worker.core import Core
from xla_magics.training.events import Stopped
from xla_magics.xla import current_core
from xla_magics.xla.probes.habits import note_written


def install() -> None:
    @wrap(xm, "save")
    def read_and_save(original: Any, *args: Any, **kwargs: Any) -> Any:
        """It reads on every rank, and then the master calls `torch.save`."""
        if (core := current_core()) is None:
            return original(*args, **kwargs)
        core.refuse_unreal_values()
        with core.gate.during("saving"):
            return original(*args, **kwargs)

    @wrap(torch, "save")
    def save(original: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if (core := current_core()) is None:
            original(obj, f, *args, **kwargs)
            return
        core.refuse_unreal_values()
        with core.gate.during("saving"):
            _save(core, f, lambda target: original(obj, target, *args, **kwargs))


def _save(core: Core, target: Any, write: Callable[[Any], None]) -> None:
    path = Path(os.path.realpath(target)) if isinstance(target, str | os.PathLike) else None
    # An empty file has nothing to lose, and may be a temporary one that its maker holds open.
    if path is None or (os.path.exists(target) and not (path.is_file() and path.stat().st_size)):
        name = path or getattr(target, "name", None)
        with core.announcing(name):
            write(target)
        note_written(name)
        if name and core.launches.is_mismatched:
            core.note(f"Do not load {name}: the cores parted while it was written.")
        return
    partial = path.with_name(f"{path.name}.rank{core.rank}.partial")
    try:
        with core.announcing(partial):
            write(partial)
        if not core.launches.is_mismatched:
            if path.exists():
                shutil.copymode(path, partial)
            partial.replace(path)
            note_written(path)
    except Stopped:
        core.note(f"The stop came before {path} was saved. Any earlier file is still there.")
        raise
    finally:
        partial.unlink(missing_ok=True)
