"""What the kernel has heard from the cores during one run."""

import re
from dataclasses import dataclass, field
from typing import Literal

from xla_magics.base.figures import format_ranks
from xla_magics.base.hardware import Layout
from xla_magics.cores.group import Group, Process
from xla_magics.protocol.events import Activity, Progress
from xla_magics.protocol.messages import Finished, Left, Raised, Status

_PLACES = {
    "idle": "receiving the cell",
    "running": "",
    "collective": "waits in a collective",
    "sync": "compiling or running a step",
    "data": "waits for data",
    "saving": "saving",
    "finishing": "has left the cell",
}


@dataclass
class Outcome:
    layout: Layout
    filename: str
    statuses: dict[int, Status] = field(default_factory=dict)
    left: dict[int, Left] = field(default_factory=dict)  # in the order of leaving
    finished: dict[int, Finished] = field(default_factory=dict)
    dead: list[Process] = field(default_factory=list)
    stop_reason: Literal["button", "timeout"] | None = None
    was_forced: bool = False  # stopped away from a step boundary
    was_killed: bool = False
    positions: list[str] = field(default_factory=list)  # when it was stopped or killed
    cut_files: list[str] = field(default_factory=list)

    @property
    def ranks(self) -> int:
        return self.layout.ranks

    @property
    def over(self) -> set[int]:
        return {*self.finished, *(rank for process in self.dead for rank in process.ranks)}

    @property
    def _reports(self) -> list[Left | Finished]:
        return [*self.left.values(), *self.finished.values()]

    @property
    def errors(self) -> dict[int, Raised]:
        """The earliest first, without those that only follow from another core's death."""
        return {r.rank: r.raised for r in self._reports if r.raised and not r.raised.is_effect}

    @property
    def xla_failed(self) -> list[int]:
        return sorted({report.rank for report in self._reports if report.xla_failed})

    def progress(self, rank: int) -> Progress:
        report = self.left.get(rank) or self.statuses.get(rank)
        return report.progress if report else Progress()

    def furthest(self) -> Progress:
        return Progress(*map(max, zip(*map(self.progress, range(self.ranks)), strict=True)))

    def activity(self, rank: int) -> Activity:
        report = self.finished.get(rank) or self.left.get(rank) or self.statuses.get(rank)
        return report.activity if report else Activity()

    @property
    def activities(self) -> list[Activity]:
        return [self.activity(rank) for rank in range(self.ranks)]

    def deserters(self) -> list[int]:
        """Cores that left before a collective that another has entered, and waits in for ever."""
        most = self.furthest().collectives
        return [rank for rank, left in self.left.items() if left.progress.collectives < most]

    def dumped_line(self, process: Process) -> int | None:
        found = re.search(rf'File "{re.escape(self.filename)}", line (\d+)', process.stacks)
        return int(found[1]) if found else None

    def describe_positions(self, group: Group) -> list[str]:
        places: dict[str, list[int]] = {}
        for process in group.processes:
            for rank in process.ranks:
                places.setdefault(self._position(rank, process), []).append(rank)
        return [
            f"  {format_ranks(ranks, self.ranks)}: {place.lstrip()}"
            for place, ranks in places.items()
        ]

    def _position(self, rank: int, process: Process) -> str:
        status, steps = self.statuses.get(rank), self.activity(rank).steps
        if process.exit_code is not None:
            return "dead"
        if rank in self.left:
            place, line = _PLACES["finishing"], None
        elif process.unanswered and self.dumped_line(process):
            place, line = "inside a C++ call", self.dumped_line(process)
        elif status:
            place, line = _PLACES[status.phase], status.line
        else:
            place, line = "not answering", None
        return (
            place
            + (f" at cell line {line}" if line else "")
            + f", after step {steps}" * (steps > 0)
        )
