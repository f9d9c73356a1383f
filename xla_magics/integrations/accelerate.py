"""Accelerate: its `Accelerator` runs on cores that have started, and advice in its terms.

Each patch is needed by both 1.14 and 1.16.
"""

import functools
import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

from xla_magics.base.environment import BFLOAT16_SWITCHES
from xla_magics.base.import_patches import UnsafeMethods, on_import
from xla_magics.base.patching import Original, replace, require, wrap, wrap_everywhere
from xla_magics.integrations.interface import Runtime, TrainingFramework

if TYPE_CHECKING:
    from torch import nn

_ACCUMULATING_LOOP = """\
from accelerate import Accelerator

accelerator = Accelerator(gradient_accumulation_steps={steps})
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for x, y in loader:
    with accelerator.accumulate(model):
        accelerator.backward(loss_fn(model(x), y))
        optimizer.step()
        optimizer.zero_grad()"""


class Accelerate(TrainingFramework):
    """Hugging Face's Accelerate, on which transformers' `Trainer` is built."""

    name = "accelerate"
    packages = ("accelerate",)
    driver = settings_class = "Accelerator"
    runs_the_loop = False
    traceback_pattern = r"accelerate/(?:accelerator|optimizer|launchers)\.py"
    accumulation_keyword = "gradient_accumulation_steps"
    process_fields = ("_original_forward",)  # beside the `forward` that it has wrapped
    process_marks = ("_is_accelerate_prepared",)  # new cores would skip `prepare`, and its autocast

    def settings_code(self, *settings: str) -> str:
        call = f"Accelerator({', '.join(settings)})"
        return f"from accelerate import Accelerator\n\naccelerator = {call}"

    def precision_setting(self, on_gpu: bool) -> str:
        return 'mixed_precision="fp16"' if on_gpu else 'mixed_precision="bf16"'

    def accumulation_code(self, batch: int | None, steps: int) -> str:
        return _ACCUMULATING_LOOP.format(steps=steps)

    def has_put_under_autocast(self, model: "nn.Module") -> bool:
        return hasattr(model, "_original_forward")

    def patch_for_xla(self, runtime: Runtime) -> None:
        on_import(
            "accelerate.state",
            _behave_as_on_a_tpu,
            "Without a TPU, Accelerate will end its steps in other places than on one, so "
            "`%%tpu_fit` may ask for too much memory, and no core is its local main process.",
        )
        on_import(
            "accelerate.accelerator",
            _behave_as_on_a_tpu,
            "Without a TPU, Accelerate will accept `fp16`, which it refuses on one.",
        )
        on_import(
            "accelerate.state",
            _allow_another_precision,
            "An `Accelerator` with another precision than the first will need `--fresh`.",
        )
        on_import(
            "accelerate.state",
            _leave_the_bfloat16_switches,
            "`%%tpu_fit` may ask for too little memory with Accelerate's `bf16`.",
        )
        on_import(
            "accelerate.accelerator",
            _autocast_on_a_tpu_too,
            "Accelerate's `bf16` may compute in float32, which takes more time and memory.",
        )
        on_import(
            "accelerate.data_loader",
            functools.partial(_follow_the_loop_and_not_the_prefetch, runtime),
            "Accelerate's `gather_for_metrics` will not work: it could drop the wrong rows. "
            "Its `accumulate` may also update too early near the end of an epoch.",
            UnsafeMethods("accelerate.accelerator", "Accelerator", ("gather_for_metrics",)),
        )
        on_import(
            "accelerate.launchers",
            functools.partial(_launch_in_place, runtime),
            "`notebook_launcher` will not work. Call your function itself in the cell.",
        )


def _behave_as_on_a_tpu(module: ModuleType) -> None:
    """Tell one of Accelerate's modules that there is a TPU, in a rehearsal and a trace too.

    Only where it sees one does Accelerate sync before the last micro-batch of an update, refuse
    `fp16`, and take the local rank from torch_xla. On a TPU, this patch changes nothing.
    """

    @wrap(module, "is_torch_xla_available")
    def is_available(
        original: Original, check_is_tpu: bool = False, check_is_gpu: bool = False
    ) -> bool:
        return bool(original(check_is_gpu=check_is_gpu))


def _allow_another_precision(module: ModuleType) -> None:
    """Let a new `Accelerator` choose its precision, although the cores outlive the cell.

    Accelerate keeps its first precision for the life of the process, and refuses any other.
    """
    reset_state = require(module.AcceleratorState, "_reset_state")

    @wrap(module.AcceleratorState, "__init__")
    def build(
        original: Original, state: Any, mixed_precision: str | None = None, **kwargs: Any
    ) -> None:
        present = state._shared_state.get("_mixed_precision")
        if kwargs.get("_from_accelerator") and present is not None:
            wanted = mixed_precision or os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
            if wanted != present:
                reset_state()
        original(state, mixed_precision, **kwargs)


def _leave_the_bfloat16_switches(module: ModuleType) -> None:
    """Put back XLA_USE_BF16 and XLA_DOWNCAST_BF16, which Accelerate sets for `bf16` on a TPU.

    torch_xla reads them once. A core has done so already, but a trace may not have, and would then
    halve weights that the cores keep in float32.
    """
    lock = threading.RLock()  # where cores are threads, they share one environment

    @wrap(module.AcceleratorState, "__init__")
    def build(original: Original, state: Any, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("_from_accelerator"):  # a mere look at the shared state
            original(state, *args, **kwargs)
            return
        with lock:
            before = {name: os.environ.get(name) for name in BFLOAT16_SWITCHES}
            try:
                original(state, *args, **kwargs)
            finally:
                _restore_environment(before)


def _restore_environment(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _autocast_on_a_tpu_too(module: ModuleType) -> None:
    """Make `bf16` mean autocast, as it does on a GPU.

    On a TPU, Accelerate leaves it to XLA_USE_BF16, which a started process no longer reads.
    """
    replace(module, is_bf16_available=lambda ignore_tpu=False: True)


def _follow_the_loop_and_not_the_prefetch(runtime: Runtime, module: ModuleType) -> None:
    """Make `end_of_dataloader` turn True when the user's loop gets the last batch.

    Accelerate trims the last batch's padding by that flag. Its loader sets the flag, but on XLA the
    loader is read by a prefetching thread, which is several batches ahead of the loop.
    """

    class LoopPosition(module.DataLoaderStateMixin):  # type: ignore[misc, name-defined]
        """Stands for one of Accelerate's loaders, with an `end_of_dataloader` of its own."""

        def __init__(self, loader: Any) -> None:
            self._loader = loader

        def __getattr__(self, name: str) -> Any:
            return getattr(self._loader, name)

    followed = weakref.WeakSet[Any]()

    @wrap(module.DataLoaderStateMixin, "begin", "end")
    def unless_prefetching(original: Original, loader: Any) -> None:
        if loader not in followed or runtime.is_cell_thread():
            original(loader)

    def follow(position: LoopPosition, batches: Iterable[object], count: int) -> Iterator[object]:
        position.begin()
        try:
            for number, batch in enumerate(batches, 1):
                position.end_of_dataloader = number == count
                yield batch
        finally:
            position.end()

    @wrap(module.MpDeviceLoaderWrapper, "__iter__")
    def iterate(original: Original, device_loader: Any) -> Any:
        if not runtime.is_cell_thread():
            return original(device_loader)
        count = operator.length_hint(device_loader)
        if not count:  # without a length, the last batch cannot be known
            return original(device_loader)
        followed.add(device_loader._loader)
        return follow(LoopPosition(device_loader._loader), original(device_loader), count)


def _launch_in_place(runtime: Runtime, module: ModuleType) -> None:
    """Make `notebook_launcher` call its function, since the cell already runs on every core.

    Accelerate's own starts more processes, except on a TPU of Kaggle or Colab. There, it refuses
    once any `Accelerator` has been made, so a cell could not run twice.
    """
    gradient_state_class = require(sys.modules["accelerate.state"], "GradientState")

    def launch(
        original: Original,
        function: Callable[..., object],
        args: Iterable[object] = (),
        num_processes: int | None = None,
        mixed_precision: str = "no",
        *options_for_gpus: object,
        **named_options_for_gpus: object,
    ) -> None:
        if runtime.rank() == 0:
            _name_ignored_options(runtime.device_count(), num_processes, mixed_precision)
        # Start as a new process would. If the last launch ended between two updates, an optimizer
        # that is used without `accumulate` would skip every step.
        gradient_state = gradient_state_class()
        gradient_state.sync_gradients = True
        gradient_state.is_xla_gradients_synced = False
        function(*args)

    wrap_everywhere([(module, "notebook_launcher", launch)])


def _name_ignored_options(cores: int, num_processes: int | None, mixed_precision: str) -> None:
    """Warn of the options that Accelerate's own launcher also ignores on a TPU, in silence."""
    if num_processes == 1 and cores > 1:
        print(
            f"`num_processes=1` is ignored: the function runs on all {cores} cores, as the cell "
            "does. For one core, write `%%tpu_step --cores 1`.",
            file=sys.stderr,
        )
    if mixed_precision.lower() != "no":
        print(
            "`notebook_launcher` ignores `mixed_precision` on a TPU. Write "
            '`Accelerator(mixed_precision="bf16")` in the function.',
            file=sys.stderr,
        )
