"""What the kernel, the launcher and the cores say to each other."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from xla_magics.base.flags import RunFlags
from xla_magics.base.hardware import Layout
from xla_magics.diagnose.model import Report
from xla_magics.integrations.interface import Framework
from xla_magics.sharing.changes.inventory import Inventory
from xla_magics.sharing.changes.offers import Changes, Place
from xla_magics.sharing.changes.shipment import Parcel, Shipment
from xla_magics.sharing.values.random_state import RandomState
from xla_magics.sharing.values.settings import Settings
from xla_magics.sharing.values.switches import Switches
from xla_magics.source.cell import Cell, SourceFile
from xla_magics.training.budget.stopped_state import Kept
from xla_magics.training.cue_records import CuePosition
from xla_magics.training.events import Activity, DeviceMemory, LoggedPoint, Phase, Progress
from xla_magics.training.gathering.sampler_pass import SamplerPass
from xla_magics.xla.launch_records import Launched

# Kernel and launcher


@dataclass(frozen=True)
class Fork:
    """Followed by each process's descriptors: its channel, stdout, stderr and stack dumps."""

    layout: Layout
    preload: tuple[str, ...]


@dataclass(frozen=True)
class Kill:
    pass


@dataclass(frozen=True)
class Forked:
    pids: tuple[int, ...]


@dataclass(frozen=True)
class Exited:
    pid: int
    code: int  # negative for a signal


# Kernel to core


@dataclass(frozen=True)
class Run:
    cell: Cell
    stores: frozenset[str]  # assigned on every path through the cell
    parcel: Parcel
    sources: tuple[SourceFile, ...]
    settings: Settings
    random_state: RandomState
    flags: RunFlags
    out: tuple[str, ...] = ()
    show_all: bool = False
    has_budget: bool = False
    is_skipped: bool = False  # no time is left, so the budget ends it before its first line
    home_bytes: float = math.inf  # the most that comes home by itself
    sends_graphs: bool = False  # rank 0 does, to be sized


@dataclass(frozen=True)
class Survey:
    """Asks every core, between runs, to offer these names and its changes to some objects."""

    names: Sequence[str]
    parcel: Parcel  # the notebook's edits, and which objects
    settings: Settings


@dataclass(frozen=True)
class Fetch:
    """Asks one core for the changes that are to come home."""

    rank: int
    accepted: Sequence[Place]
    may_lend: bool  # the kernel can read that core's memory


@dataclass(frozen=True)
class Rescue:
    """Asks a core that has finished for its training state, before the others are ended."""

    rank: int
    steps: int


@dataclass(frozen=True)
class Settle:
    """The notebook has taken these changes, and no core needs those objects."""

    accepted: Sequence[Place] = ()
    forgotten: Sequence[int] = ()


@dataclass(frozen=True)
class Pull:
    name: str
    rank: int
    is_stale: bool = False


@dataclass(frozen=True)
class WriteWeights:
    """Asks one core, between runs, to write a model that a stop has kept to a new file."""

    rank: int
    name: str
    path: Path
    only_trained: bool


@dataclass(frozen=True)
class Poll:
    """Asks for a Status from each core of the process."""

    hold: bool = False  # and keeps its counts still until the next StopOrder
    memory: bool = False


# Core to kernel


@dataclass(frozen=True)
class Ready:
    rank: int


@dataclass(frozen=True)
class StartFailed:
    reason: str


@dataclass(frozen=True)
class Text:
    rank: int
    stream: str
    text: str


@dataclass(frozen=True)
class Bar:
    """A progress bar's latest state."""

    rank: int
    key: int
    text: str | None  # None when it has closed


@dataclass(frozen=True)
class Display:
    rank: int
    data: dict[str, Any] | None  # None clears the output
    display_id: str | None = None
    update: bool = False
    metadata: dict[str, Any] | None = None


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class Status:
    rank: int
    phase: Phase
    progress: Progress
    line: int | None
    activity: Activity
    memory: DeviceMemory | None
    saving: str | None
    launched: Launched
    was_stopped: bool
    answers_poll: bool
    standing: CuePosition = field(default_factory=CuePosition)


@dataclass(frozen=True)
class Logged:
    rank: int
    points: list[LoggedPoint]


@dataclass(frozen=True)
class Raised:
    kind: str
    message: str
    traceback: str
    place: tuple[tuple[str, int | None], ...]  # equal for the same failure on another core
    line: int | None  # in the cell
    report: Report  # what its messages say about memory
    framework: Framework | None  # that the cell's names belong to
    variables: tuple[tuple[str, str], ...] = ()  # of the user's innermost frame, described
    exit_code: int | None = None  # of a `sys.exit`


@dataclass(frozen=True)
class CellEnded:
    """The cell is over on this core, but its last step may still wait for the others."""

    rank: int
    progress: Progress
    raised: Raised | None
    xla_failed: bool
    activity: Activity


@dataclass(frozen=True)
class Value:
    """A pickle, or why there is none."""

    stream: bytes | None = None
    problem: str | None = None
    is_missing: bool = False


@dataclass(frozen=True)
class BudgetCut:
    """The budget ended the cell on this core."""

    line: int | None
    unset: frozenset[str]
    left_out: tuple[str, ...] = ()  # of `--out`: values and items that an earlier run made
    unfinished: tuple[str, ...] = ()  # what the skipped lines would have changed further
    skipped_saves: tuple[str, ...] = ()
    superseded: frozenset[str] = frozenset()  # untrained models that a kept one was to replace


@dataclass(frozen=True)
class Finished:
    rank: int
    activity: Activity
    raised: Raised | None
    xla_failed: bool
    inventory: Inventory | None  # None if the parcel did not load
    launched: Launched = field(default_factory=Launched)
    changes: Changes | None = None
    good_steps: int | None = None  # that a rescue's changes stand after
    random_state: RandomState | None = None
    switches: Switches = field(default_factory=dict)  # those that the cell has changed
    values: dict[str, Value] = field(default_factory=dict)
    memory: DeviceMemory | None = None
    peak_bytes: int = 0  # in this run, from the same source as `memory`
    cut: BudgetCut | None = None
    kept: Kept = field(default_factory=Kept)  # the training state of stopped functions
    cut_files: tuple[str, ...] = ()
    passes: tuple[SamplerPass, ...] = ()  # with `--out`
    module_files: dict[str, tuple[str, float]] = field(default_factory=dict)  # path and mtime


@dataclass(frozen=True)
class Pulled:
    """The answer to a Pull, a Survey, a Fetch, a Rescue or a WriteWeights."""

    rank: int
    value: Value = Value()
    shipment: Shipment | None = None
    changes: Changes | None = None
