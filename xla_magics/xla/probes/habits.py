"""Code that runs without an error and wastes the run: for a GPU, or for a single process."""

import builtins
import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch

from xla_magics.base.frames import cell_line, frames, is_users_file, package_of
from xla_magics.base.patching import wrap, wrap_everywhere
from xla_magics.integrations.registry import INTEGRATIONS
from xla_magics.xla import current_core
from xla_magics.xla.probes import counters

_MOST_FILES = 1000
_WRAPPERS = ("torch", "xla_magics", "typing_extensions", "warnings")  # the last two: deprecations
_NO_CUDA = (
    "this code asks for CUDA, and the cores have no GPU. Write `.to(device)` for `.cuda()` or "
    '`.to("cuda")`, with the `device` that the cell is given, and remove calls to `torch.cuda`.'
)


def install() -> None:
    _hook_gpu_code()
    for library in INTEGRATIONS:
        library.observe_generation(_generating)


def hook_writes() -> None:
    wrap_everywhere([(builtins, "open", _open)])
    for library in INTEGRATIONS:
        library.patch_file_writers(note_written)


def note_written(path: Any, opened: Any = None) -> None:
    core = current_core()
    if core and core.probe and isinstance(path, str | os.PathLike):
        written, place = core.probe.activity.written, os.path.abspath(path)
        if len(written) < _MOST_FILES and not str(place).startswith(("/dev/", "/proc/", "/sys/")):
            written.setdefault(str(place), core.line())
            if opened is not None:
                core.stops.open_files.add(opened)


def _open(original: Any, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
    opened = original(file, mode, *args, **kwargs)
    if "w" in mode:
        note_written(file, opened)
    return opened


def _hook_gpu_code() -> None:
    @wrap(torch.cuda, "_lazy_init")
    def start_cuda(original: Any) -> None:
        try:
            original()
        except (RuntimeError, AssertionError) as error:  # torch blames the fork, or its own build
            raise type(error)(_NO_CUDA) from None

    @wrap(torch.autocast, "__init__")
    def autocast(original: Any, self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        is_on, core = args[1] if args[1:] else kwargs.get("enabled", True), current_core()
        if is_on and core and core.probe and not core.autocast:
            # "cpu" is what `"cuda" if … else "cpu"` gives.
            is_fallback = device_type == "cpu" and core.probe.activity.updates.on_device
            if device_type == "cuda" or is_fallback:
                _note_gpu_code("autocast")
        original(self, device_type, *args, **kwargs)

    @wrap(torch.amp.GradScaler, "scale")
    def scale(original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        _note_gpu_code("GradScaler" if scaler.is_enabled() else "idle GradScaler")
        return original(scaler, *args, **kwargs)

    @wrap(torch.nn.DataParallel, "__init__")
    def replicate(original: Any, *args: Any, **kwargs: Any) -> None:
        _note_gpu_code("DataParallel")
        original(*args, **kwargs)


def _note_gpu_code(name: str) -> None:
    """Only the user's own: libraries ask for CUDA's autocast just in case."""
    core = current_core()
    if core and core.probe and name not in core.probe.activity.gpu_code:
        callers = (f for f in frames(sys._getframe()) if package_of(f) not in _WRAPPERS)
        if (caller := next(callers, None)) and is_users_file(caller.f_code.co_filename):
            core.probe.activity.gpu_code[name] = cell_line(core.filename)


@contextlib.contextmanager
def _generating() -> Iterator[None]:
    """Counts the compilations that a library makes while it generates text."""
    core, before = current_core(), counters.compiles()
    try:
        yield
    finally:
        if core and core.probe:
            compiles = core.probe.activity.compiles
            compiles.in_generate += counters.compiles() - before
            compiles.generate_line = compiles.generate_line or core.line()
