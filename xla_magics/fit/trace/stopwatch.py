"""For `--time`: record what each step launches, and how long the host takes in between.

`--time` has a trace of its own, because a trace that names each operation runs severalfold slower
than a core's loop. Here the naming ends once the steady graphs are known, and our own work is kept
off the clock.
"""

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

# The trace ends at whichever of these comes first.
_STEPS_TO_TIME = 5
_SECONDS_AFTER_FIRST_TIMED = 10
_SECONDS_AFTER_FIRST_TICK = 120


class Stopwatch:
    """Divides the loop into steps, times the host in each, and ends the trace when it has enough.

    A tick is an optimizer's update or a model's call. A step ends with the launch that follows one.
    """

    def __init__(self, progress: TraceProgress, modules: Modules, ending: TraceEnding) -> None:
        self._progress = progress
        self._modules = modules
        self._ending = ending
        self.ticks_at: Tick | None = None  # nothing is recorded until this is set
        self._finished: list[TimedStep] = []
        self._current = TimedStep()
        self._ticks = collections.Counter[int]()  # by the id of the optimizer or the model
        self._read_graphs: dict[bytes, Graph] = {}  # by their hash
        self._deadline = math.inf
        self._resumed_at = time.monotonic()
        self._host_seconds = 0.0  # since the last launch
        self._pause_depth = 0

    @property
    def timed_steps(self) -> tuple[TimedStep, ...]:
        """The most typical of the finished steps.

        Those are the timed ones, away from a loader's ends if any are. In a loop that was too short
        for any to be timed, it is the last step alone.
        """
        best = max(map(_typicality, self._finished), default=None)
        typical = tuple(step for step in self._finished if _typicality(step) == best)
        if typical and not typical[0].is_timed:
            return typical[-1:]
        return typical

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the clock during work that a core's loop would not spend its time on."""
        if not self._pause_depth:
            self._host_seconds += time.monotonic() - self._resumed_at
        self._pause_depth += 1
        try:
            yield
        finally:
            self._pause_depth -= 1
            self._resumed_at = time.monotonic()

    def tick(self, kind: Tick, source: object) -> None:
        """Count an optimizer's update or a model's call as a step, if steps are counted so.

        A GAN's step has two updates, so only the source that is ahead of the others counts.
        """
        if kind != self.ticks_at:
            return
        self._deadline = min(self._deadline, time.monotonic() + _SECONDS_AFTER_FIRST_TICK)
        self._ticks[id(source)] += 1
        if self._ticks[id(source)] > self._progress.now.ticks:
            self._progress.now.ticks += 1
            self._current.steps += 1

    def note_batch(self, reading: LoaderReading | None, is_at_an_edge: bool) -> None:
        """Note that a loader gave a batch. `is_at_an_edge` is for its first and its last."""
        if not self.ticks_at:
            return
        if reading:
            self._current.batches.append(reading)
        self._current.is_at_an_edge |= is_at_an_edge

    @contextlib.contextmanager
    def reading(self, tensor: torch.Tensor) -> Iterator[None]:
        """Record what a read of this tensor would launch, and pause while the read is answered.

        On a chip, a read runs all that its tensor waits for, and the next sync runs that again.
        """
        with self.paused():
            if self.ticks_at:
                self._note_read(tensor)
            yield

    def note_launch(self, graph: Graph | None, waits: bool) -> None:
        """Record a launch, with the host's time since the last one. Call it while paused."""
        self._current.launches.append(Launch(self._host_seconds, graph, waits))
        self._host_seconds = 0
        is_read_in_training = waits and self.ticks_at == "update"  # its sync is still to come
        if self._current.steps and graph and not is_read_in_training:
            self._end_step()
        timed = sum(step.is_timed for step in self._finished)
        if timed == _STEPS_TO_TIME or time.monotonic() > self._deadline:
            self._ending.remark = "Its steps were timed."

    def _note_read(self, tensor: torch.Tensor) -> None:
        if _XLAC._check_tensor_need_materialization([tensor])[0]:
            key = _XLAC._get_graph_hash([tensor])
            if key not in self._read_graphs:
                traced = _XLAC._get_xla_tensors_hlo_proto([tensor])
                self._read_graphs[key] = traced_module.prepare(traced)
            self.note_launch(self._read_graphs[key], waits=True)
        elif _XLAC._is_placecholder(tensor):  # the result of an earlier step
            self.note_launch(None, waits=True)

    def _end_step(self) -> None:
        step = self._current
        step.rows = self._modules.rows
        self._finished.append(step)
        if step.is_timed:
            self._deadline = min(self._deadline, time.monotonic() + _SECONDS_AFTER_FIRST_TIMED)
        # Each optimizer's first step has a graph of its own. One more shows the steady graphs.
        knows_steady_graphs = step.is_timed or len(self._finished) > len(self._ticks)
        self._current = TimedStep(is_timed=knows_steady_graphs)
        if knows_steady_graphs:
            _XLAC._set_ir_debug(False)
            self._modules.gives_names = False


def _typicality(step: TimedStep) -> tuple[bool, bool]:
    return step.is_timed, not step.is_at_an_edge
