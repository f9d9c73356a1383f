"""Lets frameworks and older notebooks run in a process that already holds its core."""

import os
from collections.abc import Callable
from typing import Any

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_xla._internal import pjrt, tpu

from xla_magics.base.patching import add, replace, wrap
from xla_magics.errors import XlaMagicsError


def install(
    cores: int, spmd: bool, device_count: Callable[[], int], note: Callable[[str], None]
) -> None:
    """Patch torch_xla's calls for starting up. `cores` is how many ranks run the cell."""
    # Frameworks size their world by this, and torch_xla 2.8 counts the host's chips for it.
    replace(tpu, num_available_devices=device_count)
    _spawn_in_place(cores, note)
    _restore_removed_functions()
    _allow_the_cache_again(note)
    _leave_spmd_to_the_flag(spmd)


def _spawn_in_place(cores: int, note: Callable[[str], None]) -> None:
    """Make `xmp.spawn` and `torch_xla.launch` call their function here, on each core.

    torch_xla 2.8 would start new processes, which cannot have the chips that the cores hold.
    """

    def spawn_in_place(
        function: Callable[..., object],
        nprocs: int | None = None,
        start_method: str | None = None,
        args: tuple[object, ...] = (),
    ) -> None:
        if nprocs == 1 and cores > 1:
            note(
                f"`nprocs=1` is ignored: the function runs on all {cores} cores, as the cell does. "
                "For one core, write `%%tpu_step --cores 1`."
            )
        function(xr.global_ordinal(), *args)

    replace(pjrt, spawn=spawn_in_place)


def _restore_removed_functions() -> None:
    """Give older notebooks the functions of `xm` that torch_xla has removed.

    2.8 and 2.9 lack the first two, and still have `get_local_ordinal`.
    """
    removed = {
        "xrt_world_size": lambda defval=1: xr.world_size(),
        "get_ordinal": lambda defval=0: xr.global_ordinal(),
        "get_local_ordinal": lambda defval=0: xr.local_ordinal(),
    }
    for name, function in removed.items():
        if name not in vars(xm):
            add(xm, **{name: function})


def _allow_the_cache_again(note: Callable[[str], None]) -> None:
    """Let a cell that asks for the persistent cache be run again on the same cores.

    torch_xla 2.8 takes a cache only before its first compile. For the note, see pytorch/xla issue
    9094.
    """
    asked: set[str] = set()

    @wrap(xr, "initialize_cache")
    def initialize(original: Callable[..., Any], path: Any, readonly: bool = False) -> None:
        path = os.fspath(path)
        if path in asked:
            return
        asked.add(path)
        text = "torch_xla's persistent cache is reported to be written but not loaded on a TPU."
        if torch_xla._XLAC._xla_computation_cache_is_initialized():
            text += f" These cores have compiled already, so `{path}` is not used until --fresh."
        else:
            original(path, readonly)
        note(text)


def _leave_spmd_to_the_flag(spmd: bool) -> None:
    """Refuse `use_spmd()` without `--spmd`, and let it be called again with that flag.

    torch_xla 2.8 cannot switch back, so a replica that switched would see only its own device, in
    this cell and in all later ones.
    """

    @wrap(xr, "use_spmd")
    def use_spmd(original: Callable[..., Any], auto: bool = False) -> None:
        if not spmd:
            raise XlaMagicsError("For `use_spmd()`, add `--spmd` to the cell's first line.")
        if auto or not xr.is_spmd():
            original(auto)
