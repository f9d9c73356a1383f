"""Judge one setting of a cell: trace it, size its graphs, and add up the need."""

import dataclasses
import functools
import threading
import time
from collections.abc import Iterable
from typing import Any

from xla_magics.diagnose.batch_memory import keep_global_batch
from xla_magics.errors import XlaMagicsError
from xla_magics.fit.confirmation import with_compile
from xla_magics.fit.estimator import with_estimate
from xla_magics.fit.hlo.tpu_compiler.compiler import Compiler
from xla_magics.fit.partitioner import Partitioner
from xla_magics.fit.phases import with_phases
from xla_magics.fit.request import Request
from xla_magics.fit.result import Candidate, Timing
from xla_magics.fit.timing import forecast
from xla_magics.fit.trace_jobs import Remedy, TraceSetting, TraceSubject
from xla_magics.fit.trace_records import AUTOCAST, Capture
from xla_magics.fit.tracer import Tracer


class Judge:
    """Gives verdicts on the settings of one cell, and keeps their traces so that none is repeated.

    Call `start` first. After it, `judge` may be called from several threads.
    """

    written: Capture  # the trace of the cell as written, which `start` makes

    def __init__(
        self,
        request: Request,
        trace_subject: TraceSubject,
        tracer: Tracer,
        partitioner: Partitioner | None,
    ) -> None:
        self._request = request
        self._tracer = tracer
        self._partitioner = partitioner
        self._estimate = functools.partial(
            with_estimate,
            capacity=request.target.capacity_bytes,
            labels=trace_subject.labels,
            partitioner=partitioner,
        )
        self._trace_subject = trace_subject
        self._lock = threading.Lock()
        self._captures: dict[str, Capture] = {}  # by the repr of their setting
        self._first_batches: dict[int, int] = {}  # the first batch to give each hash of graphs
        self.finished: list[Candidate] = []
        self.running: dict[str, tuple[str, float]] = {}  # label: (stage, since)
        # Each candidate as it was before it was sized, with its trace, by its label.
        self._unsized: dict[str, tuple[Candidate, Capture]] = {}
        self.batch: int | None = None  # the cell's own, if the request names its variable

    def start(self) -> None:
        """Trace the cell as written, and read its batch."""
        self.running["the cell"] = ("tracing", time.monotonic())
        self.written = self._trace(TraceSetting())
        del self.running["the cell"]
        if variable := self._request.batch:
            self.batch = batch = self.written.values[variable.spelling]
            if type(batch) is not int or batch < 1:
                raise XlaMagicsError(
                    f"`{variable.spelling}` is {batch!r:.60}, not a whole number above 0."
                )

    def judge(
        self,
        batch: int | None,
        values: dict[str, Any],
        autocast: bool = False,
        accumulate: int | None = None,
        remedy: Remedy | None = None,
    ) -> Candidate:
        """Trace the cell with these changes, and return the estimate's verdict on it.

        A failure becomes the candidate's `problem`. Only that of the cell as written is raised.
        """
        setting = self._setting(batch, values, autocast)
        if accumulate or remedy:
            explores = setting.explores and not self.written.is_uniform
            setting = dataclasses.replace(
                setting, accumulate=accumulate, remedy=remedy, explores=explores
            )
        candidate = Candidate(
            precision=AUTOCAST if autocast else self.written.precision,
            batch=batch,
            values=values,
            as_written=not (setting.values or autocast or remedy),
        )
        candidate = self._with_accumulation(candidate)
        label = candidate.label
        try:
            self.running[label] = ("tracing", time.monotonic())
            capture = self._trace(setting)
            # At a smaller batch, padding to the longest sample no longer hides the short ones.
            if not setting.explores and _sample_shapes(capture) != _sample_shapes(self.written):
                capture = self._trace(dataclasses.replace(setting, explores=True))
            if batch != self.batch:
                self._check_batch_is_full(capture, batch)
            self.running[label] = ("sizing", time.monotonic())
            candidate = dataclasses.replace(candidate, precision=capture.precision)
            self._unsized[candidate.label] = candidate, capture
            candidate = with_phases(candidate, capture, self._estimate, self._request)
        except XlaMagicsError as error:
            if candidate.as_written:
                raise
            candidate = dataclasses.replace(candidate, problem=str(error))
        finally:
            del self.running[label]
        self.finished.append(candidate)
        return candidate

    def time(self) -> Timing:
        """Forecast the time of a step of the cell as written.

        The host is measured, so nothing else should run meanwhile.
        """
        self.running["the cell"] = ("timing", time.monotonic())
        try:
            setting = TraceSetting(timed_by="update" if self.written.optimizer_name else "call")
            capture = self._tracer.trace(self._trace_subject, setting)
            return forecast(capture, self._request, self._partitioner)
        finally:
            del self.running["the cell"]

    def capture_of(self, latest: Candidate) -> Capture:
        """Return the trace of a candidate, which must be the latest that has its label."""
        return self._unsized[latest.label][1]

    def changes_inputs(self, latest: Candidate) -> bool:
        """Whether the candidate's inputs have other shapes than those of the cell as written."""
        before = {graph.input_shapes for graph in self.written.graphs}
        after = {graph.input_shapes for graph in self.capture_of(latest).graphs}
        return before != after

    def confirm(self, estimated: Candidate, compiler: Compiler) -> Candidate:
        """Return the compiler's verdict on a candidate that `judge` has estimated."""
        label = estimated.label
        size = functools.partial(
            with_compile,
            request=self._request,
            labels=self._trace_subject.labels,
            compiler=compiler,
        )
        self.running[label] = ("compiling", time.monotonic())
        try:
            candidate, capture = self._unsized[label]
            return with_phases(candidate, capture, size, self._request)
        finally:
            del self.running[label]

    def check_variables_matter(self) -> None:
        """Raise if changing the batch, or a `--try` variable, leaves the graphs as they are.

        Tracing takes seconds, so this fails long before a search of equal graphs would.
        """
        variable, batch = self._request.batch, self.batch
        if variable is not None and batch is not None:
            other = batch // 2 if batch > 2 else batch + 1
            if self._is_unchanged(self._setting(other, {}, autocast=False)):
                raise XlaMagicsError(
                    f"Changing `{variable.spelling}` from {batch} to {other} changes no shape in "
                    "the step. Whatever makes the batches was built before the cell ran, or has "
                    f"fewer than {other} samples. Move the line that uses `{variable.spelling}` "
                    "into the cell."
                )
        for trial in self._request.trials:
            name = trial.variable.spelling
            others = [value for value in trial.values if value != self.written.values[name]]
            settings = [self._setting(batch, {name: value}, autocast=False) for value in others]
            if others and all(self._is_unchanged(setting) for setting in settings):
                raise XlaMagicsError(
                    f"Changing `{name}` changes nothing in the step. Whatever depends on it (a "
                    "data set, a transform, the model) was built before the cell ran. Move the "
                    f"line that uses `{name}` into the cell."
                )

    @property
    def batch_step(self) -> int:
        """What a batch must be a multiple of, for the cores to split it."""
        if self.written.batch_shards > 1:
            return self.written.batch_shards
        cores = self._request.cores
        if self._request.flags.spmd and (self.batch or 0) % cores == 0:
            return cores
        return 1

    def not_reached(self, judged: Iterable[Candidate]) -> tuple[str, ...]:
        """Return a sentence for each part of the cell that these verdicts do not cover."""
        phases = (phase for each in judged for phase in each.phases if phase.fits is None)
        failed = {phase.name: f"The {phase.name}. {phase.problem}" for phase in phases}
        parts = [*failed.values(), *self.written.ended, *self.written.not_reached]
        # Another setting's trace may have ended sooner than that of the cell as written.
        captures = list(self._captures.values())  # a copy, since other threads add to them
        ends = [end for capture in captures for end in capture.ended]
        if ends and not self.written.ended:
            first = ends[0]
            parts.append(f"With another setting: {first[0].lower()}{first[1:]}")
        return tuple(parts)

    def _setting(self, batch: int | None, values: dict[str, Any], autocast: bool) -> TraceSetting:
        variables = {trial.variable.spelling: trial.variable for trial in self._request.trials}
        changes = [
            (variables[name], value)
            for name, value in values.items()
            if value != self.written.values[name]
        ]
        changes_a_value = bool(changes)
        if self._request.batch and batch != self.batch:
            changes.append((self._request.batch, batch))
        # With only another batch or precision, a cell whose passes were all alike stays so, and
        # need not be explored again. The cell as written keeps the setting that `start` traced.
        is_as_written = not (changes or autocast)
        explores = is_as_written or changes_a_value or not self.written.is_uniform
        return TraceSetting(values=tuple(changes), autocast=autocast, explores=explores)

    def _trace(self, setting: TraceSetting) -> Capture:
        with self._lock:  # traces take turns: each holds the model in RAM
            key = repr(setting)
            if key not in self._captures:
                self._captures[key] = self._tracer.trace(self._trace_subject, setting)
            return self._captures[key]

    def _is_unchanged(self, setting: TraceSetting) -> bool:
        """Whether this setting gives the same graphs as the cell as written."""
        try:
            graphs = self._trace(setting).graphs
        except XlaMagicsError:  # it changed something, if only for the worse
            return False
        return [graph.hlo for graph in graphs] == [graph.hlo for graph in self.written.graphs]

    def _check_batch_is_full(self, capture: Capture, batch: int | None) -> None:
        """Raise if the step got fewer samples than `batch`, since it would then seem to fit."""
        if not batch:
            return
        graphs_hash = hash(tuple(graph.hlo for graph in capture.graphs))
        smaller = self._first_batches.setdefault(graphs_hash, batch)
        if smaller < batch:
            raise XlaMagicsError(
                f"The step is the same as at {smaller:,}: the data may have run out."
            )
        written_rows = [shape[0] for shape in self.written.input_shapes]
        rows = [shape[0] for shape in capture.input_shapes]
        if rows and self.batch in written_rows and max(rows) < batch:
            raise XlaMagicsError(f"The loader gave only {max(rows):,} samples.")

    def _with_accumulation(self, candidate: Candidate) -> Candidate:
        """Add the accumulation that brings this batch nearest to the cell's global batch."""
        if candidate.batch is None or self.batch is None:
            return candidate
        steps, total = keep_global_batch(
            self.batch, self.written.accumulation, candidate.batch, self._request.replicas
        )
        return dataclasses.replace(candidate, accumulation=steps, global_batch=total)


def _sample_shapes(capture: Capture) -> set[tuple[str, tuple[int, ...]]]:
    """Return each phase's input shapes, without their first dimension, which is the batch."""
    return {(graph.phase, shape[1:]) for graph in capture.graphs for shape in graph.input_shapes}
