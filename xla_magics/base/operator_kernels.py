"""Puts Python functions in place of the kernels of torch's operators.

A kernel is what torch's dispatcher runs for one operator under one dispatch key, such as "XLA".
It is no attribute that `patching.wrap` could replace, so it is registered with `torch.library`.
Each operator is still looked up through `patching.require`, which records it among our patches and
fails by name if it has gone. The caller says which behaviour of torch or torch_xla needs the patch.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from xla_magics.base.patching import require


def find_operator(name: str, namespace: str = "aten") -> torch._ops.OpOverload:
    """Return the operator with this name, and record it among our patches.

    The name may end in that of an overload, as `random_.from` does.
    """
    operator_name, _, overload = name.partition(".")
    overloads = require(getattr(torch.ops, namespace), operator_name)
    return getattr(overloads, overload or "default")


def replace_kernels(
    key: str, with_keyset: bool = False, namespace: str = "aten", **kernels: Callable[..., Any]
) -> None:
    """Make each function the kernel, under a dispatch key, of the operator that its keyword names.

    With `with_keyset`, a kernel first gets the call's dispatch keys, so that it can pass it on.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns when a kernel is replaced
        for name, kernel in kernels.items():
            operator = find_operator(name, namespace)
            _library(namespace).impl(operator, kernel, key, with_keyset=with_keyset)


@functools.cache
def _library(namespace: str) -> torch.library.Library:
    """Return the owner of our kernels in a namespace. torch removes them if it is ever freed."""
    return torch.library.Library(namespace, "IMPL")
