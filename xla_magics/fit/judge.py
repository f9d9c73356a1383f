"""Judge one setting of a cell: trace it, compile its graphs, and add up the need."""

import dataclasses
import threading
import time
from typing import Any

from xla_magics.base.figures import MIB
from xla_magics.diagnose.sizing import keep_global_batch
from xla_magics.errors import XlaMagicsError
from xla_magics.fit.compiler import Compiler
from xla_magics.fit.need import with_need
from xla_magics.fit.request import Request
from xla_magics.fit.result import Candidate
from xla_magics.fit.tracer import Tracer
from xla_magics.protocol.graphs import AUTOCAST, Capture
from xla_magics.protocol.jobs import Setting, Subject

_NEGLIGIBLE_BYTES = 16 * MIB


class Judge:
    """`start` comes first. After it, `judge` may be called from several threads."""

    def __init__(self, request: Request, subject: Subject, tracer: Tracer, compiler: Compiler):
        self._request = request
        self._tracer = tracer
        self._compiler = compiler
        self.libtpu = compiler.version
        self._labels = {source.filename: source.label for source in subject.snapshot.sources}
        self._labels |= {cell.filename: "earlier %%tpu_step cell" for cell in subject.earlier_cells}
        self._labels[subject.cell.filename] = "cell"
        self._lock = threading.Lock()
        self._captures: dict[str, Capture] = {}
        self.finished: list[Candidate] = []
        self.running: dict[str, tuple[str, float]] = {}  # label: (stage, since)
        self.compile_seconds: list[float] = []
        self.batch: int | None = None

    def start(self) -> None:
        self.running["the cell"] = ("tracing", time.monotonic())
        self.written = self._trace(Setting())
        del self.running["the cell"]
        if variable := self._request.batch:
            self.batch = batch = self.written.values[variable.spelling]
            if type(batch) is not int or batch < 1:
                raise XlaMagicsError(
                    f"`{variable.spelling}` is {batch!r:.60}, not a whole number above 0."
                )

    def judge(self, batch: int | None, values: dict[str, Any], autocast: bool = False) -> Candidate:
        setting = self._setting(batch, values, autocast)
        candidate = Candidate(
            precision=AUTOCAST if autocast else self.written.precision,
            batch=batch,
            values=values,
            as_written=setting == Setting(),
            **self._accumulation(batch),
        )
        label = candidate.label
        try:
            self.running[label] = ("tracing", time.monotonic())
            capture = self._trace(setting)
            self._check_batch_is_full(capture, batch)
            self.running[label] = ("compiling", time.monotonic())
            candidate = self._with_need(candidate, capture)
        except XlaMagicsError as error:
            if candidate.as_written:
                raise
            candidate = dataclasses.replace(candidate, problem=str(error))
        finally:
            del self.running[label]
        self.finished.append(candidate)
        return candidate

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
    def caveats(self) -> tuple[str, ...]:
        captures = list(self._captures.values())
        return tuple(dict.fromkeys(each for capture in captures for each in capture.caveats))

    def _setting(self, batch: int | None, values: dict[str, Any], autocast: bool) -> Setting:
        variables = {trial.variable.spelling: trial.variable for trial in self._request.trials}
        changes = [
            (variables[name], value)
            for name, value in values.items()
            if value != self.written.values[name]
        ]
        if self._request.batch and batch != self.batch:
            changes.append((self._request.batch, batch))
        return Setting(tuple(changes), autocast)

    def _trace(self, setting: Setting) -> Capture:
        with self._lock:  # runs take turns: each holds the model in RAM
            key = repr(setting)
            if key not in self._captures:
                self._captures[key] = self._tracer.trace(setting)
            return self._captures[key]

    def _is_unchanged(self, setting: Setting) -> bool:
        try:
            graphs = self._trace(setting).graphs
        except XlaMagicsError:  # it changed something, if only for the worse
            return False
        return [graph.hlo for graph in graphs] == [graph.hlo for graph in self.written.graphs]

    def _check_batch_is_full(self, capture: Capture, batch: int | None) -> None:
        was, now = ([shape[0] for shape in each.input_shapes] for each in (self.written, capture))
        if batch and now and self.batch in was and max(now) < batch:
            raise XlaMagicsError(f"The loader gave only {max(now):,} samples, not {batch:,}.")

    def _with_need(self, candidate: Candidate, capture: Capture) -> Candidate:
        """That of the graph that needs most."""
        capacity, most = self._request.target.capacity_bytes, 0
        largest = candidate = dataclasses.replace(candidate, precision=capture.precision)
        for graph in sorted(capture.graphs, key=lambda graph: -graph.unfused_bytes):
            at_most = 2 * graph.unfused_bytes + graph.holdings.untouched  # doubled for padding
            if largest.fits and (at_most < most or graph.unfused_bytes < _NEGLIGIBLE_BYTES):
                continue
            compiled = self._compiler.compile(graph.hlo)
            if not compiled.cached:
                self.compile_seconds.append(compiled.seconds)
            judged = with_need(candidate, graph, compiled, capacity, self._labels)
            if not judged.fits:
                return judged
            if not largest.fits or (judged.needed_bytes or 0) > most:
                largest, most = judged, judged.needed_bytes or 0
        return dataclasses.replace(largest, within_margin=most <= self._request.limit)

    def _accumulation(self, batch: int | None) -> dict[str, Any]:
        if batch is None or self.batch is None:
            return {}
        copies = 1 if self._request.spmd else self._request.cores
        steps, total = keep_global_batch(self.batch, self.written.accumulation, batch, copies)
        return {"accumulation": steps, "global_batch": total}
