"""Chooses the place in the loop at which every core saves, or hears that its time is up."""

from collections.abc import Callable

from xla_magics.cluster.kernel.outcome import Outcome
from xla_magics.training.cue_records import Cue, CuePosition, Reason


class CueScheduler:
    """Sends the cores their cues, so that all of them act in the same step."""

    def __init__(
        self,
        outcome: Outcome,
        hold: Callable[[], bool],
        send: Callable[[Cue], None],
        independent: bool,
    ) -> None:
        """`hold` keeps the counts still, and tells whether every core has given its own."""
        self._outcome = outcome
        self._hold = hold
        self._send = send
        self._independent = independent
        self._given: dict[Reason, Cue] = {}

    @property
    def standings(self) -> dict[int, CuePosition]:
        """By rank, how far the loop has got on each core that is still in the cell."""
        statuses, in_cell = self._outcome.statuses, self._outcome.in_cell
        return {rank: status.standing for rank, status in statuses.items() if rank in in_cell}

    @property
    def looping(self) -> set[int]:
        """The ranks that are inside a `Checkpoint`'s loop."""
        return {rank for rank, standing in self.standings.items() if standing.is_looping}

    def save_if_due(self) -> None:
        """Cues a save if any core wants one, and all have got to the last that was cued."""
        last = self._given.get("save", Cue(None))
        loops = [standing for standing in self.standings.values() if standing.is_looping]
        have_passed_last_save = all(standing.turns >= last.turn for standing in loops)
        if have_passed_last_save and any(standing.is_save_due for standing in loops):
            self._give("save")

    def give_once(self, reason: Reason) -> None:
        """Gives this cue unless it has been given. Keep calling: a core may not answer at first."""
        if reason not in self._given:
            self._give(reason)

    def _give(self, reason: Reason) -> None:
        cue = Cue(reason) if self._independent else self._cue_ahead_of_all(reason)
        self._send(cue)
        if cue.reason:
            self._given[reason] = cue

    def _cue_ahead_of_all(self, reason: Reason) -> Cue:
        """Holds the cores, and returns a cue for the first place that none of them has passed."""
        if not self._hold():
            return Cue(None)  # which only ends the hold
        standings = self.standings.values()
        turns = max((standing.turns for standing in standings), default=0)
        updates, asks = max((standing.asked for standing in standings), default=(0, 0))
        return Cue(reason, turns + 1, (updates, asks + 1))
