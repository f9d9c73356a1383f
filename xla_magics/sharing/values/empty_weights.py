"""Empty weights: tensors on the host that have a shape and take no RAM.

A fit traces with these, since it never reads a weight's values. An empty weight is an ordinary CPU
tensor on pages that were never written. Unlike a tensor on the meta device, it passes through every
library, and an operation that we have missed costs only RAM.
"""

import math
import mmap
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from xla_magics.base.figures import KIB

if TYPE_CHECKING:
    import torch

_SMALLEST_BYTES = 64 * KIB
_NO_RESERVE = 0x4000  # MAP_NORESERVE, without which a process with a large model could not fork

_memories = weakref.WeakValueDictionary[int, mmap.mmap]()  # by address


def make(shape: Sequence[int], dtype: "torch.dtype") -> "torch.Tensor":
    """Returns an empty weight. Whatever does read it finds zeros."""
    import torch

    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE
    memory = mmap.mmap(-1, max(1, math.prod(shape) * dtype.itemsize), flags)
    storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    _memories[storage.data_ptr()] = memory
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, tuple(shape))


def is_empty(tensor: "torch.Tensor") -> bool:
    """Whether a tensor is an empty weight, or a view of one."""
    return _is_dense(tensor) and tensor.is_cpu and tensor.untyped_storage().data_ptr() in _memories


def may_be_empty(tensor: "torch.Tensor") -> bool:
    """Whether a tensor may be replaced by an empty weight: it is large and holds floats.

    Integers may be indices, and a small weight may be a setting, such as a temperature.
    """
    return _is_dense(tensor) and tensor.is_floating_point() and tensor.nbytes >= _SMALLEST_BYTES


def _is_dense(value: Any) -> bool:
    import torch

    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
