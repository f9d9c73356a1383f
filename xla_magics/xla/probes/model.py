"""What the model and its optimizer are, and the shapes and passes of each graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle
from torch_xla.experimental import is_eager_mode

from xla_magics.base.frames import cell_line, frames, package_of
from xla_magics.integrations.registry import INTEGRATIONS, frameworks_among
from xla_magics.sharing.values.arrays import optimizer_weights
from xla_magics.training.batches import tensors_in
from xla_magics.training.events import Activity, Shapes
from xla_magics.xla.memory import tensor_bytes
from xla_magics.xla.probes import counters
from xla_magics.xla.weight_history import optimizer_state


class ModelProbe:
    """Watches the first forward pass of each graph, and counts the passes that follow it.

    `on_call` gets each model that is seen with its inputs' shapes, and `on_input` its first input.
    """

    def __init__(
        self,
        activity: Activity,
        filename: str,
        device: torch.device,
        on_call: Callable[[Any, Shapes], None],
        on_input: Callable[[Any], None],
    ) -> None:
        self._activity = activity
        self._filename = filename
        self._device = device
        self._on_call = on_call
        self._on_input = on_input
        self._latest_call: tuple[int, int] | None = None  # a module's id, and its graph's number
        self._hook: RemovableHandle | None = None
        self._reads_at_forward = 0

    def begin_graph(self) -> None:
        self.backwards = self._forwards = 0
        self.shapes: Shapes = ()
        self._watch_next_forward()

    def backward(self) -> None:
        self.backwards += 1
        self._activity.model.is_evaluating = False
        self._count_iteration(self.backwards)
        self._watch_next_forward()

    def describe_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Record an optimizer's kind and size.

        Call it after its first step, which makes its state.
        """
        model, updates = self._activity.model, self._activity.updates
        weights = optimizer_weights(optimizer)
        updates.optimizer, updates.line = type(optimizer).__name__, cell_line(self._filename)
        updates.state_bytes = tensor_bytes(optimizer_state(optimizer))
        model.parameter_bytes = model.parameter_bytes or tensor_bytes(weights)

    def stop_watching(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _watch_next_forward(self) -> None:
        # A global hook slows every module's call, so it is only on until the first one.
        if self._hook is None:
            self._hook = torch.nn.modules.module.register_module_forward_pre_hook(self._on_forward)

    def _count_iteration(self, count: int) -> None:
        """Record that the open graph holds this many iterations of the loop."""
        unsynced = self._activity.unsynced
        unsynced.iterations = count
        if count > unsynced.most_iterations and not is_eager_mode():
            unsynced.most_iterations, unsynced.line = count, cell_line(self._filename)

    def _on_forward(self, module: torch.nn.Module, arguments: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if self._latest_call and self._forwards and self._latest_call[0] != id(module):
            return  # a layer of the model that is being evaluated
        is_flat = all(map(torch.is_tensor, arguments))
        inputs = arguments if is_flat else tensors_in(arguments)
        if inputs and inputs[0].device != self._device:
            if inputs[0].device.type != "xla":  # else it is the other thread's call
                self.stop_watching()
            return
        model = self._activity.model
        if model.line is None:
            self._describe(module)
        if not inputs:  # called by keyword: the first layer will show the batch
            return
        self.shapes = model.input_shapes = tuple(tuple(t.shape) for t in inputs)
        is_training = torch.is_grad_enabled() or self.backwards
        model.is_evaluating = not is_training
        self._on_call(module, self.shapes)
        if not self.backwards:
            self._on_input(inputs[0])
        was_in_last_graph = self._latest_call == (id(module), self._activity.graphs - 1)
        self._latest_call = id(module), self._activity.graphs
        if torch.is_grad_enabled() or was_in_last_graph:  # in the second case, the loop syncs
            self.stop_watching()
            return
        # With no backward pass to count, stay on. Reading each result ends its graph too.
        reads = counters.reads()
        if reads != self._reads_at_forward:
            self._forwards = 0
        self._forwards += 1
        self._reads_at_forward = reads
        self._count_iteration(self._forwards)

    def _describe(self, module: torch.nn.Module) -> None:
        """Record a model's size and precision, and the framework that calls it."""
        model, weights = self._activity.model, list(module.parameters())
        if not weights:
            return
        model.line = cell_line(self._filename) or 0
        model.parameter_bytes = tensor_bytes(weights)
        model.has_batch_norm = any("BatchNorm" in type(m).__name__ for m in module.modules())
        trainers = (f for f in frames() if f.f_code.co_filename.endswith("/trainer.py"))
        frameworks = frameworks_among(map(package_of, trainers))
        model.framework = frameworks[0].name if frameworks else None
        model.precision = str(weights[0].dtype).removeprefix("torch.")
        is_wrapped = any(library.has_put_under_autocast(module) for library in INTEGRATIONS)
        if is_wrapped or torch.is_autocast_enabled("xla"):
            model.precision = "bfloat16 autocast"
