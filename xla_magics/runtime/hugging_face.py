"""What transformers, peft and safetensors need to train, save and predict on the cores."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from wrapt import register_post_import_hook

from xla_magics.base.patching import wrap, wrap_everywhere
from xla_magics.runtime.weights import has_weights_on_device


def hook_safetensors() -> None:
    register_post_import_hook(_save_from_the_host, "safetensors.torch")


def adapters() -> dict[str, Callable[[Any], None]]:
    return {
        "transformers.training_args": _avoid_fused_optimizer,
        "transformers.modeling_utils": _adapt_models,
        "transformers.trainer": _adapt_trainer,
        "torch_xla.experimental.spmd_fully_sharded_data_parallel": _shard_any_output,
    }


def _save_from_the_host(module: Any) -> None:
    """safetensors reads a tensor's memory, and a device tensor has none on the host."""

    def save(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(tensors, dict):
            tensors = {n: t.cpu() if getattr(t, "is_xla", False) else t for n, t in tensors.items()}
        return original(tensors, *args, **kwargs)

    def save_model(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        state = functools.partial(_state_on_the_host, model)
        return original(types.SimpleNamespace(state_dict=state), *args, **kwargs)

    names = {"save": save, "save_file": save, "save_model": save_model}
    wrap_everywhere((module, name, wrapper) for name, wrapper in names.items())


def _state_on_the_host(model: Any) -> dict[str, Any]:
    """Tied weights share their copy, which is how a library knows to save them once."""
    copy = functools.cache(lambda tensor: tensor.detach().cpu())
    state = model.state_dict(keep_vars=True)
    return {name: copy(each) if torch.is_tensor(each) else each for name, each in state.items()}


def _adapt_models(module: Any) -> None:
    @wrap(module.PreTrainedModel, "save_pretrained")
    def save(original: Any, model: Any, folder: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not args and kwargs.get("state_dict") is None and has_weights_on_device(model):
            kwargs["state_dict"] = _state_on_the_host(model)
        return original(model, kwargs.pop("save_directory", folder), *args, **kwargs)

    # A pretrained model's `train()` asks the hub's kernels for its device. They refuse XLA.
    if hasattr(module.PreTrainedModel, "set_use_kernels"):

        @wrap(module.PreTrainedModel, "set_use_kernels")
        def choose(original: Any, model: Any, *args: Any, **kwargs: Any) -> None:
            if not has_weights_on_device(model):
                original(model, *args, **kwargs)


def _adapt_trainer(module: Any) -> None:
    @wrap(module.Trainer, "_wrap_model")
    def wrap_model(original: Any, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        wrapped = original(trainer, model, *args, **kwargs)
        # It puts the optimizer off until FSDP has wrapped the model, and then forgets it.
        if wrapped is not model and trainer.is_fsdp_xla_v2_enabled and trainer.optimizer is None:
            trainer.create_optimizer()
        return wrapped

    @wrap(module.Trainer, "get_test_dataloader")
    def keep_every_row(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        """Training needs `dataloader_drop_last`, and `predict` would silently lose rows to it."""
        drops, trainer.args.dataloader_drop_last = trainer.args.dataloader_drop_last, False
        try:
            return original(trainer, *args, **kwargs)
        finally:
            trainer.args.dataloader_drop_last = drops


def _shard_any_output(module: Any) -> None:
    """transformers knows only a causal language model's, with three dimensions."""

    def by_rows(output: Any, mesh: Any) -> None:
        tensors = (leaf for leaf in tree_leaves(output) if torch.is_tensor(leaf) and leaf.dim())
        if (first := next(tensors, None)) is not None:
            module.spmd.mark_sharding(first, mesh, ("fsdp", *[None] * (first.dim() - 1)))

    @wrap(module.SpmdFullyShardedDataParallel, "__init__")
    def build(original: Any, *args: Any, **kwargs: Any) -> None:
        if getattr(kwargs.get("shard_output"), "__module__", "").startswith("transformers."):
            kwargs["shard_output"] = by_rows
        original(*args, **kwargs)


def _avoid_fused_optimizer(module: Any) -> None:
    """transformers' default optimizer has no XLA kernel; the plain one computes the same."""

    @wrap(module.TrainingArguments, "__post_init__")
    def check(original: Any, arguments: Any) -> None:
        if arguments.optim == "adamw_torch_fused":
            arguments.optim = "adamw_torch"
        original(arguments)
