"""Notices that a run stands still, and says so before it has cost much."""

from collections.abc import Callable

from xla_magics.base.figures import format_ranks, format_seconds
from xla_magics.cluster.kernel.outcome import Outcome
from xla_magics.cluster.kernel.waits import awaited, explain_stall

_SECONDS_FOR_A_PEER = 10.0
_SECONDS_FOR_ANYTHING = 30.0
_REPEAT_FACTOR = 10  # a stall at the same place is reported again only when it is this much longer


class Stalls:
    """Times how long a run has stood still, by three signs of progress.

    "host" is what the cores have traced, "device" is what they have launched, compiled and run, and
    "python" is the line that each is at and what they print.
    """

    def __init__(self, outcome: Outcome, clock: Callable[[], float]) -> None:
        self._outcome = outcome
        self._clock = clock
        self._seen: dict[str, tuple[object, float]] = {}  # each state, and since when
        self._reported: dict[object, float] = {}  # by place, the seconds until the next warning
        self.output_events = 0

    def check(self) -> None:
        """Notes which of the signs have changed since the last check."""
        outcome, launches = self._outcome, self._outcome.launches
        # The time differs at each check, so a compile always counts as progress.
        compiling = self._clock() if any(own.is_compiling for own in launches) else None
        lines = {rank: status.line for rank, status in outcome.statuses.items()}
        states = {
            "host": [outcome.progress(rank) for rank in range(outcome.ranks)],
            "device": (compiling, [(own.graphs_done, own.counts) for own in launches]),
            "python": (self.output_events, lines),
        }
        for name, state in states.items():
            if name not in self._seen or self._seen[name][0] != state:
                self._seen[name] = state, self._clock()

    def still_for(self, *names: str) -> float:
        """Returns the seconds since any of these signs last changed."""
        since = (self._seen[name][1] for name in names if name in self._seen)
        return self._clock() - max(since, default=self._clock())

    def warning(self, positions: Callable[[], list[str]]) -> str | None:
        """Returns a warning if one is due. Only then is `positions` asked where each core is."""
        outcome = self._outcome
        behind = set().union(*awaited(outcome).values())
        # A loop that prints is working, unless some core waits for it or for the device.
        is_waiting = any(own.is_waiting for own in outcome.launches)
        if is_waiting:
            seconds = self.still_for("host", "device")
        else:
            seconds = self.still_for("host", "device", "python")
        last_lines = (own.last.line if own.last else None for own in outcome.launches)
        place = frozenset(behind), *last_lines
        patience = self._reported.get(
            place, _SECONDS_FOR_A_PEER if behind else _SECONDS_FOR_ANYTHING
        )
        is_saving = behind and all(outcome.is_saving(rank) for rank in behind)
        if seconds < patience or is_saving:
            return None
        self._reported[place] = patience * _REPEAT_FACTOR
        took = format_seconds(patience)
        if behind:
            who = format_ranks(behind, outcome.ranks)
            headline = f"The other cores have waited {took} for {who}."
        else:
            headline = f"No core has made progress for {took}."
        lines = [
            f"{headline} It may be slow work, or stuck:",
            *positions(),
            *explain_stall(outcome),
        ]
        return "\n".join(lines)
