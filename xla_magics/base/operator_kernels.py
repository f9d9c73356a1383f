"""Python functions in place of the kernels of torch's operators."""

import functools
import warnings
from typing import Any

import torch

from xla_magics.base.patching import require

_library = functools.cache(torch.library.Library)  # kept, since its kernels go with it


def find_operator(name: str, namespace: str = "aten") -> Any:
    """An operator by its name, which may end in an overload's, as `random_.from` does."""
    name, _, overload = name.partition(".")
    return getattr(require(getattr(torch.ops, namespace), name), overload or "default")


def replace_kernels(
    key: str, with_keyset: bool = False, namespace: str = "aten", **kernels: Any
) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about replacing a kernel
        for name, kernel in kernels.items():
            operator = find_operator(name, namespace)
            _library(namespace, "IMPL").impl(operator, kernel, key, with_keyset=with_keyset)
