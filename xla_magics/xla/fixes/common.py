"""Installs the fixes that a core and a trace have in common, so that a cell behaves the same."""

from collections.abc import Callable

from xla_magics.integrations.registry import INTEGRATIONS
from xla_magics.xla import spmd
from xla_magics.xla.fixes import autocast, batch_norm, inference_mode, jax_import, started_process
from xla_magics.xla.library_runtime import XlaRuntime


def install(
    cores: int,
    is_spmd: bool,
    *,
    is_independent: Callable[[], bool],
    is_cell_thread: Callable[[], bool],
    note: Callable[[str], None],
    before_batch_norm: batch_norm.BeforeLayer,
) -> None:
    """Patch torch, torch_xla and the frameworks. `cores` is how many ranks run the cell."""
    runtime = XlaRuntime(cores, is_independent, is_cell_thread)
    started_process.install(cores, is_spmd, runtime.device_count, note)
    inference_mode.install()
    autocast.cover_attention()
    batch_norm.install(before_batch_norm)
    spmd.install()
    jax_import.install()
    for library in INTEGRATIONS:
        library.patch_for_xla(runtime)
