"""What is attached, and the environment that the cores need. Imports neither torch nor libtpu."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from xla_magics.errors import XlaMagicsError

PCI_DEVICES = Path("/sys/bus/pci/devices")
OPEN_FILES = Path("/proc/self/fd")
REHEARSAL_CORES = 8
# Otherwise importing torch_xla starts a pool of processes for a compiler that XLA does not use.
QUIET_IMPORT = {"TORCH_WARM_POOL": "0"}
BFLOAT16_SWITCHES = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")
KERNEL_HOLDS_TPU = (
    "The notebook's own process holds the TPU, and only one process can. Restart the kernel, and "
    "use the device (torch_xla.device(), .to('xla'), JAX) only inside %%tpu_step."
)

_GOOGLE = "0x1ae0"
_GENERATIONS = {
    "0x0027": "v3",  # v2 has the same id, and its own subsystem id
    "0x005e": "v4",
    "0x0056": "v5e",
    "0x0063": "v5e",
    "0x0062": "v5p",
    "0x006f": "v6e",
}
_V2_SUBSYSTEM = "0x004e"
_DEVICE_FILE = re.compile(r"/dev/(accel|vfio/)\d+")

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
LIBTPU_FLAGS = (
    "--xla_tpu_use_enhanced_launch_barrier=false",
    "--xla_latency_hiding_scheduler_rerun=1",
    "--xla_tpu_prefer_async_allgather_to_allreduce=true",
    "--xla_tpu_enable_flash_attention=false",
)
LIBTPU_V5_FLAGS = (
    "--xla_enable_async_all_gather=true",
    "--xla_enable_async_collective_permute=true",
)
_FLAGS_ADDED_ON_IMPORT = {
    "--xla_cpu_enable_fast_math=false",
    "--xla_gpu_force_compilation_parallelism=8",
    *LIBTPU_FLAGS,
    *LIBTPU_V5_FLAGS,
}


@dataclass(frozen=True)
class Tpu:
    generation: str
    chips: int

    @property
    def cores(self) -> int:
        """The devices that torch_xla sees: two a chip up to v3, then one."""
        return self.chips * (2 if self.generation in ("v2", "v3") else 1)

    @property
    def name(self) -> str:
        return f"{self.generation}-{self.chips * (1 if self.generation.endswith('e') else 2)}"


@dataclass(frozen=True)
class Layout:
    cores: int
    processes: int
    tpu: Tpu | None = None
    spmd: bool = False

    @property
    def ranks(self) -> int:
        """How many copies of the cell run."""
        return 1 if self.spmd else self.cores

    @property
    def is_threaded(self) -> bool:
        """Whether ranks share a process, as on a v2 or v3."""
        return self.ranks > self.processes


def attached_tpu() -> Tpu | None:
    """None also when the user asked for PJRT_DEVICE=CPU."""
    if os.environ.get("PJRT_DEVICE") == "CPU":
        return None
    chips = []
    for device in sorted(PCI_DEVICES.glob("*")):
        if _read(device / "vendor") == _GOOGLE and _read(device / "device") in _GENERATIONS:
            is_v2 = _read(device / "subsystem_device") == _V2_SUBSYSTEM
            chips.append("v2" if is_v2 else _GENERATIONS[_read(device / "device")])
    return Tpu(chips[0], len(chips)) if chips else None


def choose_layout(tpu: Tpu | None, cores: int | None, spmd: bool = False) -> Layout:
    if tpu is None:
        cores = cores or REHEARSAL_CORES
        # Rehearses the layout of a v2 or v3, without collectives: they abort between CPU threads.
        threaded = os.environ.get("XLA_MAGICS_THREADS") == "1"
        return Layout(cores, 1 if spmd or threaded else cores, None, spmd)
    allowed = {tpu.cores} if spmd else {1, tpu.cores}
    if cores is not None and cores not in allowed:
        raise XlaMagicsError(
            f"--cores {cores}: on this {tpu.name}, torch_xla can use "
            f"{' or '.join(map(str, sorted(allowed)))} cores{' with --spmd' * spmd}."
        )
    cores = cores or tpu.cores
    return Layout(cores, 1 if spmd or cores == 1 else tpu.chips, tpu, spmd)


def core_environment(layout: Layout, notebook: Mapping[str, str]) -> dict[str, str]:
    environment = {**QUIET_IMPORT, **notebook}
    if layout.tpu is None:
        environment.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1", GLOO_SOCKET_IFNAME="lo")
        return environment
    environment["PJRT_DEVICE"] = "TPU"
    if layout.spmd:  # one process with every chip is what Kaggle's presets describe
        return environment
    for name in _PER_PROCESS:
        value = environment.pop(name, None)
        if value is not None and name in _HOST_EQUIVALENTS:
            environment.setdefault(_HOST_EQUIVALENTS[name], value)
    return environment


def start_up_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that a process reads once, less what importing torch_xla writes."""
    chosen = {}
    for name, value in environment.items():
        if name.startswith(("XLA_", "LIBTPU_", "PT_XLA_")):
            words = [word for word in value.split() if word not in _FLAGS_ADDED_ON_IMPORT]
            if words:
                chosen[name] = " ".join(words)
    return chosen


def kernel_holds_tpu() -> bool:
    """By its open device files, so that JAX and TensorFlow count too."""
    return any(_DEVICE_FILE.fullmatch(os.path.realpath(fd)) for fd in OPEN_FILES.iterdir())


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
