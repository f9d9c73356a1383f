"""Lightning: its `Trainer` runs on cores that have started, and advice in its terms.

Each patch is needed by Lightning 2.6.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from xla_magics.base.import_patches import on_import, warn_of_missing
from xla_magics.base.patching import Original, replace, require, wrap
from xla_magics.integrations.interface import Runtime, TraceControls, TrainingFramework

if TYPE_CHECKING:
    from torch import Tensor, nn

# The same code is installed under two names: each pair is its trainer's package and its fabric's.
_DISTRIBUTIONS = (
    ("lightning.pytorch", "lightning.fabric"),
    ("pytorch_lightning", "lightning_fabric"),
)
_RANK_IS_LOST = "After Lightning's `fit`, `trainer.global_rank` may be 0 on every core. Use `rank`."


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
        call = f"L.Trainer({', '.join(settings)})"
        return f"import lightning as L\n\ntrainer = {call}  # and your own"

    def precision_setting(self, on_gpu: bool) -> str:
        # It refuses bf16-mixed on XLA.
        return 'precision="16-mixed"' if on_gpu else 'precision="bf16-true"'

    def patch_for_xla(self, runtime: Runtime) -> None:
        for lightning, fabric in _DISTRIBUTIONS:
            on_import(
                f"{fabric}.accelerators.xla",
                functools.partial(_count_devices_afresh, runtime),
                "Lightning may find no TPU in a rehearsal, and count the cores wrongly under "
                "`--independent`.",
            )
            for package in (lightning, fabric):
                on_import(
                    f"{package}.strategies.launchers.xla",
                    _launch_in_place,
                    "Lightning may fail as it tries to start processes of its own on the cores.",
                )
            on_import(f"{lightning}.strategies.xla", _stay_launched, _RANK_IS_LOST)
            on_import(
                f"{lightning}.plugins.precision.xla",
                _convert_to_true_precision,
                "Lightning's `bf16-true` may compute in float32, which takes more time and memory.",
            )
            on_import(
                f"{lightning}.trainer.trainer",
                functools.partial(_adapt_new_trainers, runtime),
                "Lightning may write its logs from every core, and will not accept `tpu_cores`.",
            )

    def patch_for_trace(self, trace: TraceControls) -> None:
        for lightning, _ in _DISTRIBUTIONS:
            on_import(
                f"{lightning}.loops.training_epoch_loop",
                functools.partial(_stop_early, trace),
                "`%%tpu_fit` cannot cut Lightning's `fit` short, and may not reach the lines "
                "after it.",
            )


def _count_devices_afresh(runtime: Runtime, module: ModuleType) -> None:
    """Have Lightning ask the runtime for the number of devices each time.

    It caches the count, and `--independent` changes that from one cell to the next.
    """
    replace(
        module.XLAAccelerator,
        auto_device_count=staticmethod(runtime.device_count),
        is_available=staticmethod(lambda: True),
    )


def _launch_in_place(module: ModuleType) -> None:
    """Make Lightning's launcher call its function, since the cell already runs on every core.

    Its own expects to start the processes, and to get the results back from them.
    """

    def launch(
        launcher: object,
        function: Callable[..., object],
        *args: object,
        trainer: object = None,
        **kwargs: object,
    ) -> object:
        return function(*args, **kwargs)

    replace(module._XLALauncher, launch=launch)


def _stay_launched(module: ModuleType) -> None:
    """Keep each core's rank after `fit`.

    Lightning then believes that it is back in one process, whose rank is 0.
    """

    @wrap(module.XLAStrategy, "teardown")
    def teardown(original: Original, strategy: object) -> None:
        original(strategy)
        if hasattr(strategy, "_launched"):
            replace(strategy, _launched=True)
        else:
            warn_of_missing(f"{module.__name__}.XLAStrategy._launched", _RANK_IS_LOST)


def _convert_to_true_precision(module: ModuleType) -> None:
    """Make `bf16-true` convert the model and each batch.

    Lightning leaves that to XLA_USE_BF16, which a process that has started no longer reads.
    """
    import torch
    from torch.utils._pytree import tree_map_only

    def convert_module(precision: Any, model: "nn.Module") -> "nn.Module":
        dtype = precision._desired_dtype
        return model if dtype == torch.float32 else model.to(dtype)

    def convert_input(precision: Any, batch: object) -> object:
        dtype = precision._desired_dtype
        if dtype == torch.float32:
            return batch

        def convert(tensor: "Tensor") -> "Tensor":
            return tensor.to(dtype) if tensor.is_floating_point() else tensor

        return tree_map_only(torch.Tensor, convert, batch)

    replace(module.XLAPrecision, convert_module=convert_module, convert_input=convert_input)


def _adapt_new_trainers(runtime: Runtime, module: ModuleType) -> None:
    """Tell Lightning the rank as a `Trainer` is made, and accept `tpu_cores` from older notebooks.

    Lightning learns the rank only in `fit`. Until then, every core would log as if it were rank 0.
    """
    from lightning_utilities.core.rank_zero import rank_zero_only

    require(rank_zero_only, "rank")  # which is how Lightning itself sets the rank

    @wrap(module.Trainer, "__init__")
    def build(original: Original, trainer: object, *args: Any, **kwargs: Any) -> None:
        replace(rank_zero_only, rank=runtime.rank())
        if kwargs.pop("tpu_cores", None):
            kwargs["accelerator"] = "tpu"
        original(trainer, *args, **kwargs)


def _stop_early(trace: TraceControls, module: ModuleType) -> None:
    """Have a traced `Trainer` validate and stop once it has shown enough steps.

    It does what a callback would, but for every `Trainer` that the cell makes.
    """

    @wrap(module._TrainingEpochLoop, "on_advance_end")
    def end(original: Original, loop: Any, *args: Any, **kwargs: Any) -> None:
        if trace.has_shown_enough(loop):
            loop.trainer.should_stop = True
            loop.trainer.fit_loop.min_epochs = 0
            loop.min_steps = 0
        original(loop, *args, **kwargs)
