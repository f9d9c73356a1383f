"""The stages at which a compile has told us enough, and can be stopped.

libtpu knows a graph's memory long before it has generated the code. We see that it has got there by
watching the files that it dumps, and then end its process. If those files cannot be read, the
compile runs to its end and answers through the API.

The partitioner, which is the CPU's compiler, is stopped in the same way. A trace under SPMD waits
for it to choose the shardings.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from xla_magics.base.figures import GIB
from xla_magics.fit.hlo.tpu_compiler import assignment

DUMPS = "dumps"  # a relative path, since a flag cannot hold one that has a space


@dataclass(frozen=True)
class CompileStage:
    """A point in a compile, with how to see in its dumps that it has come and what it tells."""

    flags: str  # for XLA_FLAGS
    is_reached: Callable[[Path], bool]
    read: Callable[[Path], dict[str, Any] | None]  # None: the compile must go on to its end
    # A model of 9B parameters takes a quarter of this, so a compile that takes more has run away.
    ram_limit: int | None = 6 * GIB


def _read_memory(dumps: Path) -> dict[str, Any] | None:
    """Return the dumped buffer assignment as plain data for the cache, if it can be read."""
    assigned = assignment.read(dumps)
    return asdict(assigned) if assigned else None


ASSIGNED = CompileStage(
    flags=f"--xla_dump_to={DUMPS} --xla_dump_hlo_as_text",
    is_reached=assignment.is_dumped,
    read=_read_memory,
)
FINISHED = CompileStage(
    flags="", is_reached=lambda dumps: False, read=lambda dumps: None, ram_limit=None
)
