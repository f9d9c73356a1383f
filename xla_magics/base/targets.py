"""The TPUs that a step can be sized for, with their memory and their speed."""

import difflib
from dataclasses import dataclass

from xla_magics.base.figures import GIB, MIB
from xla_magics.errors import XlaMagicsError

DEFAULT_TARGET = "v5e-8"


@dataclass(frozen=True)
class Rates:
    """What a TPU can do in one second, as published. docs/fit.md names the sources."""

    operations: float  # of one core, in bfloat16
    hbm_bytes: float  # of one core
    link_bytes: float  # from one chip to the next, one way
    matrix_side: int = 128  # the rows, and the columns, of its matrix unit


_RATES = {
    "v2": Rates(operations=23e12, hbm_bytes=358e9, link_bytes=100e9),
    "v3": Rates(operations=61.5e12, hbm_bytes=450e9, link_bytes=100e9),
    "v4": Rates(operations=275e12, hbm_bytes=1200e9, link_bytes=45e9),
    "v5e": Rates(operations=197e12, hbm_bytes=810e9, link_bytes=50e9),
    "v5p": Rates(operations=459e12, hbm_bytes=2800e9, link_bytes=100e9),
    "v6e": Rates(operations=920e12, hbm_bytes=1600e9, link_bytes=100e9, matrix_side=256),
}


@dataclass(frozen=True)
class Target:
    """A kind of TPU machine, such as a v5e-8. It need not be attached."""

    name: str
    cores: int  # devices, as torch_xla counts them: a v4 or v5p chip is one
    capacity_bytes: int  # of one core, less what the runtime reserves
    topology: str  # libtpu's name for the arrangement of its chips
    accelerator_type: str  # its value of TPU_ACCELERATOR_TYPE
    megacore: bool = False  # whether a chip's two cores act as one device

    @property
    def generation(self) -> int:
        return int(self.name[1])

    @property
    def chips(self) -> int:
        """The number of chips. Up to v3, each has two of the `cores`."""
        return (self.cores + 1) // 2 if self.generation <= 3 else self.cores

    @property
    def rates(self) -> Rates:
        return _RATES[self.name.partition("-")[0]]


_V5E_CAPACITY = 16 * GIB - 258 * MIB
_V6E_CAPACITY = 32 * GIB - 772 * MIB

TARGETS = {
    target.name: target
    for target in (
        # name, cores, capacity_bytes, topology, accelerator_type
        Target("v2-8", 8, 8 * GIB - 530 * MIB, "v2:2x2", "v2-8"),
        Target("v3-8", 8, 16 * GIB - 530 * MIB, "v3:2x2", "v3-8"),
        Target("v4-8", 4, 32 * GIB - 1282 * MIB, "v4:2x2x1", "v4-8", megacore=True),
        Target("v5e-1", 1, _V5E_CAPACITY, "v5e:1x1", "v5litepod-1"),
        Target("v5e-4", 4, _V5E_CAPACITY, "v5e:2x2", "v5litepod-4"),
        Target("v5e-8", 8, _V5E_CAPACITY, "v5e:2x4", "v5litepod-8"),
        Target("v5p-8", 4, 96 * GIB - 263 * MIB, "v5p:2x2x1", "v5p-8", megacore=True),
        Target("v6e-1", 1, _V6E_CAPACITY, "v6e:1x1", "v6e-1"),
        Target("v6e-4", 4, _V6E_CAPACITY, "v6e:2x2", "v6e-4"),
        Target("v6e-8", 8, _V6E_CAPACITY, "v6e:2x4", "v6e-8"),
    )
}


def find_target(name: str) -> Target:
    """Return the target that the user named. If there is none, raise with the nearest name."""
    spelling = name.lower().replace("v5litepod", "v5e")
    if spelling in TARGETS:
        return TARGETS[spelling]
    whole_board = f"{spelling}-8"
    near = [whole_board] if whole_board in TARGETS else difflib.get_close_matches(spelling, TARGETS)
    hint = f" Did you mean {near[0]}?" if near else ""
    raise XlaMagicsError(f"Unknown TPU `{name}`.{hint} The targets are {', '.join(TARGETS)}.")
