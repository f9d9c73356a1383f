"""Lets frameworks and older notebooks run in a process that already holds its core."""

import operator
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch.utils._pytree import tree_map_only
from torch_xla._internal import pjrt, tpu
from wrapt import register_post_import_hook

from xla_magics.base.patching import replace, wrap
from xla_magics.errors import XlaMagicsError
from xla_magics.integrations import hugging_face, transformers
from xla_magics.xla import current_core
from xla_magics.xla.fixes import autocast, batch_norm
from xla_magics.xla.spmd import install as install_spmd

_LIGHTNING_PACKAGES = (
    ("lightning.pytorch", "lightning.fabric"),
    ("pytorch_lightning", "lightning_fabric"),
)


def install(cores: int, spmd: bool, is_independent: Callable[[], bool]) -> None:
    """`cores` is how many processes or threads run the cell."""

    def devices() -> int:
        return 1 if is_independent() else cores

    replace(tpu, num_available_devices=devices)
    _accept_older_code(cores)
    _allow_the_cache_again()
    _leave_spmd_to_the_flag(spmd)
    _infer_without_inference_mode()
    autocast.cover_attention()
    batch_norm.install()
    install_spmd()
    adapters: dict[str, Callable[[Any], None]] = {
        "torch_xla.debug.profiler": _leave_jax_alone,
        "torch_xla.distributed.spmd.xla_sharding": _leave_jax_alone,
        "accelerate.state": _adapt_state,
        "accelerate.data_loader": _follow_the_loop_and_not_the_prefetch,
        "accelerate.accelerator": _autocast_on_a_tpu_too,
        "transformers.trainer": transformers.adapt,
        **hugging_face.adapters(),
    }
    for lightning, fabric in _LIGHTNING_PACKAGES:
        adapters |= {
            f"{fabric}.accelerators.xla": lambda m: _count_devices_afresh(m, devices),
            f"{fabric}.strategies.launchers.xla": _launch_in_place,
            f"{lightning}.strategies.launchers.xla": _launch_in_place,
            f"{lightning}.strategies.xla": _stay_launched,
            f"{lightning}.plugins.precision.xla": _convert_to_true_precision,
            f"{lightning}.trainer.trainer": lambda m: _adapt_trainer(m, is_independent),
        }
    for module, adapt in adapters.items():
        register_post_import_hook(adapt, module)


def _leave_jax_alone(module: Any) -> None:
    """torch_xla imports JAX on every batch to name a scope, and warns each time if it cannot."""
    replace(module, maybe_get_jax=lambda **_: sys.modules.get("jax"))


def _accept_older_code(cores: int) -> None:
    def spawn_in_place(
        function: Any, nprocs: Any = None, start_method: Any = None, args: Any = ()
    ) -> None:
        if nprocs == 1 < cores and (core := current_core()):
            core.note(
                f"`nprocs=1` is ignored: the function runs on all {cores} cores, as the cell does. "
                "For one core, write `%%tpu_step --cores 1`."
            )
        function(xr.global_ordinal(), *args)

    replace(pjrt, spawn=spawn_in_place)  # behind xmp.spawn and torch_xla.launch
    removed = {
        "xrt_world_size": lambda defval=1: xr.world_size(),
        "get_ordinal": lambda defval=0: xr.global_ordinal(),
        "get_local_ordinal": lambda defval=0: xr.local_ordinal(),
    }
    for name, function in removed.items():
        vars(xm).setdefault(name, function)


def _allow_the_cache_again() -> None:
    """The cores outlive the cell, and torch_xla takes a cache only before its first compile."""
    asked: set[str] = set()

    @wrap(xr, "initialize_cache")
    def initialize(original: Any, path: Any, readonly: bool = False) -> None:
        if (path := os.fspath(path)) in asked:
            return
        asked.add(path)
        note = "torch_xla's persistent cache is reported to be written but not loaded on a TPU."
        if torch_xla._XLAC._xla_computation_cache_is_initialized():
            note += f" These cores have compiled already, so `{path}` is not used until --fresh."
        else:
            original(path, readonly)
        if core := current_core():
            core.note(note)


def _leave_spmd_to_the_flag(spmd: bool) -> None:
    """A replica that switched would see only its own device, in this cell and all later ones."""

    @wrap(xr, "use_spmd")
    def use_spmd(original: Any, auto: bool = False) -> None:
        if not spmd:
            raise XlaMagicsError("For `use_spmd()`, add `--spmd` to the cell's first line.")
        if auto or not xr.is_spmd():
            original(auto)


def _infer_without_inference_mode() -> None:
    """A view of an XLA tensor fails in it. `no_grad` gives the same values."""

    def enter(context: Any) -> None:
        context._grad_mode = torch.set_grad_enabled(not context.mode)

    def leave(context: Any, *error: Any) -> None:
        context._grad_mode.__exit__(*error)

    replace(torch.inference_mode, __enter__=enter, __exit__=leave)


def _count_devices_afresh(module: Any, devices: Callable[[], int]) -> None:
    """Lightning caches the count, and --independent changes it from one cell to the next."""
    replace(module.XLAAccelerator, auto_device_count=staticmethod(devices))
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

    def convert_module(precision: Any, model: Any) -> Any:
        return model.to(dtype) if (dtype := precision._desired_dtype) != torch.float32 else model

    def convert_input(precision: Any, batch: Any) -> Any:
        if (dtype := precision._desired_dtype) == torch.float32:
            return batch
        return tree_map_only(
            torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, batch
        )

    replace(module.XLAPrecision, convert_module=convert_module, convert_input=convert_input)


def _adapt_trainer(module: Any, is_independent: Callable[[], bool]) -> None:
    from lightning_utilities.core.rank_zero import rank_zero_only

    @wrap(module.Trainer, "__init__")
    def build(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        # Known before `fit`, so that only one core logs.
        rank_zero_only.rank = 0 if is_independent() else xr.global_ordinal()  # type: ignore[attr-defined]
        if kwargs.pop("tpu_cores", None):
            kwargs["accelerator"] = "tpu"
        original(trainer, *args, **kwargs)


def _adapt_state(module: Any) -> None:
    _allow_another_precision(module)
    _know_the_local_rank(module)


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


def _know_the_local_rank(module: Any) -> None:
    """Off a TPU, Accelerate looks for it in LOCAL_RANK, which a TPU's cores do not have."""

    @wrap(module.PartialState, "__init__")
    def build(original: Any, state: Any, *args: Any, **kwargs: Any) -> None:
        original(state, *args, **kwargs)
        if state.distributed_type == "XLA" and state.local_process_index < 0:
            state.local_process_index = xr.local_ordinal()


def _follow_the_loop_and_not_the_prefetch(module: Any) -> None:
    """Accelerate trims the padding of the last batch, and asks a thread that is batches ahead."""

    class Place(module.DataLoaderStateMixin):  # type: ignore[misc]
        def __init__(self, shard: Any) -> None:
            self._shard = shard

        def __getattr__(self, name: str) -> Any:
            return getattr(self._shard, name)

    followed = weakref.WeakSet[Any]()

    @wrap(module.DataLoaderStateMixin, "begin", "end")
    def unless_followed(original: Any, shard: Any) -> None:
        if shard not in followed or current_core():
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
        if not (current_core() and (count := operator.length_hint(loader))):
            return original(loader)
        followed.add(loader._loader)
        return follow(Place(loader._loader), original(loader), count)


def _autocast_on_a_tpu_too(module: Any) -> None:
    """On a TPU, Accelerate leaves bf16 to XLA_USE_BF16, which a started process no longer reads."""
    replace(module, is_bf16_available=lambda ignore_tpu=False: True)
