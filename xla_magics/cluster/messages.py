"""The records that the kernel, the launcher and the cores send each other.

Records cross a process boundary, not prose: no message is written in order to be parsed. Each core
process has a channel to the kernel, and pipes for what C++ writes and for stack dumps. A thread
beside the cell answers on the channel.

The exchanges, by occasion:

- A start: `Fork` to the launcher. `Forked` comes from it and `Ready` from each core, in any order,
  or else `StartFailed`.
- A cell, or `%%tpu_setup` before it: `Run`. Each core sends any number of `Text`, `Display`, `Bar`
  and `Note`, then `CellEnded` and `Finished`. Rank 0 may send a `TracedGraph` for each new graph,
  or a last `NoGraph`.
- Twice a second in a cell, and for the watch between cells: `Poll`. Each core sends its `Logged`
  values and a `Status`. One also comes unasked before a save, and when a rehearsal's collectives
  do not match.
- A save is due, time is up, or a stop finds a `Checkpoint`: `Poll(hold=True)`, then a `Cue` with
  the first place that no core has passed.
- A stop: `Poll(hold=True)`, then a `StopOrder` to park at a place that no core has passed, which is
  moved on if one goes further. When all are parked, or their time is up, one follows with `now`.
- One core raises: a `StopOrder` that keeps the others from the next collective.
- The cores' collectives do not match: a `StopOrder` with `now`.
- A budget has stopped a function that held a model: `WriteWeights` to one core, or to each if they
  hold different weights.
- A cell has changed shared objects: `Fetch` to one core, then `Settle` to all.
- An ordinary cell reads a name that is behind, or an object that the last run did not reach:
  `Survey` to all, then `Fetch` and `Settle`.
- The cores must be ended, and one has finished: `Rescue` to that one, then `Fetch`.
- `%tpu_pull`: `Pull` to one core.
- A restart: `Kill` to the launcher. `Exited` also comes unasked, after a dead core's last output.
"""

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

_SUMMARY_LENGTH = 200

# Kernel and launcher


@dataclass(frozen=True)
class Fork:
    """Asks the launcher to import some modules, and then to fork the core processes.

    It is followed by each process's descriptors: its channel, stdout, stderr and stack dumps.
    """

    layout: Layout
    preload: tuple[str, ...]


@dataclass(frozen=True)
class Kill:
    """Asks the launcher to end every core process. An `Exited` comes for each."""


@dataclass(frozen=True)
class Forked:
    """The launcher's answer to `Fork`."""

    pids: tuple[int, ...]


@dataclass(frozen=True)
class Exited:
    """The launcher's news that a core process has ended, whether or not it was asked to."""

    pid: int
    code: int  # negative for a signal


# Kernel to core


@dataclass(frozen=True)
class Run:
    """Asks every core to run a cell. Each answers with `CellEnded`, and then with `Finished`."""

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
    sends_graphs: bool = False  # rank 0 sends each new graph, for the kernel to size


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
    """Tells every core which changes the notebook took, and which objects it may forget."""

    accepted: Sequence[Place] = ()
    forgotten: Sequence[int] = ()


@dataclass(frozen=True)
class Pull:
    """Asks one core for the value of a name, for `%tpu_pull`."""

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

    hold: bool = False  # each also keeps its counts still, until a StopOrder or a Cue
    memory: bool = False  # each also reads its memory


# Core to kernel


@dataclass(frozen=True)
class Ready:
    """Says that a core has its device, and can run a cell."""

    rank: int


@dataclass(frozen=True)
class StartFailed:
    """Says that the cores could not be started."""

    reason: str


@dataclass(frozen=True)
class Text:
    """Text that a core has written to stdout or stderr."""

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
    """A core's call of `display`, `update_display` or `clear_output`."""

    rank: int
    data: dict[str, Any] | None  # None clears the output
    display_id: str | None = None
    update: bool = False
    metadata: dict[str, Any] | None = None


@dataclass(frozen=True)
class Note:
    """A message of our own for the user, which is shown once however many cores send it."""

    text: str


@dataclass(frozen=True)
class Status:
    """Where a core is and what it has done. It answers a `Poll`, and sometimes comes unasked."""

    rank: int
    phase: Phase
    progress: Progress
    line: int | None
    activity: Activity
    memory: DeviceMemory | None
    saving: str | None  # the file that it is saving to
    launched: Launched
    was_stopped: bool
    answers_poll: bool
    standing: CuePosition = field(default_factory=CuePosition)


@dataclass(frozen=True)
class Logged:
    """The values that a core has given to `xla_magics.log` since it last sent any."""

    rank: int
    points: list[LoggedPoint]


@dataclass(frozen=True)
class Raised:
    """An error that the cell raised on a core, as text and facts."""

    kind: str
    message: str
    traceback: str
    place: tuple[tuple[str, int | None], ...]  # equal for the same failure on another core
    line: int | None  # in the cell
    report: Report  # what its messages say about memory
    framework: Framework | None  # that the cell's names belong to
    variables: tuple[tuple[str, str], ...] = ()  # of the user's innermost frame, described
    exit_code: int | None = None  # of a `sys.exit`

    @property
    def summary(self) -> str:
        """The start of the message's first line."""
        return self.message.partition("\n")[0][:_SUMMARY_LENGTH]


@dataclass(frozen=True)
class CellEnded:
    """Says that the cell is over on a core, whose last step may still wait for the others."""

    rank: int
    progress: Progress
    raised: Raised | None
    xla_failed: bool
    activity: Activity


@dataclass(frozen=True)
class Value:
    """A pickled value, or why there is none."""

    stream: bytes | None = None
    problem: str | None = None
    is_missing: bool = False


@dataclass(frozen=True)
class BudgetCut:
    """Where the budget ended the cell on a core, and what that left undone."""

    line: int | None
    unset: frozenset[str]
    left_out: tuple[str, ...] = ()  # of `--out`: values and items that an earlier run made
    unfinished: tuple[str, ...] = ()  # what the skipped lines would have changed further
    skipped_saves: tuple[str, ...] = ()
    superseded: frozenset[str] = frozenset()  # untrained models that a kept one was to replace


@dataclass(frozen=True)
class Finished:
    """A core's last message of a run: what it did, what it holds and what it has changed."""

    rank: int
    activity: Activity
    raised: Raised | None
    xla_failed: bool
    inventory: Inventory | None  # None if the parcel did not load
    launched: Launched = field(default_factory=Launched)
    changes: Changes | None = None
    good_steps: int | None = None  # in a rescue, how many steps the changes include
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
