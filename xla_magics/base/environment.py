"""The environment variables for a child process that imports torch_xla or loads libtpu."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # it brings psutil, which `explain` must do without
    from xla_magics.base.hardware import Layout

# With either of these set, torch_xla keeps float32 tensors as bfloat16 on the device.
BFLOAT16_SWITCHES = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")
# Importing JAX switches this on, and torch_xla then hangs unless all cores run the same programs.
LAUNCH_BARRIER = "--xla_tpu_use_enhanced_launch_barrier"

# `xr.use_spmd()` in the notebook sets this. On the cores, only `--spmd` decides.
_USE_SPMD = "XLA_USE_SPMD"
# torch_xla fills these in for each process, but only where they are unset.
_PER_PROCESS = (
    "TPU_PROCESS_ADDRESSES",
    "TPU_PROCESS_PORT",
    "CLOUD_TPU_TASK_ID",
    "TPU_VISIBLE_CHIPS",
    "TPU_VISIBLE_DEVICES",
    "TPU_PROCESS_BOUNDS",
    "TPU_CHIPS_PER_PROCESS_BOUNDS",
)
# With TPU_SKIP_MDS_QUERY, torch_xla reads the topology from either name of each pair.
_HOST_EQUIVALENTS = {
    "TPU_PROCESS_BOUNDS": "TPU_HOST_BOUNDS",
    "TPU_CHIPS_PER_PROCESS_BOUNDS": "TPU_CHIPS_PER_HOST_BOUNDS",
    "CLOUD_TPU_TASK_ID": "TPU_WORKER_ID",
}
# What importing torch_xla adds to LIBTPU_INIT_ARGS on a TPU (_setup_libtpu_flags).
_LIBTPU_FLAGS = (
    "--xla_latency_hiding_scheduler_rerun=1",
    "--xla_tpu_prefer_async_allgather_to_allreduce=true",
    "--xla_tpu_enable_flash_attention=false",
)
_LIBTPU_V5_FLAGS = (
    "--xla_enable_async_all_gather=true",
    "--xla_enable_async_collective_permute=true",
)
_FLAGS_ADDED_ON_IMPORT = {
    "--xla_cpu_enable_fast_math=false",
    "--xla_gpu_force_compilation_parallelism=8",
    *_LIBTPU_FLAGS,
    *_LIBTPU_V5_FLAGS,
}


def core_environment(layout: "Layout", notebook: Mapping[str, str]) -> dict[str, str]:
    """Return the environment that the cores start with, given the notebook's own."""
    # Otherwise importing torch_xla starts a pool of processes for a compiler that XLA does not use.
    environment = {"TORCH_WARM_POOL": "0", **notebook}
    environment["LIBTPU_INIT_ARGS"] = " ".join(_flags_with_barrier_off(notebook))
    environment.pop("MPLBACKEND", None)  # the kernel's backend would import ipykernel
    environment.pop(_USE_SPMD, None)
    if layout.tpu is None:
        environment.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1", GLOO_SOCKET_IFNAME="lo")
        # Where there are chips, torch_xla cannot be imported without a type or the metadata.
        environment["TPU_ACCELERATOR_TYPE"] = notebook.get("TPU_ACCELERATOR_TYPE") or "v5litepod-8"
        return environment
    environment["PJRT_DEVICE"] = "TPU"
    # Kaggle presets these for one process that has every chip, which is right only under SPMD.
    # TPU_PROCESS_ADDRESSES goes even then, because with it libtpu serves no metrics.
    unwanted = ("TPU_PROCESS_ADDRESSES",) if layout.spmd else _PER_PROCESS
    for name in unwanted:
        value = environment.pop(name, None)
        if value is not None and name in _HOST_EQUIVALENTS:
            environment.setdefault(_HOST_EQUIVALENTS[name], value)
    return environment


def compiler_flags(generation: int, notebook: Mapping[str, str]) -> str:
    """Return the LIBTPU_INIT_ARGS that the cores would have, once they had imported torch_xla."""
    given = [
        flag for flag in _flags_with_barrier_off(notebook) if flag not in _FLAGS_ADDED_ON_IMPORT
    ]
    defaults = _LIBTPU_FLAGS + (_LIBTPU_V5_FLAGS if generation == 5 else ())
    named = {flag.partition("=")[0] for flag in given}
    return " ".join(given + [flag for flag in defaults if flag.partition("=")[0] not in named])


def start_up_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the user's settings that XLA reads only once, when a process starts.

    What importing torch_xla or JAX writes into them is left out, so that an import is not taken for
    a change.
    """
    chosen = {}
    for name, value in environment.items():
        if name.startswith(("XLA_", "LIBTPU_", "PT_XLA_")) and name != _USE_SPMD:
            words = [word for word in _without_barrier(value) if word not in _FLAGS_ADDED_ON_IMPORT]
            if words:
                chosen[name] = " ".join(words)
    return chosen


def _flags_with_barrier_off(notebook: Mapping[str, str]) -> list[str]:
    """Return the notebook's flags for libtpu, with the launch barrier switched off."""
    return [*_without_barrier(notebook.get("LIBTPU_INIT_ARGS", "")), f"{LAUNCH_BARRIER}=false"]


def _without_barrier(flags: str) -> list[str]:
    return [flag for flag in flags.split() if flag.partition("=")[0] != LAUNCH_BARRIER]
