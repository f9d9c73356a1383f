"""Python functions in place of the kernels of torch's operators."""

import warnings
from typing import Any

import torch

from xla_magics.base.patching import require

_library = torch.library.Library("aten", "IMPL")


def replace_kernels(key: str, with_keyset: bool = False, **kernels: Any) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about replacing a kernel
        for name, kernel in kernels.items():
            _library.impl(
                require(torch.ops.aten, name).default, kernel, key, with_keyset=with_keyset
            )
