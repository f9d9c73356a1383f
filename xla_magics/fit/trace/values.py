"""Answer every read of a device tensor without executing the step.

Reads are caught in torch's dispatcher, below Python, so that `tolist`, `print`, `bool` and the
operations that torch_xla runs on the CPU are all covered.

The patches here fix no fault. torch_xla 2.8 and 2.9 execute the pending graph for any read, and
have no hook that could answer in its place.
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

_CHEAP_BYTES = 256 * MIB  # a graph with more than this in all its results is not executed
_MOST_SIZES = 8  # a gathered tensor of up to this many integers is taken for a list of sizes
_NEEDS_A_TPU = {"custom-call", "all-reduce", "all-gather", "reduce-scatter", "all-to-all"}
_aten = torch.ops.aten


class Reads:
    """Answers a read with the real value if it is cheap and uses no weight, or with a stand-in."""

    def __init__(
        self,
        is_weight: Callable[[int], bool],
        on_stand_in: Callable[[torch.Tensor, bool], None],
        stopwatch: Stopwatch,
    ) -> None:
        """`is_weight` takes a tensor's id.

        `on_stand_in` gets each tensor that is answered with a stand-in, and whether it is read for
        an operation that falls back to the CPU.
        """
        self._stopwatch = stopwatch
        self._is_weight = is_weight
        self._on_stand_in = on_stand_in
        self._real_read = _XLAC._xla_get_cpu_tensors

    def install(self) -> None:
        _XLAC._set_allow_execution(False)  # a read that we missed raises, and runs nothing
        # `xm.save` and others read through these two, and not through the dispatcher.
        replace(_XLAC, _xla_get_cpu_tensors=lambda tensors: [self._read(each) for each in tensors])
        replace(_XLAC, _xla_sync_multi=lambda *args, **kwargs: None)
        replace_kernels("XLA", _local_scalar_dense=self._item, _to_cpu=self._read_for_fallback)
        wrap(xm, "all_gather")(self._all_gather)
        # These two also do other work, so they are caught one key earlier and passed on.
        replace_kernels(
            "BackendSelect", with_keyset=True, _to_copy=self._to_copy, _copy_from=self._copy_from
        )

    def _all_gather(
        self, original: Callable[..., Any], value: Any, dim: int = 0, *args: Any, **kwargs: Any
    ) -> Any:
        """Gather a few known integers on the host, as if every core had rank 0's.

        Libraries gather their tensors' sizes and go on with them, so a stand-in would not do.
        """
        is_small = torch.is_tensor(value) and value.dim() > 0 and value.numel() <= _MOST_SIZES
        is_plain = not args and kwargs.get("groups") is None and kwargs.get("output") is None
        if is_small and is_plain and not value.is_floating_point() and self._has_real_value(value):
            return torch.cat([value.cpu()] * xr.world_size(), dim).to(value.device)
        return original(value, dim, *args, **kwargs)

    def _item(self, tensor: torch.Tensor) -> object:
        return self._read(tensor).item()

    def _read_for_fallback(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Read the operands of an operation that torch_xla runs on the CPU."""
        return [self._read(each, fallback=True) if each.is_xla else each for each in tensors]

    def _to_copy(self, keys: DispatchKeySet, tensor: Any, **options: Any) -> Any:
        """The kernel behind `.to`. It answers a read, and moves an empty weight as its shape."""
        tensor = _as_tensor(tensor)
        device = options.get("device") or tensor.device
        if tensor.is_xla and device.type == "cpu":
            return self._read(tensor).to(options.get("dtype") or tensor.dtype)
        if device.type in ("cpu", "xla") and empty_weights.is_empty(tensor):
            make = empty_weights.make if device.type == "cpu" else placeholders.make
            return make(tensor.shape, options.get("dtype") or tensor.dtype)
        # The kernel that this one replaces would have added the key of the target device.
        keys = keys.remove(DispatchKey.BackendSelect)
        if device.type == "xla":
            keys = keys.add(DispatchKey.XLA)
        elif device.type == "meta":
            keys = keys.add(DispatchKey.Meta)
        return _aten._to_copy.default.redispatch(keys, tensor, **options)

    def _copy_from(
        self, keys: DispatchKeySet, source: torch.Tensor, target: torch.Tensor, *rest: Any
    ) -> Any:
        """The kernel behind `copy_`. It answers a copy from the device to the host."""
        source = _as_tensor(source)
        if source.is_xla and target.is_cpu:
            return target.copy_(self._read(source))
        keys = keys.remove(DispatchKey.BackendSelect)
        return _aten._copy_from.default.redispatch(keys, source, target, *rest)

    def _read(self, tensor: torch.Tensor, fallback: bool = False) -> torch.Tensor:
        """Return a host tensor with this one's value, or with a stand-in for it."""
        with self._stopwatch.reading(tensor):
            if self._has_real_value(tensor):
                return self._execute(tensor)
            self._on_stand_in(tensor, fallback)
            return _stand_in(tensor, fallback)

    def _execute(self, tensor: torch.Tensor) -> torch.Tensor:
        _XLAC._set_allow_execution(True)
        try:
            return self._real_read([tensor])[0]
        finally:
            _XLAC._set_allow_execution(False)

    def _has_real_value(self, tensor: torch.Tensor) -> bool:
        """Whether the value is there already, or can be computed cheaply from what is."""
        ids, inputs = _XLAC._get_tensors_xla_device_data_node([tensor])
        if any(map(_XLAC._is_placecholder, inputs)):
            return False
        if not _XLAC._check_tensor_need_materialization([tensor])[0]:
            return True
        if any(map(self._is_weight, ids)):
            return False
        graph = traced_module.prepare(_XLAC._get_xla_tensors_hlo_proto([tensor]))
        return graph.unfused_bytes < _CHEAP_BYTES and graph.opcodes.isdisjoint(_NEEDS_A_TPU)


def _stand_in(tensor: torch.Tensor, fallback: bool) -> torch.Tensor:
    """Return a host tensor of the same shape, with values that the cell is likely to survive."""
    if not fallback and empty_weights.may_be_empty(tensor) and tensor.nbytes >= MIB:
        # It may be a weight on its way to a file.
        empty: torch.Tensor = empty_weights.make(tensor.shape, tensor.dtype)
        return empty
    # Ones survive a division, a logarithm and a mask; zero is an index into anything.
    is_index = tensor.dim() > 0 and not tensor.is_floating_point() and tensor.dtype != torch.bool
    is_flag = tensor.dim() == 0 and tensor.dtype == torch.bool  # mostly `if isnan(loss)`
    fill = 0 if is_index or is_flag else 1
    return torch.full(tensor.shape, fill, dtype=tensor.dtype, device="cpu")


def _as_tensor(value: torch.Tensor | complex) -> torch.Tensor:
    """Return a kernel's argument as a tensor.

    The dispatcher hands the 2 of `x * 2` to Python as a number, though it is a tensor in C++.
    """
    if isinstance(value, torch.Tensor):
        return value
    dtype = torch.float64 if isinstance(value, float) else None
    return torch.tensor(value, dtype=dtype, device="cpu")
