"""Gives every core rank 0's batch norm statistics, for each model whose weights they all share.

Rank 0 leaves them in a file and never waits. A collective would hang if one rank had left the loop.
"""

import math
import pickle
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

import torch
import torch_xla
from torch.utils.weak import WeakIdKeyDictionary

from xla_magics.base.figures import MIB
from xla_magics.base.frames import name_line
from xla_magics.sharing.values import arrays, buffers
from xla_magics.training.events import Progress
from xla_magics.xla import memory
from xla_magics.xla.device import is_readable

_PASS_SECONDS = 5.0  # to wait for rank 0, which is within a step of the others
_FINGERPRINT_BYTES = 64 * MIB
_KEPT_FILES = 4

_Statistics = list[torch.Tensor]  # the running means and variances of one model
# Rank 0's statistics, by the digest of a model's weights. Copies of one model share a digest.
_Posted = dict[bytes, list[_Statistics]]


class BatchNormCore(Protocol):
    """What sharing the statistics needs of a core."""

    rank: int
    folder: str  # which all cores share
    filename: str  # of the cell that is running

    @property
    def progress(self) -> Progress:
        """The collectives and the updates of this run so far."""

    @property
    def is_mismatched(self) -> bool:
        """Whether the cores have met in different collectives, after which no value is real."""

    def line(self) -> int | None:
        """Return the line at which the cell stands."""

    def note(self, text: str) -> None:
        """Show the user a note."""

    def uncounted(self) -> AbstractContextManager[None]:
        """Count the reads and syncs meanwhile as no part of a step."""

    def wait_for_device(self) -> None:
        """Wait until the device has run every graph that was launched."""

    def wait_until(self, is_done: Callable[[], bool], seconds: float) -> None:
        """Wait on the host, at most this long, or until a stop."""


class BatchNormSync:
    """Shares the statistics at the end of each pass over a loader, and of the cell."""

    def __init__(self, core: BatchNormCore, device: torch.device) -> None:
        self._core = core
        self._device = device
        self._files: list[Path] = []
        self.changes = 0  # the updates and the training calls of a layer, which a pass compares

    def begin_run(self, is_replica: bool) -> None:
        """Begin a run. Only a replica, which trains one model with other cores, shares anything."""
        self._is_replica = is_replica
        self._changes_at_start = self._changes_at_update = self.changes
        self._collectives_at_update = 0
        # Running means, each with its version: those that a training call has made this core's
        # own, and all of them when the updates began.
        self._own = WeakIdKeyDictionary()
        self._before_updates: WeakIdKeyDictionary | None = None

    def after_update(self) -> None:
        self.changes += 1
        self._changes_at_update = self.changes
        self._collectives_at_update = self._core.progress.collectives
        if self._before_updates is None and self._is_replica and self._core.rank != 0:
            tensors = (each for _, statistics in _models(self._device) for each in statistics)
            self._before_updates = WeakIdKeyDictionary({each: each._version for each in tensors})

    def before_layer(self, running_mean: torch.Tensor, is_training: bool) -> None:
        """Note a call of a layer, and warn if it evaluates with this core's own statistics."""
        if is_training:
            self.changes += 1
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

    def _is_unshared(self, running_mean: torch.Tensor) -> bool:
        """Whether training has made a layer's statistics this core's own."""
        version = running_mean._version
        if running_mean in self._own:  # batch norm leaves the version alone; a broadcast does not
            return bool(self._own.pop(running_mean) == version)
        # An EMA copies them in. After a further collective, they may have been broadcast.
        is_copied = (self._before_updates or {}).get(running_mean, version) != version
        return is_copied and self._core.progress.collectives == self._collectives_at_update

    def end_pass(self, changes_before: int) -> None:
        """Share the statistics, if `changes` has risen since the pass began."""
        if self.changes > changes_before:
            self._share(self._moment(), _PASS_SECONDS)

    def leave_pass(self, changes_before: int) -> None:
        """Tell the other cores not to wait, since this one has left its pass by `break`.

        Nothing is shared, because a read here might launch a collective on this core alone.
        """
        if self.changes > changes_before and self._is_replica and _models(self._device):
            self._post(self._moment(), {})

    def end_cell(self) -> None:
        if self.changes > self._changes_at_start:
            self._share("end", math.inf)

    def leave_cell(self) -> None:
        """Tell the other cores not to wait, unless `end_cell` has posted the statistics."""
        self._post("end", {})

    def _moment(self) -> str:
        """Return a name for the end of this pass, which is the same on every core."""
        return f"{self._core.progress.updates} {self.changes - self._changes_at_update}"

    def _share(self, moment: str, seconds: float) -> None:
        """Post the statistics on rank 0. On another rank, wait this long for them and take them."""
        core = self._core
        if not self._is_replica or core.is_mismatched:
            return
        models = [(own, _fingerprint_weights(model)) for model, own in _models(self._device)]
        if not models:
            return
        core.wait_for_device()
        if not all(is_readable(each) for model in models for part in model for each in part):
            torch_xla.sync()
        with core.uncounted():
            digested = [(_digest(weights, own), own) for own, weights in models]
            if core.rank == 0:
                posted: _Posted = {}
                for digest, statistics in digested:
                    posted.setdefault(digest, []).append([each.cpu() for each in statistics])
                self._post(moment, posted)
            elif posted := self._receive(moment, seconds):
                for digest, statistics in digested:
                    self._take(statistics, posted.get(digest, []))
                self._before_updates = None

    def _take(self, statistics: list[torch.Tensor], alike: list[_Statistics]) -> None:
        """Copy from the first of rank 0's models that have the same weights, if it has any."""
        for buffer in statistics:
            self._own.pop(buffer, None)
        if alike:
            for buffer, value in zip(statistics, alike.pop(0), strict=False):
                buffer.copy_(value)

    def _path(self, moment: str) -> Path:
        return Path(self._core.folder, f"{self._core.filename} statistics {moment}")

    def _post(self, moment: str, posted: _Posted) -> None:
        """On rank 0, write the file for this moment. An empty one never replaces a full one."""
        if self._core.rank != 0 or not self._is_replica:
            return
        if (path := self._path(moment)) in self._files and not posted:
            return
        draft = self._path("draft")
        draft.write_bytes(pickle.dumps(posted))
        self._files.append(draft.replace(path))
        if len(self._files) > _KEPT_FILES:
            self._files.pop(0).unlink(missing_ok=True)

    def _receive(self, moment: str, seconds: float) -> _Posted:
        path = self._path(moment)
        self._core.wait_until(path.exists, seconds)
        return pickle.loads(path.read_bytes()) if path.exists() else {}


def _models(device: torch.device) -> list[tuple[torch.nn.Module, _Statistics]]:
    """Return each outermost module that keeps statistics on the device, with them, oldest first."""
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


def _keeps_statistics(module: torch.nn.Module) -> bool:
    return "running_mean" in module._buffers and arrays.is_on_device(module.running_mean)


def _statistics_of(model: torch.nn.Module) -> list[torch.Tensor]:
    """Return a model's running means and variances.

    The count of batches is left out: it is equal, and writing it would compile the step anew.
    """
    layers = filter(_keeps_statistics, model.modules())
    tensors = (each for layer in layers for each in layer.buffers(recurse=False))
    return [each for each in tensors if each.is_xla and each.is_floating_point()]


def _fingerprint_weights(model: torch.nn.Module) -> list[torch.Tensor]:
    """Return the smallest weights, by which a model is recognised on another core.

    This is not the run's `WeightSample`. That one goes by optimizer, and a few values serve it.
    This one must tell apart any two models, also those that no optimizer holds, such as an EMA.
    """
    chosen, size = [], 0
    for weight in sorted((each for each in model.parameters() if each.is_xla), key=arrays.size_of):
        chosen.append(weight)
        size += arrays.size_of(weight)
        if size > _FINGERPRINT_BYTES:
            break
    return chosen


def _digest(weights: list[torch.Tensor], statistics: list[torch.Tensor]) -> bytes:
    """Return bytes that are equal for models with equal weights, and statistics of equal shapes."""
    values = [arrays.digest(weight.detach().cpu()) for weight in weights]
    return buffers.digest(repr((values, [each.shape for each in statistics])).encode())
