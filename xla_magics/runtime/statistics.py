"""Batch norm's statistics, which each core keeps for itself: all get rank 0's after training.

Rank 0 leaves them in a file and never waits. A collective would hang if one rank had left the loop.
"""

import math
import pickle
import time
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch_xla
from torch.utils.weak import WeakIdKeyDictionary

from xla_magics.base.places import name_line
from xla_magics.runtime import memory
from xla_magics.runtime.device import is_readable
from xla_magics.runtime.weights import optimizer_weights

if TYPE_CHECKING:
    from xla_magics.runtime.core import Core

_PASS_SECONDS = 5.0  # replicas are within a step of each other
_POLL_SECONDS = 0.002
_COMPARED_WEIGHTS = 4
_KEPT_LETTERS = 4


class Statistics:
    def __init__(self, core: "Core") -> None:
        self._core = core
        self._letters: list[Path] = []

    def begin_run(self) -> None:
        self._is_replica = self._core.layout.ranks > 1 and not self._core.independent
        # For each optimizer, the layers that it trains around, and its smallest weights.
        self._trained: list[tuple[list[weakref.ref[Any]], list[weakref.ref[Any]]]] = []
        self._own = WeakIdKeyDictionary()  # the running means that only this core has, by version

    def after_first_update(self, optimizer: Any) -> None:
        weights = [weight for weight in optimizer_weights(optimizer) if weight.is_xla]
        modules = [*memory.modules.values()] if self._is_replica and weights else []
        if not any(map(_keeps_statistics, modules)):
            return
        places = {id(weight): place for place, weight in enumerate(weights)}
        models = {}  # under keys that sort alike on every core
        for module in modules:
            if own := [places[id(each)] for each in module.parameters() if id(each) in places]:
                models[min(own), -len([*module.modules()])] = module
        layers = dict.fromkeys(each for key in sorted(models) for each in models[key].modules())
        compared = sorted(weights, key=lambda w: (w.grad is None, w.numel()))[:_COMPARED_WEIGHTS]
        kept = [*map(weakref.ref, filter(_keeps_statistics, layers))]
        if kept:
            self._trained.append((kept, [*map(weakref.ref, compared)]))

    def before_layer(self, running_mean: Any, is_training: bool) -> None:
        """Batch norm leaves the version alone, so a new one is the user's own broadcast."""
        if self._core.rank == 0 or not self._is_replica:  # its own are the right ones
            return
        if is_training:
            self._own[running_mean] = running_mean._version
        elif self._own.pop(running_mean, None) == running_mean._version:
            layers = (layer for layers, _ in self._groups() for layer in layers)
            if any(layer.running_mean is running_mean for layer in layers):
                self._own.clear()
                self._core.note(
                    f"The evaluation at {name_line(self._core.line() or 0)} uses each core's own "
                    "batch norm statistics, so its results are not those of the saved model. "
                    "Before it, call on every core: xm.collective_broadcast([*model.buffers()])"
                )

    def end_pass(self) -> None:
        self._share(str(self._core.gate.progress.updates), _PASS_SECONDS)

    def leave_pass(self) -> None:
        """By `break`, where a read might launch a collective on this core alone."""
        if self._groups():
            self._post(str(self._core.gate.progress.updates), [])

    def end_cell(self) -> None:
        self._share("end", math.inf)

    def leave_cell(self) -> None:
        self._post("end", [])

    def _groups(self) -> list[tuple[list[Any], list[Any]]]:
        if not self._core.gate.progress.collectives:  # they have not trained together
            return []
        return [(_living(layers), _living(weights)) for layers, weights in self._trained]

    def _share(self, moment: str, patience: float) -> None:
        core, groups = self._core, self._groups()
        if not any(layers for layers, _ in groups) or core.launches.is_mismatched:
            return
        assert core.probe
        tensors = [(_buffers(layers), weights) for layers, weights in groups]
        core.meter.wait_for_device()
        if not all(is_readable(each) for group in tensors for part in group for each in part):
            torch_xla.sync()
        with core.probe.uncounted():
            if core.rank == 0:
                self._post(
                    moment, [(_read(buffers), _read(weights)) for buffers, weights in tensors]
                )
                return
            for (buffers, weights), (values, theirs) in zip(
                tensors, self._receive(moment, patience), strict=False
            ):
                is_alike = [b.shape for b in buffers] == [value.shape for value in values]
                is_joint = is_alike and all(map(torch.equal, _read(weights), theirs))
                for buffer, value in zip(buffers, values, strict=False):
                    self._own.pop(buffer, None)
                    if is_joint:
                        buffer.copy_(value)

    def _path(self, moment: str) -> Path:
        return Path(self._core.keeper.replica.folder, f"{self._core.filename} statistics {moment}")

    def _post(self, moment: str, values: list[Any]) -> None:
        path = self._path(moment)
        if self._core.rank or not self._is_replica or (path in self._letters and not values):
            return
        draft = self._path("draft")
        draft.write_bytes(pickle.dumps(values))
        self._letters.append(draft.replace(path))
        if len(self._letters) > _KEPT_LETTERS:
            self._letters.pop(0).unlink(missing_ok=True)

    def _receive(self, moment: str, patience: float) -> list[Any]:
        gate, path, deadline = self._core.gate, self._path(moment), time.monotonic() + patience
        phase, gate.phase = gate.phase, "waiting"
        while not (path.exists() or gate.is_due_to_stop) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        gate.phase = phase
        return pickle.loads(path.read_bytes()) if path.exists() else []


def _keeps_statistics(module: Any) -> bool:
    return getattr(module._buffers.get("running_mean"), "is_xla", False)


def _living(references: list[weakref.ref[Any]]) -> list[Any]:
    return [each for reference in references if (each := reference()) is not None]


def _buffers(layers: list[Any]) -> list[Any]:
    """Not the count of batches: it is equal, and writing it would compile the step anew."""
    buffers = (each for layer in layers for each in layer.buffers(recurse=False))
    return [each for each in buffers if each.is_xla and each.is_floating_point()]


def _read(tensors: list[Any]) -> list[Any]:
    return [tensor.detach().cpu() for tensor in tensors]
