"""What the kernel has heard from the cores during one run."""

import re
from dataclasses import dataclass, field

from xla_magics.base.hardware import Layout
from xla_magics.cluster.kernel.core_processes import Process
from xla_magics.cluster.kernel.deadline import StopReason
from xla_magics.cluster.messages import BudgetCut, CellEnded, Finished, Logged, Raised, Status
from xla_magics.training.events import Activity, Progress
from xla_magics.xla.graph_records import NoGraph, TracedGraph
from xla_magics.xla.launch_records import Launched


@dataclass
class Outcome:
    """The state of one run, which the supervisor fills in as messages come. Dicts are by rank."""

    layout: Layout
    filename: str  # under which the cell was compiled
    statuses: dict[int, Status] = field(default_factory=dict)
    left: dict[int, CellEnded] = field(default_factory=dict)  # in the order of leaving the cell
    finished: dict[int, Finished] = field(default_factory=dict)
    dead: list[Process] = field(default_factory=list)
    stop_reason: StopReason | None = None
    was_forced: bool = False  # stopped away from a step boundary
    wrap_up_was_cut: bool = False  # the cell had caught the stop, and was interrupted again
    was_killed: bool = False
    hang: str | None = None  # why the cores could never have gone on
    positions: list[str] = field(default_factory=list)  # where the cores were, when stopped
    killed_writing: list[str] = field(default_factory=list)  # files open when they were killed
    graphs: list[TracedGraph | NoGraph] = field(default_factory=list)  # not yet taken to be sized
    logged: list[Logged] = field(default_factory=list)  # not yet taken into the metrics

    @property
    def ranks(self) -> int:
        """How many ranks run the cell."""
        return self.layout.ranks

    @property
    def dead_ranks(self) -> list[int]:
        return [rank for process in self.dead for rank in process.ranks]

    @property
    def over(self) -> set[int]:
        """The ranks from which nothing more will come, since they have finished or died."""
        return {*self.finished, *self.dead_ranks}

    @property
    def in_cell(self) -> set[int]:
        """The ranks that are still running the cell's code."""
        return set(range(self.ranks)) - self.left.keys() - self.over

    @property
    def stopped(self) -> set[int]:
        """The ranks in whose cell a stop has been raised."""
        return {rank for rank, status in self.statuses.items() if status.was_stopped}

    @property
    def parked(self) -> set[int]:
        """The ranks that wait between two iterations, during a stop."""
        return {rank for rank, status in self.statuses.items() if status.phase == "parked"}

    @property
    def done_launching(self) -> set[int]:
        """The ranks that launch no more collectives: they have finished, or wait for rank 0."""
        waiting = (rank for rank, status in self.statuses.items() if status.phase == "waiting")
        return {*self.finished, *(self.left.keys() & waiting)}

    @property
    def cut_files(self) -> list[str]:
        """The files that a stop, a kill or a death has left half written."""
        dead = (self.statuses.get(rank) for rank in self.dead_ranks)
        saves = (status.saving for status in dead if status and status.saving)
        stopped = (path for report in self.finished.values() for path in report.cut_files)
        return sorted({*self.killed_writing, *saves, *stopped})

    @property
    def _reports(self) -> list[CellEnded | Finished]:
        return [*self.left.values(), *self.finished.values()]

    @property
    def errors(self) -> dict[int, Raised]:
        """By rank, what the cell raised, with the earliest first."""
        return {report.rank: report.raised for report in self._reports if report.raised}

    @property
    def xla_failed(self) -> list[int]:
        """The ranks on which XLA has failed."""
        return sorted({report.rank for report in self._reports if report.xla_failed})

    @property
    def survivors(self) -> list[Finished]:
        """The reports of the cores to rescue from: those whose XLA failed, or else one replica."""
        if self.dead or self.is_spoiled:
            return []
        reports = [report for _, report in sorted(self.finished.items()) if report.changes]
        failed = [report for report in reports if report.xla_failed]
        failed = [report for report in failed if report.good_steps == failed[0].good_steps]
        if failed:
            return failed
        are_replicas = self.furthest().collectives and self.furthest().updates
        return reports[:1] if are_replicas else []

    def progress(self, rank: int) -> Progress:
        report = self.left.get(rank) or self.statuses.get(rank)
        return report.progress if report else Progress()

    def furthest(self) -> Progress:
        """Returns the progress of the core that is ahead of the others."""
        return max(map(self.progress, range(self.ranks)))

    def activity(self, rank: int) -> Activity:
        report = self.finished.get(rank) or self.left.get(rank) or self.statuses.get(rank)
        return report.activity if report else Activity()

    @property
    def activities(self) -> list[Activity]:
        return [self.activity(rank) for rank in range(self.ranks)]

    @property
    def busiest(self) -> Activity:
        """The activity of the core that has run the most steps."""
        return max(self.activities, key=lambda activity: activity.steps)

    @property
    def compilations(self) -> int:
        """The most graphs that any one core has compiled."""
        return max(activity.compiles.count for activity in self.activities)

    @property
    def last_steps(self) -> list[int]:
        """By rank, the number of the latest step, counting those that a `Checkpoint` resumed."""
        return [activity.step_number or activity.steps for activity in self.activities]

    def is_saving(self, rank: int) -> bool:
        status = self.statuses.get(rank)
        return bool(status and status.saving)

    def launched(self, rank: int) -> Launched:
        """Returns what a core has launched on its device, as last heard."""
        report = self.finished.get(rank) or self.statuses.get(rank)
        return report.launched if report else Launched()

    @property
    def launches(self) -> list[Launched]:
        return [self.launched(rank) for rank in range(self.ranks)]

    @property
    def is_spoiled(self) -> bool:
        """Whether what came of mismatched collectives may have reached the weights."""
        mismatched = [each for each in self.launches if each.is_mismatched]
        return any(each.is_spoiled or self.furthest().updates for each in mismatched)

    @property
    def cuts(self) -> dict[int, BudgetCut]:
        """By rank, how the budget ended the cell."""
        return {rank: report.cut for rank, report in sorted(self.finished.items()) if report.cut}

    @property
    def unset(self) -> list[str]:
        """The names that the budget has left unset on every core."""
        each = [set(cut.unset) for cut in self.cuts.values()]
        return sorted(set.intersection(*each)) if len(each) == self.ranks else []

    @property
    def superseded(self) -> list[str]:
        """The names whose untrained model a kept one was to replace, on any core."""
        return sorted({name for cut in self.cuts.values() for name in cut.superseded})

    def dumped_line(self, process: Process) -> int | None:
        """Returns the cell's line in this process's latest stack dump, if it has one."""
        found = re.search(rf'File "{re.escape(self.filename)}", line (\d+)', process.stacks)
        return int(found[1]) if found else None
