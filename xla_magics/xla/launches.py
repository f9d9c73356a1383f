"""Counts the collectives that one core launches in one run.

Hangs are judged by launches, because a collective that was traced can run twice or never. A
rehearsal sees each as its graph executes. A TPU tells nothing, so there we take a collective for
launched once any graph has been launched after it was traced.
"""

import collections
import contextlib
from collections.abc import Iterator

from xla_magics.xla.launch_records import Channel, Collective, Launched
from xla_magics.xla.probes import counters


class Launches:
    """One run's count of launched collectives. `sees_execution` is true in a rehearsal."""

    def __init__(self, sees_execution: bool) -> None:
        self._sees_execution = sees_execution
        self._counts = collections.Counter[Channel]()
        self._last: Collective | None = None
        self._is_running = False
        self.is_mismatched = False  # see `Launched` for these two
        self.is_spoiled = False
        self.syncs = 0
        self._early_reads = 0
        self.traced: Collective | None = None  # the latest
        self._unlaunched: list[Collective] = []
        # How many graphs had been launched at the latest collective, and at the step's first.
        self._graphs_when_traced = 0
        self._graphs_when_opened: int | None = None
        # torch_xla's counters when the run began.
        self._compiles_before = counters.open_compiles()
        self._launched_before = counters.launches()
        self._done_before = counters.graphs_done()

    @property
    def are_pending(self) -> bool:
        """Whether a collective has been traced since the last sync."""
        return self._graphs_when_opened is not None

    def trace(self, collective: Collective) -> None:
        """Note that a collective is being added to the step's graph."""
        self._count_assumed()
        self.traced = collective
        self._graphs_when_traced = counters.launches()
        if not self.are_pending:
            self._graphs_when_opened = self._graphs_when_traced
        if not self._sees_execution:
            self._unlaunched = [*self._unlaunched, collective]

    def before_sync(self) -> None:
        self.syncs += 1
        if self._graphs_when_opened is not None:
            self._early_reads += counters.launches() - self._graphs_when_opened
            self._graphs_when_opened = None

    @contextlib.contextmanager
    def running(self, collective: Collective) -> Iterator[None]:
        """Count a collective whose execution we see, and report the core as waiting meanwhile."""
        self._count_assumed()
        self._counts[collective.channel] += 1
        self._last, self._is_running = collective, True
        try:
            yield
        finally:
            self._is_running = False

    def report(self) -> Launched:
        """Return the counts so far. Any thread may call it, so it changes nothing."""
        last, is_running = self._last, self._is_running  # before the counts, which move first
        counts, assumed = self._counts.copy(), self._assumed_launched()
        counts.update(collective.channel for collective in assumed)
        last = assumed[-1] if assumed else last
        graphs, done = counters.launches(), counters.graphs_done() - self._done_before
        is_compiling = counters.open_compiles() > self._compiles_before
        # A graph counts as launched from when its compilation begins.
        given_to_device = graphs - self._launched_before - (1 if is_compiling else 0)
        is_busy = given_to_device > done
        opened = self._graphs_when_opened
        return Launched(
            dict(counts),
            last,
            is_waiting=is_running or bool(last and is_busy and not self._sees_execution),
            is_mismatched=self.is_mismatched,
            is_spoiled=self.is_spoiled,
            early_reads=self._early_reads + (0 if opened is None else graphs - opened),
            graphs_done=done,
            is_compiling=is_compiling,
            is_busy=is_busy,
        )

    def _assumed_launched(self) -> list[Collective]:
        """Return the collectives that we take for launched on a TPU, and have not yet counted."""
        unlaunched = self._unlaunched
        return unlaunched if unlaunched and counters.launches() > self._graphs_when_traced else []

    def _count_assumed(self) -> None:
        if launched := self._assumed_launched():
            self._unlaunched, self._last = [], launched[-1]
            self._counts.update(collective.channel for collective in launched)
