"""A cell with all that it reads, for a scratch process. The live cores play no part."""

import builtins
import sys
import tempfile
import types
from dataclasses import dataclass
from typing import Any

from xla_magics.transfer.buffers import Segment
from xla_magics.transfer.cell import Cell, SourceFile, gather_sources
from xla_magics.transfer.ledger import Ledger
from xla_magics.transfer.parcel import Parcel
from xla_magics.transfer.pickling import Side
from xla_magics.transfer.settings import Settings
from xla_magics.transfer.survey import GIVEN


def new_main_module() -> types.ModuleType:
    """With no `__file__`, `inspect` finds the notebook's source through linecache."""
    module = types.ModuleType("__main__")
    vars(module)["__builtins__"] = builtins
    return module


@dataclass
class Snapshot:
    """Picklable. Its big buffers stay in the kernel's shared memory until `close`."""

    missing: list[str]  # names that the cell reads and the notebook lacks
    parcel: Parcel
    sources: tuple[SourceFile, ...]
    settings: Settings
    segments: set[Segment]

    @classmethod
    def take(cls, shell: Any, source: str) -> "Snapshot":
        cell, names = Cell.parse(source)
        plan = Ledger(shell.user_ns).plan(names, GIVEN)
        missing = [name for name in plan.missing if not hasattr(builtins, name)]
        sources = gather_sources(shell, cell, plan.filenames)
        return cls(missing, plan.parcel, sources, Settings.capture(), plan.segments)

    def restore(self) -> dict[str, Any]:
        """Become the notebook: returns the namespace of a new `__main__`."""
        self.settings.apply(None)
        for source in self.sources:
            source.install()
        main = sys.modules["__main__"] = new_main_module()
        self.parcel.unpack(Side(vars(main), tempfile.gettempdir()))
        return vars(main)

    def close(self) -> None:
        self.segments = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"segments": set()}
