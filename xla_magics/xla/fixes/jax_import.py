"""Lets torch_xla use JAX only if the user has imported it.

torch_xla 2.8 imports JAX on every batch to name a scope, and warns each time if it cannot.
"""

import sys
from types import ModuleType

from xla_magics.base.import_patches import on_import
from xla_magics.base.patching import replace


def install() -> None:
    on_import("torch_xla.debug.profiler", _leave_jax_alone)
    on_import("torch_xla.distributed.spmd.xla_sharding", _leave_jax_alone)


def _leave_jax_alone(module: ModuleType) -> None:
    replace(module, maybe_get_jax=lambda **_: sys.modules.get("jax"))
