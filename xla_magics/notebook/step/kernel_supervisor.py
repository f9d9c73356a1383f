"""Supervises a cell that runs in the kernel: a timer and the stop button interrupt its thread."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable, Iterator
from types import FrameType

from xla_magics.base.finalizers import noticing_dropped
from xla_magics.base.frames import frames
from xla_magics.cluster.kernel.deadline import Deadline, StopReason
from xla_magics.cluster.kernel.interrupts import PRESS_AGAIN
from xla_magics.training.context import LoopContext
from xla_magics.training.cue_records import TIME_IS_UP, TO_A_SAVE, WRAP_UP_SECONDS, Cue
from xla_magics.training.events import Stopped

_TICK_SECONDS = 0.1
_NOT_TO_BE_CUT = ("torch.optim.", "torch.serialization")


class KernelSupervisor:
    """Stops a `--cores 0` cell for the stop button or a deadline, from signal handlers."""

    def __init__(
        self,
        context: LoopContext,
        deadline: Deadline,
        asks_the_time: bool,
        observe: Callable[[], None],
    ) -> None:
        """`asks_the_time` is whether the cell names `time_is_up`. `observe` is called each tick."""
        self._context = context
        self._deadline = deadline
        self._asks_the_time = asks_the_time
        self._observe = observe
        self._pid = os.getpid()
        self._stop_at = math.inf  # when to raise `Stopped` in the cell
        self._has_said_time_is_up = False
        self._is_observing = False
        self.reason: StopReason | None = None

    @contextlib.contextmanager
    def armed(self) -> Iterator[None]:
        """Handles the stop button, and ticks, for as long as the block runs."""
        handlers = {signal.SIGINT: self._on_press, signal.SIGALRM: self._on_tick}
        earlier = {number: signal.signal(number, each) for number, each in handlers.items()}
        signal.siginterrupt(signal.SIGALRM, False)  # a library's system calls go on
        signal.setitimer(signal.ITIMER_REAL, _TICK_SECONDS, _TICK_SECONDS)
        try:
            with noticing_dropped(Stopped, self._stop_at_next_tick):
                yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def stop(self) -> None:
        """Raises `Stopped` in the cell."""
        self._stop_at = math.inf
        raise Stopped

    def _stop_at_next_tick(self) -> None:
        """Asks for the stop again, after Python has dropped one that was raised in a finalizer."""
        self._stop_at = time.monotonic()

    def _on_press(self, _: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a DataLoader worker, which has a batch to give yet
            return
        if self.reason == "button":
            self.stop()
        self._begin_stop("button")

    def _on_tick(self, _: int, frame: FrameType | None) -> None:
        self._check_deadline()
        if self._is_stop_due() and not _is_updating_or_saving(frame):
            self.stop()
        if not self._is_observing:  # a tick may interrupt the one before
            self._is_observing = True
            self._observe()
            self._is_observing = False

    def _check_deadline(self) -> None:
        due = self._deadline.due(self.reason, self._can_wrap_up)
        if due == "wrap_up":
            if not self._has_said_time_is_up:
                self._has_said_time_is_up = True
                self._context.note(TIME_IS_UP)
                self._context.cues.give(Cue("time"))
        elif due:
            self._begin_stop(due)

    def _can_wrap_up(self) -> bool:
        return self._asks_the_time or self._context.cues.standing(0).has_asked

    def _is_stop_due(self) -> bool:
        """Whether a stop has begun, and no `Checkpoint`'s loop is to be waited for any longer."""
        if self._stop_at == math.inf:
            return False
        return time.monotonic() >= self._stop_at or not self._context.cues.is_looping

    def _begin_stop(self, reason: StopReason) -> None:
        """Has the cell stopped at the next tick, or at its next save if a `Checkpoint` loops."""
        self.reason = reason
        self._stop_at = time.monotonic()
        if self._context.cues.is_looping:
            self._stop_at += WRAP_UP_SECONDS
            self._context.cues.give(Cue("stop"))
            self._context.note(f"{TO_A_SAVE} {PRESS_AGAIN}" if reason == "button" else TO_A_SAVE)


def _is_updating_or_saving(frame: FrameType | None) -> bool:
    """Whether the stack is inside an optimizer or `torch.save`, which must not be cut halfway."""
    modules = (str(each.f_globals.get("__name__")) for each in frames(frame))
    return any(name.startswith(_NOT_TO_BE_CUT) for name in modules)
