"""transformers: its models and its `Trainer` on the cores, and advice in its terms.

A patch is needed by both 5.12 and 5.27, unless it names a version.
"""

import functools
import importlib
import inspect
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import TYPE_CHECKING, Any

from xla_magics.base.import_patches import UnsafeMethods, on_import, warn_of_missing
from xla_magics.base.patching import MissingTarget, Original, replace, require, wrap
from xla_magics.base.type_checks import has_weights_on_device, is_a
from xla_magics.errors import XlaMagicsError
from xla_magics.integrations.interface import Runtime, TraceControls, TrainingFramework
from xla_magics.integrations.safetensors import state_on_the_host

if TYPE_CHECKING:
    from torch import nn

_MODELS = "transformers.modeling_utils"
_TRAINER = "transformers.trainer"

# For `_split_output`, which stays a plain function so that a model with that hook can be pickled.
_runtime: Runtime | None = None


class Transformers(TrainingFramework):
    """Hugging Face's transformers, with the models that peft wraps."""

    name = "transformers"
    packages = ("transformers",)
    driver, settings_class = "Trainer", "TrainingArguments"
    runs_the_loop = True
    traceback_pattern = r"transformers/trainer(?:_seq2seq)?\.py"
    accumulation_keyword = "gradient_accumulation_steps"
    workers_keyword = "dataloader_num_workers"
    lighter_optimizer_setting = 'optim="adafactor"'
    predictions_to_host_setting = "eval_accumulation_steps=1"
    model_base = (_MODELS, "PreTrainedModel")
    are_hooks_part_of_the_model = True  # they record its hidden states

    def settings_code(self, *settings: str) -> str:
        lines = "".join(f"    {setting},\n" for setting in settings)
        return (
            "from transformers import TrainingArguments\n\n"
            f'args = TrainingArguments(  # add these to your own\n    output_dir="out",\n{lines})'
        )

    def precision_setting(self, on_gpu: bool) -> str:
        return "fp16=True" if on_gpu else "bf16=True"

    def batch_keyword(self, trains: bool) -> str:
        return "per_device_train_batch_size" if trains else "per_device_eval_batch_size"

    def accumulation_code(self, batch: int | None, steps: int) -> str:
        accumulation = f"{self.accumulation_keyword}={steps}"
        if not batch:
            return self.settings_code(accumulation)
        return self.settings_code(f"{self.batch_keyword(trains=True)}={batch}", accumulation)

    def checkpointing_call(self, model: "nn.Module") -> str | None:
        if not getattr(model, "supports_gradient_checkpointing", False):
            return None
        # 5.27 deprecates the older name, which is the only one that 5.12 has.
        if hasattr(model, "activation_checkpointing_enable"):
            return "activation_checkpointing_enable()"
        return "gradient_checkpointing_enable()"

    def register_model_class(self, kind: type) -> None:
        """Register the class as its constructor would, or the model returns no hidden states."""
        outputs = getattr(kind, "_can_record_outputs", None)
        try:
            require(sys.modules[_MODELS], "_CAN_RECORD_REGISTRY").setdefault(str(kind), outputs)
        except MissingTarget as error:
            if outputs:
                warn_of_missing(
                    error.target,
                    "A model may return hidden states and attentions only where it was built.",
                )

    def patch_for_xla(self, runtime: Runtime) -> None:
        global _runtime
        _runtime = runtime
        _patch_models()
        _patch_trainer(runtime)

    def patch_for_trace(self, trace: TraceControls) -> None:
        on_import(
            _MODELS,
            _skip_pretrained_weights,
            "`from_pretrained` will read the real weights in `%%tpu_fit`, so they must be on the "
            "disk, and fit in RAM.",
        )
        on_import(
            "transformers.trainer_callback",
            functools.partial(_stop_early, trace),
            "`%%tpu_fit` cannot cut a `Trainer` short, and may not reach the lines after it.",
        )

    def observe_generation(self, generating: Callable[[], AbstractContextManager[None]]) -> None:
        on_import(
            "transformers.generation.utils",
            functools.partial(_observe_generate, generating),
            "You will not be told if `generate` compiles again for every token.",
        )


# Models


def _patch_models() -> None:
    on_import(
        "transformers.utils.import_utils",
        _count_as_tracing,
        "A transformers model may read its attention mask on the host, which slows every step.",
    )
    on_import(
        _MODELS,
        _write_weights_from_one_core,
        "When the `Trainer` saves, every core may write the weights to the same file.",
    )
    # This goes around the last one, so that every core computes what is pending.
    on_import(
        _MODELS,
        _save_from_the_host,
        "`save_pretrained` may fail for a model on the cores. Call `model.cpu()` first.",
    )
    on_import(
        _MODELS,
        _use_no_hub_kernels,
        "Where the `kernels` package is installed, `model.train()` may fail on the cores.",
    )


def _count_as_tracing(module: ModuleType) -> None:
    """Make `is_tracing` answer True for a device tensor.

    Unless it is being traced, a model reads its mask in every step, to see whether it can skip it.
    Many modules import `is_tracing` by name, so the patch is on a function that it calls.
    """

    @wrap(module, "is_jax_jitting")
    def is_lazy(original: Original, value: Any) -> bool:
        if is_a(value, "torch", "Tensor") and value.is_xla:
            return True
        return bool(original(value))


def _write_weights_from_one_core(module: ModuleType) -> None:
    """Make `save_pretrained(is_main_process=False)` write no weights.

    In 5.12, that argument only holds back the config, and the `Trainer` counts on it for all.
    """
    signature = inspect.signature(module.PreTrainedModel.save_pretrained)
    is_fixed_upstream = hasattr(module.PreTrainedModel, "should_save_on_this_rank")  # as in 5.27

    @wrap(module.PreTrainedModel, "save_pretrained")
    def save(original: Original, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        if is_fixed_upstream or call.arguments.get("is_main_process", True):
            return original(*args, **kwargs)
        os.makedirs(call.arguments["save_directory"], exist_ok=True)
        # Saving also updates the model's config, which must stay the same on all cores.
        with tempfile.TemporaryDirectory() as discarded:
            call.arguments.update(save_directory=discarded, state_dict={}, push_to_hub=False)
            return original(*call.args, **call.kwargs)


def _save_from_the_host(module: ModuleType) -> None:
    """Give `save_pretrained` a copy of the weights on the host.

    It inspects the memory of each weight, and a device tensor has none on the host.
    """
    signature = inspect.signature(module.PreTrainedModel.save_pretrained)

    @wrap(module.PreTrainedModel, "save_pretrained")
    def save(original: Original, model: "nn.Module", *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(model, *args, **kwargs)
        if call.arguments.get("state_dict") is None and has_weights_on_device(model):
            call.arguments["state_dict"] = state_on_the_host(model)
        return original(*call.args, **call.kwargs)


def _use_no_hub_kernels(module: ModuleType) -> None:
    """Keep a model on the device from looking for kernels on the hub, which refuse XLA.

    In 5.27, a pretrained model's `train()` asks for them.
    """

    @wrap(module.PreTrainedModel, "set_use_kernels")
    def choose(original: Original, model: "nn.Module", *args: Any, **kwargs: Any) -> None:
        if not has_weights_on_device(model):
            original(model, *args, **kwargs)


def _observe_generate(
    generating: Callable[[], AbstractContextManager[None]], module: ModuleType
) -> None:
    """Run `generate` inside `generating()`. transformers has no hook for its start and its end.

    It reads after each token, and so compiles with no step boundary at which we could count that.
    """

    @wrap(module.GenerationMixin, "generate")
    def generate(original: Original, *args: Any, **kwargs: Any) -> Any:
        with generating():
            return original(*args, **kwargs)


def _skip_pretrained_weights(module: ModuleType) -> None:
    """Have `from_pretrained` run as ever in a trace, on a checkpoint that lacks every weight.

    It has no option to do all else and leave the weights out.
    """
    import torch

    def resolve(*args: Any, **kwargs: Any) -> tuple[list[str], None]:
        path = os.path.join(tempfile.mkdtemp(), "model.safetensors")
        save_file = importlib.import_module("safetensors.torch").save_file
        # Where the config names no dtype, that of the first tensor counts.
        save_file({"none": torch.zeros(1, device="cpu")}, path, {"format": "pt"})
        return [path], None

    replace(module, _get_resolved_checkpoint_files=resolve)


# The Trainer


def _patch_trainer(runtime: Runtime) -> None:
    on_import(
        _TRAINER,
        functools.partial(_check_new_trainers, runtime),
        'The `Trainer` may fail or be slow. Set `optim="adamw_torch"` and '
        "`eval_accumulation_steps=1` in its arguments.",
    )
    on_import(
        _TRAINER,
        functools.partial(_shard_without_wrappers, runtime),
        "The `Trainer`'s FSDP will not work: it would save the weights under other names. "
        "Use `xla_magics.shard` in a loop of your own.",
        UnsafeMethods(_TRAINER, "Trainer", ("train",), lambda trainer: trainer.args.fsdp),
    )
    on_import(
        _TRAINER,
        _score_every_row,
        "The `Trainer`'s `evaluate` and `predict` will not work with `dataloader_drop_last=True`: "
        "they would leave out the last rows.",
        UnsafeMethods(
            _TRAINER,
            "Trainer",
            ("evaluate", "predict"),
            lambda trainer: trainer.args.dataloader_drop_last,
        ),
    )
    on_import(
        _TRAINER,
        _wait_for_the_saved_model,
        "After the `Trainer`'s `save_model`, other cores may go on before the files are written.",
    )


def _check_new_trainers(runtime: Runtime, module: ModuleType) -> None:
    """Refuse an FSDP that cannot work in this cell, and change the defaults that suit a GPU."""

    @wrap(module.Trainer, "__init__")
    def build(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
        original(trainer, *args, **kwargs)
        can_shard = trainer.is_fsdp_xla_v2_enabled and runtime.is_spmd()
        if trainer.is_fsdp_xla_enabled and not can_shard:
            raise XlaMagicsError(
                "The Trainer's FSDP needs `--spmd` on the cell's first line, and "
                '`"xla_fsdp_v2": True` in `fsdp_config`.'
            )
        _change_gpu_defaults(trainer.args)


def _change_gpu_defaults(arguments: Any) -> None:
    """Change the `TrainingArguments` that fail or are slow on XLA. None changes a result."""
    if arguments.optim == "adamw_torch_fused":  # which has no XLA kernel
        optimizer_names = type(arguments.optim)
        arguments.optim = optimizer_names("adamw_torch")
    # Predictions that are joined on the device make each batch's graph a new one.
    arguments.eval_accumulation_steps = arguments.eval_accumulation_steps or 1
    arguments.dataloader_pin_memory = False


def _shard_without_wrappers(runtime: Runtime, module: ModuleType) -> None:
    """Let the `Trainer`'s FSDPv2 shard a model, and then take its wrappers away.

    The wrappers rename every weight in a saved file. The `Trainer` also puts a function of its own
    in place of `xm.optimizer_step`, where it would stay for all later cells.
    """

    @wrap(module.Trainer, "_wrap_model")
    def wrap_model(
        original: Original, trainer: Any, model: "nn.Module", *args: Any, **kwargs: Any
    ) -> Any:
        if not trainer.is_fsdp_xla_v2_enabled:
            return original(trainer, model, *args, **kwargs)
        if _split_output in model._forward_hooks.values():  # from an earlier `train()`
            runtime.shard_model(model)  # it may have been on the host since
            return model
        with runtime.keeping_optimizer_step():
            wrapped = original(trainer, model, *args, **kwargs)
        return _without_wrappers(runtime, wrapped)


def _without_wrappers(runtime: Runtime, module: "nn.Module") -> "nn.Module":
    """Return the module with each FSDPv2 wrapper replaced by a hook that does its work."""
    inner = runtime.inside_fsdp_wrapper(module)
    if inner is not None:
        module = inner
        module.register_forward_hook(_split_output)
    for name, child in module.named_children():
        module._modules[name] = _without_wrappers(runtime, child)
    return module


def _split_output(module: "nn.Module", inputs: object, output: object) -> None:
    """Split the rows of a module's first output that has any, as a forward hook.

    transformers' own function knows only a causal language model's output, with three dimensions.
    """
    import torch
    from torch.utils._pytree import tree_leaves

    for leaf in tree_leaves(output):
        if torch.is_tensor(leaf) and leaf.dim() > 0:
            if leaf.is_xla and _runtime is not None:
                _runtime.split_rows(leaf)
            return


def _score_every_row(module: ModuleType) -> None:
    """Ignore `dataloader_drop_last` in evaluation and prediction.

    Training needs it, to keep to one shape. The `Trainer` applies it to all its loaders, so a score
    would silently lose rows.
    """

    @wrap(module.Trainer, "get_eval_dataloader", "get_test_dataloader")
    def get_loader(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        drops_last = trainer.args.dataloader_drop_last
        trainer.args.dataloader_drop_last = False
        try:
            return original(trainer, *args, **kwargs)
        finally:
            trainer.args.dataloader_drop_last = drops_last


def _wait_for_the_saved_model(module: ModuleType) -> None:
    """Hold all cores in `save_model` until the files are written, so that any may read them.

    On XLA, the `Trainer` has the cores meet before one of them writes, but not after.
    """

    @wrap(module.Trainer, "save_model")
    def save_model(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
        original(trainer, *args, **kwargs)
        trainer.accelerator.wait_for_everyone()


def _stop_early(trace: TraceControls, module: ModuleType) -> None:
    """Have a traced `Trainer` evaluate and stop once it has shown enough steps.

    A callback could ask the same, but there is no way to add one to every `Trainer`.
    """

    @wrap(module.DefaultFlowCallback, "on_step_end")
    def end(
        original: Original, flow: Any, args: Any, state: Any, control: Any, **kwargs: Any
    ) -> Any:
        original(flow, args, state, control, **kwargs)
        if trace.has_shown_enough(flow):
            control.should_training_stop = True
            if args.eval_strategy == "steps":
                control.should_evaluate = True
        return control
