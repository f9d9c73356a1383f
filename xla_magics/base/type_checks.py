"""Type checks that import no library, and run none of a value's own code."""

import sys
from typing import Any


def is_a(value: Any, module: str, name: str) -> bool:
    """Whether a value is an instance of `module.name`, without importing that module."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and issubclass(type(value), kind)


def is_kind(value: Any, kinds: Any) -> bool:
    """`isinstance`, except that it never wakes a lazy proxy by reading its `__class__`."""
    return issubclass(type(value), kinds)


def has_weights_on_device(model: Any) -> bool:
    """Whether any parameter of a torch module is on an XLA device."""
    return any(weight.is_xla for weight in model.parameters())
