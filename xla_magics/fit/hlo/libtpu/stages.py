"""The points at which a compile has told enough, and can be stopped."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from xla_magics.base.figures import GIB
from xla_magics.fit.hlo.libtpu import assignment

DUMPS = "dumps"  # relative, since a flag cannot hold a space


@dataclass(frozen=True)
class CompileStage:
    flags: str  # for XLA_FLAGS
    is_reached: Callable[[Path], bool]
    read: Callable[[Path], dict[str, Any] | None]  # None: the compile must go on to its end
    ram_limit: int | None = 6 * GIB  # a 9B model takes a quarter of it, so more is a runaway


def _read_memory(dumps: Path) -> dict[str, Any] | None:
    return asdict(early) if (early := assignment.read(dumps)) else None


ASSIGNED = CompileStage(
    f"--xla_dump_to={DUMPS} --xla_dump_hlo_as_text", assignment.is_dumped, _read_memory
)
FINISHED = CompileStage("", lambda dumps: False, lambda dumps: None, ram_limit=None)
