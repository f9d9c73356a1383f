"""Names the place at which every core saves, or hears that its time is up."""

from collections.abc import Callable

from xla_magics.cluster.kernel.outcome import Outcome
from xla_magics.training.cue_records import Cue, CuePosition, Reason


class CueScheduler:
    def __init__(
        self, outcome: Outcome, hold: Callable[[], bool], send: Callable[[Cue], None], alone: bool
    ) -> None:
        """`hold` keeps the counts still, and tells whether every core has given its own."""
        self._outcome, self._hold, self._send, self._alone = outcome, hold, send, alone
        self._given: dict[Reason, Cue] = {}

    @property
    def standings(self) -> dict[int, CuePosition]:
        statuses, in_cell = self._outcome.statuses, self._outcome.in_cell
        return {rank: status.standing for rank, status in statuses.items() if rank in in_cell}

    @property
    def looping(self) -> set[int]:
        return {rank for rank, standing in self.standings.items() if standing.is_looping}

    def save_if_due(self) -> None:
        last = self._given.get("save", Cue(None))
        loops = [standing for standing in self.standings.values() if standing.is_looping]
        if any(each.is_save_due for each in loops) and all(e.turns >= last.turn for e in loops):
            self._give("save")

    def give_once(self, reason: Reason) -> None:
        """Call it again: it may have to wait for a core to answer."""
        if reason not in self._given:
            self._give(reason)

    def _give(self, reason: Reason) -> None:
        cue = Cue(reason)
        if not self._alone:
            has_answered, standings = self._hold(), self.standings.values()
            turns = max((each.turns for each in standings), default=0)
            updates, asks = max((each.asked for each in standings), default=(0, 0))
            cue = Cue(reason, turns + 1, (updates, asks + 1)) if has_answered else Cue(None)
        self._send(cue)
        if cue.reason:
            self._given[reason] = cue
