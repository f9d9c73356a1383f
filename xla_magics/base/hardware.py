"""The TPU that is attached, and how a run's cores are laid out on it.

It imports neither torch nor libtpu, so asking never takes the TPU.
"""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from xla_magics.base.figures import plural
from xla_magics.base.installation import has_libtpu, how_to_attach_a_tpu
from xla_magics.base.magic_line import StepLine
from xla_magics.errors import XlaMagicsError

PCI_DEVICES = Path("/sys/bus/pci/devices")
PROCESSES = Path("/proc")
OPEN_FILES = PROCESSES / "self/fd"
REHEARSAL_CORES = 8
KERNEL_HOLDS_TPU = (
    "The notebook's own process holds the TPU, and only one process can. Restart the kernel, and "
    "use the device (torch_xla.device(), .to('xla'), JAX) only inside %%tpu_step."
)

_GOOGLE_VENDOR_ID = "0x1ae0"
# The generation of a chip, by its PCI device id.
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


@dataclass(frozen=True)
class Tpu:
    """The TPU chips that are attached to this machine."""

    generation: str
    chips: int

    @property
    def cores(self) -> int:
        """The number of devices that torch_xla sees: two for each chip up to v3, then one."""
        return self.chips * (2 if self.generation in ("v2", "v3") else 1)

    @property
    def name(self) -> str:
        """Google's name for it, such as v5e-8, whose number counts TensorCores and not chips."""
        per_chip = 1 if self.generation.endswith("e") else 2
        return f"{self.generation}-{self.chips * per_chip}"


@dataclass(frozen=True)
class Layout:
    """How many cores a run uses, and how many processes they are spread over."""

    cores: int
    processes: int
    tpu: Tpu | None = None  # None in a rehearsal on the CPU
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
    """Return the attached TPU, or None if there is none or the user has set PJRT_DEVICE=CPU."""
    return None if _has_asked_for_the_cpu() else _find_chips()


def how_to_get_a_tpu() -> str:
    """Return advice to append to a sentence that says there is no TPU.

    It starts with a space, and is empty where we cannot know what to do.
    """
    if tpu := _find_chips():
        return f" PJRT_DEVICE=CPU hides the {tpu.name} that is attached: unset it to use that."
    how = how_to_attach_a_tpu()
    return f" {how}" if how else ""


def _has_asked_for_the_cpu() -> bool:
    """Whether the user has set PJRT_DEVICE=CPU.

    Importing torch_xla sets the same variable where it finds no libtpu. In that case only the
    environment that the process started with counts.
    """
    if os.environ.get("PJRT_DEVICE") != "CPU":
        return False
    may_be_set_by_import = "torch_xla" in sys.modules and not has_libtpu()
    return not may_be_set_by_import or psutil.Process().environ().get("PJRT_DEVICE") == "CPU"


def _find_chips() -> Tpu | None:
    """Return the TPU that the machine's PCI devices make up, if any."""
    generations = []
    for device in sorted(PCI_DEVICES.glob("*")):
        if _read_or_empty(device / "vendor") != _GOOGLE_VENDOR_ID:
            continue
        if generation := _GENERATIONS.get(_read_or_empty(device / "device")):
            is_v2 = _read_or_empty(device / "subsystem_device") == _V2_SUBSYSTEM
            generations.append("v2" if is_v2 else generation)
    return Tpu(generations[0], chips=len(generations)) if generations else None


def choose_layout(tpu: Tpu | None, cores: int | None, spmd: bool = False, line: str = "") -> Layout:
    """Return the layout of a run on this TPU, or of a rehearsal if there is none.

    `cores` is None for all of them. A number that torch_xla cannot use is refused with a
    correction of `line`, the step's flags as they were typed.
    """
    if tpu is None:
        cores = cores or REHEARSAL_CORES
        # Rehearses the layout of a v2 or v3, without collectives: they abort between CPU threads.
        threaded = os.environ.get("XLA_MAGICS_THREADS") == "1"
        return Layout(cores, processes=1 if spmd or threaded else cores, spmd=spmd)
    if cores is not None:
        _check_core_count(tpu, cores, spmd, line)
    cores = cores or tpu.cores
    return Layout(cores, processes=1 if spmd or cores == 1 else tpu.chips, tpu=tpu, spmd=spmd)


def _check_core_count(tpu: Tpu, cores: int, spmd: bool, line: str) -> None:
    """Raise unless torch_xla can use this many cores: all of them, or without SPMD also one."""
    if cores == tpu.cores or (cores == 1 and not spmd):
        return
    usable = plural(tpu.cores, "core")
    if spmd:
        usable += " with --spmd"
        line = line or "--spmd"
    elif tpu.cores > 1:
        usable = f"1 or {usable}"
    corrected = StepLine.parse(line).with_flag("--cores", tpu.cores, first=True)
    raise XlaMagicsError(
        f"--cores {cores}: on this {tpu.name}, torch_xla can use {usable}. "
        f"Start the cell with:\n{corrected}"
    )


def check_chips(tpu: Tpu) -> None:
    """Raise if cores cannot start on this TPU, since the kernel holds it or libtpu is missing."""
    if kernel_holds_tpu():
        raise XlaMagicsError(KERNEL_HOLDS_TPU)
    if not has_libtpu():
        raise XlaMagicsError(
            f"A {tpu.name} is attached, but libtpu, its runtime, is not installed. Run "
            '`%pip install "torch_xla[tpu]"` and restart the kernel. To rehearse on the CPU '
            "instead, start the kernel with PJRT_DEVICE=CPU."
        )


def kernel_holds_tpu() -> bool:
    """Whether this process has a chip open.

    It goes by the open device files, so that JAX and TensorFlow count too.
    """
    return _has_device_open(OPEN_FILES)


def tpu_holders() -> list[int]:
    """Return the ids of the processes that have a chip open, among those that we may inspect."""
    return [
        int(files.parent.name) for files in PROCESSES.glob("[0-9]*/fd") if _has_device_open(files)
    ]


def _has_device_open(files: Path) -> bool:
    try:
        return any(_DEVICE_FILE.fullmatch(os.path.realpath(fd)) for fd in files.iterdir())
    except OSError:  # the process has ended, or is another user's
        return False


def _read_or_empty(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
