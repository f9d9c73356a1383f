"""Accelerate: its `Accelerator` runs on cores that have started, and advice in its terms."""

import functools
import operator
import os
import weakref
from collections.abc import Iterator
from typing import Any

from xla_magics.base.patching import on_import, replace, wrap
from xla_magics.integrations.interface import Runtime, TrainingFramework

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

    def has_put_under_autocast(self, model: Any) -> bool:
        return hasattr(model, "_original_forward")

    def patch_for_xla(self, runtime: Runtime) -> None:
        on_import("accelerate.state", _allow_another_precision)
        on_import("accelerate.state", functools.partial(_know_the_local_rank, runtime))
        on_import(
            "accelerate.data_loader",
            functools.partial(_follow_the_loop_and_not_the_prefetch, runtime),
        )
        on_import("accelerate.accelerator", _autocast_on_a_tpu_too)


def _allow_another_precision(module: Any) -> None:
    """Accelerate keeps its first precision for the life of the process."""

    @wrap(module.AcceleratorState, "__init__")
    def build(original: Any, state: Any, mixed_precision: Any = None, **kwargs: Any) -> None:
        present = state._shared_state.get("_mixed_precision")
        if kwargs.get("_from_accelerator") and present is not None:
            wanted = mixed_precision or os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
            if wanted != present:
                module.AcceleratorState._reset_state()
        original(state, mixed_precision, **kwargs)


def _know_the_local_rank(runtime: Runtime, module: Any) -> None:
    """Off a TPU, Accelerate looks for it in LOCAL_RANK, which a TPU's cores do not have."""

    @wrap(module.PartialState, "__init__")
    def build(original: Any, state: Any, *args: Any, **kwargs: Any) -> None:
        original(state, *args, **kwargs)
        if state.distributed_type == "XLA" and state.local_process_index < 0:
            state.local_process_index = runtime.local_rank()


def _follow_the_loop_and_not_the_prefetch(runtime: Runtime, module: Any) -> None:
    """Accelerate trims the padding of the last batch, and asks a thread that is batches ahead."""

    class Place(module.DataLoaderStateMixin):  # type: ignore[misc]
        def __init__(self, shard: Any) -> None:
            self._shard = shard

        def __getattr__(self, name: str) -> Any:
            return getattr(self._shard, name)

    followed = weakref.WeakSet[Any]()

    @wrap(module.DataLoaderStateMixin, "begin", "end")
    def unless_followed(original: Any, shard: Any) -> None:
        if shard not in followed or runtime.is_cell_thread():
            original(shard)

    def follow(place: Place, batches: Any, count: int) -> Iterator[Any]:
        place.begin()
        try:
            for number, batch in enumerate(batches, 1):
                place.end_of_dataloader = number == count
                yield batch
        finally:
            place.end()

    @wrap(module.MpDeviceLoaderWrapper, "__iter__")
    def iterate(original: Any, loader: Any) -> Any:
        if not (runtime.is_cell_thread() and (count := operator.length_hint(loader))):
            return original(loader)
        followed.add(loader._loader)
        return follow(Place(loader._loader), original(loader), count)


def _autocast_on_a_tpu_too(module: Any) -> None:
    """On a TPU, Accelerate leaves bf16 to XLA_USE_BF16, which a started process no longer reads."""
    replace(module, is_bf16_available=lambda ignore_tpu=False: True)
