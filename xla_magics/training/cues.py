"""One process's side of the cues: it counts its places, and acts at those that were named."""

import collections
import contextlib
import math
import time
from collections.abc import Callable, Hashable, Iterator

from xla_magics.training.cue_records import Cue, CuePosition, Reason


class Cues:
    """Counts a loop's places for saving and for `time_is_up`, and acts on the cues for them."""

    def __init__(
        self,
        counting: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        """Make the counts.

        `counting` gives a context that waits while the supervisor holds them.
        """
        self._counting = counting
        self.is_up = False  # what `time_is_up` says
        self.is_looping = False  # inside a `Checkpoint`'s loop
        self._turns = 0  # the places where a `Checkpoint` could have saved
        self._updates = 0  # the steps at the latest call of `time_is_up`
        # The calls since that step, by line: one rank may ask at more lines than another.
        self._asks = collections.Counter[Hashable]()
        self._most_asks = 0
        self._has_asked = False
        self._seconds_between_saves = math.inf
        self._saved_at = 0.0
        self._given: set[Cue] = set()  # another thread adds to it, so loops go over a copy

    def standing(self, updates: int) -> CuePosition:
        """Return how far the loop has come, after this many steps. Any thread may call it."""
        asks = self._most_asks if updates == self._updates else 0
        is_due = (
            self.is_looping and time.monotonic() >= self._saved_at + self._seconds_between_saves
        )
        is_due &= not any(cue.reason == "save" for cue in self._given.copy())
        return CuePosition(self._turns, (updates, asks), self._has_asked, self.is_looping, is_due)

    def give(self, cue: Cue) -> None:
        if cue.reason:
            self._given.add(cue)

    def time_is_up(self, line: Hashable, updates: int) -> bool:
        """Count a call of `time_is_up` at this line, and return its answer.

        Inside a `Checkpoint`'s loop it turns True only at a save, so that a `break` loses nothing.
        """
        with self._counting():
            if updates != self._updates:
                self._updates, self._most_asks = updates, 0
                self._asks.clear()
            self._asks[line] += 1
            self._has_asked = True
            self._most_asks = max(self._most_asks, self._asks[line])
            if not self.is_looping:
                for cue in self._given.copy():
                    self.is_up |= cue.reason == "time" and (updates, self._most_asks) >= cue.asked
        return self.is_up

    @contextlib.contextmanager
    def looping(self, every: float) -> Iterator[None]:
        """Note that a `Checkpoint`'s loop runs meanwhile, which saves after `every` seconds."""
        self._seconds_between_saves = every
        self._saved_at = time.monotonic()
        self.is_looping = True
        try:
            yield
        finally:
            self.is_looping = False

    def turn(self) -> set[Reason]:
        """Count a place for saving, and return the reasons to save.

        They stand until `after_save`.
        """
        with self._counting():
            self._turns += 1
            return {
                cue.reason for cue in self._given.copy() if cue.reason and cue.turn <= self._turns
            }

    def after_save(self, reasons: set[Reason]) -> None:
        self._saved_at = time.monotonic()
        self.is_up |= "time" in reasons
        self._given -= {
            cue for cue in self._given.copy() if cue.reason in reasons and cue.turn <= self._turns
        }
