"""Imports made before a fork, so that the forks share their time and their pages."""

import importlib
import warnings
from collections.abc import Iterable

from xla_magics.base.debug_log import Suppressed
from xla_magics.integrations.registry import INTEGRATIONS

_PACKAGES = {package for each in INTEGRATIONS if each.is_preloaded for package in each.packages}


def preload(names: Iterable[str]) -> list[str]:
    """Import those that are worth it, and return them. A name may be a module's attribute."""
    chosen = [name for name in names if name.partition(".")[0] in _PACKAGES]
    for name in chosen:
        # The cell imports it again, and fails there with a proper traceback. `catch_warnings`
        # drops the warning filters that an import adds.
        with Suppressed(Exception, doing=f"preloading {name}"), warnings.catch_warnings():
            _import(name)
    return chosen


def _import(name: str) -> None:
    """Import a module, or read a module's attribute, which makes a lazy package load it."""
    parent, _, attribute = name.rpartition(".")
    if parent and hasattr(importlib.import_module(parent), attribute):
        return
    importlib.import_module(name)
