"""Which fields of a value a loop may change, and how to assign or remove one.

A field is an attribute, a key or an index. Its label is that name, key or number.
"""

import collections
import contextlib
import copyreg
import enum
import functools
import pathlib
import time
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from xla_magics.base.figures import MIB
from xla_magics.base.type_checks import is_a, is_kind
from xla_magics.integrations.interface import TableLibrary
from xla_magics.integrations.registry import integration_of, is_table
from xla_magics.sharing.core.outgoing_changes import is_training_state
from xla_magics.sharing.values.arrays import (
    MODULE_TABLES,
    is_leaf,
    is_optimizer,
    is_torch_module,
    size_of,
)
from xla_magics.sharing.values.identity import (
    ATOMS,
    MOST_ITEMS,
    is_flat,
    is_users_class,
    is_users_module,
)
from xla_magics.sharing.values.pickling import digest_of_plain_data
from xla_magics.training.checkpoint.optimizers import optimizers_in, saves_its_state
from xla_magics.training.checkpoint.randomness import GENERATORS

FieldPath = tuple[Any, ...]  # a variable's name, and then the attributes, keys and indices under it
ARRAYS = (torch.Tensor, numpy.ndarray)

_CONSTANTS = (numpy.generic, torch.dtype, torch.device, torch.Size, range, pathlib.Path, enum.Enum)
_SEQUENCES = (list, tuple, collections.deque)
MODULE_INTERNALS = vars(torch.nn.Module()).keys() - {"training"}
_FUNCTION_LINKS = {  # the attributes through which a function leads to code and to data
    types.FunctionType: ("__wrapped__", "__defaults__", "__kwdefaults__"),
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
}
_MOST_PLAIN_ITEMS = 100  # a longer list of plain values is compared as a whole
_MOST_BYTES_IN_DATA = 32 * MIB  # a larger array in a data set holds its samples, not their labels
_BYTES_PER_CELL = 8  # of a table, as a guess
_CLOCK_SECONDS = 2 * 24 * 3600  # a number this near a clock's time may be a reading of it


def is_under(path: FieldPath, prefixes: Collection[FieldPath]) -> bool:
    """Whether a path is one of these, or leads on from one."""
    return any(path[: len(prefix)] == prefix for prefix in prefixes)


def is_constant(value: object) -> bool:
    """Whether a value can only be replaced, and holds nothing else."""
    return type(value) in ATOMS or is_flat(value) or is_kind(value, _CONSTANTS)


def is_clock_reading(value: Any) -> bool:
    """Whether a value is a time of this kernel's clocks, which means nothing in the next kernel."""
    if is_a(value, "datetime", "datetime"):
        value = value.timestamp()
    if type(value) is not float:
        return False
    is_uptime = 0 <= time.monotonic() - value < _CLOCK_SECONDS and _has_a_clocks_digits(value)
    return is_uptime or abs(time.time() - value) < _CLOCK_SECONDS


def _has_a_clocks_digits(value: float) -> bool:
    """Whether a number looks like an uptime: over a minute, and in whole nanoseconds.

    Other numbers hardly ever do. One that a float32 holds exactly came from a tensor.
    """
    is_in_nanoseconds = round(value, 9) == value != round(value, 3)
    return value > 60 and is_in_nanoseconds and float(numpy.float32(value)) != value


def is_data_source(value: object) -> bool:
    """Whether a value is a loader, a data set or a sampler."""
    is_on_device = is_a(value, "torch_xla.distributed.parallel_loader", "MpDeviceLoader")
    return is_on_device or is_kind(value, (DataLoader, Dataset, Sampler)) or _is_own_data(value)


def _is_own_data(value: object) -> bool:
    """Whether it is a data set of the user's that does not inherit from torch's."""
    kind = type(value)
    is_indexed = hasattr(kind, "__getitem__") and hasattr(kind, "__len__")
    is_other = issubclass(kind, (dict, *_SEQUENCES, torch.nn.Module, type))
    return is_indexed and not is_other and not hasattr(kind, "__setitem__") and is_users_class(kind)


def has_state_dict(value: object) -> bool:
    """Whether it is saved through `state_dict`: an optimizer, a scheduler or a library's object."""
    kind = type(value)
    if is_torch_module(value) or not hasattr(kind, "load_state_dict") or is_data_source(value):
        return False
    return hasattr(kind, "state_dict") and (is_training_state(value) or not is_users_class(kind))


def is_sequence(value: Any) -> bool:
    """Whether it is a container whose members have no names, so that it is saved as a whole."""
    if is_kind(value, dict):
        return len(value) > MOST_ITEMS or not all(map(is_constant, dict.keys(value)))
    return is_kind(value, (*_SEQUENCES, set))


def members_of(sequence: Any) -> list[Any]:
    """A sequence's members as a list. A dict's are its keys and values in turn."""
    if is_kind(sequence, dict):
        return [each for pair in dict.items(sequence) for each in pair]
    return [*sequence]


def is_bulk(value: Any) -> bool:
    """Whether it is a sequence whose members are too many, or too plain, to follow one by one."""
    if not is_sequence(value):
        return False
    if len(value) > MOST_ITEMS or is_kind(value, set):
        return True
    if len(value) <= _MOST_PLAIN_ITEMS:
        return False
    members = members_of(value)
    ends = [members[0], members[len(members) // 2], members[-1]]  # of rows, which are all alike
    are_rows = all(type(end) in (list, tuple, dict) for end in ends)
    return bool(digest_of_plain_data(ends)) if are_rows else all(map(is_constant, members))


def is_library_object(value: object) -> bool:
    """Whether a library wrote this object's class, and so keeps its own records in it."""
    is_plain = is_kind(value, (dict, *_SEQUENCES, type, types.ModuleType, types.SimpleNamespace))
    return not (is_plain or is_a(value, "argparse", "Namespace") or is_users_class(type(value)))


def fields_of(value: Any) -> dict[Any, Any]:
    """The parts of a value by attribute, key or index. A bar, a logger or a file has none."""
    if is_kind(value, torch.Tensor):
        own = _public(vars(value)) if type(value) in (torch.Tensor, torch.nn.Parameter) else {}
        return own | {"requires_grad": value.requires_grad and is_leaf(value)}
    if is_sequence(value):
        return {} if is_bulk(value) else dict(enumerate(members_of(value)))
    if is_kind(value, dict):
        return {} if "__builtins__" in value else dict(dict.items(value))
    if type(value) in _FUNCTION_LINKS:
        links = {name: getattr(value, name, None) for name in _FUNCTION_LINKS[type(value)]}
        own = _without_dunders(attributes_of(value))
        return own | {name: link for name, link in links.items() if link is not None}
    if is_kind(value, type):
        return _class_fields(value)
    if is_kind(value, types.ModuleType):
        return _without_dunders(vars(value)) if is_users_module(value) else {}
    if is_data_source(value):
        return _data_fields(value)
    own_class = {"__class__": type(value)} if is_users_class(type(value)) else {}
    return _object_fields(value) | own_class


def is_followed(holder: Any, part: Any) -> bool:
    """Whether to look inside a field. A data set's samples and caches are not the loop's state."""
    if not is_data_source(holder) or is_data_source(part):
        return True
    if is_table(part):
        return bool(part.size <= _MOST_BYTES_IN_DATA // _BYTES_PER_CELL)
    return is_kind(part, ARRAYS) and size_of(part) <= _MOST_BYTES_IN_DATA


def is_transform_or_settings(part: Any) -> bool:
    """Whether a data set's field is a transform or a table of settings, and holds no samples."""
    if is_kind(part, dict):
        return len(part) <= MOST_ITEMS and all(
            is_constant(each) or callable(each) for each in part.values()
        )
    if is_kind(part, _SEQUENCES):
        return bool(part) and all(map(callable, part))
    return not (is_kind(part, (set, *ARRAYS)) or is_table(part))


def descendants(values: Iterable[Any]) -> Iterator[Any]:
    """The values and all that their fields lead to, except constants."""
    found = {id(value): value for value in values if not is_constant(value)}
    waiting = [*found.values()]
    for value in waiting:
        yield value
        for part in fields_of(value).values():
            if not is_constant(part) and id(part) not in found and is_followed(value, part):
                found[id(part)] = part
                waiting.append(part)


def assign(holder: Any, label: Any, value: Any) -> None:
    if is_kind(holder, dict):
        holder[label] = value
    elif is_kind(holder, (type, torch.nn.Module, torch.Tensor)):
        setattr(holder, label, value)
    else:
        object.__setattr__(holder, label, value)  # also for a frozen dataclass


def remove(holder: Any, label: Any) -> None:
    with contextlib.suppress(KeyError, AttributeError):  # the cell no longer gives it
        if is_kind(holder, dict):
            del holder[label]
        else:
            delattr(holder, label)


def attributes_of(value: object) -> dict[str, Any]:
    """An instance's own attributes, in its dict and in its slots."""
    attributes: dict[str, Any] = {}
    with contextlib.suppress(AttributeError, TypeError):
        attributes.update(object.__getattribute__(value, "__dict__"))
    has_slots = any("__slots__" in vars(base) for base in type(value).__mro__)
    if has_slots:
        for name in copyreg._slotnames(type(value)):  # type: ignore[attr-defined]
            with contextlib.suppress(AttributeError):
                attributes[name] = object.__getattribute__(value, name)
    return attributes


def _class_fields(kind: type) -> dict[str, Any]:
    """The attributes and methods of a user's class, without Python's own records.

    Special methods such as `__call__` are included.
    """
    if not is_users_class(kind) or issubclass(kind, enum.Enum):
        return {}
    attributes = _without_dunders(vars(kind))
    if issubclass(kind, (Dataset, Sampler)):  # the rest may be a cache that its instances share
        return {name: value for name, value in attributes.items() if is_constant(value)}
    methods = {name: each for name, each in vars(kind).items() if type(each) is types.FunctionType}
    return attributes | methods | {"__bases__": kind.__bases__}


def _without_dunders(attributes: Any) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if not str(name).startswith("__")}


def _public(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if not name.startswith("_")}


def _data_fields(source: Any) -> dict[str, Any]:
    """A data set's attributes, or those of a loader that lead to its data."""
    attributes = attributes_of(source)
    if is_kind(source, DataLoader) or "_loader" in attributes:
        return {
            name: part
            for name, part in attributes.items()
            if is_data_source(part) or name == "collate_fn"
        }
    return attributes


def _object_fields(value: Any) -> dict[str, Any]:
    """The fields of an instance that is no container, function, class or data source."""
    attributes = attributes_of(value)
    package = str(type(value).__module__).partition(".")[0]
    if package == "xla_magics" or isinstance(integration_of(package), TableLibrary):
        return {}
    if is_torch_module(value):
        if package == "torch_xla":  # FSDP swaps its inner tensors in every step
            return dict(value.named_parameters()) | dict(value.named_buffers())
        return _module_fields(value, attributes)
    if has_state_dict(value):
        return _fields_beside_the_state(value, attributes)
    if is_library_object(value) and not all(map(_is_data, attributes.values())):
        return {name: part for name, part in attributes.items() if _trains_or_draws(part)}
    return attributes


def _module_fields(module: torch.nn.Module, attributes: dict[str, Any]) -> dict[str, Any]:
    """A model's own attributes, and its weights, buffers and layers."""
    own = {name: part for name, part in attributes.items() if name not in MODULE_INTERNALS}
    if is_library_object(module):
        own = _public(own)
    for table in MODULE_TABLES:
        own.update(attributes[table].items())
    return own


def _fields_beside_the_state(value: object, attributes: dict[str, Any]) -> dict[str, Any]:
    """What an object with a `state_dict` holds besides: functions, and other training state."""
    # A scheduler of torch's puts a wrapper for `step` on its optimizer.
    own = {name: part for name, part in attributes.items() if name != "step"}
    found = {name: part for name, part in own.items() if is_training_state(part) or callable(part)}
    if is_optimizer(value):
        found |= _optimizer_fields(value, own)
    return found


def _optimizer_fields(
    optimizer: torch.optim.Optimizer, attributes: dict[str, Any]
) -> dict[str, Any]:
    """The fields that an optimizer's `state_dict` may leave out.

    A Lookahead's counter and its slow weights are examples.
    """
    tables = ("param_groups", "defaults", "state")
    inner = (vars(each) for each in optimizers_in(optimizer))
    saved_ids = [id(each[name]) for each in inner for name in tables if name in each]
    own = attributes if is_users_class(type(optimizer)) else _public(attributes)
    # torch keeps its hooks under these names.
    own = {name: part for name, part in own.items() if not name.startswith("_optimizer_")}
    if "state" in own and not saves_its_state(optimizer):
        saved_ids.remove(id(own["state"]))  # it stays in the list if an inner optimizer shares it
    return {name: part for name, part in own.items() if id(part) not in saved_ids}


def _is_data(value: object) -> bool:
    """Whether a library's plain record, such as a meter, might hold this value."""
    is_container = is_kind(value, (dict, set, *_SEQUENCES, *ARRAYS))
    return is_container or is_constant(value) or callable(value) or _trains_or_draws(value)


def _trains_or_draws(value: object) -> bool:
    """Whether a value is a part of the training's state, or a random generator."""
    return is_training_state(value) or is_kind(value, GENERATORS)
