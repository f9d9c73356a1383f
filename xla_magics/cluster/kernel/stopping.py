"""Brings a run that must end to its end: the gentlest way first, and each for a limited time.

Cores park before they stop. Nobody can know whether a loop has another collective to come, and a
core that waits in one on the device cannot be interrupted. So each core waits at the end of an
iteration until all stand level, and only then are they stopped. A core that parks before a sync
which another has entered is sent on past it. `State` lists the stages, from there to killing.
"""

import collections
import dataclasses
import enum
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

from xla_magics.cluster.kernel import waits
from xla_magics.cluster.kernel.cue_scheduler import CueScheduler
from xla_magics.cluster.kernel.interrupts import PRESS_AGAIN
from xla_magics.cluster.kernel.outcome import Outcome
from xla_magics.cluster.kernel.stalls import Stalls
from xla_magics.training.cue_records import TO_A_SAVE, WRAP_UP_SECONDS
from xla_magics.training.events import Progress, StopOrder

RESCUE_SECONDS = 120.0

# Each grace is how many seconds a state lasts, unless a `Wait` prolongs it.
_STEP_GRACE = 3.0  # for a step to end
_BUDGET_GRACE = 30.0  # for a step to end under a budget, when no user is waiting
_FAILURE_GRACE = 5.0  # for the other cores to reach the same error
_LEVELLING_GRACE = 4.0
_INTERRUPT_GRACE = 3.0
_QUEUE_GRACE = 10.0  # from one queued step to the next
_DEATH_GRACE = 0.3  # for the other deaths that the same cause brings
_DEADLOCK_GRACE = 2.0
_CATCH_UP_GRACE = 2.0  # for cores whose weights do not depend on it
_HASTY_GRACE = 1.0  # after a write; and in place of any other, after a second press
_IDLE_GRACE = 30.0  # for a wrap-up or a last step that shows no sign of work


class State(enum.Enum):
    """How far the stopping of a run has got."""

    RUNNING = enum.auto()
    SAVING = enum.auto()  # each goes on to the same place in a `Checkpoint`'s loop, saves and waits
    PARKING = enum.auto()  # each core goes on to the end of the same iteration, and waits there
    FAILING = enum.auto()  # one has raised, and the others are kept from the next collective
    LEVELLING = enum.auto()  # each is stopped wherever it is, once none is ahead of it
    WRAPPING_UP = enum.auto()  # all have been stopped, and their handlers run
    INTERRUPTING = enum.auto()  # each is stopped wherever it is
    FINISHING = enum.auto()  # all have left the cell, and run what is pending
    RESCUING = enum.auto()  # XLA has failed, and those cores save what they can
    DYING = enum.auto()  # a core has died
    GIVEN_UP = enum.auto()  # the rest cannot answer, and must be killed


class Wait(NamedTuple):
    """Work on the cores that is worth waiting for, and so holds off the next state."""

    reason: str
    most_seconds: float  # in all, for this kind of work
    quiet_seconds: float = _STEP_GRACE  # before it is worth mentioning


_COMPILE = Wait(
    "A step is compiling, which cannot be interrupted without losing weights.",
    most_seconds=1800,
    quiet_seconds=1,
)
_LAST_STEP = Wait("The cores are finishing their last step.", most_seconds=600)
_WRAP_UP = Wait("The cell has caught the stop, and is wrapping up.", WRAP_UP_SECONDS)
_TO_A_SAVE = Wait(TO_A_SAVE, WRAP_UP_SECONDS)
_RESCUE = Wait("XLA has failed. Saving the models that survive.", RESCUE_SECONDS)
_SAVE = Wait("Waiting for {files} to be written.", most_seconds=300, quiet_seconds=1)
_WRITE = _SAVE._replace(most_seconds=60)  # it may be a log, which never ends


class StoppableCores(Protocol):
    """What `Stopping` needs of the supervisor."""

    cue_scheduler: CueScheduler

    def order(self, order: StopOrder) -> None: ...
    def hold(self) -> None: ...
    def say(self, text: str) -> None: ...
    def files_being_written(self) -> list[str]: ...


class Stopping:
    """The state machine that ends a run. Each state but the first lasts for a bounded time."""

    def __init__(
        self,
        cores: StoppableCores,
        outcome: Outcome,
        stalls: Stalls,
        independent: bool,
        clock: Callable[[], float],
    ) -> None:
        self._cores = cores
        self._outcome = outcome
        self._stalls = stalls
        self._clock = clock
        self._together = not independent
        self.state = State.RUNNING
        self.order = StopOrder()
        self._entered = self._put_off_until = clock()
        self._waited = collections.defaultdict[Wait, float](float)  # seconds so far, by kind
        self._stuck_since = math.inf
        self._presses = 0
        # The count of presses when the user was told that another would cut the wait short.
        self._presses_when_offered: float = math.inf

    def advance(self, presses: int) -> None:
        """Moves on to the next state if that is due. Call it whenever news has come in."""
        self._presses = presses
        state = self._overriding_state() or self._next_state()
        if state and state is not self.state:
            self.state = state
            self._enter()
            self._entered = self._put_off_until = self._clock()

    @property
    def _seconds_in_state(self) -> float:
        return self._clock() - self._entered

    def _next_state(self) -> State | None:
        """Returns the state to move on to by the present one's own rule, or None to stay."""
        rules = {
            State.RUNNING: self._when_running,
            State.SAVING: self._when_saving,
            State.PARKING: self._when_parking,
            State.FAILING: self._when_failing,
            State.LEVELLING: self._when_levelling,
            State.WRAPPING_UP: self._when_wrapping_up,
            State.INTERRUPTING: self._when_interrupting,
            State.FINISHING: self._when_finishing,
            State.RESCUING: self._when_rescuing,
            State.DYING: self._when_dying,
        }
        return rules[self.state]()

    def _overriding_state(self) -> State | None:
        """Returns the state that a death, an XLA failure, a hang or the cell's end calls for."""
        outcome, state = self._outcome, self.state
        if state in (State.DYING, State.GIVEN_UP):
            return None
        if self._together and outcome.dead:
            return State.DYING
        if state is State.RESCUING:
            return None
        if self._together and outcome.xla_failed:
            return State.RESCUING
        stuck = waits.stuck_ranks(outcome)
        self._stuck_since = min(self._stuck_since, self._clock()) if stuck else math.inf
        if self._clock() - self._stuck_since >= _DEADLOCK_GRACE:
            return self._after_deadlock(stuck)
        is_mismatched = any(own.is_mismatched for own in outcome.launches)
        if is_mismatched and outcome.in_cell:
            return None if state is State.INTERRUPTING else State.INTERRUPTING
        if state is not State.RUNNING and state is not State.FINISHING and not outcome.in_cell:
            return State.FINISHING
        return None

    def _after_deadlock(self, stuck: set[int]) -> State | None:
        """Records the hang, and interrupts the cores, or gives up if none of them can be."""
        outcome = self._outcome
        is_our_doing = outcome.was_forced and outcome.stopped  # we stopped some in mid-step
        if not (outcome.hang or is_our_doing):
            outcome.hang = waits.describe_hang(outcome, stuck)
        if len(outcome.over | (stuck - waits.waiting_on_host(outcome))) == outcome.ranks:
            return State.GIVEN_UP
        return None if self.state is State.INTERRUPTING else State.INTERRUPTING

    def _when_running(self) -> State | None:
        if self._together and self._outcome.errors:
            return State.FAILING
        if not self._outcome.stop_reason:
            return None
        return State.SAVING if self._cores.cue_scheduler.looping else State.PARKING

    def _when_saving(self) -> State | None:
        outcome, cue_scheduler = self._outcome, self._cores.cue_scheduler
        if self._together and outcome.errors:
            return State.FAILING
        cue_scheduler.give_once("stop")
        if outcome.in_cell <= outcome.parked:
            return State.LEVELLING
        is_working = self._stalls.still_for("host", "device", "python") < _IDLE_GRACE
        work = self._compile_in_progress() or (_TO_A_SAVE if is_working else None)
        is_over = cue_scheduler.looping <= outcome.parked or self._is_overdue(_STEP_GRACE, work)
        return State.PARKING if is_over else None

    def _when_parking(self) -> State | None:
        outcome = self._outcome
        if self._together and outcome.errors:
            return State.FAILING
        assert self.order.park_at
        level = self._level(self.order.park_at)
        if level != self.order.park_at:
            self._give(StopOrder(park_at=level))
        if all(self._rests_at(level, rank) for rank in outcome.in_cell):
            return State.LEVELLING
        grace = _BUDGET_GRACE if outcome.stop_reason == "budget" else _STEP_GRACE
        is_syncing = any(status.phase == "sync" for status in outcome.statuses.values())
        if not self._is_overdue(grace, self._compile_in_progress() if is_syncing else None):
            return None
        outcome.was_forced = True
        return State.LEVELLING

    def _when_failing(self) -> State | None:
        return State.LEVELLING if self._is_overdue(_FAILURE_GRACE) else None

    def _when_levelling(self) -> State | None:
        outcome = self._outcome
        if outcome.in_cell <= outcome.stopped and not outcome.wrap_up_was_cut:
            return State.WRAPPING_UP
        is_overdue = self._is_overdue(_LEVELLING_GRACE, self._device_work())
        return State.INTERRUPTING if is_overdue else None

    def _when_wrapping_up(self) -> State | None:
        idle = min(self._stalls.still_for("host", "device", "python"), self._seconds_in_state)
        if not self._is_overdue(0, _WRAP_UP if idle < _IDLE_GRACE else None):
            return None
        self._outcome.wrap_up_was_cut = self._outcome.was_forced = True
        return State.LEVELLING

    def _when_interrupting(self) -> State | None:
        return State.GIVEN_UP if self._is_overdue(_INTERRUPT_GRACE, self._device_work()) else None

    def _when_finishing(self) -> State | None:
        outcome = self._outcome
        is_waiting = any(own.is_waiting for own in outcome.launches)
        is_lost = is_waiting and self._stalls.still_for("device") > _IDLE_GRACE
        if is_lost and not self._presses:  # a user who has pressed stop can decide that
            return State.GIVEN_UP
        is_overdue = self._is_overdue(_IDLE_GRACE, self._compile_in_progress() or _LAST_STEP)
        return State.GIVEN_UP if is_overdue else None

    def _when_rescuing(self) -> State | None:
        outcome = self._outcome
        is_due = not outcome.over.issuperset(outcome.xla_failed)
        is_over = self._is_overdue(0, _RESCUE if is_due else None)
        is_late = not outcome.in_cell or self._seconds_in_state >= _FAILURE_GRACE
        return State.GIVEN_UP if is_over and is_late else None

    def _when_dying(self) -> State | None:
        return State.GIVEN_UP if self._seconds_in_state >= _DEATH_GRACE else None

    def _enter(self) -> None:
        """Gives the cores the order with which the new state begins."""
        outcome, state = self._outcome, self.state
        if state in (State.PARKING, State.LEVELLING):
            self._cores.hold()
        furthest = outcome.furthest()
        if state is State.PARKING:
            next_step = furthest._replace(boundaries=furthest.boundaries + 1)
            self._give(StopOrder(park_at=next_step if self._together else Progress()))
        elif state in (State.FAILING, State.RESCUING) and outcome.errors:
            first_to_fail = next(iter(outcome.errors))
            self._give(StopOrder(max_collectives=outcome.progress(first_to_fail).collectives))
        elif state is State.LEVELLING:
            order = StopOrder(now=True, again=outcome.wrap_up_was_cut)
            if self._together and furthest.collectives:  # else they are not replicas
                collectives, updates, _ = furthest
                order = dataclasses.replace(order, max_collectives=collectives, max_updates=updates)
            self._give(order)
        elif state is State.INTERRUPTING:
            outcome.wrap_up_was_cut |= bool(outcome.in_cell & outcome.stopped)
            self._give(StopOrder(now=True, again=True, is_forced=True))
        elif state is State.FINISHING:  # the presses so far have had their effect
            self._presses_when_offered = math.inf

    def _level(self, before: Progress) -> Progress:
        """Returns where all cores must get to, once the furthest has ended an iteration."""
        if not self._together:
            return before
        collectives, updates, _ = self._outcome.furthest()
        if self._is_parked_before_a_sync(Progress(collectives, updates)):
            return max(before, Progress(collectives, updates, boundaries=1))
        if self._seconds_in_state > _CATCH_UP_GRACE:
            return Progress(collectives, updates if collectives else 0)
        return max(before, Progress(collectives, updates))

    def _is_parked_before_a_sync(self, traced: Progress) -> bool:
        """Whether a core has parked with this step not launched, while another waits for it.

        A core sees its loop go round only once it has synced during the stop. So one may park at
        the `for` line, while another has gone on into the sync of that line's loader.
        """
        outcome = self._outcome
        in_a_collective = waits.awaited(outcome).keys() - waits.waiting_on_host(outcome)
        is_parked = is_awaited = False
        for rank, status in outcome.statuses.items():
            if status.phase == "parked":
                is_parked |= status.progress == traced
            elif status.progress >= traced:
                is_awaited |= status.phase == "sync" or rank in in_a_collective
        return is_parked and is_awaited and traced.collectives > 0

    def _rests_at(self, level: Progress, rank: int) -> bool:
        """Whether this core has got to the level, and will go no further by itself."""
        outcome = self._outcome
        status = outcome.statuses.get(rank)
        phase = status.phase if status else None
        if phase == "waiting" or rank in waits.waiting_on_host(outcome) or self._cannot_park(rank):
            # It will not get to the iteration's end, so only its collectives and updates count.
            return outcome.progress(rank)[:2] >= level[:2]
        return phase == "parked" and outcome.progress(rank) >= level

    def _cannot_park(self, rank: int) -> bool:
        """Whether it waits in a collective that the parked cores ended their step without.

        That is the cell's own hang, which is named once those cores have been stopped.
        """
        has_lasted = self._stalls.still_for("device") >= _DEADLOCK_GRACE
        return has_lasted and rank in waits.waiting_for_parked(self._outcome)

    def _give(self, order: StopOrder) -> None:
        self.order = dataclasses.replace(order, is_budget=self._outcome.stop_reason == "budget")
        self._cores.order(self.order)

    def _is_overdue(self, grace: float, work: Wait | None = None) -> bool:
        """Whether this state has had its time.

        A file that is being written, or `work`, prolongs it until the time for that kind of wait is
        spent or the user presses stop again.
        """
        if self._presses > self._presses_when_offered:
            return self._seconds_in_state >= min(grace, _HASTY_GRACE)
        now, deadline = self._clock(), max(self._entered + grace, self._put_off_until)
        files = self._cores.files_being_written()
        write = self._write_in_progress(files)
        # Each kind of wait comes with the time that the cores get once that work has ended.
        for wait, afterwards in ((write, min(grace, _HASTY_GRACE)), (work, grace)):
            if wait and self._waited[wait] < wait.most_seconds and now + afterwards >= deadline:
                self._put_off_until = now + afterwards
                self._waited[wait] += self._put_off_until - deadline
                if min(self._waited[wait], self._seconds_in_state) >= wait.quiet_seconds:
                    self._mention(wait.reason.format(files=", ".join(files)))
                return False
        return now >= deadline

    def _write_in_progress(self, files: list[str]) -> Wait | None:
        """Returns how to wait for these files: longer for a known save than for any other."""
        if any(status.saving in files for status in self._outcome.statuses.values()):
            return _SAVE
        return _WRITE if files else None

    def _mention(self, reason: str) -> None:
        """Tells the user what the stop waits for, and of the error that caused it, if any."""
        outcome = self._outcome
        if outcome.errors and not outcome.xla_failed:
            first_to_fail = next(iter(outcome.errors))
            raised = outcome.errors[first_to_fail]
            self._cores.say(f"Rank {first_to_fail} raised {raised.kind}: {raised.summary}")
        if self._presses:
            self._presses_when_offered = self._presses
            reason = f"{reason} {PRESS_AGAIN}"
        self._cores.say(reason)

    def _compile_in_progress(self) -> Wait | None:
        return _COMPILE if any(own.is_compiling for own in self._outcome.launches) else None

    def _device_work(self) -> Wait | None:
        """Returns the compile or the queued steps that keep the cell from being interrupted."""
        device_still = self._stalls.still_for("device")
        host_still = self._stalls.still_for("host")
        has_queued_steps = device_still < min(host_still, _QUEUE_GRACE)
        return self._compile_in_progress() or (_LAST_STEP if has_queued_steps else None)
