"""A loop's values as plain data, and back. Loading calls no function that the data names."""

import argparse
import collections
import contextlib
import enum
import pathlib
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy
import torch

from xla_magics.base.type_checks import is_kind
from xla_magics.integrations.interface import TableLibrary
from xla_magics.integrations.registry import TABLE_LIBRARIES, library_of_table
from xla_magics.sharing.core.outgoing_changes import is_training_state
from xla_magics.sharing.values.arrays import is_dense, is_leaf, is_torch_module
from xla_magics.sharing.values.identity import ATOMS, is_users_class
from xla_magics.training.checkpoint.carried import contents, fields
from xla_magics.training.checkpoint.carried.fields import FieldPath

_CONTAINERS: dict[str, Any] = {
    "list": list,
    "set": set,
    "dict": dict,
    "deque": collections.deque,
    "OrderedDict": collections.OrderedDict,
    "defaultdict": collections.defaultdict,
    "Counter": collections.Counter,
}
_FACTORIES = _CONTAINERS | {"int": int, "float": float}  # of a defaultdict
# The types that a save holds without any encoding, beside the atoms.
_AS_THEY_ARE = (numpy.generic, torch.device, torch.Size, range)
# The library classes whose instances are no more than their attributes.
_RECORDS = (torch.nn.Module, types.SimpleNamespace, argparse.Namespace)


class NotDataError(Exception):
    """A value holds something that only code could make."""

    def __init__(self, part: object) -> None:
        super().__init__(type(part).__name__)
        self.part = part


class RebuildableClasses:
    """The classes whose instances may be rebuilt from their attributes.

    They are the user's own, torch's modules, and those that the cell has an instance of already.
    """

    def __init__(self, present: set[type]) -> None:
        self._present = {(kind.__module__, kind.__qualname__): kind for kind in present}

    def find(self, module: str, name: str) -> type | None:
        """The class of this name if it may be rebuilt, and else None. It imports nothing."""
        if (module, name) in self._present:
            return self._present[module, name]
        found: Any = sys.modules.get(module)
        for part in name.split("."):
            found = getattr(found, part, None)
        is_allowed = isinstance(found, type) and (
            is_users_class(found) or issubclass(found, _RECORDS)
        )
        return found if is_allowed else None


class Encoder:
    """Turns values into trees of tuples, each of which begins with a tag that says what it is.

    An object that several values share stays shared. The tags are part of the stored format.
    """

    def __init__(self, given: Mapping[FieldPath, Any], classes: RebuildableClasses) -> None:
        """`given` has the objects that the cell will give again."""
        self._paths = {id(value): path for path, value in given.items()}
        self._given = given
        self._classes = classes
        self.numbers: dict[int, int] = {}  # of the new objects, by their ids
        self._alive: list[object] = []  # those objects, so that no other gets one of their ids

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Forget the block's new objects if it fails, so that no later tree refers to them."""
        count = len(self.numbers)
        try:
            yield
        except NotDataError:
            while len(self.numbers) > count:
                self.numbers.popitem()
            raise

    def encode(self, value: Any) -> Any:
        """A value's tree: only a reference if the cell gives it, or if it was encoded before.

        Raises NotDataError for what only code could make.
        """
        if type(value) in ATOMS or is_kind(value, _AS_THEY_ARE):
            return ("as is", value) if is_kind(value, tuple) else value
        if id(value) in self._paths:
            return "given", self._paths[id(value)]
        if id(value) in self.numbers:
            return "again", self.numbers[id(value)]
        if is_kind(value, torch.dtype):
            return "dtype", str(value).removeprefix("torch.")
        if is_kind(value, pathlib.Path):
            return "path", str(value)
        if is_kind(value, enum.Enum):
            return "member", self._class_of(value), value.name
        if is_kind(value, (tuple, frozenset)):
            is_plain = type(value) in (tuple, frozenset)
            kind = type(value).__name__ if is_plain else self._class_of(value)
            return "fixed", kind, self._encode_all(value)
        self._alive.append(value)
        number = self.numbers[id(value)] = len(self.numbers)
        return "new", number, self.encode_contents(value)

    def encode_contents(self, value: Any) -> Any:
        """The tree of the value itself, even if the cell will give it again."""
        if is_kind(value, torch.Tensor):
            if not (value.is_cuda or is_dense(value)):
                raise NotDataError(value)
            trains = is_leaf(value) and value.requires_grad
            return "tensor", value, is_kind(value, torch.nn.Parameter), trains
        if is_kind(value, numpy.ndarray):
            if value.dtype.hasobject:
                return "objects", value.shape, self._encode_all(value.flat)
            return "array", numpy.asarray(value)
        if library := library_of_table(value):
            return self._encode_table(library, value)
        if type(value) in _CONTAINERS.values():
            members = self._encode_all(fields.members_of(value))
            return "container", type(value).__name__, self._option_of(value), members
        has_live_state = is_training_state(value) and not is_torch_module(value)
        if has_live_state or fields.is_data_source(value) or _empty_instance(type(value)) is None:
            raise NotDataError(value)
        return self._encode_object(value)

    def _encode_object(self, value: object) -> Any:
        """An instance as its class, its attributes, and its members if it is a dict or a list."""
        kind = self._class_of(value)
        members = self._encode_all(fields.members_of(value)) if is_kind(value, (dict, list)) else []
        attributes = {
            name: self._encode_attribute(value, name, part)
            for name, part in fields.attributes_of(value).items()
        }
        return "object", kind, attributes, members

    def _encode_attribute(self, holder: Any, name: str, part: Any) -> Any:
        """An attribute's tree.

        A private attribute of a library's layer may not be data. It is then taken from a layer of
        the same class that the cell gives.
        """
        try:
            with self.attempt():
                return self.encode(part)
        except NotDataError:
            is_private = name.startswith("_") and name not in fields.MODULE_INTERNALS
            if is_private and is_torch_module(holder) and fields.is_library_object(holder):
                for path, other in self._given.items():
                    if type(other) is type(holder) and name in vars(other):
                        return "attribute", path, name
            raise

    def _encode_all(self, values: Iterable[object]) -> list[Any]:
        return [each if type(each) in ATOMS else self.encode(each) for each in values]

    def _encode_table(self, library: TableLibrary, table: Any) -> Any:
        is_series = table.ndim == 1
        columns = library.columns(table)
        names = self._encode_all(name for name, _ in columns)
        arrays = [(str(each.dtype), self.encode_contents(each.to_numpy())) for _, each in columns]
        index = self.encode_contents(table.index.to_numpy()), [*table.index.names]
        return "table", is_series, names, arrays, index

    def _option_of(self, container: Any) -> Any:
        """A deque's longest length, or a defaultdict's factory where that can be named."""
        if type(container) is not collections.defaultdict:
            return getattr(container, "maxlen", None)
        factory: Any = container.default_factory
        if factory in _FACTORIES.values():
            return "factory", factory.__name__
        return self.encode(factory) if id(factory) in self._paths else None

    def _class_of(self, value: Any) -> tuple[str, str]:
        """The module and the name of a value's class. Raises unless it may be rebuilt."""
        name = type(value).__module__, type(value).__qualname__
        if self._classes.find(*name) is not type(value):
            raise NotDataError(value)
        return name


class Decoder:
    """Turns one `Encoder`'s trees back into values. Raises LookupError for what the cell lacks.

    In a tree that was saved, a tensor is its values on the host, and its placement on the device.
    """

    def __init__(
        self,
        find: Callable[[FieldPath], Any],
        classes: RebuildableClasses,
        place: Callable[[Any, str], Any],
    ) -> None:
        self._find = find
        self._classes = classes
        self._place = place
        self._made: dict[int | None, Any] = {}  # the new objects, by their numbers

    def decode(self, tree: Any) -> Any:
        if type(tree) is not tuple:
            return tree
        match tree:
            case "as is", value:
                return value
            case "given", path:
                return self._find(path)
            case "attribute", path, name:
                return fields.attributes_of(self._find(path))[name]
            case "again", number:
                return self._made[number]
            case "dtype", name if isinstance(dtype := getattr(torch, name, None), torch.dtype):
                return dtype
            case "path", text:
                return pathlib.Path(text)
            case "factory", name:
                return _FACTORIES[name]
            case "member", kind, name:
                return self._find_class(kind).__members__[name]
            case "fixed", "frozenset", members:
                return frozenset(self._decode_all(members))
            case "fixed", kind, members:
                made = tuple if kind == "tuple" else self._find_class(kind)
                return tuple.__new__(made, self._decode_all(members))
            case "new", number, inner:
                self._made[number] = self._decode_new(inner, number)
                return self._made[number]
        raise LookupError("it is of an unknown kind")

    def decode_contents(self, tree: Any) -> Any:
        """The contents with which to refill a value.

        A tensor stays on the host, and must only be read.
        """
        if tree[0] == "tensor":
            on_host, _placement = tree[1]
            return on_host
        return self._decode_new(tree, number=None)

    def _decode_new(self, tree: Any, number: int | None) -> Any:
        """Make the object of a tree, and keep it under `number` for the trees that refer to it."""
        match tree:
            case "tensor", (on_host, placement), is_parameter, trains:
                tensor = on_host if placement is None else self._place(on_host, placement)
                if tensor is on_host:  # equal tensors are stored once
                    tensor = tensor.clone()
                if is_parameter:
                    return torch.nn.Parameter(tensor, requires_grad=trains)
                return tensor.requires_grad_(trains)
            case "array", array:
                return array
            case "objects", shape, members:
                return numpy.fromiter(self._decode_all(members), object).reshape(shape)
            case "table", is_series, names, arrays, index:
                return self._decode_table(is_series, self._decode_all(names), arrays, index)
            case "container", name, option, members:
                container = self._made[number] = _new_container(name, self.decode(option))
                contents.refill_container(container, self._decode_all(members))
                return container
            case "object", kind, attributes, members:
                made = self._made[number] = _empty_instance(self._find_class(kind))
                for name, part in attributes.items():
                    object.__setattr__(made, name, self.decode(part))
                if members:
                    contents.refill_container(made, self._decode_all(members))
                return made
        raise LookupError("it is of an unknown kind")

    def _decode_all(self, trees: list[Any]) -> list[Any]:
        return [self.decode(tree) for tree in trees]

    def _decode_table(self, is_series: bool, names: list[Any], arrays: Any, index: Any) -> Any:
        (library,) = TABLE_LIBRARIES  # a save does not say whose table it is
        columns = [
            (name, dtype, self.decode_contents(tree))
            for name, (dtype, tree) in zip(names, arrays, strict=True)
        ]
        labels, label_names = index
        return library.build(columns, self.decode_contents(labels), label_names, is_series)

    def _find_class(self, name: tuple[str, str]) -> Any:
        if (kind := self._classes.find(*name)) is None:
            raise LookupError(f"the cell no longer has the class `{name[1]}`")
        return kind


def _new_container(name: str, option: Any) -> Any:
    if name == "deque":
        return collections.deque(maxlen=option)
    return collections.defaultdict(option) if name == "defaultdict" else _CONTAINERS[name]()


def _empty_instance(kind: Any) -> Any:
    """An instance with no attributes, made without its class's code. None if there can be none."""
    if kind is object or hasattr(kind, "__del__"):
        return None
    for base in (object, dict, list, types.SimpleNamespace):
        with contextlib.suppress(TypeError):
            return base.__new__(kind)
    return None
