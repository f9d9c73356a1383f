"""For `--time`: what each step of the loop launches, and how long the host takes in between."""

import collections
import contextlib
import math
import time
from collections.abc import Iterator

import torch
from torch_xla import _XLAC

from xla_magics.fit.hlo import traced_module
from xla_magics.fit.trace.ending import TraceEnding
from xla_magics.fit.trace.modules import Modules
from xla_magics.fit.trace.progress import TraceProgress
from xla_magics.fit.trace_jobs import Tick
from xla_magics.fit.trace_records import Graph, Launch, LoaderReading, TimedStep

_TIMED_LAPS, _TIMED_SECONDS, _MOST_SECONDS = 5, 10, 120


class Stopwatch:
    """A lap ends with the launch that follows a tick, and the trace once there are enough."""

    def __init__(self, progress: TraceProgress, modules: Modules, ending: TraceEnding) -> None:
        self._progress, self._modules, self._ending = progress, modules, ending
        self.ticks_at: Tick | None = None  # it does nothing until this is set
        self._laps, self._lap = list[TimedStep](), TimedStep()
        self._ticks = collections.Counter[int]()
        self._reads: dict[bytes, Graph] = {}
        self._since, self._deadline = time.monotonic(), math.inf
        self._spent, self._pauses = 0.0, 0  # the host's seconds since the last launch

    @property
    def laps(self) -> tuple[TimedStep, ...]:
        """The most typical that there are."""
        best = max(((lap.is_timed, not lap.is_at_an_edge) for lap in self._laps), default=None)
        alike = [lap for lap in self._laps if (lap.is_timed, not lap.is_at_an_edge) == best]
        return tuple(lap for lap in alike if lap.is_timed or lap is alike[-1])

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For what a core's loop would not spend its time on."""
        self._spent += 0 if self._pauses else time.monotonic() - self._since
        self._pauses += 1
        try:
            yield
        finally:
            self._since, self._pauses = time.monotonic(), self._pauses - 1

    def tick(self, kind: Tick, source: object) -> None:
        """A GAN's step has two updates, so only the source that is ahead counts."""
        if kind == self.ticks_at:
            self._deadline = min(self._deadline, time.monotonic() + _MOST_SECONDS)
            self._ticks[id(source)] += 1
            if self._ticks[id(source)] > self._progress.now.ticks:
                self._progress.now.ticks += 1
                self._lap.steps += 1

    def note_batch(self, loading: LoaderReading | None, is_at_an_edge: bool) -> None:
        if self.ticks_at:
            self._lap.batches += [loading] if loading else []
            self._lap.is_at_an_edge |= is_at_an_edge

    @contextlib.contextmanager
    def reading(self, tensor: torch.Tensor) -> Iterator[None]:
        """A read runs what its tensor waits for, and the next sync runs that again."""
        with self.paused():
            if self.ticks_at and _XLAC._check_tensor_need_materialization([tensor])[0]:
                if (key := _XLAC._get_graph_hash([tensor])) not in self._reads:
                    self._reads[key] = traced_module.prepare(
                        _XLAC._get_xla_tensors_hlo_proto([tensor])
                    )
                self.note_launch(self._reads[key], waits=True)
            elif self.ticks_at and _XLAC._is_placecholder(tensor):  # a step's result
                self.note_launch(None, waits=True)
            yield

    def note_launch(self, graph: Graph | None, waits: bool) -> None:
        """While it is paused."""
        self._lap.launches.append(Launch(self._spent, graph, waits))
        self._spent = 0
        if self._lap.steps and graph and not (waits and self.ticks_at == "update"):
            self._end_lap()
        timed = sum(lap.is_timed for lap in self._laps)
        if timed == _TIMED_LAPS or time.monotonic() > self._deadline:
            self._ending.remark = "Its steps were timed."

    def _end_lap(self) -> None:
        self._lap.rows = self._modules.rows
        self._laps.append(self._lap)
        if self._lap.is_timed:
            self._deadline = min(self._deadline, time.monotonic() + _TIMED_SECONDS)
        # Naming operations slows the host severalfold, so it ends once the steady graphs are known.
        self._lap = TimedStep(is_timed=self._lap.is_timed or len(self._laps) > len(self._ticks))
        if self._lap.is_timed:
            _XLAC._set_ir_debug(False)
            self._modules.gives_names = False
