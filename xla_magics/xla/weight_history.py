"""Which of a core's objects hold trained weights."""

import uuid
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from xla_magics.base.figures import GIB
from xla_magics.sharing.changes.following import GIVEN
from xla_magics.sharing.changes.heap import held_by
from xla_magics.sharing.changes.inventory import Holding
from xla_magics.sharing.core.core_heap import Device
from xla_magics.sharing.values.arrays import is_tensor, is_weight, optimizer_weights, version
from xla_magics.xla.memory import tensor_bytes


class WeightHistory:
    """For what the user is told. What travels does not depend on it."""

    def __init__(self, namespace: dict[str, Any], device: Device) -> None:
        self._namespace, self._device = namespace, device
        self._run = uuid.uuid4()
        self._trained_in = WeakIdKeyDictionary()  # the latest run that changed each weight
        self._marks = WeakIdKeyDictionary()
        self._without_tensors: dict[str, int] = {}  # the names that hold none, with their ids

    def begin_run(self, rewritten: Iterable[Any], used: Iterable[str]) -> None:
        self._run = uuid.uuid4()
        for name in used:
            self._without_tensors.pop(name, None)
        for weight in filter(is_tensor, rewritten):
            self._trained_in.pop(weight, None)
            self._marks.pop(weight, None)

    def accept_as_unchanged(self, tensors: Iterable[Any]) -> None:
        """A move or a broadcast writes to weights without training them."""
        for tensor in tensors:
            if tensor in self._marks:
                self._marks[tensor] = self._mark(tensor)

    def first_update(self, optimizer: Any) -> list[str]:
        """Note that an optimizer steps. Returns the models that an earlier run had trained."""
        weights = optimizer_weights(optimizer)
        earlier = {id(w) for w in weights if self._trained_in.get(w, self._run) != self._run}
        for weight in weights:
            self._trained_in[weight] = self._run
        return self._names_holding(earlier)

    def is_big_and_untrained(self, value: Any) -> bool:
        """By any earlier run."""
        weights = [*filter(is_weight, held_by([value]))]
        is_trained = any(self._trained_in.get(w, self._run) != self._run for w in weights)
        return not is_trained and tensor_bytes(weights) > GIB

    def holdings(self) -> tuple[dict[str, Holding], list[str]]:
        """Each name, and the trained models that changed again without an optimizer."""
        holdings, changed_again = {}, set()
        for name, value in self._user_names():
            is_known = self._without_tensors.get(name) == id(value)
            tensors = [] if is_known else [*filter(is_tensor, held_by([value]))]
            if not tensors:
                self._without_tensors[name] = id(value)
            weights = [*filter(is_weight, tensors)]
            for weight in weights:
                mark, is_new = self._mark(weight), weight not in self._marks
                if self._marks.get(weight, mark) != mark or (is_new and weight.grad is not None):
                    if self._trained_in.get(weight, self._run) != self._run:
                        changed_again.add(id(weight))
                    self._trained_in[weight] = self._run
                self._marks[weight] = mark
            runs = {self._trained_in.get(weight) for weight in weights} - {None}
            if isinstance(value, torch.optim.Optimizer):
                tensors = optimizer_state(value)
            size = tensor_bytes(tensor for tensor in tensors if tensor.is_xla)
            holdings[name] = Holding(type(value).__name__, size, bool(runs), self._run in runs)
        return holdings, self._names_holding(changed_again)

    def _mark(self, weight: Any) -> Any:
        return self._device.mark(weight) if weight.is_xla else version(weight)

    def _names_holding(self, ids: set[int]) -> list[str]:
        named = self._user_names() if ids else []
        names = [name for name, value in named if not ids.isdisjoint(map(id, held_by([value])))]
        return [
            name for name in names if isinstance(self._namespace[name], torch.nn.Module)
        ] or names

    def _user_names(self) -> list[tuple[str, Any]]:
        items = list(self._namespace.items())
        return [(n, v) for n, v in items if not n.startswith("__") and n not in GIVEN]


def optimizer_state(optimizer: Any) -> list[Any]:
    states = [state for state in optimizer.state.values() if isinstance(state, dict)]
    return [value for state in states for value in state.values() if torch.is_tensor(value)]
