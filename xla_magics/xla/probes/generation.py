"""Counts the compilations that a library makes while it generates text."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Protocol

from xla_magics.base.frames import cell_line
from xla_magics.integrations.registry import INTEGRATIONS
from xla_magics.training.events import Activity
from xla_magics.xla.probes import counters


class GeneratingRun(Protocol):
    """What this probe needs of a run."""

    activity: Activity
    filename: str


def install(run_here: Callable[[], GeneratingRun | None]) -> None:
    @contextlib.contextmanager
    def generating() -> Iterator[None]:
        run, before = run_here(), counters.compiles()
        try:
            yield
        finally:
            if run is not None:
                compiles = run.activity.compiles
                compiles.in_generate += counters.compiles() - before
                compiles.generate_line = compiles.generate_line or cell_line(run.filename)

    for library in INTEGRATIONS:
        library.observe_generation(generating)
