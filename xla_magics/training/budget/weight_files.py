"""Writes a model's weights to a new file, which is either whole or absent."""

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xla_magics.sharing.values.arrays import is_tensor
from xla_magics.training.budget.stopped_state import TrainedWeights, is_fsdp

if TYPE_CHECKING:
    import torch


def write_weights(
    model: "torch.nn.Module", path: Path, only: TrainedWeights | None = None
) -> str | None:
    """Write a model's `state_dict` to a new file, and return the problem if that fails.

    With `only`, the weights that did not train are left out.
    """
    try:
        left_out = set[int]()
        if only:
            left_out = set(map(id, model.parameters())) - set(map(id, only.of(model)))
        state = _state_on_the_host(model, left_out)
        if is_fsdp(model):  # as torch_xla's `consolidate_sharded_model_checkpoints` reads it
            state = {"model": state, "shard_metadata": model.get_shard_metadata()}
        _write_new(state, path)
    except Exception as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        return getattr(cause, "strerror", None) or f"{type(cause).__name__}: {cause}"
    return None


def _state_on_the_host(model: "torch.nn.Module", left_out: set[int]) -> Any:
    """Returns the `state_dict` on the CPU, without the weights whose ids are `left_out`."""
    state = model.state_dict(keep_vars=True)
    copies = {}  # so that a tied weight is written once
    for key, value in list(state.items()):
        if id(value) in left_out:
            del state[key]
        elif is_tensor(value):
            if id(value) not in copies:
                copies[id(value)] = value, value.detach().cpu()
            state[key] = copies[id(value)][1]
    return state


def _write_new(state: Any, path: Path) -> None:
    """Write under a temporary name and then rename, failing if `path` exists."""
    from torch.serialization import save  # `torch.save` on a core reports to a running cell

    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with open(partial, "wb") as file:
            save(state, file)
        path.touch(exist_ok=False)
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
