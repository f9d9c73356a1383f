"""Judge one setting of a cell: trace it, size its graphs, and add up the need."""

import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from xla_magics.base.figures import MIB
from xla_magics.diagnose.batch_memory import keep_global_batch
from xla_magics.errors import XlaMagicsError
from xla_magics.fit.confirmation import with_compile
from xla_magics.fit.estimator import with_estimate
from xla_magics.fit.hlo.libtpu.compiler import Compiler
from xla_magics.fit.partitioner import Partitioner
from xla_magics.fit.process_limits import NoAnswer
from xla_magics.fit.request import Request
from xla_magics.fit.result import Candidate, Phase, Timing
from xla_magics.fit.timing import forecast
from xla_magics.fit.trace_jobs import Remedy, TraceSetting, TraceSubject
from xla_magics.fit.trace_records import AUTOCAST, OTHER_WORK, TRAINING, Capture, Graph
from xla_magics.fit.tracer import Tracer

Sizer = Callable[[Candidate, Graph], Candidate]

_NEGLIGIBLE_BYTES = 16 * MIB


class Judge:
    """`start` comes first. After it, `judge` may be called from several threads."""

    def __init__(
        self,
        request: Request,
        subject: TraceSubject,
        tracer: Tracer,
        partitioner: Partitioner | None,
    ):
        self._request = request
        self._tracer, self._partitioner = tracer, partitioner
        self._estimate = functools.partial(
            with_estimate,
            capacity=request.target.capacity_bytes,
            labels=subject.labels,
            partitioner=partitioner,
        )
        self._subject = subject
        self._lock = threading.Lock()
        self._captures: dict[str, Capture] = {}
        self._batches: dict[int, int] = {}  # the first that gave each set of graphs
        self.finished: list[Candidate] = []
        self.running: dict[str, tuple[str, float]] = {}  # label: (stage, since)
        self._unsized: dict[str, tuple[Candidate, Capture]] = {}  # by label
        self.batch: int | None = None

    def start(self) -> None:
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
            **self._accumulation(batch),
        )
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
            candidate = self._with_need(candidate, capture, self._estimate)
        except XlaMagicsError as error:
            if candidate.as_written:
                raise
            candidate = dataclasses.replace(candidate, problem=str(error))
        finally:
            del self.running[label]
        self.finished.append(candidate)
        return candidate

    def time(self) -> Timing:
        """Of the cell as written. Nothing else should run meanwhile: the host is measured."""
        self.running["the cell"] = ("timing", time.monotonic())
        try:
            setting = TraceSetting(timed_by="update" if self.written.optimizer_name else "call")
            capture = self._tracer.trace(self._subject, setting)
            return forecast(capture, self._request, self._partitioner)
        finally:
            del self.running["the cell"]

    def capture_of(self, latest: Candidate) -> Capture:
        return self._unsized[latest.label][1]

    def changes_inputs(self, latest: Candidate) -> bool:
        captures = self.written, self.capture_of(latest)
        was, now = ({graph.input_shapes for graph in each.graphs} for each in captures)
        return was != now

    def confirm(self, estimated: Candidate, compiler: Compiler) -> Candidate:
        request, labels, label = self._request, self._subject.labels, estimated.label
        size = functools.partial(with_compile, request=request, labels=labels, compiler=compiler)
        self.running[label] = ("compiling", time.monotonic())
        try:
            return self._with_need(*self._unsized[label], size)
        finally:
            del self.running[label]

    def check_variables_matter(self) -> None:
        """Tracing takes seconds, so this fails long before a search of equal graphs would."""
        variable, batch = self._request.batch, self.batch
        if variable is not None and batch is not None:
            other = batch // 2 if batch > 2 else batch + 1
            if self._is_unchanged(self._setting(other, {}, False)):
                raise XlaMagicsError(
                    f"Changing `{variable.spelling}` from {batch} to {other} changes no shape in "
                    "the step. Whatever makes the batches was built before the cell ran, or has "
                    f"fewer than {other} samples. Move the line that uses `{variable.spelling}` "
                    "into the cell."
                )
        for trial in self._request.trials:
            name = trial.variable.spelling
            others = [value for value in trial.values if value != self.written.values[name]]
            settings = [self._setting(batch, {name: value}, False) for value in others]
            if others and all(map(self._is_unchanged, settings)):
                raise XlaMagicsError(
                    f"Changing `{name}` changes nothing in the step. Whatever depends on it (a "
                    "data set, a transform, the model) was built before the cell ran. Move the "
                    f"line that uses `{name}` into the cell."
                )

    @property
    def batch_step(self) -> int:
        """What a batch must be a multiple of, for the cores to split it."""
        cores, shards = self._request.cores, self.written.batch_shards
        is_even = self._request.flags.spmd and (self.batch or 0) % cores == 0
        return shards if shards > 1 else cores if is_even else 1

    def not_reached(self, judged: Iterable[Candidate]) -> tuple[str, ...]:
        """Another setting's trace may have ended sooner than that of the cell as written."""
        others = (each for capture in list(self._captures.values()) for each in capture.ended)
        ends = () if self.written.ended else list(dict.fromkeys(others))[:1]
        extra = (f"With another setting: {each[0].lower()}{each[1:]}" for each in ends)
        phases = (phase for each in judged for phase in each.phases if phase.fits is None)
        failed = {phase.name: f"The {phase.name}. {phase.problem}" for phase in phases}
        return (*failed.values(), *self.written.ended, *self.written.not_reached, *extra)

    def _setting(self, batch: int | None, values: dict[str, Any], autocast: bool) -> TraceSetting:
        variables = {trial.variable.spelling: trial.variable for trial in self._request.trials}
        changes = [
            (variables[name], value)
            for name, value in values.items()
            if value != self.written.values[name]
        ]
        if self._request.batch and batch != self.batch:
            changes.append((self._request.batch, batch))
        # With only another batch or precision, what was uniform stays so.
        explores = not self.written.is_uniform or len(changes) > (batch != self.batch)
        return TraceSetting(tuple(changes), autocast, explores or not (changes or autocast))

    def _trace(self, setting: TraceSetting) -> Capture:
        with self._lock:  # runs take turns: each holds the model in RAM
            key = repr(setting)
            if key not in self._captures:
                self._captures[key] = self._tracer.trace(self._subject, setting)
            return self._captures[key]

    def _is_unchanged(self, setting: TraceSetting) -> bool:
        try:
            graphs = self._trace(setting).graphs
        except XlaMagicsError:  # it changed something, if only for the worse
            return False
        return [graph.hlo for graph in graphs] == [graph.hlo for graph in self.written.graphs]

    def _check_batch_is_full(self, capture: Capture, batch: int | None) -> None:
        graphs = hash(tuple(graph.hlo for graph in capture.graphs))
        if batch and (smaller := self._batches.setdefault(graphs, batch)) < batch:
            raise XlaMagicsError(
                f"The step is the same as at {smaller:,}: the data may have run out."
            )
        was, now = ([shape[0] for shape in each.input_shapes] for each in (self.written, capture))
        if batch and now and self.batch in was and max(now) < batch:
            raise XlaMagicsError(f"The loader gave only {max(now):,} samples.")

    def _with_need(self, candidate: Candidate, capture: Capture, size: Sizer) -> Candidate:
        """That of the phase that needs most."""
        phases: dict[str, list[Graph]] = {}
        for graph in capture.graphs:
            phases.setdefault(graph.phase, []).append(graph)
        # Whatever calls a model gets its figure, however small. The rest only if it might matter.
        main = [name for name in phases if not name.startswith(OTHER_WORK)]
        worst: dict[str, Candidate] = {}
        failures: dict[str, NoAnswer] = {}
        for name in sorted(phases, key=lambda name: name not in main):
            rivals = [] if name in main else list(worst.values())
            if left := [g for g in phases[name] if not _cannot_exceed(g, rivals)]:
                try:
                    worst[name] = _worst_of(candidate, left, size)
                except NoAnswer as error:
                    failures[name] = error
        for name, failure in failures.items():  # a verdict on the rest would be no answer
            if name.startswith(TRAINING) or not worst.keys() & (main or phases):
                raise failure
        asked = [
            c for name, c in worst.items() if name.startswith(TRAINING) == self._request.trains
        ]
        largest = max(asked or worst.values(), key=_severity)
        listed = {name: Phase(name, each.fits, each.needed_bytes) for name, each in worst.items()}
        listed |= {name: Phase(name, None, None, str(error)) for name, error in failures.items()}
        return dataclasses.replace(
            largest,
            within_margin=bool(largest.fits) and (largest.needed_bytes or 0) <= self._request.limit,
            is_final=all(each.is_final for each in worst.values()),
            unknown_operations=_unknown_in(worst.values()),
            phases=tuple(listed[name] for name in phases if name in listed),
        )

    def _accumulation(self, batch: int | None) -> dict[str, Any]:
        if batch is None or self.batch is None:
            return {}
        copies = self._request.replicas
        steps, total = keep_global_batch(self.batch, self.written.accumulation, batch, copies)
        return {"accumulation": steps, "global_batch": total}


def _worst_of(candidate: Candidate, graphs: list[Graph], size: Sizer) -> Candidate:
    judged: list[Candidate] = []
    for graph in sorted(graphs, key=lambda graph: -graph.unfused_bytes):
        if not _cannot_exceed(graph, judged):
            judged.append(size(candidate, graph))
    return dataclasses.replace(max(judged, key=_severity), unknown_operations=_unknown_in(judged))


def _unknown_in(judged: Iterable[Candidate]) -> tuple[str, ...]:
    return tuple(sorted({name for each in judged for name in each.unknown_operations}))


def _severity(candidate: Candidate) -> tuple[bool, int]:
    return not candidate.fits, candidate.needed_bytes or 0


def _cannot_exceed(graph: Graph, rivals: list[Candidate]) -> bool:
    """Spares a small graph its compile or its partitioning."""
    if not rivals:
        return False
    at_most = 2 * graph.estimate.memory.total + graph.holdings.untouched
    return at_most < max(rival.needed_bytes or 0 for rival in rivals) + _NEGLIGIBLE_BYTES


def _sample_shapes(capture: Capture) -> set[tuple[str, tuple[int, ...]]]:
    return {(graph.phase, shape[1:]) for graph in capture.graphs for shape in graph.input_shapes}
