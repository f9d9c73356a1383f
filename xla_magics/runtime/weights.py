"""Which of a core's objects hold trained weights."""

import uuid
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from xla_magics.runtime.memory import tensor_bytes
from xla_magics.transfer.ledger import Holding, Inventory
from xla_magics.transfer.pickling import Side
from xla_magics.transfer.survey import GIVEN
from xla_magics.transfer.tensors import trainables_in


def optimizer_weights(optimizer: Any) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


class Weights:
    def __init__(self, side: Side) -> None:
        self._side = side
        self._run = uuid.uuid4()
        self._trained_in = WeakIdKeyDictionary()  # object: the latest run that changed it
        self._marks = WeakIdKeyDictionary()  # object: its change counter when last looked at
        self._tokens = WeakIdKeyDictionary()
        self._sent_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()

    def begin_run(self) -> None:
        self._run = uuid.uuid4()

    def receive(self, by_token: Mapping[str, Any]) -> None:
        for token, trainable in by_token.items():
            self._side.objects[token] = trainable
            self._tokens[trainable] = token
            self._marks.setdefault(trainable, _mark(trainable))
            if isinstance(trainable, torch.optim.Optimizer):
                self._sent_optimizers.add(trainable)

    def tokens_for(self, value: Any, prefix: str) -> dict[str, Any]:
        """Names for the parts of a pulled value, the same on every core."""
        parts = enumerate(trainables_in(value))
        tokens = {self._tokens.get(part, f"{prefix}:{index}"): part for index, part in parts}
        self.receive(tokens)
        return tokens

    def follow_move(self, old: Any, new: Any) -> None:
        """Moving to XLA makes new parameters: an optimizer from the notebook must follow."""
        if old in self._trained_in:
            self._trained_in[new] = self._trained_in[old]
        if old not in self._tokens:
            return
        self.receive({self._tokens[old]: new})
        for optimizer in self._sent_optimizers:
            for group in optimizer.param_groups:
                group["params"][:] = [
                    new if weight is old else weight for weight in group["params"]
                ]
            if old in optimizer.state:
                optimizer.state[new] = {
                    key: value.to(new.device) if torch.is_tensor(value) and value.dim() else value
                    for key, value in optimizer.state.pop(old).items()
                }

    def accept_as_unchanged(self, tensors: Iterable[Any]) -> None:
        """A broadcast writes to weights without training them."""
        for tensor in tensors:
            if tensor in self._marks:
                self._marks[tensor] = _mark(tensor)

    def first_update(self, optimizer: Any) -> list[str]:
        """Note that an optimizer steps. Returns the models that an earlier run had trained."""
        weights = optimizer_weights(optimizer)
        earlier = {id(w) for w in weights if self._trained_in.get(w, self._run) != self._run}
        for trainable in (optimizer, *weights):
            self._trained_in[trainable] = self._run
        return self._names_holding(earlier) if earlier else []

    def inventory(self, assigned: Iterable[str]) -> tuple[Inventory, list[str]]:
        """What the core holds, and the trained models that changed again without an optimizer."""
        holdings, taken, changed_again = {}, dict[str, bool](), set()
        for name, value in self._user_names():
            parts = trainables_in(value)
            for part in parts:
                mark = _mark(part)
                has_gradient = torch.is_tensor(part) and part.grad is not None
                is_first_gradient = has_gradient and part not in self._trained_in
                if self._marks.setdefault(part, mark) != mark or is_first_gradient:
                    if self._trained_in.get(part, self._run) != self._run:
                        changed_again.add(id(part))
                    self._marks[part], self._trained_in[part] = mark, self._run
            runs = {self._trained_in.get(part) for part in parts} - {None}
            holdings[name] = Holding(
                type(value).__name__, _device_bytes(value, parts), bool(runs), self._run in runs
            )
            taken.update(self._taken(parts))
        return Inventory(holdings, frozenset(assigned), taken), self._names_holding(changed_again)

    def _taken(self, parts: list[Any]) -> Iterable[tuple[str, bool]]:
        for part in parts:
            if part in self._tokens:
                members = list(part.parameters()) if isinstance(part, torch.nn.Module) else [part]
                trained = any(member in self._trained_in for member in members)
                moved = any(torch.is_tensor(member) and member.is_xla for member in members)
                if trained or moved or self._tokens[part].count(":"):
                    yield self._tokens[part], trained

    def _names_holding(self, ids: set[int]) -> list[str]:
        if not ids:
            return []
        names = [n for n, v in self._user_names() if any(id(p) in ids for p in trainables_in(v))]
        models = [n for n in names if isinstance(self._side.namespace[n], torch.nn.Module)]
        return models or names

    def _user_names(self) -> list[tuple[str, Any]]:
        items = list(self._side.namespace.items())
        return [(n, v) for n, v in items if not n.startswith("__") and n not in GIVEN]


def _mark(trainable: Any) -> Any:
    return trainable._version if torch.is_tensor(trainable) else vars(trainable).get("last_epoch")


def optimizer_state(optimizer: Any) -> list[Any]:
    states = [state for state in optimizer.state.values() if isinstance(state, dict)]
    return [value for state in states for value in state.values() if torch.is_tensor(value)]


def _device_bytes(value: Any, parts: list[Any]) -> int:
    if isinstance(value, torch.optim.Optimizer):
        parts = optimizer_state(value)
    elif torch.is_tensor(value):
        parts = [value]
    return tensor_bytes(part for part in parts if torch.is_tensor(part) and part.is_xla)
