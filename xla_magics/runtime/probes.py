"""Counts a run's steps, compilations and reads, at a few microseconds a step."""

import collections
import contextlib
import copy
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

import psutil
import torch
import torch_xla.debug.metrics as metrics
from torch.utils._pytree import tree_leaves

from xla_magics.events import Activity, Growth, Shapes
from xla_magics.runtime.frames import cell_line, notebook_frames
from xla_magics.runtime.memory import Meter, tensor_bytes
from xla_magics.runtime.reads import ReadFinder, count_reads, counter
from xla_magics.runtime.weights import optimizer_state, optimizer_weights

_MOST_SHAPES = 512
_MOST_GROWTH_READINGS = 32
_SAMPLED_WEIGHTS = 4
_SAMPLED_VALUES = 64
_TRACE_AFTER_READS = 3
_SCALAR_READ = "aten::_local_scalar_dense"


def _compile_seconds() -> float:
    return float((metrics.metric_data("CompileTime") or (0, 0))[1]) / 1e9


def _fallbacks() -> dict[str, int]:
    return {name: counter(name) for name in metrics.executed_fallback_ops()}


class Probe:
    """Lives for one run, on one core."""

    def __init__(self, filename: str, meter: Meter) -> None:
        self.activity = Activity()
        self._filename, self._meter = filename, meter
        self._process = psutil.Process()
        self._started = self._graph_started = time.perf_counter()
        self._compiles, self._compile_time = counter("UncachedCompile"), _compile_seconds()
        self._executions = self._compiles + counter("CachedCompile")
        self._fallbacks_before = _fallbacks()
        self._reads = count_reads()
        self._timed = {True: [0.0, 0], False: [0.0, 0]}  # by "is training": seconds and steps
        self._next_growth_step, self._growth_stride = 3, 2
        self._seen_optimizers: set[int] = set()
        self._sampled: list[Any] = []
        self._evaluated: tuple[int, int] | None = None  # a module, and the graph that it was in
        self._hook: Any = None
        self._reads_at_forward = 0
        self._backwards_in_step = 0
        self._read_finder = ReadFinder(filename, self._on_read_found)
        self._begin_graph()

    def line(self) -> int | None:
        return cell_line(self._filename)

    def snapshot(self) -> Activity:
        activity = copy.copy(self.activity)
        for name, value in vars(activity).items():
            if isinstance(value, dict | list):
                setattr(activity, name, value.copy())
        activity.seconds = activity.seconds or time.perf_counter() - self._started
        seconds, steps = self._timed[bool(activity.optimizer_steps)]
        activity.step_seconds = seconds / steps if steps else None
        return activity

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        """For our own syncs and reads, and those of step closures."""
        compiles, reads = counter("UncachedCompile"), count_reads()
        was_paused, self._read_finder.is_paused = self._read_finder.is_paused, True
        try:
            yield
        finally:
            self._read_finder.is_paused = was_paused
            self._own_compiles += counter("UncachedCompile") - compiles
            self._own_reads += count_reads() - reads

    def waited_for_batch(self, seconds: float) -> None:
        if self.activity.setup_seconds is None:
            self.activity.setup_seconds = time.perf_counter() - self._started
        else:
            self.activity.data_seconds += seconds

    def backward(self) -> None:
        self._backwards += 1
        self._backwards_in_step += 1
        self._count_iteration(self._backwards)
        self._watch_next_forward()

    def update(self, optimizer: Any) -> bool:
        """An optimizer begins a step. True the first time that this one does."""
        activity = self.activity
        # Two optimizers that take turns, as in a GAN, make one step.
        if not self._stepped or id(optimizer) in self._stepped:
            self._stepped.clear()
            activity.steps_in_graph += 1
            activity.optimizer_steps += 1
            activity.most_steps_in_graph = max(
                activity.most_steps_in_graph, activity.steps_in_graph
            )
            activity.accumulation = self._backwards_in_step or None
            self._backwards_in_step = 0
        self._stepped.add(id(optimizer))
        rates = (group.get("lr") for group in optimizer.param_groups)
        activity.learning_rates = tuple(rate for rate in rates if isinstance(rate, float))
        # By its first weight too: the next fold's optimizer may get this one's address.
        key = hash((id(optimizer), id(optimizer.param_groups[0]["params"][0])))
        is_new = key not in self._seen_optimizers
        self._seen_optimizers.add(key)
        return is_new

    def describe_optimizer(self, optimizer: Any) -> None:
        """Called after its first step, which makes its state."""
        weights = optimizer_weights(optimizer)
        self.activity.optimizer_name = type(optimizer).__name__
        self.activity.optimizer_line = self.line()
        self.activity.optimizer_bytes = tensor_bytes(optimizer_state(optimizer))
        self.activity.parameter_bytes = self.activity.parameter_bytes or tensor_bytes(weights)
        replicated = [w for w in weights if w.grad is not None and not hasattr(w, "_is_sharded")]
        # The smallest, because these are kept until the cell ends and then copied to the host.
        self._sampled = sorted(replicated, key=lambda w: w.numel())[:_SAMPLED_WEIGHTS]

    def boundary(self) -> None:
        activity, now = self.activity, time.perf_counter()
        compiles = counter("UncachedCompile")
        executions = compiles + counter("CachedCompile")
        is_training = bool(self._backwards or activity.steps_in_graph)
        if executions != self._executions:
            activity.graphs += 1
            _tally(activity.shapes_seen, self._shapes)
        if compiles != self._compiles:
            # A rehearsal cuts a step at each collective. A TPU compiles it as one graph.
            activity.compilations += max(1, compiles - self._compiles - self._own_compiles)
            activity.compile_seconds = _compile_seconds() - self._compile_time
            activity.last_compiled_graph = activity.graphs
            _tally(activity.shapes_compiled, self._shapes)
        elif executions != self._executions and activity.graphs > 1:
            timed = self._timed[bool(is_training and activity.optimizer_steps)]
            timed[0] += now - self._graph_started
            timed[1] += activity.steps_in_graph if activity.optimizer_steps else 1
        reads = count_reads()
        if is_training:
            activity.training_graphs += 1
            self._note_reads(reads - self._reads - self._own_reads)
            if activity.steps >= self._next_growth_step:
                self._note_growth()
        self._compiles, self._executions, self._reads = compiles, executions, reads
        self._graph_started = now
        self._begin_graph()

    def sample_weights(self) -> None:
        sampled, self._sampled = self._sampled, []
        values = (w.detach().cpu().flatten()[:_SAMPLED_VALUES].tolist() for w in sampled)
        self.activity.weight_sample = tuple(value for row in values for value in row)

    def close(self) -> None:
        self._stop_watching_forward()
        self._read_finder.stop()
        self.activity.seconds = time.perf_counter() - self._started

    def _begin_graph(self) -> None:
        self._own_compiles = self._own_reads = 0
        self._backwards = self._forwards = 0
        self._stepped: set[int] = set()
        self._shapes: Shapes = ()
        self.activity.iterations_in_graph = self.activity.steps_in_graph = 0
        self._watch_next_forward()

    def _count_iteration(self, count: int) -> None:
        activity = self.activity
        activity.iterations_in_graph = count
        if count > activity.most_iterations_in_graph:
            activity.most_iterations_in_graph, activity.unmarked_line = count, self.line()

    def _watch_next_forward(self) -> None:
        # A global hook slows every module's call, so it is only on until the first one.
        if self._hook is None:
            self._hook = torch.nn.modules.module.register_module_forward_pre_hook(self._on_forward)

    def _stop_watching_forward(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _on_forward(self, module: Any, arguments: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if self._evaluated and self._forwards and self._evaluated[0] != id(module):
            return
        inputs = [t for t in tree_leaves(arguments) if torch.is_tensor(t)]
        if inputs and inputs[0].device != self._meter.device:
            if inputs[0].device.type != "xla":  # else it is the other thread's call
                self._stop_watching_forward()
            return
        if self.activity.forward_line is None:
            self._describe_model(module)
        if not inputs:  # called by keyword: the first layer will show the batch
            return
        self._shapes = self.activity.input_shapes = tuple(tuple(t.shape) for t in inputs)
        was_marked = self._evaluated == (id(module), self.activity.graphs - 1)
        self._evaluated = id(module), self.activity.graphs
        if torch.is_grad_enabled() or was_marked:
            self._stop_watching_forward()
            return
        # With no backward pass to count, stay on. Reading each result ends its graph too.
        reads = count_reads()
        self._forwards = 1 + (self._forwards if reads == self._reads_at_forward else 0)
        self._reads_at_forward = reads
        self._count_iteration(self._forwards)

    def _describe_model(self, module: Any) -> None:
        activity, weights = self.activity, list(module.parameters())
        if not weights:
            return
        activity.forward_line = self.line() or 0
        activity.parameter_bytes = tensor_bytes(weights)
        activity.has_batch_norm = any("BatchNorm" in type(m).__name__ for m in module.modules())
        activity.precision = str(weights[0].dtype).removeprefix("torch.")
        if torch.is_autocast_enabled("xla") or hasattr(module, "_original_forward"):  # Accelerate's
            activity.precision = "bfloat16 autocast"

    def _note_reads(self, reads: int) -> None:
        self._read_finder.stop()
        if reads <= 0:
            return
        activity = self.activity
        activity.reading_graphs += 1
        if activity.reading_graphs == _TRACE_AFTER_READS:
            self._fallbacks_before = _fallbacks()
            self._read_finder.start()
        elif activity.reading_graphs == 2 * _TRACE_AFTER_READS:
            activity.fallback_operators = tuple(
                name
                for name, count in _fallbacks().items()
                if count - self._fallbacks_before.get(name, 0) >= _TRACE_AFTER_READS
                and name != _SCALAR_READ
            )

    def _on_read_found(self, line: int | None, function: str | None) -> None:
        self.activity.read_line, self.activity.read_function = line, function

    def _note_growth(self) -> None:
        activity = self.activity
        lengths: dict[str, int] = {}
        for frame in notebook_frames():
            for name, value in [*frame.f_globals.items(), *_function_locals(frame)]:
                if type(value) in (list, dict, collections.deque, collections.defaultdict):
                    lengths[name] = _length(value)
        device, host = self._meter.read(), self._process.memory_info()
        activity.growth.append(
            Growth(
                activity.steps,
                activity.compilations,
                device.used if device else None,
                host.rss - host.shared,
                lengths,
            )
        )
        if len(activity.growth) % 8 == 0:
            self._growth_stride = min(2 * self._growth_stride, 256)
        if len(activity.growth) == _MOST_GROWTH_READINGS:
            del activity.growth[1::2]
        self._next_growth_step = activity.steps + self._growth_stride


def _function_locals(frame: FrameType) -> list[tuple[str, Any]]:
    if frame.f_code.co_name == "<module>":
        return []
    snapshot = frame.f_locals
    items = list(snapshot.items())
    if type(snapshot) is dict:  # before Python 3.13 this copy would keep the step's tensors alive
        snapshot.clear()
    return items


def _length(container: Any) -> int:
    """Counts one level down for a small dict of lists, as in `history["loss"]`."""
    inner = container.values() if isinstance(container, dict) and len(container) < 32 else ()
    return len(container) + sum(len(value) for value in inner if type(value) is list)


def _tally(counts: dict[Shapes, int], shapes: Shapes) -> None:
    if shapes in counts or len(counts) < _MOST_SHAPES:
        counts[shapes] = counts.get(shapes, 0) + 1
