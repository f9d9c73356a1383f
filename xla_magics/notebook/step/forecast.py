"""Estimates the memory that the running cell's graphs would need on a TPU."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import NamedTuple

from xla_magics.base.debug_log import log_suppressed
from xla_magics.base.figures import format_bytes
from xla_magics.base.hardware import Layout
from xla_magics.base.targets import Target
from xla_magics.fit.estimator import MAY_RECOMPUTE, may_be_recomputed, with_estimate
from xla_magics.fit.hlo import traced_module
from xla_magics.fit.partitioner import Partitioner
from xla_magics.fit.process_limits import ProcessLimits
from xla_magics.fit.result import Candidate
from xla_magics.notebook.step.result import Estimate
from xla_magics.watch.finding import Finding
from xla_magics.watch.findings import WOULD_NOT_FIT
from xla_magics.xla.graph_records import NoGraph, TracedGraph

_POLL_SECONDS = 0.1


class SizedGraph(NamedTuple):
    """A graph of the cell's, with the verdict on whether it fits."""

    graph: TracedGraph
    judged: Candidate
    is_unsharded: bool  # under SPMD, it was sized as if on one core, and fits even so


class Forecast:
    """Sizes each graph that rank 0 sends, on a thread beside the run."""

    def __init__(self, target: Target, layout: Layout) -> None:
        self.target = target
        self._layout = layout
        self._limits = ProcessLimits(jobs=1)
        self._pool = ThreadPoolExecutor(1, "tpu_step")
        self._sizing: list[Future[SizedGraph | NoGraph]] = []
        self._gaps: list[NoGraph] = []

    def take(self, events: list[TracedGraph | NoGraph]) -> None:
        """Starts sizing these graphs, and empties the list."""
        for event in events:
            if isinstance(event, NoGraph):
                self._gaps.append(event)
            else:
                self._sizing.append(self._pool.submit(self._size, event))
        events.clear()

    def finish(self, is_impatient: Callable[[], bool]) -> None:
        """Waits until every graph is sized, or until `is_impatient` says not to."""
        while not all(each.done() for each in self._sizing):
            if is_impatient():
                self._gaps.append(NoGraph("not every graph was sized", is_partial=True))
                return
            wait(self._sizing, _POLL_SECONDS)

    def close(self) -> None:
        self._limits.cancelled.set()
        self._pool.shutdown(wait=False, cancel_futures=True)

    @property
    def worst(self) -> SizedGraph | None:
        """The graph that needs the most memory, of those that are sized so far."""
        return max(self._usable(), key=lambda each: each.judged.needed_bytes or 0, default=None)

    @property
    def temporaries(self) -> int | None:
        """The most bytes that any graph needs only while it runs."""
        splits = (each.judged.split for each in self._usable() if not each.is_unsharded)
        return max((split.temporaries or 0 for split in splits if split), default=None)

    def estimate(self) -> Estimate | None:
        """Returns the estimate for the closing line, or None if the cell ran no graph."""
        worst, gaps = self.worst, self._all_gaps()
        if not (worst or gaps):
            return None
        return Estimate(
            self.target.name,
            self.target.capacity_bytes,
            worst.judged.needed_bytes if worst else None,
            is_upper_bound=bool(worst and worst.is_unsharded),
            gap=min(gaps, key=lambda gap: gap.is_partial).why if gaps else "",
        )

    def finding(self) -> Finding | None:
        """Returns the finding that a rehearsed step would not fit the TPU, if that is so."""
        if self._layout.tpu:
            return None
        worst = self.worst
        if not worst or worst.judged.fits:
            return None
        judged, capacity = worst.judged, self.target.capacity_bytes
        evidence = (
            f"It needs {format_bytes(judged.needed_bytes or 0)} per core (estimate), and a core "
            f"has {format_bytes(capacity)}."
        )
        if judged.is_too_close:
            evidence += " That is too close to call."
        if may_be_recomputed(judged, capacity):
            evidence += f" {MAY_RECOMPUTE}"
        fix = "`%tpu_fit --batch NAME` finds a batch that fits, and shows what takes the memory."
        summary = (
            f"A step {'might' if judged.is_too_close else 'would'} not fit a {self.target.name}"
        )
        return Finding(WOULD_NOT_FIT, summary, evidence, fix, worst.graph.line)

    def _answers(self) -> list[SizedGraph | NoGraph]:
        return [each.result() for each in self._sizing if each.done() and not each.cancelled()]

    def _all_gaps(self) -> list[NoGraph]:
        """Returns the reasons for which graphs are missing from the forecast."""
        return self._gaps + [each for each in self._answers() if isinstance(each, NoGraph)]

    def _usable(self) -> list[SizedGraph]:
        """Returns the sized graphs that we can judge by.

        If the main step is missing, the others can show only that the cell does not fit.
        """
        sized = [each for each in self._answers() if isinstance(each, SizedGraph)]
        is_covered = all(gap.is_partial for gap in self._all_gaps())
        return [each for each in sized if is_covered or not each.judged.fits]

    def _size(self, traced: TracedGraph) -> SizedGraph | NoGraph:
        try:
            return self._judge(traced)
        except Exception as error:  # a forecast is not worth failing the run for
            log_suppressed("sizing a graph of the running cell")
            return NoGraph(f"sizing failed with {type(error).__name__}")

    def _judge(self, traced: TracedGraph) -> SizedGraph | NoGraph:
        graph = replace(traced_module.prepare(traced.hlo, traced.donors), holdings=traced.holdings)
        layout, capacity = self._layout, self.target.capacity_bytes
        whole = with_estimate(Candidate(""), graph, capacity, {}, None)
        # Partitioning takes a process and seconds, so a rehearsal does it only where that matters.
        if not layout.spmd or (whole.fits and not layout.tpu):
            return SizedGraph(traced, whole, is_unsharded=layout.spmd)
        if layout.cores != self.target.cores:
            return NoGraph(f"that takes `--cores {self.target.cores}` under `--spmd`")
        with contextlib.closing(Partitioner(layout.cores, self._limits)) as partitioner:
            shard = with_estimate(Candidate(""), graph, capacity, {}, partitioner)
        return SizedGraph(traced, shard, is_unsharded=False)
