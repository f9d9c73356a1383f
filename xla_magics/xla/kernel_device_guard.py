"""Keeps one cell from starting XLA in the kernel.

The kernel is never given the TPU: a process that has held the chips keeps them for good, and cannot
launch cores again. torch_xla 2.8 has no switch that forbids its runtime, so the calls that would
start it are wrapped for as long as the cell runs.
"""

import contextlib
import re
import traceback
from collections.abc import Callable, Collection, Iterator
from types import CodeType
from typing import Any

from wrapt import register_post_import_hook

from xla_magics.base.patching import replace, wrap

# Those of `_XLAC`'s functions that start the runtime, and need no tensor on the device.
_STARTERS = re.compile(
    r"device|process|rng_seed|step_marker|sync_live|computation_client|memory_info|metrics_report"
)


class _Refused(BaseException):
    """The cell asked for the device. No `except Exception` that falls back on the CPU hides it."""


def run(code: CodeType, namespace: dict[str, Any], given: Collection[str]) -> int:
    """Run the code, and return the line that needed the device or a `given` name, or else 0."""
    __tracebackhide__ = True
    try:
        with _refusing_the_device():
            exec(code, namespace)
    except (_Refused, NameError) as error:
        if isinstance(error, NameError) and error.name not in given:
            raise
        frames = traceback.extract_tb(error.__traceback__)
        return next(f.lineno or 1 for f in reversed(frames) if f.filename == code.co_filename)
    return 0


@contextlib.contextmanager
def _refusing_the_device() -> Iterator[None]:
    """Refuse the device meanwhile, also if torch_xla is imported only now.

    Nothing stays patched.
    """
    is_open = True

    def refuse(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if is_open:
            raise _Refused
        return original(*args, **kwargs)

    def guard(torch_xla: Any) -> None:
        if is_open and not torch_xla._XLAC._xla_runtime_is_initialized():
            own = vars(torch_xla._XLAC)
            names = [name for name in own if _STARTERS.search(name) and callable(own[name])]
            stack.callback(replace, torch_xla._XLAC, **{name: own[name] for name in names})
            wrap(torch_xla._XLAC, *names)(refuse)
            stack.enter_context(_refusing_tensors())

    with contextlib.ExitStack() as stack:
        # Not `on_import`, which would let the cell go on unguarded if this failed.
        register_post_import_hook(guard, "torch_xla")
        try:
            yield
        finally:
            is_open = False


def _refusing_tensors() -> Any:
    """Return a torch function mode that refuses any call which names an XLA device."""
    import torch

    def is_device(value: object) -> bool:
        return isinstance(value, str | torch.device) and str(value).partition(":")[0] == "xla"

    class Refusing(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = kwargs or {}
            if func is not torch.device and any(map(is_device, (*args, *kwargs.values()))):
                raise _Refused
            return func(*args, **kwargs)

    return Refusing()
