"""Supervises a cell that runs in the kernel: a timer and the stop button interrupt its thread."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Literal

from xla_magics.base.finalizers import noticing_dropped
from xla_magics.base.frames import frames
from xla_magics.training.context import LoopContext
from xla_magics.training.cue_records import TIME_IS_UP, TO_A_SAVE, WRAP_UP_SECONDS, Cue
from xla_magics.training.events import Stopped

_TICK_SECONDS = 0.1
_NOT_TO_BE_CUT = ("torch.optim.", "torch.serialization")


class KernelSupervisor:
    def __init__(
        self,
        context: LoopContext,
        budget: float | None,
        timeout: float | None,
        asks_the_time: bool,
        observe: Callable[[], None],
    ) -> None:
        self._context, self._asks_the_time, self._observe = context, asks_the_time, observe
        now = time.monotonic()
        self._budget_ends, self._deadline = now + (budget or math.inf), now + (timeout or math.inf)
        self._stop_at, self._pid = math.inf, os.getpid()
        self._is_told = self._is_observing = False
        self.reason: Literal["button", "timeout", "budget"] | None = None

    @contextlib.contextmanager
    def armed(self) -> Iterator[None]:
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
        self._stop_at = math.inf
        raise Stopped

    def _stop_at_next_tick(self) -> None:
        self._stop_at = time.monotonic()

    def _on_press(self, _: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a DataLoader worker, which has a batch to give yet
            return
        if self.reason == "button":
            self.stop()
        self._begin_stop("button")

    def _on_tick(self, _: int, frame: FrameType | None) -> None:
        now, cues = time.monotonic(), self._context.cues
        if self.reason in (None, "budget") and now > self._deadline:
            self._begin_stop("timeout")
        elif self.reason is None and now > self._budget_ends:
            asks = self._asks_the_time or cues.standing(0).has_asked
            if not asks or now > self._budget_ends + WRAP_UP_SECONDS:
                self._begin_stop("budget")
            elif not self._is_told:
                self._is_told = True
                self._context.note(TIME_IS_UP)
                cues.give(Cue("time"))
        modules = (str(each.f_globals.get("__name__")) for each in frames(frame))
        is_due = now >= self._stop_at or (self._stop_at < math.inf and not cues.is_looping)
        if is_due and not any(name.startswith(_NOT_TO_BE_CUT) for name in modules):
            self.stop()
        if not self._is_observing:  # a tick may interrupt the one before
            self._is_observing = True
            self._observe()
            self._is_observing = False

    def _begin_stop(self, reason: Literal["button", "timeout", "budget"]) -> None:
        self.reason, self._stop_at = reason, time.monotonic()
        if self._context.cues.is_looping:
            self._stop_at += WRAP_UP_SECONDS
            self._context.cues.give(Cue("stop"))
            self._context.note(
                TO_A_SAVE + " Press stop again to cut that short." * (reason == "button")
            )
