"""Record the graph at each step boundary instead of running it, and stop after the first steps.

Only the scratch process of `%%tpu_fit` imports this: it changes torch and torch_xla for good.
"""

import functools
import gc
import linecache
import os
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch_xla import _XLAC

from xla_magics.diagnose.facts import Framework
from xla_magics.errors import XlaMagicsError
from xla_magics.figures import join_names
from xla_magics.fit import hlo
from xla_magics.fit.graphs import AUTOCAST, BFLOAT16, FLOAT32, Capture, Graph, Holdings
from xla_magics.fit.places import is_users_file
from xla_magics.runtime import capture_resize
from xla_magics.runtime.capture_loaders import Loaders
from xla_magics.runtime.capture_modules import Modules
from xla_magics.runtime.capture_tensors import (
    Boundary,
    inspect_boundary,
    live_tensors,
    tensor_ids,
    total_bytes,
)
from xla_magics.runtime.capture_values import Reads

_FORWARD_REPEATS = 3  # of a graph with no backward pass, before its loader is cut short
_MAX_FORWARD_STEPS = 24
_MAX_MICRO_BATCHES = 130
_MAX_UPDATES_UNSYNCED = 8
_LOWERED_DIFFERENTLY = {
    "aten__gather",
    "aten__scatter",
    "aten__scatter_add",
    "aten__scatter_reduce",
}
_FRAMEWORKS: dict[str, Framework] = {
    "lightning": "lightning",
    "pytorch_lightning": "lightning",
    "transformers": "transformers",
    "accelerate": "accelerate",
}


class Enough(BaseException):
    """Ends the cell. Not an Exception, so that its `except Exception` lets it through."""


@dataclass(eq=False)
class _Step:
    traced: bytes
    donors: list[int]
    holdings: Holdings
    input_shapes: tuple[tuple[int, ...], ...]
    reads_data: bool  # a graph that only builds or converts the model does not
    backward_passes: int
    updates: bool
    work: frozenset[object]  # the lines that called backward(), and the optimizers that stepped
    updates_before: int
    is_read: bool
    repeats: int = 1


class Recorder:
    def __init__(self, cell_file: str, force_autocast: bool, spmd: bool) -> None:
        self._cell_file = cell_file
        self._spmd = spmd
        self._modules = Modules(force_autocast)
        self._loaders = Loaders()
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._mark_step = _XLAC._xla_step_marker
        self._weight_ids: set[int] | None = None
        self.has_placeholders = False
        self.restart()

    def restart(self) -> None:
        """Forget the steps so far. The device keeps its tensors."""
        self._steps: dict[bytes, _Step] = {}
        self._caveats: dict[str, None] = {}
        self._backward_passes = self._updates = 0  # in all
        self._synced_passes = self._synced_updates = 0  # as of the last boundary
        self._work: set[object] = set()
        self._accumulation = 1
        self._forward_steps = self._steps_after_update = 0
        self._optimizer_name: str | None = None
        self._framework: Framework = "torch_xla"
        self.stopped = False
        self._stopped_at_line: int | None = None
        self._loaders.forget()

    def install(self) -> None:
        self._modules.install()
        self._loaders.install()
        capture_resize.install()
        self._reads = Reads(self._is_weight, self._on_stand_in)
        self._reads.install()
        _XLAC._xla_step_marker = _XLAC._xla_sync_live_tensors = self._on_boundary
        register_optimizer_step_pre_hook(lambda *_: self._modules.end_forward())
        register_optimizer_step_post_hook(self._on_update)
        backward = torch.autograd.backward
        depth = 0

        @functools.wraps(backward)
        def counted_backward(*args: Any, **kwargs: Any) -> None:
            nonlocal depth
            self._modules.end_forward()
            depth += 1  # checkpointing calls backward() within backward()
            try:
                backward(*args, **kwargs)
            finally:
                depth -= 1
            if depth == 0:
                self._on_backward(args[0] if args else kwargs["tensors"])

        torch.autograd.backward = counted_backward
        # On this thread, the backward pass has the user's frames above it.
        torch.autograd.set_multithreading_enabled(False)

    def end_cell(self) -> None:
        """`%%tpu_step` syncs when a cell ends."""
        self._modules.end_forward()
        if not self.stopped:
            self._record_boundary()
        self._drop_pending()

    def finish(self) -> Capture:
        steps = self._steps_to_judge()
        graphs = tuple(map(_graph, steps))
        main = max(zip(graphs, steps, strict=True), key=lambda pair: pair[0].unfused_bytes)[1]
        different = {origin.operator for graph in graphs for origin in graph.origins}
        different &= _LOWERED_DIFFERENTLY
        if different:
            names = join_names(sorted(name.removeprefix("aten__") for name in different))
            self._note(
                f"torch_xla lowers {names} differently for a TPU than it did here, on the CPU. "
                "The memory of those operations can differ."
            )
        if len({step.input_shapes for step in steps if step.backward_passes}) > 1 or (
            self._backward_passes and self._shapes_vary()
        ):
            self._note(
                "The batches differ in shape, and only the first ones were judged: "
                "a longer one needs more. Pad to a fixed length to judge the worst case."
            )
        if not self._backward_passes:
            self._note("The cell ran no backward pass, so this judges inference, not training.")
        return Capture(
            graphs=graphs,
            precision=self._precision(),
            caveats=tuple(self._caveats),
            input_shapes=main.input_shapes,
            stopped_at_line=self._stopped_at_line,
            optimizer_name=self._optimizer_name,
            accumulation=self._accumulation if len(self._optimizers) == 1 else 1,
            iterations_in_graph=max(main.backward_passes, 1),
            has_batch_norm=self._modules.has_batch_norm,
            framework=self._framework,
        )

    # What the cell does

    def _on_backward(self, roots: Any) -> None:
        if not any(root.is_xla for root in ([roots] if torch.is_tensor(roots) else roots)):
            return
        self._backward_passes += 1
        self._forward_steps = 0
        self._work.add(
            tuple((frame.f_code.co_filename, frame.f_lineno) for frame in _users_frames())
        )
        if self._backward_passes == 1:
            packages = [
                frame.f_globals.get("__name__", "").partition(".")[0] for frame in _frames()
            ]
            outermost = next((name for name in reversed(packages) if name in _FRAMEWORKS), "")
            self._framework = _FRAMEWORKS.get(outermost, "torch_xla")
        if self._backward_passes - self._synced_passes > _MAX_MICRO_BATCHES:
            self._refuse_endless_graph()

    def _on_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        # A wrapper, such as Accelerate's, shares the state of the optimizer that it steps.
        if not any(each.is_xla for each in parameters) or hasattr(optimizer, "optimizer"):
            return
        self._optimizers.add(optimizer)
        self._optimizer_name = type(optimizer).__name__
        if not self._updates:
            self._accumulation = max(self._backward_passes, 1)
        self._updates += 1
        self._work.add(id(optimizer))
        if self._updates - self._synced_updates > _MAX_UPDATES_UNSYNCED:
            self._refuse_endless_graph()

    def _on_stand_in(self, tensor: torch.Tensor, fallback: bool) -> None:
        self.has_placeholders = True
        frame = next(_users_frames(), None)
        place = self._place(frame)
        if fallback:
            self._note(
                f"An operation {place} runs on the CPU and needs values. It got stand-ins, so the "
                "shapes after it can differ, and on a TPU it splits the step in two."
            )
        elif tensor.numel() == 1 and (tensor.dtype == torch.bool or _is_branching(frame)):
            self._note(
                f"A tensor's value decides what runs {place}. It got a stand-in, "
                "so only one branch was judged."
            )
        # Once the cell trains, what it reads is part of a step that a boundary will record.
        if not self._backward_passes and _XLAC._check_tensor_need_materialization([tensor])[0]:
            self._record(inspect_boundary(live_tensors(), read=tensor), is_read=True)

    def _on_boundary(self, *_: Any, **__: Any) -> None:
        if self.stopped:  # a `finally` block is on its way out, or the cell caught Enough
            raise Enough
        self._modules.end_forward()
        step = self._record_boundary()
        self._drop_pending()
        if step is not None and step.work:
            self._stop_if_settled(step)

    # Recording

    def _record_boundary(self) -> _Step | None:
        boundary = inspect_boundary(live_tensors())
        step = self._record(boundary, is_read=False) if boundary.results else None
        self._synced_passes, self._synced_updates = self._backward_passes, self._updates
        self._work.clear()
        return step

    def _record(self, boundary: Boundary, is_read: bool) -> _Step:
        key = _XLAC._get_graph_hash(boundary.results)
        holdings, input_shapes, reads_data = self._count(boundary)
        step = self._steps.get(key)
        if step is None:
            step = self._steps[key] = _Step(
                traced=_XLAC._get_xla_tensors_hlo_proto(boundary.results),
                donors=boundary.donors,
                holdings=holdings,
                input_shapes=input_shapes,
                reads_data=reads_data,
                backward_passes=self._backward_passes - self._synced_passes,
                updates=self._updates > self._synced_updates,
                work=frozenset(self._work),
                updates_before=self._synced_updates,
                is_read=is_read,
            )
        else:
            step.repeats += 1
            step.updates_before = self._synced_updates
            step.holdings = max(step.holdings, holdings, key=lambda each: each.untouched)
        if not step.work and self._modules.roots:
            self._shorten_inference(step)
        return step

    def _drop_pending(self) -> None:
        """Pending tensors become placeholders: they keep their shapes and hold no data."""
        device = _XLAC._xla_get_default_device()
        self.has_placeholders |= any(_XLAC._check_device_tensor_need_materialization(""))
        _XLAC._clear_pending_irs(device)
        self._mark_step(device, [], wait=False, reset_scope=False)
        self._weight_ids = None

    def _count(self, boundary: Boundary) -> tuple[Holdings, tuple[tuple[int, ...], ...], bool]:
        weights = self._weights()
        gradients = [
            weight.grad for weight in weights if weight.is_leaf and weight.grad is not None
        ]
        state = [
            value
            for optimizer in self._optimizers
            for entry in optimizer.state.values()
            for value in entry.values()
            if torch.is_tensor(value) and value.is_xla
        ]
        owned = set().union(*map(tensor_ids, [*weights, *gradients, *state]))
        data = [
            tensor
            for number, tensor in zip(boundary.argument_ids, boundary.arguments, strict=True)
            if number not in owned and tensor.dim() > 0
        ]
        # A placeholder is the result of an earlier step.
        inputs = [tensor for tensor in data if not _XLAC._is_placecholder(tensor)]
        holdings = Holdings(
            weights=total_bytes(weights),
            optimizer=total_bytes(state),
            gradients=total_bytes(gradients),
            trainable=total_bytes(weight for weight in weights if weight.requires_grad),
            inputs=total_bytes(inputs) + self._loaders.prefetched_bytes,
            prefetched=self._loaders.prefetched_bytes,
            prefetched_batches=self._loaders.prefetched_batches,
            untouched=boundary.untouched_bytes + self._loaders.prefetched_bytes,
        )
        largest = sorted(inputs, key=torch.numel, reverse=True)[:4]
        return holdings, tuple(tuple(tensor.shape) for tensor in largest), bool(data)

    def _weights(self) -> list[torch.Tensor]:
        found: list[torch.Tensor] = [
            each for each in gc.get_objects() if issubclass(type(each), torch.nn.Parameter)
        ]
        for module in self._modules.roots:
            found += module.buffers()
        return list({id(each): each for each in found if each.is_xla}.values())

    def _is_weight(self, tensor_id: int) -> bool:
        if self._weight_ids is None or not self._modules.roots:
            self._weight_ids = set().union(*map(tensor_ids, self._weights()))
        return tensor_id in self._weight_ids

    # When to stop

    def _stop_if_settled(self, step: _Step) -> None:
        """The first update creates the optimizer's state, so the later steps are the real ones."""
        self._steps_after_update += step.updates_before > 0
        # Which way later steps shard that state is the compiler's choice, made in the first.
        if self._spmd and step.updates:
            self._stop()
        is_later = step.updates_before and (step.updates or self._steps_after_update >= 2)
        # A GAN steps two optimizers in turn: each needs its second update.
        if is_later and (self._updates >= 2 * len(self._optimizers) or self._accumulation > 2):
            self._stop()
        if not self._updates and self._backward_passes > 2 and not _has_optimizer():
            self._stop()
        if self._backward_passes > _MAX_MICRO_BATCHES:
            if not self._updates:
                raise XlaMagicsError(
                    f"The cell ran {_MAX_MICRO_BATCHES} backward passes and no optimizer step, so "
                    "the update cannot be judged. Accumulate over fewer batches while you ask: "
                    "their number does not change the memory."
                )
            self._stop()

    def _shorten_inference(self, step: _Step) -> None:
        """Training may follow an evaluation, so leave its loop rather than the cell."""
        self._forward_steps += 1
        if step.repeats >= _FORWARD_REPEATS and _has_optimizer():
            self._loaders.end_current_pass()
        if self._forward_steps < _MAX_FORWARD_STEPS:
            return
        if not self._backward_passes and _has_optimizer():
            raise XlaMagicsError(
                f"The cell made an optimizer, but ran {_MAX_FORWARD_STEPS} steps without a "
                "backward pass, so its training step was not reached. Leave out the loop that "
                "comes before training, or iterate it through `MpDeviceLoader`, which is cut short."
            )
        self._stop()

    def _stop(self) -> None:
        self.stopped = True
        in_cell = [frame for frame in _frames() if frame.f_code.co_filename == self._cell_file]
        self._stopped_at_line = in_cell[-1].f_lineno if in_cell else None
        raise Enough

    def _refuse_endless_graph(self) -> None:
        raise XlaMagicsError(
            f"The loop ran {self._backward_passes - self._synced_passes} iterations with no step "
            "boundary, so on a TPU they would all grow into one graph. Call `torch_xla.sync()` "
            "after each, or iterate through `MpDeviceLoader`, which does."
        )

    # The result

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

    def _shapes_vary(self) -> bool:
        """Beyond the batch dimension, which is smaller in a last batch."""
        recent = self._loaders.shapes[-self._backward_passes :]
        return len({tuple(shape[1:] for shape in batch) for batch in recent}) > 1

    def _precision(self) -> str:
        halved = any(os.environ.get(name) == "1" for name in ("XLA_USE_BF16", "XLA_DOWNCAST_BF16"))
        weights = self._weights()
        in_bfloat16 = total_bytes(each for each in weights if each.dtype == torch.bfloat16)
        if halved or 2 * in_bfloat16 > total_bytes(weights):
            return BFLOAT16
        return AUTOCAST if self._modules.saw_autocast else FLOAT32

    def _note(self, caveat: str) -> None:
        self._caveats[caveat] = None

    def _place(self, frame: FrameType | None) -> str:
        if frame is None:
            return "in a library"
        if frame.f_code.co_filename == self._cell_file:
            return f"at cell line {frame.f_lineno}"
        source = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
        return f"in `{frame.f_code.co_name}`" + (f" (`{source}`)" if source else "")


def _graph(step: _Step) -> Graph:
    prepared = hlo.prepare(step.traced, step.donors, is_users_file)
    return Graph(
        hlo=prepared.hlo,
        origins=tuple(prepared.origins),
        holdings=step.holdings,
        unfused_bytes=prepared.unfused_bytes,
        trains=bool(step.work),
    )


def _has_optimizer() -> bool:
    return any(issubclass(type(each), torch.optim.Optimizer) for each in gc.get_objects())


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _users_frames() -> Iterator[FrameType]:
    return (frame for frame in _frames() if is_users_file(frame.f_code.co_filename))


def _is_branching(frame: FrameType | None) -> bool:
    """Whether the user's line that reads a value is a condition, as in `if loss.item() < best:`."""
    if frame is None:
        return False
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    return line.split(None, 1)[:1] in (["if"], ["elif"], ["while"])
