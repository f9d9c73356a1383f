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
    """Knows in which run each weight was last trained.

    It serves only what the user is told. What travels to the notebook does not depend on it.
    """

    def __init__(self, namespace: dict[str, Any], device: Device) -> None:
        self._namespace = namespace
        self._device = device
        self._run = uuid.uuid4()
        self._trained_in = WeakIdKeyDictionary()  # the latest run that changed each weight
        self._marks = WeakIdKeyDictionary()  # of each weight, when a run last ended
        self._without_tensors: dict[str, int] = {}  # the names that hold none, with their ids

    def begin_run(self, rewritten: Iterable[Any], used: Iterable[str]) -> None:
        """Begin a run, and forget the training of the weights that the notebook has rewritten."""
        self._run = uuid.uuid4()
        for name in used:
            self._without_tensors.pop(name, None)
        for weight in filter(is_tensor, rewritten):
            self._trained_in.pop(weight, None)
            self._marks.pop(weight, None)

    def accept_as_unchanged(self, tensors: Iterable[torch.Tensor]) -> None:
        """Take a write to these weights, by a move or a broadcast, for no training."""
        for tensor in tensors:
            if tensor in self._marks:
                self._marks[tensor] = self._mark(tensor)

    def first_update(self, optimizer: torch.optim.Optimizer) -> list[str]:
        """Note that an optimizer steps, and return the models that an earlier run had trained."""
        weights = optimizer_weights(optimizer)
        earlier = {id(weight) for weight in weights if self._was_trained_earlier(weight)}
        for weight in weights:
            self._trained_in[weight] = self._run
        return self._names_holding(earlier)

    def is_big_and_untrained(self, value: Any) -> bool:
        """Whether a value holds over a GiB of weights, none of which an earlier run has trained."""
        weights = [*filter(is_weight, held_by([value]))]
        is_trained = any(map(self._was_trained_earlier, weights))
        return not is_trained and tensor_bytes(weights) > GIB

    def holdings(self) -> tuple[dict[str, Holding], list[str]]:
        """Return what each name holds, and the trained models that changed with no optimizer."""
        holdings, changed_again = {}, set()
        for name, value in self._user_names():
            is_known = self._without_tensors.get(name) == id(value)
            tensors = [] if is_known else [*filter(is_tensor, held_by([value]))]
            if not tensors:
                self._without_tensors[name] = id(value)
            weights = [*filter(is_weight, tensors)]
            for weight in weights:
                if self._note_mark(weight):
                    if self._was_trained_earlier(weight):
                        changed_again.add(id(weight))
                    self._trained_in[weight] = self._run
            runs = {self._trained_in.get(weight) for weight in weights} - {None}
            if isinstance(value, torch.optim.Optimizer):
                tensors = optimizer_state(value)
            size = tensor_bytes(tensor for tensor in tensors if tensor.is_xla)
            holdings[name] = Holding(type(value).__name__, size, bool(runs), self._run in runs)
        return holdings, self._names_holding(changed_again)

    def _was_trained_earlier(self, weight: torch.Tensor) -> bool:
        return bool(self._trained_in.get(weight, self._run) != self._run)

    def _note_mark(self, weight: torch.Tensor) -> bool:
        """Keep a weight's mark, and return whether it has changed, or is new and has a gradient."""
        mark, earlier = self._mark(weight), self._marks.get(weight)
        self._marks[weight] = mark
        return weight.grad is not None if earlier is None else bool(earlier != mark)

    def _mark(self, weight: torch.Tensor) -> Any:
        return self._device.mark(weight) if weight.is_xla else version(weight)

    def _names_holding(self, ids: set[int]) -> list[str]:
        """Return the names of the models that hold these weights, or else any names that do."""
        if not ids:
            return []
        named = self._user_names()
        names = [name for name, value in named if not ids.isdisjoint(map(id, held_by([value])))]
        models = [name for name in names if isinstance(self._namespace[name], torch.nn.Module)]
        return models or names

    def _user_names(self) -> list[tuple[str, Any]]:
        items = list(self._namespace.items())
        return [
            (name, value)
            for name, value in items
            if not name.startswith("__") and name not in GIVEN
        ]


def optimizer_state(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """Return the tensors in an optimizer's state."""
    states = [state for state in optimizer.state.values() if isinstance(state, dict)]
    return [value for state in states for value in state.values() if torch.is_tensor(value)]
