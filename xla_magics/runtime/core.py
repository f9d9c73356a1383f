"""One device, and the hooks that tie torch's and torch_xla's calls to it."""

import os
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from xla_magics.figures import join_names
from xla_magics.runtime.gate import Gate
from xla_magics.runtime.hardware import Layout
from xla_magics.runtime.memory import Meter
from xla_magics.runtime.patching import wrap
from xla_magics.runtime.probes import Probe
from xla_magics.runtime.seeds import Seeds
from xla_magics.runtime.weights import Weights
from xla_magics.transfer.pickling import Side

step_marker = torch_xla._XLAC._xla_step_marker  # as it is before `install`, so never counted

_cores: dict[int, "Core"] = {}  # by thread
os.register_at_fork(after_in_child=_cores.clear)  # a DataLoader worker is no core


class Core:
    """Made on the thread that holds the device."""

    def __init__(self, rank: int, layout: Layout, side: Side) -> None:
        self.rank, self.layout, self.side = rank, layout, side
        self.device = torch_xla.device()
        self.thread = threading.get_ident()
        self.meter = Meter(self.device, layout.tpu is not None, layout.spmd)
        self.seeds = Seeds(rank, self.device, layout.ranks > layout.processes)
        self.weights = Weights(side)
        self.gate = Gate()
        self.probe: Probe | None = None
        self.independent = False
        self.xla_failed = False
        self.saving: str | None = None
        self.note: Callable[[str], None] = print
        self.announce: Callable[[], None] = lambda: None
        _cores[self.thread] = self

    def note_continuation(self, names: list[str]) -> None:
        if names:
            self.note(
                f"This run continues from the trained weights in {join_names(names)}. "
                "For a new fold, build the model again."
            )


def current() -> Core | None:
    """The core whose thread this is."""
    return _cores.get(threading.get_ident())


def nearest() -> Core | None:
    """Also from autograd's thread, where DistributedDataParallel calls its collectives."""
    return current() or (next(iter(_cores.values())) if len(_cores) == 1 else None)


def install() -> None:
    _hook_step_boundaries()
    _hook_training()
    _hook_saving()


def _hook_step_boundaries() -> None:
    @wrap(torch_xla._XLAC, "_xla_step_marker")
    def mark_step(original: Any, *args: Any, **kwargs: Any) -> None:
        core = current()
        if core is None or core.probe is None:
            original(*args, **kwargs)
            return
        with core.gate.during("sync"):
            try:
                original(*args, **kwargs)
            except Exception:
                core.xla_failed = True  # even if the cell catches it, the step's tensors are gone
                raise
        core.probe.boundary()

    @wrap(xm, "_run_step_closures")
    def run_closures(original: Any) -> Any:
        core = current()
        if core is None or core.probe is None:
            return original()
        with core.probe.uncounted():
            context = original()
        if core.gate.phase == "running":
            core.gate.after_boundary()
        return context


def _hook_training() -> None:
    first_steps: set[int] = set()

    def before_update(optimizer: Any, *_: Any) -> None:
        if (core := current()) and core.probe:
            core.gate.before_update()
            core.gate.protection += 1
            if core.probe.update(optimizer):
                first_steps.add(id(optimizer))
                core.note_continuation(core.weights.first_update(optimizer))

    def after_update(optimizer: Any, *_: Any) -> None:
        if (core := current()) and core.probe:
            core.gate.protection -= 1
            if id(optimizer) in first_steps:
                first_steps.remove(id(optimizer))
                core.probe.describe_optimizer(optimizer)

    register_optimizer_step_pre_hook(before_update)
    register_optimizer_step_post_hook(after_update)

    @wrap(torch.autograd, "backward")
    def backward(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if (core := current()) and core.probe and getattr(tensors, "is_xla", False):
            core.probe.backward()
        original(tensors, *args, **kwargs)

    @wrap(torch.nn.Module, "_apply")
    def convert(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        before = dict(module._parameters)
        result = original(module, *args, **kwargs)
        if core := current():
            for name, old in before.items():
                if (new := module._parameters.get(name)) is not old:
                    core.weights.follow_move(old, new)
        return result


def _hook_saving() -> None:
    def save(original: Any, *args: Any, **kwargs: Any) -> Any:
        core = current()
        if core is None or core.gate.phase != "running":
            return original(*args, **kwargs)
        target = args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("file_or_path"))
        path = target if isinstance(target, str | os.PathLike) else getattr(target, "name", None)
        with core.gate.during("saving"):
            core.saving = os.path.abspath(path) if isinstance(path, str | os.PathLike) else None
            try:
                core.announce()  # now, because writing may not let the status thread run
                return original(*args, **kwargs)
            finally:
                core.saving = None

    wrap(torch, "save")(save)
    wrap(xm, "save")(save)
