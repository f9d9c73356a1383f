"""Lightning: its `Trainer` runs on cores that have started, and advice in its terms."""

import functools
from typing import Any

from xla_magics.base.patching import on_import, replace, wrap
from xla_magics.integrations.interface import Runtime, TraceControls, TrainingFramework

# The same code is installed under two names: each pair is its trainer's package and its fabric's.
_DISTRIBUTIONS = (
    ("lightning.pytorch", "lightning.fabric"),
    ("pytorch_lightning", "lightning_fabric"),
)


class Lightning(TrainingFramework):
    """Lightning, and the same code as `pytorch_lightning`."""

    name = "lightning"
    packages = ("lightning", "pytorch_lightning")
    driver = settings_class = "Trainer"
    runs_the_loop = True
    traceback_pattern = r"lightning/(?:pytorch/)?(?:trainer|loops|strategies)/"
    accumulation_keyword = "accumulate_grad_batches"
    half_weights_setting = 'precision="bf16-true"'

    def settings_code(self, *settings: str) -> str:
        return (
            f"import lightning as L\n\ntrainer = L.Trainer({', '.join(settings)})  # and your own"
        )

    def precision_setting(self, on_gpu: bool) -> str:
        # It refuses bf16-mixed on XLA.
        return 'precision="16-mixed"' if on_gpu else 'precision="bf16-true"'

    def patch_for_xla(self, runtime: Runtime) -> None:
        for lightning, fabric in _DISTRIBUTIONS:
            on_import(
                f"{fabric}.accelerators.xla", functools.partial(_count_devices_afresh, runtime)
            )
            on_import(f"{fabric}.strategies.launchers.xla", _launch_in_place)
            on_import(f"{lightning}.strategies.launchers.xla", _launch_in_place)
            on_import(f"{lightning}.strategies.xla", _stay_launched)
            on_import(f"{lightning}.plugins.precision.xla", _convert_to_true_precision)
            on_import(f"{lightning}.trainer.trainer", functools.partial(_adapt_trainer, runtime))

    def patch_for_trace(self, trace: TraceControls) -> None:
        for lightning, _ in _DISTRIBUTIONS:
            on_import(
                f"{lightning}.loops.training_epoch_loop", functools.partial(_stop_early, trace)
            )


def _count_devices_afresh(runtime: Runtime, module: Any) -> None:
    """Lightning caches the count, and --independent changes it from one cell to the next."""
    replace(module.XLAAccelerator, auto_device_count=staticmethod(runtime.device_count))
    replace(module.XLAAccelerator, is_available=staticmethod(lambda: True))


def _launch_in_place(module: Any) -> None:
    def launch(launcher: Any, function: Any, *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    replace(module._XLALauncher, launch=launch)


def _stay_launched(module: Any) -> None:
    """After `fit`, Lightning believes that it is back in one process, whose rank is 0."""

    @wrap(module.XLAStrategy, "teardown")
    def teardown(original: Any, strategy: Any) -> None:
        original(strategy)
        replace(strategy, _launched=True)


def _convert_to_true_precision(module: Any) -> None:
    """`bf16-true` counts on XLA_USE_BF16, which a process that has started no longer reads."""
    import torch
    from torch.utils._pytree import tree_map_only

    def convert_module(precision: Any, model: Any) -> Any:
        return model.to(dtype) if (dtype := precision._desired_dtype) != torch.float32 else model

    def convert_input(precision: Any, batch: Any) -> Any:
        if (dtype := precision._desired_dtype) == torch.float32:
            return batch
        return tree_map_only(
            torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, batch
        )

    replace(module.XLAPrecision, convert_module=convert_module, convert_input=convert_input)


def _adapt_trainer(runtime: Runtime, module: Any) -> None:
    from lightning_utilities.core.rank_zero import rank_zero_only

    @wrap(module.Trainer, "__init__")
    def build(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        # Known before `fit`, so that only one core logs.
        rank_zero_only.rank = runtime.rank()  # type: ignore[attr-defined]
        if kwargs.pop("tpu_cores", None):
            kwargs["accelerator"] = "tpu"
        original(trainer, *args, **kwargs)


def _stop_early(trace: TraceControls, module: Any) -> None:
    @wrap(module._TrainingEpochLoop, "on_advance_end")
    def end(original: Any, loop: Any, *args: Any, **kwargs: Any) -> None:
        if trace.has_shown_enough(loop):
            loop.trainer.should_stop = True
            loop.trainer.fit_loop.min_epochs = loop.min_steps = 0
        original(loop, *args, **kwargs)
