"""Notices code that was written for a GPU, and runs on a core without doing what it should.

torch 2.8 has no hook for any of these calls, so each is wrapped.
"""

import sys
from collections.abc import Callable
from typing import Any, Protocol

import torch

from xla_magics.base.frames import cell_line, frames, is_users_file, package_of
from xla_magics.base.patching import wrap
from xla_magics.training.events import Activity
from xla_magics.xla.fixes.autocast import Autocast

_WRAPPERS = ("torch", "xla_magics", "typing_extensions", "warnings")  # the last two: deprecations
_NO_CUDA = (
    "this code asks for CUDA, and the cores have no GPU. Write `.to(device)` for `.cuda()` or "
    '`.to("cuda")`, with the `device` that the cell is given, and remove calls to `torch.cuda`.'
)


class GpuCodeRun(Protocol):
    """What this probe needs of a run."""

    activity: Activity
    filename: str
    autocast: Autocast | None  # that of `--bf16`, which makes up for CUDA's


def install(run_here: Callable[[], GpuCodeRun | None]) -> None:
    @wrap(torch.cuda, "_lazy_init")
    def start_cuda(original: Callable[..., Any]) -> None:
        """Say what to write instead. torch's own error blames the fork, or its build."""
        try:
            original()
        except (RuntimeError, AssertionError) as error:
            raise type(error)(_NO_CUDA) from None

    @wrap(torch.autocast, "__init__")
    def autocast(
        original: Callable[..., Any], self: object, device_type: str, *args: Any, **kwargs: Any
    ) -> None:
        is_enabled = args[1] if len(args) > 1 else kwargs.get("enabled", True)
        run = run_here()
        if is_enabled and run and not run.autocast:
            # "cpu" is what `"cuda" if … else "cpu"` gives.
            is_fallback = device_type == "cpu" and run.activity.updates.on_device
            if device_type == "cuda" or is_fallback:
                _note_use(run, "autocast")
        original(self, device_type, *args, **kwargs)

    @wrap(torch.amp.GradScaler, "scale")
    def scale(
        original: Callable[..., Any], scaler: torch.amp.GradScaler, *args: Any, **kwargs: Any
    ) -> Any:
        _note_use(run_here(), "GradScaler" if scaler.is_enabled() else "idle GradScaler")
        return original(scaler, *args, **kwargs)

    @wrap(torch.nn.DataParallel, "__init__")
    def replicate(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        _note_use(run_here(), "DataParallel")
        original(*args, **kwargs)


def _note_use(run: GpuCodeRun | None, name: str) -> None:
    """Record a use by the user's own code. Libraries ask for CUDA's autocast just in case."""
    if run is None or name in run.activity.gpu_code:
        return
    callers = (frame for frame in frames(sys._getframe()) if package_of(frame) not in _WRAPPERS)
    caller = next(callers, None)
    if caller and is_users_file(caller.f_code.co_filename):
        run.activity.gpu_code[name] = cell_line(run.filename)
