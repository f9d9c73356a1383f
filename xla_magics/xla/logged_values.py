"""Logged tensors on an XLA device: the step computes them, and they are read once it has run."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch_xla import _XLAC
from torch_xla.experimental import is_eager_mode

from xla_magics.training.events import Activity
from xla_magics.training.logged_values import LoggedEntry, LoggedValues
from xla_magics.xla.boundary import unwrap
from xla_magics.xla.launches import Launches
from xla_magics.xla.probes import counters

_MOST_AHEAD = 40  # graphs: torch_xla queues 32


@dataclass(slots=True)
class _Held(LoggedEntry):
    """A logged tensor that waits to be read."""

    alias: Any = None  # of the user's tensor, while the value is no copy
    version: int = 0  # of the alias, when it was logged
    graph: int | None = None  # the number of the graph that computes it, once that is launched


class XlaLoggedValues(LoggedValues):
    """A run's logged values on a core, which are read without a wait or an extra graph."""

    _waiting: Any

    def __init__(self, activity: Activity, launches: Launches) -> None:
        super().__init__(activity)
        self._launches = launches
        self._launched_before = counters.launches()
        self._done_before = counters.graphs_done()

    def before_sync(self) -> None:
        """Copy the values that the step overwrites, and read those whose graphs have run.

        The sync takes the device's lock anyway, so that read adds no wait.
        """
        self._copy(
            entry
            for entry in self._waiting
            if entry.alias is not None and entry.alias._version != entry.version
        )
        if self._is_time_to_read():
            launched = counters.launches() - self._launched_before
            done = max(counters.graphs_done() - self._done_before, launched - _MOST_AHEAD)
            ready = itertools.takewhile(
                lambda entry: entry.graph is not None and entry.graph <= done, self._waiting
            )
            self._read(len([*ready]))

    def after_sync(self) -> None:
        """Note which graph computes the values that were logged since the last sync."""
        for entry in reversed(self._waiting):
            if entry.graph is not None:
                break
            entry.graph = counters.launches() - self._launched_before

    def before_collective(self, targets: Iterable[torch.Tensor]) -> None:
        """Copy the values that a collective writes to, since that gives them no new version."""
        if held := [entry for entry in self._waiting if entry.alias is not None]:
            ids = set(map(_XLAC._xla_get_tensor_id, targets))
            self._copy(entry for entry in held if _XLAC._xla_get_tensor_id(entry.value) in ids)

    def _hold(self, name: str, step: int, tensor: torch.Tensor) -> None:
        """Keep a tensor until it can be read, if possible without a copy.

        A copy is one more result of the graph, so a call in every tenth step would compile.
        """
        alias = tensor.detach()
        if (
            tensor.grad_fn is not None
            and torch._is_functional_tensor(alias)
            and not is_eager_mode()
        ):
            torch._sync(alias)
            self._waiting.append(_Held(name, step, unwrap(alias), alias, alias._version))
        else:
            self._waiting.append(_Held(name, step, alias.clone()))
        if is_eager_mode() and self._is_time_to_read():  # no sync need come
            self.read_all()

    def _copy(self, entries: Iterable[_Held]) -> None:
        """Give these entries copies, since a graph that writes to a tensor may take its buffer."""
        for entry in entries:
            entry.value = entry.value.clone()
            entry.alias = None
            entry.graph = None

    def _to_host(self, tensors: list[torch.Tensor]) -> Sequence[Any]:
        return _XLAC._xla_get_cpu_tensors(tensors) if tensors else []

    def _put(self, name: str, step: int, value: Any) -> None:
        if not self._launches.is_mismatched:  # or else no value is real
            super()._put(name, step, value)
