"""What transformers' `Trainer` needs to train, save and predict on the cores."""

from typing import Any

import torch
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch.utils._pytree import tree_leaves

from xla_magics.base.patching import replace, wrap
from xla_magics.errors import XlaMagicsError
from xla_magics.xla import spmd


def adapt(module: Any) -> None:
    @wrap(module.Trainer, "__init__")
    def build(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        original(trainer, *args, **kwargs)
        if trainer.is_fsdp_xla_enabled and not (trainer.is_fsdp_xla_v2_enabled and xr.is_spmd()):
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
            spmd.shard(model)  # it may have been on the host since
            return model
        step = xm.optimizer_step
        wrapped = original(trainer, model, *args, **kwargs)
        replace(xm, optimizer_step=step)  # it puts its own there, and the cores outlive the cell
        return _without_wrappers(wrapped)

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


def _without_wrappers(module: torch.nn.Module) -> torch.nn.Module:
    """FSDPv2's work stays, and its wrappers go: they rename every weight in a saved file."""
    from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

    if isinstance(module, SpmdFullyShardedDataParallel):
        module = module.module
        module.register_forward_hook(_split_output)
    for name, child in module.named_children():
        module._modules[name] = _without_wrappers(child)
    return module


def _split_output(module: Any, inputs: Any, output: Any) -> None:
    """transformers' own knows only a causal language model's, with three dimensions."""
    tensors = (leaf for leaf in tree_leaves(output) if torch.is_tensor(leaf) and leaf.dim())
    if (first := next(tensors, None)) is not None and first.is_xla:
        spmd.split(first, axis=0)
