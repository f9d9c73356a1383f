"""torch_xla's own counters. It knows one only once it has counted, so a wrong name reads 0."""

import types
from typing import Any

import torch
import torch_xla.debug.metrics as metrics

from xla_magics.base.patching import require

_UNCACHED, _CACHED, _TIME = "UncachedCompile", "CachedCompile", "CompileTime"
_TO_CPU, _TO_COPY, _COPY_FROM = "xla::_to_cpu", "xla::_to_copy", "xla::_copy_from"
_SCALAR_READ = "aten::_local_scalar_dense"


def check(device: Any) -> None:
    """Make each of them count."""
    for _ in range(2):
        (torch.ones(1).to(device) + 1).item()
    known = types.ModuleType("torch_xla's counters")
    vars(known).update(dict.fromkeys(metrics.counter_names() + metrics.metric_names()))
    for name in (_UNCACHED, _CACHED, _TIME, _TO_CPU, _TO_COPY, _COPY_FROM, _SCALAR_READ):
        require(known, name)


def compiles() -> int:
    return _value(_UNCACHED)


def launches() -> int:
    return _value(_UNCACHED) + _value(_CACHED)


def compile_seconds() -> float:
    return float((metrics.metric_data(_TIME) or (0, 0))[1]) / 1e9


def reads() -> int:
    """`.item()` and fallbacks, then `.cpu()` and printing."""
    return _value(_TO_CPU) + _value(_TO_COPY) - _value(_COPY_FROM)


def fallbacks() -> dict[str, int]:
    return {name: _value(name) for name in metrics.executed_fallback_ops() if name != _SCALAR_READ}


def _value(name: str) -> int:
    return metrics.counter_value(name) or 0
