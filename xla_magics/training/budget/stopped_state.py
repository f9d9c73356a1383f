"""Finds and names the training state in the functions that a stop has ended."""

import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any

from xla_magics.base.frames import function_locals, is_users_file
from xla_magics.sharing.changes.heap import held_by
from xla_magics.sharing.core.outgoing_changes import is_training_state
from xla_magics.sharing.values.arrays import is_torch_module, size_of
from xla_magics.sharing.values.identity import is_users_class

if TYPE_CHECKING:
    import torch

_MAIN_MODEL = "stopped_model"  # the name for the model that was being trained, if only one was


@dataclass(frozen=True)
class KeptModel:
    """A model that only a stopped function had."""

    name: str
    file_stem: str
    size: int  # in bytes
    trained_size: int  # of the weights that trained, with the buffers; 0 if none did
    is_sharded: bool  # each rank has another part of it
    can_be_joined: bool  # by torch_xla, since FSDP wraps the whole of it


@dataclass(frozen=True)
class Kept:
    """The new names for what the stopped functions had, and the models among them."""

    names: tuple[str, ...] = ()
    models: tuple[KeptModel, ...] = ()


class TrainedWeights:
    """Remembers which weights the optimizers of one run have updated."""

    def __init__(self) -> None:
        self._optimizers = weakref.WeakSet[Any]()
        self._weights = weakref.WeakValueDictionary[int, Any]()  # by id
        self._with_gradients = weakref.WeakValueDictionary[int, Any]()  # at the first update

    def note_update(self, optimizer: "torch.optim.Optimizer") -> None:
        """Note an optimizer's weights, if this is its first update."""
        if optimizer in self._optimizers:
            return
        self._optimizers.add(optimizer)
        for group in optimizer.param_groups:
            for weight in group["params"]:
                self._weights[id(weight)] = weight
                if weight.grad is not None:
                    self._with_gradients[id(weight)] = weight

    def _was_updated(self, weight: Any) -> bool:
        """Whether it trained from the start, or has been unfrozen since."""
        if id(weight) in self._with_gradients:
            return True
        return id(weight) in self._weights and bool(weight.requires_grad)

    def is_in(self, value: object) -> bool:
        """Whether the value holds a weight that was updated."""
        return any(map(self._was_updated, held_by([value])))

    def of(self, model: "torch.nn.Module") -> list["torch.Tensor"]:
        """Returns a model's weights that trained, or its unfrozen ones if nothing stepped."""
        if not self._weights:
            return [weight for weight in model.parameters() if weight.requires_grad]
        return [weight for weight in model.parameters() if self._was_updated(weight)]


def training_locals(frames: Iterable[FrameType]) -> dict[str, Any]:
    """Returns the training state in the user's functions, outermost first, under new names."""
    kept: dict[str, Any] = {}
    for frame in frames:
        code = frame.f_code
        if code.co_name == "<module>" or not is_users_file(code.co_filename):
            continue
        known = {id(part) for part in held_by(kept.values())}
        for name, value in function_locals(frame):
            if id(value) not in known and is_worth_keeping(value):
                prefix = f"stopped_{code.co_name}" if f"stopped_{name}" in kept else "stopped"
                kept[f"{prefix}_{name}"] = value
    return kept


def is_worth_keeping(value: object) -> bool:
    """Whether a value is training state, or is a container or a user's object that holds some.

    A framework's trainer does not count, since it is bound to its process.
    """
    if type(value) in (list, tuple, dict) or is_users_class(type(value)):
        return any(map(is_training_state, held_by([value])))
    return is_training_state(value)


def keep(
    state: Mapping[str, Any], namespace: Mapping[str, Any], trained: TrainedWeights
) -> tuple[dict[str, Any], Kept]:
    """Returns names for the part of `state` that the namespace lacks, and a description of it.

    Each whole model in that part gets a name too, and the main one is called `stopped_model`.
    """
    known = {id(part) for part in held_by(namespace.values())} if state else set()
    new = {name: value for name, value in state.items() if id(value) not in known}
    models = _whole_models(new, known)
    candidates = [name for name, model in models.items() if trained.of(model)] or list(models)
    main = candidates[0] if len(candidates) == 1 else None
    shown = list(new | models)
    if main and _MAIN_MODEL not in shown:
        shown = [_MAIN_MODEL, *(name for name in shown if name != main)]
        models[_MAIN_MODEL] = models.pop(main)
        main = _MAIN_MODEL
    described = []
    for name, model in models.items():
        # If something else has taken the main model's name, its file still gets that name.
        is_main = name == main and _MAIN_MODEL not in models
        file_stem = _MAIN_MODEL if is_main else name
        described.append(_describe(name, file_stem, model, trained))
    described.sort(key=lambda model: not model.trained_size)  # trained ones get the disk first
    return new | models, Kept(tuple(shown), tuple(described))


def untrained_models(
    names: Iterable[str], namespace: Mapping[str, Any], trained: TrainedWeights
) -> set[str]:
    """Returns those of the names that hold a model, and no weight that this run updated."""
    untrained = set()
    for name in names:
        value = namespace.get(name)
        if any(map(is_torch_module, held_by([value]))) and not trained.is_in(value):
            untrained.add(name)
    return untrained


def is_fsdp(model: "torch.nn.Module") -> bool:
    """Whether it is torch_xla's FSDP wrapper, which can tell how its shards are joined."""
    return hasattr(type(model), "get_shard_metadata")


def _whole_models(values: Mapping[str, Any], known: Collection[int]) -> dict[str, Any]:
    """Returns the models that have new weights by name, without those inside another."""
    found: list[tuple[str, Any, set[int]]] = []  # each name and module, with its weights' ids
    wrappers_first = sorted(_modules_in(values), key=lambda named: not is_fsdp(named[1]))
    for name, module in wrappers_first:
        weights = {id(weight) for weight in module.parameters()}
        is_new = any(weight not in known for weight in weights)
        if is_new and not any(weights <= others for _, _, others in found):
            found = [each for each in found if not each[2] < weights]
            found.append((name, module, weights))
    models: dict[str, Any] = {}
    for name, module, _ in found:
        free = name
        number = 0
        while free in models or values.get(free, module) is not module:
            number += 1
            free = f"{name}_{number}"
        models[free] = module
    return models


def _modules_in(values: Mapping[str, Any]) -> Iterator[tuple[str, "torch.nn.Module"]]:
    """Yields each module with a name: its variable's, or else its attribute's or holder's."""
    holders = {}
    for name, value in values.items():
        if is_torch_module(value):
            yield name, value
        else:
            holders[name] = value
    for name, holder in holders.items():
        fields = holder if type(holder) is dict else getattr(holder, "__dict__", {})
        labels = {id(part): label for label, part in fields.items() if str(label).isidentifier()}
        for module in filter(is_torch_module, held_by([holder])):
            if id(module) in labels:
                yield f"stopped_{labels[id(module)]}", module
            else:
                yield name, module


def _describe(
    name: str, file_stem: str, model: "torch.nn.Module", trained: TrainedWeights
) -> KeptModel:
    buffers = sum(map(size_of, model.buffers()))
    size = buffers + sum(map(size_of, model.parameters()))
    weights = trained.of(model)
    return KeptModel(
        name=name,
        file_stem=file_stem,
        size=size,
        trained_size=(buffers + sum(map(size_of, weights))) if weights else 0,
        is_sharded=any(map(is_fsdp, model.modules())),
        can_be_joined=is_fsdp(model),
    )
