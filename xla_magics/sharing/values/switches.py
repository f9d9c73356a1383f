"""torch's switches that change numbers: the only state of a library that both sides share."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

Switches = dict[tuple[str, str], Any]  # by module and setter

# The name of each switch's getter, by its module and setter.
GETTERS = {
    ("torch", "set_default_dtype"): "get_default_dtype",
    ("torch", "set_grad_enabled"): "is_grad_enabled",
    ("torch", "set_deterministic_debug_mode"): "get_deterministic_debug_mode",
    ("torch_xla.backends", "set_mat_mul_precision"): "get_mat_mul_precision",
}


def read() -> Switches:
    """Returns the switches of the modules that this process has imported."""
    found: Switches = {}
    for (module_name, setter), getter in GETTERS.items():
        if get := getattr(sys.modules.get(module_name), getter, None):
            found[module_name, setter] = get()
    return found


def write(switches: Switches) -> None:
    """Set the switches, importing their modules if need be."""
    for (module_name, setter), value in switches.items():
        _write_one(module_name, setter, value, importlib.import_module(module_name))


def write_once_imported(switches: Switches) -> None:
    """Set each switch once its module is imported: the kernel imports only what the user does."""
    for (module_name, setter), value in switches.items():
        write_it = functools.partial(_write_one, module_name, setter, value)
        register_post_import_hook(write_it, module_name)


def _write_one(module_name: str, setter: str, value: object, module: ModuleType) -> None:
    if getattr(module, GETTERS[module_name, setter])() != value:
        getattr(module, setter)(value)
