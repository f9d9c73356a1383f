"""Sees one run through: relays what the cores say, and ends it when they cannot."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable

import psutil

from xla_magics.base.figures import join_words
from xla_magics.cores import waits
from xla_magics.cores.group import Died, Group
from xla_magics.cores.interrupts import Presses
from xla_magics.cores.outcome import Outcome
from xla_magics.cores.relay import Relay
from xla_magics.cores.stalls import Stalls
from xla_magics.protocol.events import StopOrder
from xla_magics.protocol.messages import Bar, Display, Finished, Left, Note, Poll, Run, Status, Text

_POLL_SECONDS = 0.5
_ANSWER_SECONDS = 1.0
_DEATH_GRACE = 0.3  # for the other deaths that the same cause brings
_DEADLOCK_GRACE = 2.0
_FAILURE_GRACE = 5.0  # for the other cores to reach the same error
_BOUNDARY_GRACE = 3.0  # for a step boundary to come, before stopping anywhere
_KILL_GRACE = 10.0
_BUDGET_GRACE = 27.0  # on top of those two: nobody is waiting, and a step may be slow
_MENTION_GRACE = 1.0  # before a compile or a save is worth mentioning
_LAST_STEP_GRACE = 30.0  # with no graph finished, after an error or a timeout
RESCUE_SECONDS = 120.0
_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".npy", ".npz", ".pkl", ".tar")


class Supervisor:
    def __init__(
        self,
        group: Group,
        run: Run,
        relay: Relay,
        presses: Presses,
        timeout: float | None,
        observe: Callable[[Outcome], bool],
        budget: float | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`observe` sees the run after each poll, and answers whether it wants memory readings."""
        assert group.layout
        self._group, self._run, self._relay = group, run, relay
        self._presses, self._observe, self._clock = presses, observe, clock
        self.outcome = Outcome(group.layout, run.cell.filename)
        now = self._clock()
        self._deadline = now + timeout if timeout else math.inf
        self._budget_ends = math.inf if budget is None else now + budget
        self._next_poll = now + _POLL_SECONDS / 2
        self._since: dict[str, float] = {}  # when each condition was first seen
        self._said: set[str] = set()
        self._firm: StopOrder | None = None
        self._presses_when_waiting: int | None = None
        self._stalls = Stalls(self.outcome, clock)

    def supervise(self) -> Outcome:
        outcome = self.outcome
        self._group.send(self._run)
        while len(outcome.over) < outcome.ranks:
            self._listen(0.05)
            if self._clock() >= self._next_poll:
                self._poll()
            if len(outcome.over) < outcome.ranks and self._must_kill():
                self._kill()
                break
        for _ in range(4):  # what C++ wrote last comes through pipes of its own
            self._listen(0)
        if any(own.is_mismatched for own in outcome.launches):
            outcome.hang = waits.describe_hang(outcome, set())
        if outcome.stop_reason == "budget" and not (outcome.cuts or outcome.was_killed):
            outcome.stop_reason = None  # the cell got to its end first
        return outcome

    def _listen(self, seconds: float) -> None:
        outcome = self.outcome
        for event in self._group.receive(seconds):
            if isinstance(event, Text | Display | Bar):
                self._relay.add(event)
                self._stalls.output_events += 1
            elif isinstance(event, Note):
                self._say(event.text)
            elif isinstance(event, Status):
                outcome.statuses[event.rank] = event
            elif isinstance(event, Left):
                outcome.left[event.rank] = event
                if event.raised and len(outcome.errors) == 1 and not self._run.independent:
                    # Held back from the next collective, the others can keep their state.
                    self._group.send(StopOrder(max_collectives=event.progress.collectives))
            elif isinstance(event, Finished):
                outcome.finished[event.rank] = event
            elif isinstance(event, Died):
                outcome.dead.append(event.process)
        self._relay.tick()

    def _poll(self) -> None:
        self._next_poll = self._clock() + _POLL_SECONDS
        if self._firm:  # again, for a core that was somewhere that it could not be interrupted
            self._group.send(self._firm, only_if_answering=True)
        self._group.send(Poll(memory=self._observe(self.outcome)), only_if_answering=True)
        self._stalls.look()
        if not self._firm and (warning := self._stalls.warning(self._fresh_positions)):
            self._say(warning)

    def _must_kill(self) -> bool:
        outcome, together = self.outcome, not self._run.independent
        self._notice_stop()
        all_left = len({*outcome.left, *outcome.over}) == outcome.ranks
        if together and self._lasted("death", outcome.dead, _DEATH_GRACE):
            return True
        if together and self._lasted("xla", outcome.xla_failed, 0 if all_left else _FAILURE_GRACE):
            return not (self._waits_for_rescue() or self._waits_for_checkpoint())
        if together and self._is_hung():
            return not self._waits_for_checkpoint()
        if not (outcome.stop_reason or self._firm or (together and outcome.errors)):
            return False
        if self._presses_when_waiting not in (None, self._presses.count):
            return True
        if self._waits_for_checkpoint():
            return False
        if self._lasted("compile", any(o.is_compiling for o in outcome.launches), _MENTION_GRACE):
            self._waits("A step is compiling, which cannot be interrupted without losing weights.")
        return self._last_step_is_lost() if all_left else self._cell_will_not_end()

    def _notice_stop(self) -> None:
        outcome, before = self.outcome, self.outcome.stop_reason
        if before not in (None, "budget"):
            return
        if self._presses.count or self._clock() > self._deadline:
            outcome.stop_reason = "button" if self._presses.count else "timeout"
        elif not before and self._clock() > self._budget_ends:
            outcome.stop_reason = "budget"
        else:
            return
        self._since["ending"] = self._clock()
        if not before:
            self._stop_at_next_step()

    def _is_hung(self) -> bool:
        """Proven, and past saving: cores that only met the wrong collective can be stopped."""
        outcome, stuck = self.outcome, waits.stuck_ranks(self.outcome)
        lasts = [outcome.launched(rank).last for rank in stuck]
        if is_stuck := self._lasted("deadlock", stuck, _DEADLOCK_GRACE):
            outcome.hang = waits.describe_hang(outcome, stuck)
            if not all(last and last.on_host for last in lasts):
                return True
        if not self._firm and (is_stuck or any(own.is_mismatched for own in outcome.launches)):
            self._firm = StopOrder(now=True)
            self._group.send(self._firm)
        return False

    def _last_step_is_lost(self) -> bool:
        """All have left the cell, and only compile or run what is pending."""
        outcome, still = self.outcome, self._stalls.still_for("device")
        is_compiling = any(own.is_compiling for own in outcome.launches)
        if self._lasted("last step", not is_compiling, _BOUNDARY_GRACE):
            self._waits("The cores are finishing their last step.")
        is_waiting = any(own.is_waiting for own in outcome.launches)
        return outcome.stop_reason != "button" and is_waiting and still > _LAST_STEP_GRACE

    def _cell_will_not_end(self) -> bool:
        grace = _BOUNDARY_GRACE if self.outcome.stop_reason else _FAILURE_GRACE
        extra = _BUDGET_GRACE * (self.outcome.stop_reason == "budget" and not self.outcome.errors)
        if self._lasted("ending", True, grace + extra) and not self._firm:
            self._stop_anywhere()
        if not self._lasted("ending", True, _KILL_GRACE + extra):
            return False
        # A cell that waits for a compile, or for its queued steps, cannot be interrupted yet.
        device, host = self._stalls.still_for("device"), self._stalls.still_for("host")
        is_compiling = any(own.is_compiling for own in self.outcome.launches)
        if is_compiling:
            self._since["ending"] = self._clock() - _BOUNDARY_GRACE
        elif device < min(host, _KILL_GRACE):
            return not self._waits("The cores are finishing their last step.")
        return not is_compiling

    def _lasted(self, name: str, condition: object, seconds: float) -> bool:
        if not condition:
            self._since.pop(name, None)
            return False
        return self._clock() - self._since.setdefault(name, self._clock()) >= seconds

    def _stop_at_next_step(self) -> None:
        outcome = self.outcome
        self._refresh(hold=True)
        outcome.positions = waits.describe_positions(outcome, self._group)
        furthest = outcome.furthest()
        if self._run.independent:
            order = StopOrder(at_boundary=0)
        elif furthest.collectives:  # the next one is the same point of the program on every core
            order = StopOrder(after_collective=furthest.collectives)
        else:
            order = StopOrder(at_boundary=furthest.boundaries + 1)
        self._group.send(dataclasses.replace(order, is_budget=outcome.stop_reason == "budget"))

    def _stop_anywhere(self) -> None:
        self._refresh(hold=True)
        self.outcome.was_forced = True
        furthest = self.outcome.furthest()
        if self._run.independent:
            self._firm = StopOrder(now=True)
        else:
            # With no collectives the cores are not replicas in step, and none need catch up.
            updates = furthest.updates if furthest.collectives else None
            self._firm = StopOrder(
                max_collectives=furthest.collectives, max_updates=updates, now=True
            )
        self._group.send(self._firm)

    def _refresh(self, hold: bool = False) -> None:
        """Fresh statuses; and from a process that does not answer, its stack."""
        self._group.send(Poll(hold=hold))
        self._listen_until(lambda: not any(p.unanswered for p in self._group.living))
        silent = [process for process in self._group.living if process.unanswered]
        for process in silent:
            self._group.dump_stacks(process)
        self._listen_until(lambda: all(map(self.outcome.dumped_line, silent)), 0.3)

    def _listen_until(self, is_done: Callable[[], bool], seconds: float = _ANSWER_SECONDS) -> None:
        deadline = self._clock() + seconds
        while not is_done() and self._clock() < deadline:
            self._listen(0.02)

    def _waits_for_rescue(self) -> bool:
        """Only for the ranks that failed: the others may wait in a collective."""
        is_due = not self.outcome.over.issuperset(self.outcome.xla_failed)
        if self._lasted("rescuing", is_due, _BOUNDARY_GRACE):
            is_due = self._waits("XLA has failed. Saving the models that survive.")
        return is_due and not self._lasted("rescue", True, RESCUE_SECONDS)

    def _waits_for_checkpoint(self) -> bool:
        files = self._files_being_written()
        is_slow = self._lasted("saving", files, _MENTION_GRACE)
        if not files or (
            is_slow and not self._waits(f"Waiting for {join_words(files)} to be written.")
        ):
            return False
        self._since.pop("ending", None)  # the graces begin again when it is done
        return True

    def _waits(self, reason: str) -> bool:
        """Patience without a limit, until the stop button is pressed once more."""
        if self._presses_when_waiting is None:
            self._presses_when_waiting = self._presses.count
        for rank, raised in [*self.outcome.errors.items()][: not self.outcome.xla_failed]:
            summary = raised.message.partition("\n")[0][:200]
            self._say(f"Rank {rank} raised {raised.kind}: {summary}")
        press = "Press stop again" if self._presses_when_waiting else "Press stop"
        self._say(f"{reason} {press} to end the cores now.")
        return self._presses.count == self._presses_when_waiting

    def _files_being_written(self) -> list[str]:
        outcome, files = self.outcome, set()
        for process in self._group.living:
            ranks = [rank for rank in process.ranks if rank not in outcome.left]
            statuses = [outcome.statuses[rank] for rank in ranks if rank in outcome.statuses]
            files |= {status.saving for status in statuses if status.saving}
            with contextlib.suppress(psutil.Error):
                opened = psutil.Process(process.pid).open_files() if ranks else []
                files |= {f.path for f in opened if f.mode != "r" and f.path.endswith(_CHECKPOINTS)}
        return sorted(files)

    def _kill(self) -> None:
        outcome = self.outcome
        if not outcome.dead:
            self._refresh()
        outcome.positions = waits.describe_positions(outcome, self._group)
        outcome.cut_files = self._files_being_written()
        outcome.was_killed = True
        if not outcome.survivors:  # else after the rescue: on a TPU, one core's death ends them all
            self._group.kill_cores()

    def _fresh_positions(self) -> list[str]:
        self._refresh()
        return waits.describe_positions(self.outcome, self._group)

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._relay.note(text)
