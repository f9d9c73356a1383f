"""Type checks that import no library, and run none of a value's own code."""

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn


def is_a(value: object, module: str, name: str) -> bool:
    """Whether a value is an instance of `module.name`, without importing that module."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and issubclass(type(value), kind)


def is_kind(value: object, kinds: Any) -> bool:
    """Whether a value is an instance of a class, or of one in a union or tuple of classes.

    Unlike `isinstance`, this never reads the value's `__class__`, which would make a lazy proxy
    load its object.
    """
    return issubclass(type(value), kinds)


def has_weights_on_device(model: "nn.Module") -> bool:
    """Whether any parameter of a torch module is on an XLA device."""
    return any(weight.is_xla for weight in model.parameters())
