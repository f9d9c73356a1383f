"""Records the graph at each step boundary, and at each read, instead of running it."""

import builtins
from collections.abc import Callable
from typing import Any

import torch
from torch_xla import _XLAC

from xla_magics.base import import_patches
from xla_magics.base.figures import KIB, MIB
from xla_magics.base.frames import frames, is_users_file, package_of
from xla_magics.base.patching import add, replace, wrap, wrap_everywhere
from xla_magics.errors import XlaMagicsError
from xla_magics.fit.hlo import traced_module
from xla_magics.fit.trace import caveats, libraries, placeholders, resize, weightless
from xla_magics.fit.trace.ending import TraceEnding
from xla_magics.fit.trace.holdings import HoldingsCounter
from xla_magics.fit.trace.loaders import Loaders, TracedPass
from xla_magics.fit.trace.loops import Loops
from xla_magics.fit.trace.modules import Modules
from xla_magics.fit.trace.places import Places
from xla_magics.fit.trace.progress import MOST_MICRO_BATCHES, TraceProgress
from xla_magics.fit.trace.remedies import Remedies
from xla_magics.fit.trace.replicas import become_rank_zero
from xla_magics.fit.trace.steps import TracedStep, worth_judging
from xla_magics.fit.trace.stopwatch import Stopwatch
from xla_magics.fit.trace.values import Reads
from xla_magics.fit.trace_jobs import (
    LONGEST_GROUP,
    ShardingQuestion,
    TraceServices,
    TraceSetting,
    TraceSubject,
)
from xla_magics.fit.trace_records import (
    BACKWARD,
    FORWARD,
    INFERENCE,
    OTHER_WORK,
    TRAINING,
    UPDATE,
    Capture,
)
from xla_magics.integrations.interface import Framework
from xla_magics.integrations.registry import frameworks_among
from xla_magics.sharing.values.arrays import optimizer_weights
from xla_magics.source.loop_rewriting import HOOK
from xla_magics.training import observer
from xla_magics.training.accumulation import hooks
from xla_magics.training.accumulation.accumulator import Accumulator
from xla_magics.training.observer import Listener, Run
from xla_magics.xla import loop_hooks
from xla_magics.xla.boundary import (
    Boundary,
    inspect_boundary,
    instances_of,
    tensors_by_age,
    total_bytes,
)
from xla_magics.xla.fixes import moves
from xla_magics.xla.fixes.autocast import Autocast
from xla_magics.xla.safeguards import Safeguards

_MOST_UNSTEERED_STEPS = 24  # in a loop that neither the user wrote nor a loader feeds
_ENDLESS = "a library loops there, and cannot be cut short"
_LARGE_BYTES = 16 * MIB
_LEAST_SHARDED_STATE_BYTES = 64 * KIB
_MOST_CALLS_IN_A_STEP = 4 * MOST_MICRO_BATCHES


class Recorder(Listener):
    """Listens to a traced cell's loop, and keeps each different graph that it would launch.

    It also ties the trace's other parts together: the modules, the loaders, the loops and the
    reads.
    """

    def __init__(self, subject: TraceSubject, services: TraceServices) -> None:
        self.given = become_rank_zero(subject.cores, subject.flags.spmd, subject.flags.independent)
        self.device = placeholders.TracedDevice(subject.flags.spmd)
        self._spmd = subject.flags.spmd
        self._services = services
        self._progress = TraceProgress()
        self.places = Places(subject.cell.filename, subject.labels)
        self.ending = TraceEnding(self.places)
        self._modules = Modules(self._on_call)
        self._stopwatch = Stopwatch(self._progress, self._modules, self.ending)
        self.loaders = Loaders(
            self._progress, self.places, self._on_cut, self.ending.pausing, self._stopwatch
        )
        self.loops = Loops(self._progress, self.loaders, self.places, self._on_turn, self._on_cut)
        self._holdings_counter = HoldingsCounter(self._modules, self.loaders)
        self._mark_step = _XLAC._xla_step_marker
        self._backward_depth = 0  # checkpointing calls backward() within backward()
        self.is_pretending = False  # values that the cell holds may be stand-ins
        self._ends: list[str] = []  # also those of the cells that were replayed first
        self._accumulator: Accumulator | None = None
        self._batches_per_update = 1
        self._remedy: Remedies | None = None
        self.begin_cell(explores=False)

    def begin_cell(self, explores: bool) -> None:
        """Forget the steps so far. The device keeps its tensors."""
        self._steps: dict[bytes, TracedStep] = {}
        self._caveats: list[str] = []
        # These five are about the time since the last boundary.
        self._work: set[object] = set()  # the places of backward passes, and kinds of optimizer
        self._forward_at: str | None = None
        self._backward_at: str | None = None
        self._forward_keeps_gradients = False
        self._reads_before_backward: list[bytes] = []
        self._phase = TRAINING  # of the last step that trained
        self._training_forwards: set[str | None] = set()
        self._unsteered = 0  # steps since we last had a chance to cut a loop short
        self._cuts_in_turn = 0  # loops that were cut since a loop of the user's last went round
        self._calls_at_last_step = 0
        self._weight_bytes = 0
        self._optimizer_name: str | None = None
        self._framework: Framework = "torch_xla"
        vars(self._progress).update(vars(TraceProgress()))  # in place: the other parts hold it
        self._earlier_optimizers = len(instances_of(torch.optim.Optimizer))
        self._progress.optimizers = self._earlier_optimizers
        self.loaders.explores = self.loops.explores = explores
        for part in (self.loaders, self.loops, self.ending):
            part.forget()

    def install(self) -> None:
        """Patch torch and torch_xla, so that the cell's steps are recorded and never run."""
        for part in (self._modules, self.loaders, self.loops.rewriter, resize, moves, placeholders):
            part.install()
        Safeguards(self.places.here, note=lambda text: None).install()
        weightless.install(self._pretend)
        libraries.install(self._progress, self.loaders.cut_for_library, self._pretend)
        add(builtins, **{HOOK: self.loops})  # the rewritten loops call it, from any module
        Reads(self._holdings_counter.is_weight, self._on_stand_in, self._stopwatch).install()
        # torch_xla 2.8 launches a graph by this call too, and no hook sees a new optimizer.
        replace(_XLAC, _xla_sync_live_tensors=lambda *args, **kwargs: self.sync(None))
        wrap(torch.optim.Optimizer, "__init__")(self._on_new_optimizer)
        loop_hooks.observe_loop(self, hooks.AccumulationListener(self._accumulating))
        observer.publish_batches(TracedPass, "__next__", lambda each: each.source)
        loop_hooks.hold_back_updates(self._accumulating)
        wrap_everywhere(hooks.clipping_wrappings(self._accumulating))
        # On this thread, the backward pass has the user's frames above it.
        torch.autograd.set_multithreading_enabled(False)

    def apply_flags(self, subject: TraceSubject, setting: TraceSetting) -> None:
        """Switch on the flags of the cell that is judged. Those replayed before it have none."""
        batches = setting.accumulate or subject.flags.accumulate
        if batches > 1:
            group = batches if setting.timed_by else min(batches, LONGEST_GROUP)
            self._accumulator = Accumulator(batches, self._spmd, self.device, group)
            self._batches_per_update = batches
        if subject.flags.bf16 or setting.autocast:
            Autocast()  # its hooks stay on for the rest of this process
        self._remedy = Remedies(setting.remedy) if setting.remedy else None
        self._stopwatch.ticks_at = setting.timed_by

    def has_an_answer(self, counts_pending: bool) -> bool:
        """Whether a verdict on what was recorded is worth more than an error."""
        if self._stopwatch.timed_steps:
            return True
        has_updated = counts_pending and self._progress.now.updates
        if has_updated or any(step.backward_passes for step in self._steps.values()):
            return True
        if self._progress.optimizers > self._earlier_optimizers:  # it was going to train
            return False
        return self.is_pretending and any(step.reads_data for step in self._steps.values())

    def end_cell(self, records: bool) -> None:
        """End the last step, as `%%tpu_step` does when a cell ends. Keep its graph if `records`."""
        self.ending.stop_timing()
        if self.ending.remark:
            self._ends.append(self.ending.remark)
        self._unsteered = 0
        if self._accumulator:
            self._accumulator.close()
        self._end_step(records)

    def finish(self) -> Capture:
        """Return all that was recorded of the judged cell."""
        progress, holdings_counter = self._progress, self._holdings_counter
        if not any(s.reads_data or s.work or progress.now.calls for s in self._steps.values()):
            raise XlaMagicsError(
                "The cell ran no step on `device`, so there is nothing to judge. "
                "Include the forward and backward pass, with the model and the batch on `device`."
            )
        steps = worth_judging(self._steps.values())
        graphs = tuple(step.graph for step in steps)
        main = max(steps, key=lambda step: (bool(step.work), step.prepared.unfused_bytes))
        self._caveats += self.loaders.describe(varying=True)
        self._caveats += import_patches.warnings_so_far()
        self._caveats += caveats.about_steps(graphs, progress.now.passes > 0)
        self._caveats += caveats.about_unsharded(
            holdings_counter.unsharded_weights, [*holdings_counter.unsharded_inputs]
        )
        not_reached = [*self.loops.not_reached, *self.loaders.not_reached]
        return Capture(
            graphs=graphs,
            precision=main.precision,
            caveats=tuple(dict.fromkeys(self._caveats)),
            input_shapes=main.input_shapes,
            ended=tuple(self._ends),
            not_reached=tuple(dict.fromkeys(not_reached)),
            coverage=(*self.loops.coverage, *self.loaders.describe(varying=False)),
            is_uniform=not (self.loaders.shapes_vary or self.loops.found_more),
            batch_shards=holdings_counter.batch_shards,
            optimizer_name=self._optimizer_name,
            accumulation=self._batches_per_update if self._accumulator else progress.accumulation,
            iterations_in_graph=max(main.backward_passes, 1),
            has_batch_norm=self._modules.has_batch_norm,
            framework=self._framework,
            remedy=self._remedy.code if self._remedy else "",
            timed_steps=self._stopwatch.timed_steps,
        )

    def _accumulating(self) -> Accumulator | None:
        return None if self._progress.is_skimming else self._accumulator

    def _pretend(self) -> None:
        """Note that the cell's values may be stand-ins from here on, and close off the outside."""
        if not self.is_pretending:
            self.is_pretending = True
            self._services.close_off(self.ending.halt)

    def _on_turn(self, has_worked: bool) -> None:
        """Note that a loop of the user's has gone round."""
        self.ending.check()
        if has_worked:  # and so is no loop over a model's layers
            self._unsteered = self._cuts_in_turn = 0

    def _on_cut(self) -> None:
        """Note that a loop or a loader was cut short."""
        self._pretend()
        self.ending.start_timing()
        if self._accumulator and self._progress.now.updates > 1:
            self._accumulator.drop_group()  # as the loader's end would have freed it
        self._unsteered = 0
        self._cuts_in_turn += 1
        if self._cuts_in_turn > _MOST_UNSTEERED_STEPS:
            self.ending.halt(_ENDLESS)

    def _on_call(self, model: torch.nn.Module, serial: int) -> None:
        """Note a call of a model, which `serial` tells from the others."""
        self.ending.check()
        self._pretend()
        if not self._backward_depth:  # or else it is checkpointing's call
            self._modules.begin_stage(FORWARD)
        if self._remedy and not self._backward_depth:
            self._remedy.before_call(model)
        self._progress.called.append(serial)
        self._stopwatch.tick("call", model)
        self._holdings_counter.note_model(model)
        self._forward_keeps_gradients = torch.is_grad_enabled()
        self._progress.now.calls += 1
        if self._progress.now.calls == self._calls_at_last_step + 1:
            self._forward_at = self.places.here()
        if self._progress.called[self._calls_at_last_step :].count(serial) > _MOST_CALLS_IN_A_STEP:
            raise XlaMagicsError(
                "The model was called hundreds of times with no step boundary, so on a TPU the "
                "calls would all grow into one graph. Call `torch_xla.sync()` after each batch."
            )

    def backward(self, run: Run, roots: list[torch.Tensor]) -> None:
        self._modules.begin_stage(BACKWARD)
        self._backward_depth += 1
        try:
            run()
        finally:
            self._backward_depth -= 1
            self._modules.begin_stage(BACKWARD if self._backward_depth else UPDATE)
        if self._backward_depth or not any(root.is_xla for root in roots):
            return
        self._pretend()
        places = ((frame.f_code.co_filename, frame.f_lineno) for frame in frames())
        self._work.add(tuple(place for place in places if is_users_file(place[0])))
        self._backward_at = self._backward_at or self.places.here()
        self._training_forwards.add(self._forward_at)
        while self._reads_before_backward:  # they were parts of this step
            self._steps.pop(self._reads_before_backward.pop(), None)
            self._progress.now.steps -= 1
        if not self._progress.now.passes:
            frameworks = frameworks_among(map(package_of, frames()))
            if frameworks:
                self._framework = frameworks[-1].name  # the outermost
        self._progress.note_backward()

    def _on_new_optimizer(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._progress.optimizers += 1
        original(*args, **kwargs)

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        moves.move_state(optimizer)
        if self._spmd:
            placeholders.replicate(optimizer_weights(optimizer))

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        on_device = any(weight.is_xla for weight in optimizer_weights(optimizer))
        # A wrapper, such as Accelerate's, shares the state of the optimizer that it steps.
        if on_device and not hasattr(optimizer, "optimizer"):
            is_first = optimizer not in self._holdings_counter.optimizers
            self._holdings_counter.optimizers.add(optimizer)
            self._optimizer_name = type(optimizer).__name__
            self._work.add(type(optimizer))
            self._progress.note_update(is_first)
            self._stopwatch.tick("update", optimizer)
            if self._remedy:
                self._remedy.after_update(optimizer)

    def _on_stand_in(self, tensor: torch.Tensor, fallback: bool) -> None:
        """Record the graph that a read of this tensor would launch, if it is a step of its own."""
        self._pretend()
        self.ending.check()
        self._caveats += caveats.about_stand_in(tensor, fallback, self.places.cell_file)
        # `print(loss)` reads with gradients off, as does many a training metric.
        may_train = torch.is_grad_enabled() or self._forward_keeps_gradients
        # What a training step reads is part of the graph that its boundary will record.
        if may_train and (self._work or self._forward_at in self._training_forwards):
            return
        if not _XLAC._check_tensor_need_materialization([tensor])[0]:
            return
        if self._progress.now.calls == self._calls_at_last_step and not self._is_large(tensor):
            return
        # A read arrives from below functionalization, which has switched itself off.
        functional = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Functionalize, False)
        with self.ending.pausing(), functional:
            key = self._record(inspect_boundary(tensors_by_age(), read=tensor), is_read=True)
        if may_train:
            self._reads_before_backward.append(key)

    def _is_large(self, read: torch.Tensor) -> bool:
        """Whether a read outside a training step would launch a graph that is worth judging."""
        if self._work:
            return False
        traced = _XLAC._get_xla_tensors_hlo_proto([read])
        return traced_module.prepare(traced).unfused_bytes >= _LARGE_BYTES

    def sync(self, run: Run | None) -> None:
        self.ending.check()
        if not self._progress.is_skimming:
            with self.ending.pausing():
                self._end_step()

    def _end_step(self, records: bool = True) -> None:
        with self._stopwatch.paused():
            step = self._settle(records)
            if step and self._stopwatch.ticks_at:
                self._stopwatch.note_launch(step.prepared, waits=False)

    def _settle(self, records: bool) -> TracedStep | None:
        """End a step without running it, and return its record if it had a graph and `records`.

        Pending tensors become placeholders: they keep their shapes and hold no data.
        """
        device = _XLAC._xla_get_default_device()
        step = None
        results: list[torch.Tensor] = []
        specs: list[str] = []
        if records and any(_XLAC._check_device_tensor_need_materialization("")):
            boundary = inspect_boundary(tensors_by_age())
            if boundary.results:
                step = self._steps[self._record(boundary, is_read=False)]
                if self._spmd:
                    results, specs = boundary.results, self._shardings(step, boundary.results)
            del boundary
        _XLAC._clear_pending_irs(device)
        self._mark_step(device, [], wait=False, reset_scope=False)
        placeholders.keep_shardings(results, specs)
        self._holdings_counter.weight_ids = self._forward_at = self._backward_at = None
        self._calls_at_last_step = self._progress.now.calls
        self._forward_keeps_gradients = False
        self._reads_before_backward.clear()
        self._work.clear()
        self._modules.begin_stage(FORWARD)
        self._progress.note_boundary()
        return step

    def _shardings(self, step: TracedStep, results: list[torch.Tensor]) -> list[str]:
        """Return the shardings of a step's results.

        Where the cell has not said, as for the optimizer's state, the partitioner chooses.
        """
        specs: list[str] = _XLAC._get_xla_sharding_specs(results)
        # Asking takes seconds, so a step's small change is left whole.
        least = _LEAST_SHARDED_STATE_BYTES if step.work and step.is_opening else _LARGE_BYTES
        undecided = (each for each, spec in zip(results, specs, strict=True) if not spec)
        if step.result_shardings is None and total_bytes(undecided) >= least:
            step.result_shardings = self._services.ask(ShardingQuestion(step.prepared.hlo))
        chosen = step.result_shardings or ()
        return list(chosen) if len(chosen) == len(results) else specs

    def _record(self, boundary: Boundary, is_read: bool) -> bytes:
        """Count a launch of this boundary's graph, and return its key in `_steps`."""
        progress, now = self._progress, self._progress.now
        work = frozenset() if is_read else frozenset(self._work)
        if work:
            if self._backward_at:
                self._phase = f"{TRAINING} ({self._backward_at})"
            phase = self._phase
        elif self._forward_at:
            phase = f"{INFERENCE} ({self._forward_at})"
        else:
            phase = f"{OTHER_WORK} ({self.places.here()})"
        key = _XLAC._get_graph_hash(boundary.results) + phase.encode()
        holdings, input_shapes, reads_data = self._holdings_counter.count(boundary)
        step = self._steps.get(key)
        if step is None:
            is_opening = all(each.phase != phase for each in self._steps.values())
            if work:
                is_opening |= not progress.synced.updates
                is_opening |= now.first_updates > progress.synced.first_updates
            step = self._steps[key] = TracedStep(
                traced=_XLAC._get_xla_tensors_hlo_proto(boundary.results),
                donors=boundary.donors,
                holdings=holdings,
                resident_bytes=total_bytes(boundary.arguments) + holdings.untouched,
                input_shapes=input_shapes,
                reads_data=reads_data,
                phase=phase,
                backward_passes=0 if is_read else now.passes - progress.synced.passes,
                work=work,
                is_opening=is_opening,
                precision=self._holdings_counter.precision(),
            )
            now.novelties += 1
        elif holdings.untouched > step.holdings.untouched:
            step.holdings = holdings
        step.idle_bytes = holdings.untouched
        step.adds_weights = not progress.latest or holdings.weights != self._weight_bytes
        self._weight_bytes = holdings.weights
        progress.latest = step
        now.steps += 1
        self._count_unsteered(step, has_called=now.calls > self._calls_at_last_step)
        self._calls_at_last_step = now.calls
        return bytes(key)

    def _count_unsteered(self, step: TracedStep, has_called: bool) -> None:
        """Halt the trace after too many steps in a loop that we cannot cut short."""
        if has_called:
            self._unsteered += 1
        most = MOST_MICRO_BATCHES + _MOST_UNSTEERED_STEPS if step.work else _MOST_UNSTEERED_STEPS
        if self._unsteered > most:
            self.ending.halt(_ENDLESS)
