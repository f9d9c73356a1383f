"""Sees one run through: relays what the cores say, and ends the run when they cannot."""

import contextlib
import math
import time
from collections.abc import Callable

import psutil

from xla_magics.cluster.kernel import waits
from xla_magics.cluster.kernel.core_processes import CoreDied, CoreProcesses
from xla_magics.cluster.kernel.cue_scheduler import CueScheduler
from xla_magics.cluster.kernel.deadline import Deadline
from xla_magics.cluster.kernel.interrupts import StopPresses
from xla_magics.cluster.kernel.outcome import Outcome
from xla_magics.cluster.kernel.relay import Relay
from xla_magics.cluster.kernel.stalls import Stalls
from xla_magics.cluster.kernel.stopping import State, Stopping
from xla_magics.cluster.messages import (
    Bar,
    CellEnded,
    Display,
    Finished,
    Logged,
    Note,
    Poll,
    Run,
    Status,
    Text,
)
from xla_magics.training.cue_records import TIME_IS_UP
from xla_magics.training.events import StopOrder
from xla_magics.xla.graph_records import NoGraph, TracedGraph

_POLL_SECONDS = 0.5
_POLL_SECONDS_WHILE_STOPPING = 0.1
_LISTEN_SECONDS = 0.05
_ANSWER_SECONDS = 1.0
_STACK_DUMP_SECONDS = 0.3
_LAST_READS = 4
_WRITE_PAUSE = 3.0  # a file that has not grown for this long is merely open


class Supervisor:
    """Sends the cores a cell, then polls and listens to them until each has finished or died."""

    def __init__(
        self,
        group: CoreProcesses,
        run: Run,
        relay: Relay,
        presses: StopPresses,
        timeout: float | None,
        observe: Callable[[Outcome], bool],
        budget: float | None = None,
        clock: Callable[[], float] = time.monotonic,
        asks_the_time: bool = False,
    ) -> None:
        """`observe` sees the run after each poll, and answers whether it wants memory readings."""
        assert group.layout
        self._group = group
        self._run = run
        self._relay = relay
        self._presses = presses
        self._observe = observe
        self._clock = clock
        self._asks_the_time = asks_the_time
        self.outcome = Outcome(group.layout, run.cell.filename)
        self._deadline = Deadline(timeout, budget, clock)
        self._polled = clock() - _POLL_SECONDS / 2
        self._said: set[str] = set()
        # By process id and path: the position in the file, and since when it has stood there.
        self._open_files: dict[tuple[int, str], tuple[int, float]] = {}
        self._stalls = Stalls(self.outcome, clock)
        self.cue_scheduler = CueScheduler(
            self.outcome, lambda: self._refresh(hold=True), group.send, run.flags.independent
        )
        self._stopping = Stopping(self, self.outcome, self._stalls, run.flags.independent, clock)

    def supervise(self) -> Outcome:
        """Runs the cell, and returns all that was heard from the cores."""
        outcome, stopping = self.outcome, self._stopping
        self._group.send(self._run)
        while len(outcome.over) < outcome.ranks:
            self._notice_stop()
            stopping.advance(self._presses.count)
            if stopping.state is State.GIVEN_UP:
                self._kill()
                break
            self._poll()
            self._listen(_LISTEN_SECONDS)
        for _ in range(_LAST_READS):  # what C++ wrote last comes through pipes of its own
            self._listen(0)
        if any(own.is_mismatched for own in outcome.launches):
            outcome.hang = waits.describe_hang(outcome, set())
        if outcome.stop_reason == "budget" and not (outcome.cuts or outcome.was_killed):
            outcome.stop_reason = None  # the cell got to its end first
        return outcome

    def order(self, order: StopOrder) -> None:
        """Sends a stop order to every core."""
        self._group.send(order)

    def hold(self) -> None:
        """Keeps the cores' counts still until the next order, and notes where each one stands."""
        self._refresh(hold=True)
        outcome = self.outcome
        if outcome.wrap_up_was_cut or not outcome.positions:
            outcome.positions = waits.describe_positions(outcome, self._group)

    def say(self, text: str) -> None:
        """Shows a note to the user, unless this run has shown it already."""
        if text not in self._said:
            self._said.add(text)
            self._relay.note(text)

    def files_being_written(self) -> list[str]:
        """Returns the paths that the cores are saving to, or that have lately grown.

        A save that waits for ever in a collective is not writing.
        """
        outcome, now = self.outcome, self._clock()
        writers = outcome.in_cell - waits.stuck_ranks(outcome)
        saves = (status.saving for rank, status in outcome.statuses.items() if rank in writers)
        growing = {
            path
            for (_pid, path), (_position, since) in self._open_files.items()
            if now - since < _WRITE_PAUSE
        }
        return sorted(growing.union(path for path in saves if path))

    def _listen(self, seconds: float) -> None:
        """Waits this long for messages, and passes each to the relay or into the outcome."""
        outcome = self.outcome
        for event in self._group.receive(seconds):
            if isinstance(event, Text | Display | Bar):
                self._relay.add(event)
                self._stalls.output_events += 1
            elif isinstance(event, Note):
                self.say(event.text)
            elif isinstance(event, Status):
                outcome.statuses[event.rank] = event
            elif isinstance(event, CellEnded):
                outcome.left[event.rank] = event
            elif isinstance(event, Finished):
                outcome.finished[event.rank] = event
            elif isinstance(event, TracedGraph | NoGraph):
                outcome.graphs.append(event)
            elif isinstance(event, Logged):
                outcome.logged.append(event)
            elif isinstance(event, CoreDied):
                outcome.dead.append(event.process)
        self._relay.tick()

    def _poll(self) -> None:
        """Asks the cores for their status if that is due, and acts on the latest that they gave."""
        is_running = self._stopping.state is State.RUNNING
        interval = _POLL_SECONDS if is_running else _POLL_SECONDS_WHILE_STOPPING
        if self._clock() < self._polled + interval:
            return
        self._polled = self._clock()
        if self._stopping.state in (State.LEVELLING, State.INTERRUPTING):
            # Repeat the order, for a core that could not be interrupted when it came.
            self._group.send(self._stopping.order, only_if_answering=True)
        self._group.send(Poll(memory=self._observe(self.outcome)), only_if_answering=True)
        self._stalls.check()
        if not is_running:
            self._check_open_files()
            return
        self.cue_scheduler.save_if_due()
        if warning := self._stalls.warning(self._fresh_positions):
            self.say(warning)

    def _notice_stop(self) -> None:
        """Sets the outcome's reason to stop, once the button or the deadline gives one."""
        outcome = self.outcome
        if self._presses.count and outcome.stop_reason in (None, "budget"):
            outcome.stop_reason = "button"
        due = self._deadline.due(outcome.stop_reason, self._can_wrap_up)
        if due == "wrap_up":
            self.say(TIME_IS_UP)
            self.cue_scheduler.give_once("time")
        elif due:
            outcome.stop_reason = due

    def _can_wrap_up(self) -> bool:
        """Whether the cell calls `time_is_up`, and is still running undisturbed."""
        statuses = self.outcome.statuses.values()
        asks = self._asks_the_time or any(status.standing.has_asked for status in statuses)
        return asks and self._stopping.state is State.RUNNING

    def _check_open_files(self) -> None:
        """Notes which of the files that the cores have open for writing are growing.

        It looks from outside, since a writer may hold the GIL. A memmap's position never moves.
        """
        before, self._open_files = self._open_files, {}
        for process in self._group.living:
            with contextlib.suppress(psutil.Error):
                for file in psutil.Process(process.pid).open_files():
                    if file.mode in ("w", "r+"):
                        key = process.pid, file.path
                        position, since = before.get(key, (file.position, -math.inf))
                        if position != file.position:
                            since = self._clock()
                        self._open_files[key] = file.position, since

    def _refresh(self, hold: bool = False) -> bool:
        """Polls now, and returns whether every core answered. A silent process dumps its stack."""
        self._group.send(Poll(hold=hold))
        self._listen_until(lambda: not any(p.unanswered for p in self._group.living))
        silent = [process for process in self._group.living if process.unanswered]
        for process in silent:
            self._group.dump_stacks(process)
        self._listen_until(
            lambda: all(self.outcome.dumped_line(process) for process in silent),
            _STACK_DUMP_SECONDS,
        )
        return not silent

    def _listen_until(self, is_done: Callable[[], bool], seconds: float = _ANSWER_SECONDS) -> None:
        deadline = self._clock() + seconds
        while not is_done() and self._clock() < deadline:
            self._listen(0.02)

    def _kill(self) -> None:
        """Gives up on the cores, after noting where they stood and what they were writing."""
        outcome = self.outcome
        if not outcome.dead:
            self._refresh()
        if len(outcome.finished) == outcome.ranks:  # they have finished at the last moment
            return
        outcome.positions = waits.describe_positions(outcome, self._group)
        outcome.killed_writing = self.files_being_written()
        outcome.was_killed = True
        if not outcome.survivors:
            # Survivors are killed after their rescue, since on a TPU one death ends every core.
            self._group.kill_cores()

    def _fresh_positions(self) -> list[str]:
        self._refresh()
        return waits.describe_positions(self.outcome, self._group)
