"""Record the graph at each step boundary instead of running it, and stop after the first steps."""

import dataclasses
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch_xla import _XLAC

from xla_magics.base.frameworks import BY_PACKAGE, Framework
from xla_magics.base.patching import replace, wrap
from xla_magics.base.places import frames, is_users_file, package_of
from xla_magics.errors import XlaMagicsError
from xla_magics.protocol import hlo
from xla_magics.protocol.events import Shapes
from xla_magics.protocol.graphs import Capture, Holdings
from xla_magics.protocol.jobs import Setting, Subject
from xla_magics.runtime.tracing import caveats, resize
from xla_magics.runtime.tracing.holdings import Census
from xla_magics.runtime.tracing.loaders import Loaders
from xla_magics.runtime.tracing.modules import Modules
from xla_magics.runtime.tracing.pace import Pace, has_optimizer
from xla_magics.runtime.tracing.replicas import become_rank_zero
from xla_magics.runtime.tracing.tensors import Boundary, inspect_boundary, tensors_by_age
from xla_magics.runtime.tracing.values import Reads
from xla_magics.runtime.weights import optimizer_weights

_FORWARD_REPEATS = 3  # of a graph with no backward pass, before its loader is cut short


class Enough(BaseException):
    """Ends the cell. Not an Exception, so that its `except Exception` lets it through."""


@dataclasses.dataclass(eq=False)
class _Step:
    traced: bytes
    donors: list[int]
    holdings: Holdings
    input_shapes: Shapes
    reads_data: bool  # a graph that only builds or converts the model does not
    backward_passes: int
    updates: bool
    work: frozenset[object]  # the lines that called backward(), and the optimizers that stepped
    updates_before: int
    is_read: bool
    repeats: int = 1


class Recorder:
    def __init__(self, subject: Subject, setting: Setting) -> None:
        self.given = become_rank_zero(subject.cores, subject.spmd)
        self._cell_file, self._spmd = subject.cell.filename, subject.spmd
        self._modules, self.loaders = Modules(setting.autocast), Loaders()
        self._census = Census(self._modules, self.loaders)
        self._mark_step = _XLAC._xla_step_marker
        self._backward_depth = 0  # checkpointing calls backward() within backward()
        self.has_placeholders = False
        self.restart()

    def restart(self) -> None:
        """Forget the steps so far. The device keeps its tensors."""
        self._steps: dict[bytes, _Step] = {}
        self._caveats: list[str] = []
        self._pace = Pace(self._spmd)
        self._work: set[object] = set()
        self._optimizer_name: str | None = None
        self._framework: Framework = "torch_xla"
        self.stopped = False
        self._stopped_at_line: int | None = None
        self.loaders.forget()

    def install(self) -> None:
        self._modules.install()
        self.loaders.install()
        resize.install()
        Reads(self._census.is_weight, self._on_stand_in).install()
        replace(_XLAC, _xla_step_marker=self._on_boundary, _xla_sync_live_tensors=self._on_boundary)
        register_optimizer_step_pre_hook(lambda *_: self._modules.end_forward())
        register_optimizer_step_post_hook(self._on_update)
        wrap(torch.autograd, "backward")(self._backward)
        # On this thread, the backward pass has the user's frames above it.
        torch.autograd.set_multithreading_enabled(False)

    def end_cell(self) -> None:
        """`%%tpu_step` syncs when a cell ends."""
        self._modules.end_forward()
        if not self.stopped:
            self._record_boundary()
        self._drop_pending()

    def finish(self) -> Capture:
        steps, passes = self._steps_to_judge(), self._pace.passes
        graphs = tuple(hlo.prepare(s.traced, s.donors, is_users_file, s.holdings) for s in steps)
        main = max(zip(graphs, steps, strict=True), key=lambda pair: pair[0].unfused_bytes)[1]
        traced = {step.input_shapes for step in steps if step.backward_passes}
        # Beyond the batch dimension, which is smaller in a last batch.
        loaded = {tuple(shape[1:] for shape in batch) for batch in self.loaders.shapes[-passes:]}
        shapes_vary = len(traced) > 1 or (passes > 0 and len(loaded) > 1)
        self._caveats += caveats.about_steps(graphs, shapes_vary, passes > 0)
        return Capture(
            graphs=graphs,
            precision=self._census.precision(),
            caveats=tuple(dict.fromkeys(self._caveats)),
            input_shapes=main.input_shapes,
            stopped_at_line=self._stopped_at_line,
            optimizer_name=self._optimizer_name,
            accumulation=self._pace.accumulation if len(self._census.optimizers) == 1 else 1,
            iterations_in_graph=max(main.backward_passes, 1),
            has_batch_norm=self._modules.has_batch_norm,
            framework=self._framework,
        )

    def _backward(self, original: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        self._modules.end_forward()
        self._backward_depth += 1
        try:
            original(tensors, *args, **kwargs)
        finally:
            self._backward_depth -= 1
        roots = [tensors] if torch.is_tensor(tensors) else tensors
        if self._backward_depth or not any(root.is_xla for root in roots):
            return
        places = ((frame.f_code.co_filename, frame.f_lineno) for frame in frames())
        self._work.add(tuple(place for place in places if is_users_file(place[0])))
        if not self._pace.passes:
            for frame in frames():  # the outermost wins
                self._framework = BY_PACKAGE.get(package_of(frame), self._framework)
        self._pace.note_backward()

    def _on_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        on_device = any(weight.is_xla for weight in optimizer_weights(optimizer))
        # A wrapper, such as Accelerate's, shares the state of the optimizer that it steps.
        if on_device and not hasattr(optimizer, "optimizer"):
            self._census.optimizers.add(optimizer)
            self._optimizer_name = type(optimizer).__name__
            self._work.add(id(optimizer))
            self._pace.note_update()

    def _on_stand_in(self, tensor: torch.Tensor, fallback: bool) -> None:
        self.has_placeholders = True
        self._caveats += caveats.about_stand_in(tensor, fallback, self._cell_file)
        # Once the cell trains, what it reads is part of a step that a boundary will record.
        if not self._pace.passes and _XLAC._check_tensor_need_materialization([tensor])[0]:
            self._record(inspect_boundary(tensors_by_age(), read=tensor), is_read=True)

    def _on_boundary(self, *_: Any, **__: Any) -> None:
        if self.stopped:  # a `finally` block is on its way out, or the cell caught Enough
            raise Enough
        self._modules.end_forward()
        step, optimizers = self._record_boundary(), len(self._census.optimizers)
        self._drop_pending()
        if step and step.work:
            self._stop_if(
                self._pace.training_has_settled(step.updates_before, step.updates, optimizers)
            )

    def _record_boundary(self) -> _Step | None:
        boundary = inspect_boundary(tensors_by_age())
        step = self._record(boundary, is_read=False) if boundary.results else None
        self._pace.note_boundary()
        self._work.clear()
        return step

    def _record(self, boundary: Boundary, is_read: bool) -> _Step:
        key, pace = _XLAC._get_graph_hash(boundary.results), self._pace
        holdings, input_shapes, reads_data = self._census.count(boundary)
        step = self._steps.get(key)
        if step is None:
            step = self._steps[key] = _Step(
                traced=_XLAC._get_xla_tensors_hlo_proto(boundary.results),
                donors=boundary.donors,
                holdings=holdings,
                input_shapes=input_shapes,
                reads_data=reads_data,
                backward_passes=pace.passes - pace.synced_passes,
                updates=pace.updates > pace.synced_updates,
                work=frozenset(self._work),
                updates_before=pace.synced_updates,
                is_read=is_read,
            )
        else:
            step.repeats += 1
            step.updates_before = pace.synced_updates
            step.holdings = max(step.holdings, holdings, key=lambda each: each.untouched)
        if not step.work and self._modules.roots:
            # Training may follow an evaluation, so leave its loop rather than the cell.
            if step.repeats >= _FORWARD_REPEATS and has_optimizer():
                self.loaders.end_current_pass()
            self._stop_if(pace.inference_has_settled())
        return step

    def _drop_pending(self) -> None:
        """Pending tensors become placeholders: they keep their shapes and hold no data."""
        device = _XLAC._xla_get_default_device()
        self.has_placeholders |= any(_XLAC._check_device_tensor_need_materialization(""))
        _XLAC._clear_pending_irs(device)
        self._mark_step(device, [], wait=False, reset_scope=False)
        self._census.weight_ids = None

    def _stop_if(self, has_settled: bool) -> None:
        if has_settled:
            self.stopped = True
            lines = [f.f_lineno for f in frames() if f.f_code.co_filename == self._cell_file]
            self._stopped_at_line = lines[-1] if lines else None
            raise Enough

    def _steps_to_judge(self) -> list[_Step]:
        steps = list(self._steps.values())
        trains = [step for step in steps if step.work]
        if trains:
            # Reads before the first backward pass are parts of the first step.
            steps = [step for step in steps if not step.is_read or step.repeats > 2]
        elif not any(step.reads_data or self._modules.roots for step in steps):
            raise XlaMagicsError(
                "The cell ran no step on `device`, so there is nothing to judge. "
                "Include the forward and backward pass, with the model and the batch on `device`."
            )
        # Of the versions of a step, the last holds most: the first lacks the optimizer's state,
        # and a first micro-batch has no gradients to add to.
        latest = {(step.input_shapes[:1], step.work): step for step in trains}
        return [*latest.values(), *(step for step in steps if not step.work)]
