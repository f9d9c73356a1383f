"""torch's switches that change numbers: the only state of a library that both sides share."""

import functools
import importlib
import sys
from typing import Any

from wrapt import register_post_import_hook

Switches = dict[tuple[str, str], Any]  # by module and setter

GETTERS = {
    ("torch", "set_default_dtype"): "get_default_dtype",
    ("torch", "set_grad_enabled"): "is_grad_enabled",
    ("torch", "set_deterministic_debug_mode"): "get_deterministic_debug_mode",
    ("torch_xla.backends", "set_mat_mul_precision"): "get_mat_mul_precision",
}


def read() -> Switches:
    """Of the modules that this process has imported."""
    found = {key: getattr(sys.modules.get(key[0]), name, None) for key, name in GETTERS.items()}
    return {key: get() for key, get in found.items() if get}


def write(switches: Switches) -> None:
    for key, value in switches.items():
        _write_one(key, value, importlib.import_module(key[0]))


def write_once_imported(switches: Switches) -> None:
    """For the kernel, which imports only what the notebook does."""
    for key, value in switches.items():
        register_post_import_hook(functools.partial(_write_one, key, value), key[0])


def _write_one(key: tuple[str, str], value: Any, module: Any) -> None:
    if getattr(module, GETTERS[key])() != value:
        getattr(module, key[1])(value)
