"""Sends torch's functional collectives through `xm`, so that a rehearsal carries them.

The C++ of torch_xla 2.8 (cross_replica_reduces.cpp) would carry them out among one core alone. As
there, they ignore the name of their group.
"""

import functools
from typing import Any

import torch
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr

from xla_magics.base.operator_kernels import replace_kernels


def carry_functional_collectives() -> None:
    operations = {
        "all_reduce": lambda tensor, kind: xm.all_reduce(kind, tensor),
        "all_gather_into_tensor": lambda tensor, size: xm.all_gather(
            tensor, 0, [range(size)], pin_layout=False
        ),
        "reduce_scatter_tensor": lambda tensor, kind, size: xm.reduce_scatter(
            kind, tensor, 1.0, 0, size, [range(size)]
        ),
        "all_to_all_single": _all_to_all,
    }
    kernels = {name: functools.partial(_kernel, call) for name, call in operations.items()}
    replace_kernels("XLA", with_keyset=False, namespace="_c10d_functional", **kernels)


def _kernel(operation: Any, tensor: torch.Tensor, *args: Any) -> Any:
    """Run an operation as an operator's kernel, without the last argument: the group's name.

    A kernel runs below functionalization, where an XLA tensor's views give wrong values, so that is
    switched on again.
    """
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Functionalize, False):
        result = operation(torch._to_functional_tensor(tensor), *args[:-1])
        torch._sync(result)
    return torch._from_functional_tensor(result)


def _all_to_all(tensor: torch.Tensor, output_sizes: list[int], input_sizes: list[int]) -> Any:
    if len({*output_sizes, *input_sizes}) > 1:
        raise RuntimeError("torch_xla's all_to_all takes only splits of one size")
    return xm.all_to_all(tensor, 0, 0, xr.world_size())
