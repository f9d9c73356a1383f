"""Imports made before a fork, so that the forks share their time and their pages."""

import contextlib
import importlib
import warnings
from collections.abc import Iterable

from xla_magics.integrations.registry import INTEGRATIONS

_PACKAGES = {package for each in INTEGRATIONS if each.is_preloaded for package in each.packages}


def preload(names: Iterable[str]) -> list[str]:
    """Import those that are worth it, and return them. A name may be a module's attribute."""
    chosen = [name for name in names if name.partition(".")[0] in _PACKAGES]
    for name in chosen:
        # The cell imports it again, and fails there with a proper traceback.
        with contextlib.suppress(Exception), warnings.catch_warnings():
            parent, _, attribute = name.rpartition(".")
            if not (parent and hasattr(importlib.import_module(parent), attribute)):
                importlib.import_module(name)
    return chosen
