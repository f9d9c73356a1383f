"""Writes a model's weights to a new file, which is either whole or absent."""

import contextlib
import os
from pathlib import Path
from typing import Any

from xla_magics.sharing.values.arrays import is_tensor
from xla_magics.training.budget.stopped_state import TrainedWeights, is_fsdp


def write_weights(model: Any, path: Path, only: TrainedWeights | None = None) -> str | None:
    """Returns the problem, if any. With `only`, the weights that did not train are left out."""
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


def _state_on_the_host(model: Any, left_out: set[int]) -> Any:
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
