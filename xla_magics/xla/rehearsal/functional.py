"""torch's functional collectives, which torch_xla's C++ would carry out among one core alone.

As there (cross_replica_reduces.cpp), they ignore the name of their group.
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
    replace_kernels("XLA", False, "_c10d_functional", **kernels)


def _kernel(operation: Any, tensor: Any, *args: Any) -> Any:
    """A kernel runs below functionalization, where an XLA tensor's views give wrong values."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Functionalize, False):
        result = operation(torch._to_functional_tensor(tensor), *args[:-1])
        torch._sync(result)
    return torch._from_functional_tensor(result)


def _all_to_all(tensor: Any, output_sizes: list[int], input_sizes: list[int]) -> Any:
    if len({*output_sizes, *input_sizes}) > 1:
        raise RuntimeError("torch_xla's all_to_all takes only splits of one size")
    return xm.all_to_all(tensor, 0, 0, xr.world_size())
