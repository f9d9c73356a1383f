"""transformers: its models and its `Trainer` on the cores, and advice in its terms."""

import functools
import importlib
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from xla_magics.base.patching import on_import, replace, wrap
from xla_magics.base.type_checks import has_weights_on_device, is_a
from xla_magics.errors import XlaMagicsError
from xla_magics.integrations.interface import Runtime, TraceControls, TrainingFramework
from xla_magics.integrations.safetensors import state_on_the_host

_MODELS = "transformers.modeling_utils"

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
        size = [f"{self.batch_keyword(trains=True)}={batch}"] if batch else []
        return self.settings_code(*size, f"{self.accumulation_keyword}={steps}")

    def checkpointing_call(self, model: Any) -> str | None:
        is_supported = getattr(model, "supports_gradient_checkpointing", False)
        return "gradient_checkpointing_enable()" if is_supported else None

    def register_model_class(self, kind: type) -> None:
        """A model returns its hidden states only if a constructor has registered its class."""
        registered = getattr(sys.modules[_MODELS], "_CAN_RECORD_REGISTRY", {})
        registered.setdefault(str(kind), getattr(kind, "_can_record_outputs", None))

    def patch_for_xla(self, runtime: Runtime) -> None:
        global _runtime
        _runtime = runtime
        on_import("transformers.trainer", functools.partial(_adapt_trainer, runtime))
        on_import("transformers.utils.import_utils", _count_as_tracing)
        on_import(_MODELS, _adapt_models)

    def patch_for_trace(self, trace: TraceControls) -> None:
        on_import(_MODELS, _skip_pretrained_weights)
        on_import("transformers.trainer_callback", functools.partial(_stop_early, trace))

    def observe_generation(self, generating: Callable[[], AbstractContextManager[None]]) -> None:
        on_import("transformers.generation.utils", functools.partial(_observe_generate, generating))


def _adapt_trainer(runtime: Runtime, module: Any) -> None:
    @wrap(module.Trainer, "__init__")
    def build(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        original(trainer, *args, **kwargs)
        if trainer.is_fsdp_xla_enabled and not (
            trainer.is_fsdp_xla_v2_enabled and runtime.is_spmd()
        ):
            raise XlaMagicsError(
                "The Trainer's FSDP needs `--spmd` on the cell's first line, and "
                '`"xla_fsdp_v2": True` in `fsdp_config`.'
            )
        _leave_gpu_defaults(trainer.args)

    @wrap(module.Trainer, "_wrap_model")
    def wrap_model(original: Any, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if not trainer.is_fsdp_xla_v2_enabled:
            return original(trainer, model, *args, **kwargs)
        if _split_output in model._forward_hooks.values():  # from an earlier `train()`
            runtime.shard_model(model)  # it may have been on the host since
            return model
        with runtime.keeping_optimizer_step():  # it puts its own there, for later cells too
            wrapped = original(trainer, model, *args, **kwargs)
        return _without_wrappers(runtime, wrapped)

    @wrap(module.Trainer, "get_eval_dataloader", "get_test_dataloader")
    def keep_every_row(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        """Training needs `dataloader_drop_last`, and a score would silently lose rows to it."""
        drops, trainer.args.dataloader_drop_last = trainer.args.dataloader_drop_last, False
        try:
            return original(trainer, *args, **kwargs)
        finally:
            trainer.args.dataloader_drop_last = drops


def _leave_gpu_defaults(arguments: Any) -> None:
    """None of these changes a result."""
    if arguments.optim == "adamw_torch_fused":  # which has no XLA kernel
        arguments.optim = type(arguments.optim)("adamw_torch")
    # Predictions that are joined on the device make each batch's graph a new one.
    arguments.eval_accumulation_steps = arguments.eval_accumulation_steps or 1
    arguments.dataloader_pin_memory = False


def _without_wrappers(runtime: Runtime, module: Any) -> Any:
    """FSDPv2's work stays, and its wrappers go: they rename every weight in a saved file."""
    if (inner := runtime.inside_fsdp_wrapper(module)) is not None:
        module = inner
        module.register_forward_hook(_split_output)
    for name, child in module.named_children():
        module._modules[name] = _without_wrappers(runtime, child)
    return module


def _split_output(module: Any, inputs: Any, output: Any) -> None:
    """transformers' own knows only a causal language model's, with three dimensions."""
    import torch
    from torch.utils._pytree import tree_leaves

    tensors = (leaf for leaf in tree_leaves(output) if torch.is_tensor(leaf) and leaf.dim())
    if (first := next(tensors, None)) is not None and first.is_xla and _runtime:
        _runtime.split_rows(first)


def _count_as_tracing(module: Any) -> None:
    """Unless it is traced, a model reads its mask in every step, to see whether it can skip it."""
    if hasattr(module, "is_jax_jitting"):  # for `is_tracing`, which many modules import by name

        @wrap(module, "is_jax_jitting")
        def is_lazy(original: Any, value: Any) -> Any:
            return (is_a(value, "torch", "Tensor") and value.is_xla) or original(value)


def _adapt_models(module: Any) -> None:
    @wrap(module.PreTrainedModel, "save_pretrained")
    def save(original: Any, model: Any, folder: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not args and kwargs.get("state_dict") is None and has_weights_on_device(model):
            kwargs["state_dict"] = state_on_the_host(model)
        return original(model, kwargs.pop("save_directory", folder), *args, **kwargs)

    # A pretrained model's `train()` asks the hub's kernels for its device. They refuse XLA.
    if hasattr(module.PreTrainedModel, "set_use_kernels"):

        @wrap(module.PreTrainedModel, "set_use_kernels")
        def choose(original: Any, model: Any, *args: Any, **kwargs: Any) -> None:
            if not has_weights_on_device(model):
                original(model, *args, **kwargs)


def _observe_generate(generating: Callable[[], AbstractContextManager[None]], module: Any) -> None:
    """`generate` reads after each token, and so compiles with no step boundary to count at."""

    @wrap(module.GenerationMixin, "generate")
    def generate(original: Any, *args: Any, **kwargs: Any) -> Any:
        with generating():
            return original(*args, **kwargs)


def _skip_pretrained_weights(module: Any) -> None:
    """`from_pretrained` runs as ever, on a checkpoint that lacks every weight."""
    import torch

    def resolve(*args: Any, **kwargs: Any) -> tuple[list[str], None]:
        path = os.path.join(tempfile.mkdtemp(), "model.safetensors")
        save_file = importlib.import_module("safetensors.torch").save_file
        # Where the config names no dtype, that of the first tensor counts.
        save_file({"none": torch.zeros(1, device="cpu")}, path, {"format": "pt"})
        return [path], None

    if hasattr(module, "_get_resolved_checkpoint_files"):  # since 4.50
        replace(module, _get_resolved_checkpoint_files=resolve)


def _stop_early(trace: TraceControls, module: Any) -> None:
    @wrap(module.DefaultFlowCallback, "on_step_end")
    def end(original: Any, flow: Any, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        original(flow, args, state, control, **kwargs)
        if trace.has_shown_enough(flow):
            control.should_training_stop = True
            control.should_evaluate |= args.eval_strategy == "steps"
        return control
