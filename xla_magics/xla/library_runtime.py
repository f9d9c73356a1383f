"""The XLA runtime as the integrations see it, since they may not import torch_xla."""

import contextlib
from collections.abc import Callable, Iterator

import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch import Tensor, nn

from xla_magics.base.patching import replace
from xla_magics.xla import spmd


class XlaRuntime:
    """The `Runtime` of `integrations.interface`, for a core and for a trace."""

    def __init__(
        self, cores: int, is_independent: Callable[[], bool], is_cell_thread: Callable[[], bool]
    ) -> None:
        self._is_cell_thread = is_cell_thread
        self._cores = cores
        self._is_independent = is_independent

    def device_count(self) -> int:
        return 1 if self._is_independent() else self._cores

    def rank(self) -> int:
        return 0 if self._is_independent() else int(xr.global_ordinal())

    def is_spmd(self) -> bool:
        return bool(xr.is_spmd())

    def is_cell_thread(self) -> bool:
        return self._is_cell_thread()

    def shard_model(self, model: nn.Module) -> None:
        spmd.shard(model)

    def split_rows(self, tensor: Tensor) -> None:
        spmd.split(tensor, axis=0)

    def inside_fsdp_wrapper(self, module: nn.Module) -> nn.Module | None:
        from torch_xla.experimental import spmd_fully_sharded_data_parallel as fsdp

        return module.module if isinstance(module, fsdp.SpmdFullyShardedDataParallel) else None

    @contextlib.contextmanager
    def keeping_optimizer_step(self) -> Iterator[None]:
        step = xm.optimizer_step
        try:
            yield
        finally:
            replace(xm, optimizer_step=step)
