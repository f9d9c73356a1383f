"""What transformers, peft and safetensors need to run and save a model on the cores."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from wrapt import register_post_import_hook

from xla_magics.base.patching import wrap, wrap_everywhere
from xla_magics.xla.weight_history import has_weights_on_device


def hook_safetensors() -> None:
    register_post_import_hook(_save_from_the_host, "safetensors.torch")


def adapters() -> dict[str, Callable[[Any], None]]:
    return {
        "transformers.utils.import_utils": _count_as_tracing,
        "transformers.modeling_utils": _adapt_models,
    }


def _count_as_tracing(module: Any) -> None:
    """Unless it is traced, a model reads its mask in every step, to see whether it can skip it."""
    if hasattr(module, "is_jax_jitting"):  # for `is_tracing`, which many modules import by name

        @wrap(module, "is_jax_jitting")
        def is_lazy(original: Any, value: Any) -> Any:
            return (torch.is_tensor(value) and value.is_xla) or original(value)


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
