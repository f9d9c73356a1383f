"""What the running cell's graphs would need on a TPU. They are sized beside the run."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import NamedTuple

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
    graph: TracedGraph
    judged: Candidate
    is_unsharded: bool  # under SPMD, as if one core did it all, which already fits


class Forecast:
    def __init__(self, target: Target, layout: Layout) -> None:
        self.target, self._layout, self._budget = target, layout, ProcessLimits(jobs=1)
        self._pool = ThreadPoolExecutor(1, "tpu_step")
        self._sizing: list[Future[SizedGraph | NoGraph]] = []
        self._gaps: list[NoGraph] = []

    def take(self, events: list[TracedGraph | NoGraph]) -> None:
        """Empties the list."""
        for event in events:
            if isinstance(event, NoGraph):
                self._gaps.append(event)
            else:
                self._sizing.append(self._pool.submit(self._size, event))
        events.clear()

    def finish(self, is_impatient: Callable[[], bool]) -> None:
        while not all(each.done() for each in self._sizing):
            if is_impatient():
                self._gaps.append(NoGraph("not every graph was sized", is_partial=True))
                return
            wait(self._sizing, _POLL_SECONDS)

    def close(self) -> None:
        self._budget.cancelled.set()
        self._pool.shutdown(wait=False, cancel_futures=True)

    @property
    def worst(self) -> SizedGraph | None:
        return max(self._usable(), key=lambda each: each.judged.needed_bytes or 0, default=None)

    @property
    def temporaries(self) -> int | None:
        splits = (each.judged.split for each in self._usable() if not each.is_unsharded)
        return max((split.temporaries or 0 for split in splits if split), default=None)

    def estimate(self) -> Estimate | None:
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
        if self._layout.tpu or not (worst := self.worst) or worst.judged.fits:
            return None
        judged, capacity = worst.judged, self.target.capacity_bytes
        evidence = (
            f"It needs {format_bytes(judged.needed_bytes or 0)} per core (estimate), and a core "
            f"has {format_bytes(capacity)}."
        )
        evidence += " That is too close to call." * judged.is_too_close
        evidence += f" {MAY_RECOMPUTE}" * may_be_recomputed(judged, capacity)
        fix = "`%tpu_fit --batch NAME` finds a batch that fits, and shows what takes the memory."
        summary = (
            f"A step {'might' if judged.is_too_close else 'would'} not fit a {self.target.name}"
        )
        return Finding(WOULD_NOT_FIT, summary, evidence, fix, worst.graph.line)

    def _answers(self) -> list[SizedGraph | NoGraph]:
        return [each.result() for each in self._sizing if each.done() and not each.cancelled()]

    def _all_gaps(self) -> list[NoGraph]:
        return self._gaps + [each for each in self._answers() if isinstance(each, NoGraph)]

    def _usable(self) -> list[SizedGraph]:
        """Without the main step, the other graphs can show only that the cell does not fit."""
        sized = [each for each in self._answers() if isinstance(each, SizedGraph)]
        is_covered = all(gap.is_partial for gap in self._all_gaps())
        return [each for each in sized if is_covered or not each.judged.fits]

    def _size(self, traced: TracedGraph) -> SizedGraph | NoGraph:
        try:
            return self._judge(traced)
        except Exception as error:  # nothing here is worth the run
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
        with contextlib.closing(Partitioner(layout.cores, self._budget)) as partitioner:
            shard = with_estimate(Candidate(""), graph, capacity, {}, partitioner)
        return SizedGraph(traced, shard, is_unsharded=False)
