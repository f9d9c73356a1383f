"""Answer every read of a device tensor without executing the step.

Reads are caught in torch's dispatcher, below Python, so that `tolist`, `print`, `bool` and the
operations that torch_xla runs on the CPU are all covered.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch._C import DispatchKey, DispatchKeySet
from torch_xla import _XLAC

from xla_magics.base.figures import MIB
from xla_magics.base.operator_kernels import replace_kernels
from xla_magics.base.patching import replace, wrap
from xla_magics.fit.hlo import traced_module
from xla_magics.fit.trace import placeholders
from xla_magics.fit.trace.stopwatch import Stopwatch
from xla_magics.sharing.values import empty_weights

_CHEAP_BYTES = 256 * MIB
_MOST_SIZES = 8
_NEEDS_A_TPU = {"custom-call", "all-reduce", "all-gather", "reduce-scatter", "all-to-all"}
_aten = torch.ops.aten


class Reads:
    """Real values where they are cheap and owe nothing to the weights, else stand-ins."""

    def __init__(
        self,
        is_weight: Callable[[int], bool],
        on_stand_in: Callable[[torch.Tensor, bool], None],
        stopwatch: Stopwatch,
    ) -> None:
        self._stopwatch = stopwatch
        self._is_weight = is_weight
        self._on_stand_in = on_stand_in
        self._fetch = _XLAC._xla_get_cpu_tensors

    def install(self) -> None:
        _XLAC._set_allow_execution(False)  # a read that we missed raises, and runs nothing
        replace(_XLAC, _xla_get_cpu_tensors=lambda tensors: [*map(self._read, tensors)])
        replace(_XLAC, _xla_sync_multi=lambda *args, **kwargs: None)
        replace_kernels("XLA", _local_scalar_dense=self._item, _to_cpu=self._fall_back)
        wrap(xm, "all_gather")(self._gather)
        # These two also do other work, so they are caught one key earlier and passed on.
        replace_kernels("BackendSelect", True, _to_copy=self._to_copy, _copy_from=self._copy_from)

    def _gather(self, original: Any, value: Any, dim: int = 0, *args: Any, **kwargs: Any) -> Any:
        """Libraries gather their tensors' sizes, and go on with them. Each core has rank 0's."""
        is_small = torch.is_tensor(value) and value.dim() > 0 and value.numel() <= _MOST_SIZES
        is_plain = not args and kwargs.get("groups") is None and kwargs.get("output") is None
        if is_small and is_plain and not value.is_floating_point() and self._is_known(value):
            return torch.cat([value.cpu()] * xr.world_size(), dim).to(value.device)
        return original(value, dim, *args, **kwargs)

    def _item(self, tensor: torch.Tensor) -> Any:
        return self._read(tensor).item()

    def _fall_back(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [self._read(t, fallback=True) if t.is_xla else t for t in tensors]

    def _to_copy(self, keys: DispatchKeySet, tensor: Any, **options: Any) -> Any:
        tensor = _as_tensor(tensor)
        device = options.get("device") or tensor.device
        if tensor.is_xla and device.type == "cpu":
            return self._read(tensor).to(options.get("dtype") or tensor.dtype)
        if device.type in ("cpu", "xla") and empty_weights.is_blank(tensor):
            make = empty_weights.make if device.type == "cpu" else placeholders.make
            return make(tensor.shape, options.get("dtype") or tensor.dtype)
        keys = keys.remove(DispatchKey.BackendSelect)
        if device.type == "xla":
            keys = keys.add(DispatchKey.XLA)
        elif device.type == "meta":
            keys = keys.add(DispatchKey.Meta)
        return _aten._to_copy.default.redispatch(keys, tensor, **options)

    def _copy_from(
        self, keys: DispatchKeySet, source: torch.Tensor, target: torch.Tensor, *rest: Any
    ) -> Any:
        source = _as_tensor(source)
        if source.is_xla and target.is_cpu:
            return target.copy_(self._read(source))
        keys = keys.remove(DispatchKey.BackendSelect)
        return _aten._copy_from.default.redispatch(keys, source, target, *rest)

    def _read(self, tensor: torch.Tensor, fallback: bool = False) -> torch.Tensor:
        with self._stopwatch.reading(tensor):
            return self._answer(tensor, fallback)

    def _answer(self, tensor: torch.Tensor, fallback: bool) -> torch.Tensor:
        if self._is_known(tensor):
            _XLAC._set_allow_execution(True)
            try:
                return self._fetch([tensor])[0]
            finally:
                _XLAC._set_allow_execution(False)
        self._on_stand_in(tensor, fallback)
        if not fallback and empty_weights.is_worth_it(tensor) and tensor.nbytes >= MIB:
            return empty_weights.make(
                tensor.shape, tensor.dtype
            )  # it may be a weight on its way to a file
        # Ones survive a division, a logarithm and a mask; zero is an index into anything.
        is_index = (
            tensor.dim() > 0 and not tensor.is_floating_point() and tensor.dtype != torch.bool
        )
        is_flag = tensor.dim() == 0 and tensor.dtype == torch.bool  # mostly `if isnan(loss)`
        fill = 0 if is_index or is_flag else 1
        return torch.full(tensor.shape, fill, dtype=tensor.dtype, device="cpu")

    def _is_known(self, tensor: torch.Tensor) -> bool:
        ids, inputs = _XLAC._get_tensors_xla_device_data_node([tensor])
        if any(map(_XLAC._is_placecholder, inputs)):
            return False
        if not _XLAC._check_tensor_need_materialization([tensor])[0]:
            return True
        if any(map(self._is_weight, ids)):
            return False
        graph = traced_module.prepare(_XLAC._get_xla_tensors_hlo_proto([tensor]))
        return graph.unfused_bytes < _CHEAP_BYTES and not graph.opcodes & _NEEDS_A_TPU


def _as_tensor(value: Any) -> torch.Tensor:
    """The dispatcher hands the 2 of `x * 2` to Python as a number, though it is a tensor in C++."""
    if isinstance(value, torch.Tensor):
        return value
    return torch.tensor(
        value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu"
    )
