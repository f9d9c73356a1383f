"""Lets frameworks and older notebooks run in a process that already holds its core."""

import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_xla._internal import pjrt, tpu

from xla_magics.base.patching import on_import, replace, wrap
from xla_magics.errors import XlaMagicsError
from xla_magics.integrations.registry import INTEGRATIONS
from xla_magics.xla import current_core
from xla_magics.xla.fixes import autocast, batch_norm
from xla_magics.xla.library_runtime import XlaRuntime
from xla_magics.xla.spmd import install as install_spmd


def install(cores: int, spmd: bool, is_independent: Callable[[], bool]) -> None:
    """`cores` is how many processes or threads run the cell."""
    runtime = XlaRuntime(cores, is_independent, lambda: current_core() is not None)
    replace(tpu, num_available_devices=runtime.device_count)
    _accept_older_code(cores)
    _allow_the_cache_again()
    _leave_spmd_to_the_flag(spmd)
    _infer_without_inference_mode()
    autocast.cover_attention()
    batch_norm.install()
    install_spmd()
    on_import("torch_xla.debug.profiler", _leave_jax_alone)
    on_import("torch_xla.distributed.spmd.xla_sharding", _leave_jax_alone)
    for library in INTEGRATIONS:
        library.patch_for_xla(runtime)


def _leave_jax_alone(module: Any) -> None:
    """torch_xla imports JAX on every batch to name a scope, and warns each time if it cannot."""
    replace(module, maybe_get_jax=lambda **_: sys.modules.get("jax"))


def _accept_older_code(cores: int) -> None:
    def spawn_in_place(
        function: Any, nprocs: Any = None, start_method: Any = None, args: Any = ()
    ) -> None:
        if nprocs == 1 < cores and (core := current_core()):
            core.note(
                f"`nprocs=1` is ignored: the function runs on all {cores} cores, as the cell does. "
                "For one core, write `%%tpu_step --cores 1`."
            )
        function(xr.global_ordinal(), *args)

    replace(pjrt, spawn=spawn_in_place)  # behind xmp.spawn and torch_xla.launch
    removed = {
        "xrt_world_size": lambda defval=1: xr.world_size(),
        "get_ordinal": lambda defval=0: xr.global_ordinal(),
        "get_local_ordinal": lambda defval=0: xr.local_ordinal(),
    }
    for name, function in removed.items():
        vars(xm).setdefault(name, function)


def _allow_the_cache_again() -> None:
    """The cores outlive the cell, and torch_xla takes a cache only before its first compile."""
    asked: set[str] = set()

    @wrap(xr, "initialize_cache")
    def initialize(original: Any, path: Any, readonly: bool = False) -> None:
        if (path := os.fspath(path)) in asked:
            return
        asked.add(path)
        note = "torch_xla's persistent cache is reported to be written but not loaded on a TPU."
        if torch_xla._XLAC._xla_computation_cache_is_initialized():
            note += f" These cores have compiled already, so `{path}` is not used until --fresh."
        else:
            original(path, readonly)
        if core := current_core():
            core.note(note)


def _leave_spmd_to_the_flag(spmd: bool) -> None:
    """A replica that switched would see only its own device, in this cell and all later ones."""

    @wrap(xr, "use_spmd")
    def use_spmd(original: Any, auto: bool = False) -> None:
        if not spmd:
            raise XlaMagicsError("For `use_spmd()`, add `--spmd` to the cell's first line.")
        if auto or not xr.is_spmd():
            original(auto)


def _infer_without_inference_mode() -> None:
    """A view of an XLA tensor fails in it. `no_grad` gives the same values."""

    def enter(context: Any) -> None:
        context._grad_mode = torch.set_grad_enabled(not context.mode)

    def leave(context: Any, *error: Any) -> None:
        context._grad_mode.__exit__(*error)

    replace(torch.inference_mode, __enter__=enter, __exit__=leave)
