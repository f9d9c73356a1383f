"""The points at which a compile has told enough, and can be stopped."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from xla_magics.base.figures import GIB
from xla_magics.fit import assignment
from xla_magics.protocol import hlo

DUMPS = "dumps"  # relative, since a flag cannot hold a space


@dataclass(frozen=True)
class Stage:
    flags: str  # for XLA_FLAGS
    is_reached: Callable[[Path], bool]
    read: Callable[[Path], dict[str, Any] | None]  # None: the compile must go on to its end
    ram_limit: int | None = 6 * GIB  # a 9B model takes a quarter of it, so more is a runaway


def _read_shardings(dumps: Path) -> dict[str, Any] | None:
    files = dumps.glob("*.after_*spmd-partitioning.before_*.hlo.pb")
    found = next(filter(None, (hlo.result_shardings(path.read_bytes()) for path in files)), None)
    return {"result_shardings": found} if found else None


def _read_memory(dumps: Path) -> dict[str, Any] | None:
    return asdict(early) if (early := assignment.read(dumps)) else None


SHARDED = Stage(
    f"--xla_dump_to={DUMPS} --xla_dump_hlo_as_proto --xla_dump_hlo_pass_re=spmd-partitioning",
    lambda dumps: bool(_read_shardings(dumps)) or any(dumps.glob("*after_optimizations*")),
    lambda dumps: _read_shardings(dumps) or {},
)
ASSIGNED = Stage(
    f"--xla_dump_to={DUMPS} --xla_dump_hlo_as_text", assignment.is_dumped, _read_memory
)
FINISHED = Stage("", lambda dumps: False, lambda dumps: None, ram_limit=None)
