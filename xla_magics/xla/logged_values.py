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
    alias: Any = None  # of the user's tensor, while the value is no copy
    version: int = 0
    graph: int | None = None  # that computes it, once that is launched


class XlaLoggedValues(LoggedValues):
    _waiting: Any

    def __init__(self, activity: Activity, launches: Launches) -> None:
        super().__init__(activity)
        self._launches = launches
        self._launched, self._done = counters.launches(), counters.graphs_done()

    def before_sync(self) -> None:
        """The sync takes the device's lock anyway, so a read of what has run adds no wait."""
        self._copy(
            e for e in self._waiting if e.alias is not None and e.alias._version != e.version
        )
        if self._is_time_to_read():
            launched = counters.launches() - self._launched
            done = max(counters.graphs_done() - self._done, launched - _MOST_AHEAD)
            ready = itertools.takewhile(
                lambda e: e.graph is not None and e.graph <= done, self._waiting
            )
            self._read(len([*ready]))

    def after_sync(self) -> None:
        for entry in itertools.takewhile(lambda e: e.graph is None, reversed(self._waiting)):
            entry.graph = counters.launches() - self._launched

    def before_collective(self, targets: Iterable[Any]) -> None:
        """It writes to its targets without a new version."""
        if held := [entry for entry in self._waiting if entry.alias is not None]:
            ids = set(map(_XLAC._xla_get_tensor_id, targets))
            self._copy(entry for entry in held if _XLAC._xla_get_tensor_id(entry.value) in ids)

    def _hold(self, name: str, step: int, tensor: Any) -> None:
        """A copy is one more result of the graph, so a call in every tenth step would compile."""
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
        """The graph that writes to a tensor may take over its buffer."""
        for entry in entries:
            entry.value, entry.alias, entry.graph = entry.value.clone(), None, None

    def _to_host(self, tensors: list[Any]) -> Sequence[Any]:
        return _XLAC._xla_get_cpu_tensors(tensors) if tensors else []

    def _put(self, name: str, step: int, value: Any) -> None:
        if not self._launches.is_mismatched:  # or else no value is real
            super()._put(name, step, value)
