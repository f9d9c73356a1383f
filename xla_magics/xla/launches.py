"""Counts the collectives that one core launches in one run.

A rehearsal sees each as its graph executes. A TPU tells nothing, so there we take a collective for
launched once any graph has been launched after it was traced.
"""

import collections
import contextlib
from collections.abc import Iterator

from xla_magics.xla.launch_records import Channel, Collective, Launched
from xla_magics.xla.probes import counters


class Launches:
    def __init__(self, sees_execution: bool) -> None:
        self._sees_execution = sees_execution
        self._counts = collections.Counter[Channel]()
        self._last: Collective | None = None
        self._is_running = self.is_mismatched = self.is_spoiled = False
        self.syncs = self._early_reads = 0
        self.traced: Collective | None = None
        self._unlaunched: list[Collective] = []
        self._graphs_when_traced = 0
        self._graphs_when_opened: int | None = None  # at the step's first collective
        self._compiles_before = counters.open_compiles()
        self._launched_before, self._done_before = counters.launches(), counters.graphs_done()

    @property
    def are_pending(self) -> bool:
        return self._graphs_when_opened is not None

    def trace(self, collective: Collective) -> None:
        self._settle()
        self.traced, self._graphs_when_traced = collective, counters.launches()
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
        self._settle()
        self._counts[collective.channel] += 1
        self._last, self._is_running = collective, True
        try:
            yield
        finally:
            self._is_running = False

    def report(self) -> Launched:
        """From any thread, so it changes nothing."""
        last, is_running = self._last, self._is_running  # before the counts, which move first
        counts, assumed = self._counts.copy(), self._assumed()
        counts.update(collective.channel for collective in assumed)
        last = assumed[-1] if assumed else last
        graphs, done = counters.launches(), counters.graphs_done() - self._done_before
        is_compiling = counters.open_compiles() > self._compiles_before
        is_busy = graphs - self._launched_before - is_compiling > done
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

    def _assumed(self) -> list[Collective]:
        unlaunched = self._unlaunched
        return unlaunched if unlaunched and counters.launches() > self._graphs_when_traced else []

    def _settle(self) -> None:
        if launched := self._assumed():
            self._unlaunched, self._last = [], launched[-1]
            self._counts.update(collective.channel for collective in launched)
