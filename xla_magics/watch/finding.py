"""The record of a finding, and the kernel's facts that the checks for findings use."""

from collections.abc import Callable
from dataclasses import dataclass

from xla_magics.base.figures import Source
from xla_magics.base.frames import name_line


@dataclass(frozen=True)
class Finding:
    """A problem that was noticed in a run, with its evidence and how to fix it."""

    kind: str  # a stable name, which `--ignore` takes
    summary: str
    evidence: str
    fix: str
    line: int | None = None  # in the cell

    @property
    def title(self) -> str:
        """The summary, followed by the line if that is known."""
        return self.summary + (f" ({name_line(self.line)})" if self.line else "")

    @property
    def as_note(self) -> str:
        """The whole finding as one paragraph."""
        return f"{self.title}. {self.evidence} {self.fix}"


@dataclass(frozen=True)
class KernelFacts:
    """The facts about a run that the kernel knows and the cores do not."""

    source: Source = "rehearsal"  # of the figures for device memory
    device_limit: int | None = None  # bytes on one core
    host_room: int | None = None  # bytes of free RAM
    cpu_percent: float | None = None  # over the run
    # Returns, in words, the user's line that chose the host's CPU as the device.
    device_choice: Callable[[], str | None] = lambda: None
