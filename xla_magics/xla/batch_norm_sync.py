"""Gives every core rank 0's batch norm statistics, for each model whose weights they all share.

Rank 0 leaves them in a file and never waits. A collective would hang if one rank had left the loop.
"""

import math
import pickle
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch_xla
from torch.utils.weak import WeakIdKeyDictionary

from xla_magics.base.figures import MIB
from xla_magics.base.frames import name_line
from xla_magics.sharing.values import arrays, buffers
from xla_magics.xla import memory
from xla_magics.xla.device import is_readable

if TYPE_CHECKING:
    from xla_magics.cluster.worker.core import Core

_PASS_SECONDS = 5.0  # replicas are within a step of each other
_POLL_SECONDS = 0.002
_COMPARED_BYTES = 64 * MIB  # of one model's weights, the smallest first
_KEPT_LETTERS = 4

# Rank 0's statistics, by the digest of a model's weights. Copies of one model share a digest.
_Letter = dict[bytes, list[list[Any]]]


class BatchNormSync:
    def __init__(self, core: "Core") -> None:
        self._core = core
        self._letters: list[Path] = []
        self.changes = 0  # the updates and the training calls of a layer, which a pass compares

    def begin_run(self) -> None:
        self._is_replica = self._core.layout.ranks > 1 and not self._core.independent
        self._changes_at_start = self.changes
        self._changes_at_update, self._collectives_at_update = self.changes, 0
        # Running means, each with its version: those that a training call has made this core's
        # own, and all of them when the updates began.
        self._own = WeakIdKeyDictionary()
        self._before_updates: WeakIdKeyDictionary | None = None

    def after_update(self) -> None:
        self.changes += 1
        self._changes_at_update = self.changes
        self._collectives_at_update = self._core.gate.progress.collectives
        if self._before_updates is None and self._is_replica and self._core.rank:
            models = _models(self._core.device)
            tensors = (each for _, statistics in models for each in statistics)
            self._before_updates = WeakIdKeyDictionary({each: each._version for each in tensors})

    def before_layer(self, running_mean: Any, is_training: bool) -> None:
        self.changes += is_training
        if self._core.rank == 0 or not self._is_replica:  # its own are the right ones
            return
        if is_training:
            self._own[running_mean] = running_mean._version
        elif self._collectives_at_update and self._is_unshared(running_mean):
            self._own.clear()
            self._before_updates = WeakIdKeyDictionary()
            self._core.note(
                f"The evaluation at {name_line(self._core.line() or 0)} uses each core's own "
                "batch norm statistics, so its results are not those of the saved model. "
                "Before it, call on every core: xm.collective_broadcast([*model.buffers()])"
            )

    def _is_unshared(self, running_mean: Any) -> bool:
        """Whether training has made a layer's statistics this core's own."""
        version = running_mean._version
        if running_mean in self._own:  # batch norm leaves the version alone; a broadcast does not
            return bool(self._own.pop(running_mean) == version)
        # An EMA copies them in. After a further collective, they may have been broadcast.
        is_copied = (self._before_updates or {}).get(running_mean, version) != version
        return is_copied and self._core.gate.progress.collectives == self._collectives_at_update

    def end_pass(self, changes_before: int) -> None:
        if self.changes > changes_before:
            self._share(self._moment(), _PASS_SECONDS)

    def leave_pass(self, changes_before: int) -> None:
        """By `break`, where a read might launch a collective on this core alone."""
        if self.changes > changes_before and self._is_replica and _models(self._core.device):
            self._post(self._moment(), {})

    def end_cell(self) -> None:
        if self.changes > self._changes_at_start:
            self._share("end", math.inf)

    def leave_cell(self) -> None:
        self._post("end", {})

    def _moment(self) -> str:
        """A name for the end of this pass, which is the same on every core."""
        return f"{self._core.gate.progress.updates} {self.changes - self._changes_at_update}"

    def _share(self, moment: str, patience: float) -> None:
        core = self._core
        if not self._is_replica or core.launches.is_mismatched:
            return
        models = [(own, _compared_weights(model)) for model, own in _models(core.device)]
        if not models:
            return
        assert core.probe
        core.meter.wait_for_device()
        if not all(is_readable(each) for model in models for part in model for each in part):
            torch_xla.sync()
        with core.probe.uncounted():
            digested = [(_digest(weights, own), own) for own, weights in models]
            if core.rank == 0:
                letter: _Letter = {}
                for digest, statistics in digested:
                    letter.setdefault(digest, []).append([each.cpu() for each in statistics])
                self._post(moment, letter)
            elif letter := self._receive(moment, patience):
                for digest, statistics in digested:
                    self._take(statistics, letter.get(digest, []))
                self._before_updates = None

    def _take(self, statistics: list[Any], alike: list[list[Any]]) -> None:
        """Takes the first of rank 0's models that have the same weights, if it has any."""
        for buffer in statistics:
            self._own.pop(buffer, None)
        for buffer, value in zip(statistics, alike.pop(0) if alike else (), strict=False):
            buffer.copy_(value)

    def _path(self, moment: str) -> Path:
        return Path(
            self._core.objects.core_heap.folder, f"{self._core.filename} statistics {moment}"
        )

    def _post(self, moment: str, letter: _Letter) -> None:
        if self._core.rank or not self._is_replica:
            return
        if (path := self._path(moment)) in self._letters and not letter:
            return
        draft = self._path("draft")
        draft.write_bytes(pickle.dumps(letter))
        self._letters.append(draft.replace(path))
        if len(self._letters) > _KEPT_LETTERS:
            self._letters.pop(0).unlink(missing_ok=True)

    def _receive(self, moment: str, patience: float) -> _Letter:
        gate, path, deadline = self._core.gate, self._path(moment), time.monotonic() + patience
        phase, gate.phase = gate.phase, "waiting"
        while not (path.exists() or gate.is_due_to_stop) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        gate.phase = phase
        return pickle.loads(path.read_bytes()) if path.exists() else {}


def _models(device: Any) -> list[tuple[Any, list[Any]]]:
    """Each outermost module that keeps statistics on the device, with them, in order of arrival."""
    modules = [
        each for reference in memory.modules.valuerefs() if (each := reference()) is not None
    ]
    if not any(map(_keeps_statistics, modules)):
        return []
    inner = {id(child) for module in modules for child in module._modules.values()}
    outermost = (module for module in modules if id(module) not in inner)
    return [
        (module, statistics)
        for module in outermost
        if (statistics := _statistics_of(module)) and statistics[0].device == device
    ]


def _keeps_statistics(module: Any) -> bool:
    return "running_mean" in module._buffers and arrays.is_on_device(module.running_mean)


def _statistics_of(model: Any) -> list[Any]:
    """Not the count of batches: it is equal, and writing it would compile the step anew."""
    layers = filter(_keeps_statistics, model.modules())
    tensors = (each for layer in layers for each in layer.buffers(recurse=False))
    return [each for each in tensors if each.is_xla and each.is_floating_point()]


def _compared_weights(model: Any) -> list[Any]:
    compared, size = [], 0
    for weight in sorted((each for each in model.parameters() if each.is_xla), key=arrays.size_of):
        compared.append(weight)
        size += arrays.size_of(weight)
        if size > _COMPARED_BYTES:
            break
    return compared


def _digest(weights: list[Any], statistics: list[Any]) -> bytes:
    """Equal for two models that have the same weights, and statistics of the same shapes."""
    values = [arrays.digest(weight.detach().cpu()) for weight in weights]
    return buffers.digest(repr((values, [each.shape for each in statistics])).encode())
