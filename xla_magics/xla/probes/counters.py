"""Reads torch_xla's own counters.

torch_xla knows a counter only once it has counted, so one that was renamed would just read 0. On a
version that we have not tested, the cores call `check` first.
"""

import types

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as metrics
from torch_xla import _XLAC

from xla_magics.base.patching import require

_UNCACHED, _CACHED, _TIME = "UncachedCompile", "CachedCompile", "CompileTime"
_TO_CPU, _TO_COPY, _COPY_FROM = "xla::_to_cpu", "xla::_to_copy", "xla::_copy_from"
_SCALAR_READ = "aten::_local_scalar_dense"
_MADE, _FREED = "CreateXlaTensor", "DestroyXlaTensor"
_RUN_TIME, _SHARDED_RUN_TIME = "ExecuteTime", "ExecuteReplicatedTime"
_EAGER_TIME, _EAGER_RUN_TIME = "EagerOpCompileTime", "EagerOpExecuteTime"
_SAMPLES, _NANOSECONDS = 0, 1  # the first two fields of a metric


def check(device: torch.device) -> None:
    """Make each counter that we rely on count, and fail by name if one does not exist."""
    for _ in range(2):
        (torch.ones(1).to(device) + 1).item()
    xm.wait_device_ops()
    known = types.ModuleType("torch_xla's counters")
    vars(known).update(dict.fromkeys(metrics.counter_names() + metrics.metric_names()))
    for name in (_UNCACHED, _CACHED, _TIME, _TO_CPU, _TO_COPY, _COPY_FROM, _SCALAR_READ):
        require(known, name)
    for name in (_MADE, _FREED, _run_time()):
        require(known, name)


def compiles() -> int:
    return _value(_UNCACHED)


def launches() -> int:
    """Return how many graphs have been launched, whether or not they had to be compiled."""
    return _value(_UNCACHED) + _value(_CACHED)


def tensors_made_and_freed() -> int:
    return _value(_MADE) + _value(_FREED)


def has_torch_compiled() -> bool:
    return _value("DynamoExtractCompiledGraph") > 0


def dynamo_runs() -> int:
    """Return how many graphs of `torch.compile` have been run."""
    return int(_total(_SAMPLES, "RunCachedGraphInputData"))


def compile_seconds() -> float:
    return _total(_NANOSECONDS, _TIME, _EAGER_TIME) / 1e9


def open_compiles() -> int:
    """Return how many compilations have begun and not ended: each is timed only at its end."""
    return _value(_UNCACHED) - int(_total(_SAMPLES, _TIME, _EAGER_TIME))


def graphs_done() -> int:
    """Return how many graphs the device has finished."""
    return int(_total(_SAMPLES, _run_time(), _EAGER_RUN_TIME))


def latest_runs() -> list[tuple[float, float]]:
    """Return when the device was given each of its last 1,024 graphs, and when it had run it."""
    known = filter(None, map(metrics.metric_data, (_run_time(), _EAGER_RUN_TIME)))
    samples = (sample for _, _, latest in known for sample in latest)
    return sorted((end - nanoseconds / 1e9, end) for end, nanoseconds in samples)


def count_scalar_read() -> None:
    """Count a read of one number as torch_xla would, where a rehearsal makes it instead."""
    for name in (_TO_CPU, _SCALAR_READ):
        _XLAC._xla_increment_counter(name, 1)


def reads() -> int:
    """Count the copies to the host: by `.item()` and fallbacks, and by `.cpu()` and printing."""
    return _value(_TO_CPU) + _value(_TO_COPY) - _value(_COPY_FROM)


def fallbacks() -> dict[str, int]:
    """Return how often each operator has fallen back on the CPU."""
    return {name: _value(name) for name in metrics.executed_fallback_ops() if name != _SCALAR_READ}


def _run_time() -> str:
    return _SHARDED_RUN_TIME if torch_xla.runtime.is_spmd() else _RUN_TIME


def _total(field: int, *names: str) -> float:
    """Return the sum of one field over these metrics."""
    return float(sum((metrics.metric_data(name) or (0, 0))[field] for name in names))


def _value(name: str) -> int:
    return _XLAC._xla_counter_value(name) or 0
