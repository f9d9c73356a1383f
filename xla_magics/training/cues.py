"""One process's side of the cues: it counts its places, and acts at those that were named."""

import collections
import contextlib
import math
import time
from collections.abc import Callable, Hashable, Iterator

from xla_magics.training.cue_records import Cue, CuePosition, Reason


class Cues:
    def __init__(
        self,
        counting: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        """`counting` waits while the supervisor holds the counts still."""
        self._counting = counting
        self.is_up = False  # what `time_is_up` says
        self._turns = self._updates = 0
        self._asks = collections.Counter[Hashable]()  # by line: one rank may ask at more of them
        self._most_asks = 0
        self._has_asked = self.is_looping = False
        self._every, self._saved_at = math.inf, 0.0
        self._given: set[Cue] = set()

    def standing(self, updates: int) -> CuePosition:
        """From any thread."""
        asks = self._most_asks if updates == self._updates else 0
        is_due = self.is_looping and time.monotonic() >= self._saved_at + self._every
        is_due &= not any(cue.reason == "save" for cue in self._given.copy())
        return CuePosition(self._turns, (updates, asks), self._has_asked, self.is_looping, is_due)

    def give(self, cue: Cue) -> None:
        if cue.reason:
            self._given.add(cue)

    def time_is_up(self, line: Hashable, updates: int) -> bool:
        """Inside a `Checkpoint`'s loop it turns only at a save, so a `break` loses nothing."""
        with self._counting():
            if updates != self._updates:
                self._updates, self._most_asks = updates, 0
                self._asks.clear()
            self._asks[line] += 1
            self._has_asked, self._most_asks = True, max(self._most_asks, self._asks[line])
            for cue in () if self.is_looping else self._given.copy():
                self.is_up |= cue.reason == "time" and (updates, self._most_asks) >= cue.asked
        return self.is_up

    @contextlib.contextmanager
    def looping(self, every: float) -> Iterator[None]:
        self._every, self._saved_at, self.is_looping = every, time.monotonic(), True
        try:
            yield
        finally:
            self.is_looping = False

    def turn(self) -> set[Reason]:
        """Why to save here. The reasons stand until `after_save`."""
        with self._counting():
            self._turns += 1
            return {
                cue.reason for cue in self._given.copy() if cue.reason and cue.turn <= self._turns
            }

    def after_save(self, reasons: set[Reason]) -> None:
        self._saved_at = time.monotonic()
        self.is_up |= "time" in reasons
        self._given -= {
            c for c in self._given.copy() if c.reason in reasons and c.turn <= self._turns
        }
