"""Patches `torch.save` and `xm.save`: a stop waits for them, and a failed save spoils no file.

torch 2.8 writes straight over the earlier file, and neither library has a hook for a save.
"""

import os
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import torch
import torch_xla.core.xla_model as xm

from xla_magics.base.patching import wrap
from xla_magics.training.events import Phase, Stopped


class SavingCore(Protocol):
    """What a save needs of a core."""

    rank: int

    @property
    def is_mismatched(self) -> bool:
        """Whether the cores have met in different collectives, after which no value is real."""

    def refuse_unreal_values(self) -> None:
        """Stop the cell if `is_mismatched`."""

    def during(self, phase: Phase) -> AbstractContextManager[None]:
        """Report this phase to the kernel meanwhile."""

    def announcing(self, name: object) -> AbstractContextManager[None]:
        """Tell the kernel meanwhile that this file is being written."""

    def note_written(self, path: object) -> None:
        """Add a file to those that the run has written."""

    def note(self, text: str) -> None:
        """Show the user a note."""


def install(core_here: Callable[[], SavingCore | None]) -> None:
    @wrap(xm, "save")
    def read_and_save(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Cover the reads too: `xm.save` reads on every rank, and then the master saves."""
        if (core := core_here()) is None:
            return original(*args, **kwargs)
        core.refuse_unreal_values()
        with core.during("saving"):
            return original(*args, **kwargs)

    @wrap(torch, "save")
    def save(original: Callable[..., Any], obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if (core := core_here()) is None:
            original(obj, f, *args, **kwargs)
            return
        core.refuse_unreal_values()
        with core.during("saving"):
            _save(core, f, lambda target: original(obj, target, *args, **kwargs))


def _save(core: SavingCore, target: Any, write: Callable[[Any], None]) -> None:
    """Save to `target`, which is a path or an open file, by calling `write` with where to write."""
    if not isinstance(target, str | os.PathLike):
        _save_directly(core, target, getattr(target, "name", None), write)
        return
    path = Path(os.path.realpath(target))
    # An empty file has nothing to lose, and may be a temporary one that its maker holds open.
    if os.path.exists(target) and not (path.is_file() and path.stat().st_size):
        _save_directly(core, target, path, write)
    else:
        _save_and_rename(core, path, write)


def _save_directly(
    core: SavingCore, target: object, name: object, write: Callable[[Any], None]
) -> None:
    with core.announcing(name):
        write(target)
    core.note_written(name)
    if name and core.is_mismatched:
        core.note(f"Do not load {name}: the cores parted while it was written.")


def _save_and_rename(core: SavingCore, path: Path, write: Callable[[Any], None]) -> None:
    partial = path.with_name(f"{path.name}.rank{core.rank}.partial")
    try:
        with core.announcing(partial):
            write(partial)
        if not core.is_mismatched:
            if path.exists():
                shutil.copymode(path, partial)
            partial.replace(path)
            core.note_written(path)
    except Stopped:
        core.note(f"The stop came before {path} was saved. Any earlier file is still there.")
        raise
    finally:
        partial.unlink(missing_ok=True)
