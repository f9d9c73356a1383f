"""What is reported about a run."""

from collections.abc import Callable
from dataclasses import dataclass

from xla_magics.base.figures import Source
from xla_magics.base.frames import name_line


@dataclass(frozen=True)
class Finding:
    kind: str
    summary: str
    evidence: str
    fix: str
    line: int | None = None

    @property
    def title(self) -> str:
        return self.summary + (f" ({name_line(self.line)})" if self.line else "")

    @property
    def as_note(self) -> str:
        return f"{self.title}. {self.evidence} {self.fix}"


@dataclass(frozen=True)
class KernelFacts:
    """What the kernel knows and the cores do not."""

    source: Source = "rehearsal"
    device_limit: int | None = None
    host_room: int | None = None
    cpu_percent: float | None = None
    device_choice: Callable[[], str | None] = lambda: None  # the line that chose the host
