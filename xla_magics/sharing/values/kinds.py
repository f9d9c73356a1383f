"""How each kind of mutable object is read as labelled fields, and changed in place by them."""

import collections
import contextlib
import contextvars
import enum
import functools
import importlib
import io
import os
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle

from xla_magics.sharing.values.arrays import TENSOR_HOOKS
from xla_magics.sharing.values.reductions import NEW, new_instance, whole_state

Fields = dict[Any, Any]  # an object's fields, by their labels
Shell = tuple[Any, tuple[Any, ...]]  # a call that makes the object, without its fields

# While a shell is called: the namespace of the side that makes the object, and its folder of locks.
arriving_at: contextvars.ContextVar[tuple[dict[str, Any], str]] = contextvars.ContextVar("side")
made_by_setup: dict[str, Any] = {}  # on a core: what its own run of `%%tpu_setup` assigned

_FUNCTION_ATTRIBUTES = (*functools.WRAPPER_ASSIGNMENTS, "__defaults__", "__kwdefaults__")
_LOCK_HOLDERS = ("MpModelWrapper", "MpSerialExecutor")  # torch_xla's, which hold a lock
_FROZEN: dict[type, Any] = {set: frozenset, bytearray: bytes}


class Part(enum.Enum):
    """Special labels for the fields that have no name or key, and special values and marks."""

    ALL = 0  # the label for the whole object, where it cannot be read or cannot travel
    SHELL = 1  # the label of the call that makes the object; a change needs a new object
    CLASS = 2
    ITEMS = 3  # the label of a sequence's items
    ORDER = 4  # the label of the order of a dict's keys
    STATE = 5  # the label of a state that only `__setstate__` can read
    ELEMENTS = 6  # the label of a tensor's or an array's elements
    REQUIRES_GRAD = 7
    GONE = 8  # the value of a field that was deleted
    AGAIN = 9  # the mark of a field that must be sent again, though nobody has edited it
    ASSIGNED = 10  # the mark of a field that the notebook has assigned, perhaps an equal value

    __hash__ = object.__hash__  # for speed: Enum's is written in Python


WHOLE = frozenset({Part.ELEMENTS, Part.ITEMS, Part.STATE})  # these fields are the value itself


@dataclass(frozen=True)
class Inline:
    """Wraps a field's value that has no identity, and so travels whole.

    It is a temporary, such as the state that `__getstate__` builds.
    """

    value: Any

    def __reduce__(self) -> Any:
        return _itself, (self.value,)


class Kind:
    """How one sort of mutable object is read as fields, made empty, and written in place."""

    is_sealed = False  # its parts are copied with it, even if they are shared objects too
    is_watched = True  # a core's changes to it count
    is_imported = False  # each side has it already

    def read(self, value: Any) -> Fields:
        """Returns the object's fields, as they are now."""
        raise NotImplementedError

    def shell(self, value: Any, fields: Fields) -> Shell | Inline:
        """Returns a function and its arguments, which make the object without its fields."""
        shell: Shell = fields.get(Part.SHELL) or (new_instance, (type(value),))
        return shell

    def write(self, value: Any, fields: Fields, is_new: bool = False) -> None:
        """Write these fields into the object, and delete those whose value is `Part.GONE`.

        `is_new` says that the object has only just been made from its shell.
        """
        for name, part in fields.items():
            if part is Part.GONE:
                with contextlib.suppress(AttributeError):
                    delattr(value, name)
            elif isinstance(name, str):
                setattr(value, name, part)


class Sequence(Kind):
    """A list, a set, a deque or a bytearray. Its items are one field."""

    def read(self, value: Any) -> Fields:
        if type(value) is list:
            return {Part.ITEMS: tuple(value)}
        freeze = _FROZEN.get(container_type(value), tuple)
        return {Part.ITEMS: freeze(value)} | _container_attributes(value)

    def shell(self, value: Any, fields: Fields) -> Shell:
        if isinstance(value, collections.deque):
            return _new_deque, (type(value), value.maxlen)
        return NEW, (type(value),)

    def write(self, value: Any, fields: Fields, is_new: bool = False) -> None:
        if Part.ITEMS in fields:
            base: Any = container_type(value)
            base.clear(value)
            fill = base.update if base is set else base.extend
            fill(value, fields[Part.ITEMS])
        _write_container_attributes(value, fields)


class Mapping(Kind):
    """A dict, or a subclass of one. It has a field for each key."""

    def read(self, value: Any) -> Fields:
        if type(value) is dict:
            return value.copy()
        base: Any = container_type(value)
        fields = dict(base.items(value)) | _container_attributes(value)
        if isinstance(value, collections.defaultdict):
            fields[Part.STATE, "default_factory"] = value.default_factory
        return fields

    def shell(self, value: Any, fields: Fields) -> Shell:
        is_its_own_dict = getattr(value, "__dict__", None) is value
        make = _new_attribute_dict if is_its_own_dict else NEW
        return make, (type(value),)

    def write(self, value: Any, fields: Fields, is_new: bool = False) -> None:
        base: Any = container_type(value)
        for key, part in fields.items():
            if type(key) is Part or _is_attribute(key):
                continue
            if part is not Part.GONE:
                base.__setitem__(value, key, part)
            elif key in value:
                base.__delitem__(value, key)
        for key in fields.get(Part.ORDER, ()):
            if key in value:
                base.__setitem__(value, key, base.pop(value, key))
        _write_container_attributes(value, fields)


class States(NamedTuple):
    """Objects of one sort, each with a state that `write` puts into it."""

    write: Callable[[Any, Any], None]
    objects: list[Any]
    states: list[Any]


@dataclass(frozen=True)
class Contents:
    """A data set as it travels: its items, and the mutable objects inside them. See `members`."""

    items: Any  # a list or a dict
    members: list[Any]
    states: list[States]  # of those members that the other side has already


class DataSet(Mapping):
    """A long list or dict. It is one field, because a key for each item would cost minutes."""

    is_sealed = True

    def read(self, value: Any) -> Fields:
        return {Part.ITEMS: Inline(value)}

    def write(self, value: Any, fields: Fields, is_new: bool = False) -> None:
        if type(items := fields.get(Part.ITEMS)) is Contents:
            for write, objects, states in items.states:
                for member, state in zip(objects, states, strict=True):
                    write(member, state)
            items = items.items
        if items is not None:
            replace_items(value, items)
        super().write(value, fields)  # the keys that were noted while it was short


def replace_items(container: Any, items: Any) -> None:
    """Give a list or a dict these items in place of its own."""
    container.clear()
    if isinstance(container, dict):
        container.update(items)
    else:
        container.extend(items)


class Instance(Kind):
    """An ordinary object. It has a field for each attribute of its pickled state.

    It is read by the pickle protocol, so that what `__getstate__` leaves out stays where it is.
    """

    def read(self, value: Any) -> Fields:
        make, arguments, state, items, entries = reduce(value)
        is_bare = make is NEW and len(arguments) == 1
        fields: Fields = (
            {Part.CLASS: type(value)} if is_bare else {Part.SHELL: Inline((make, arguments))}
        )
        if (attributes := self._attributes(value, state)) is None:
            fields[Part.STATE] = Inline(state)
        else:
            own = getattr(value, "__dict__", {})
            for name, part in attributes.items():
                is_own = own.get(name) is part or _is_slot(value, name)
                fields[name] = part if is_own else Inline(part)
        if items is not None or entries is not None:
            fields[Part.ITEMS] = tuple(items or ()), tuple(entries or ())
        return fields

    def write(self, value: Any, fields: Fields, is_new: bool = False) -> None:
        if fields.get(Part.CLASS, type(value)) is not type(value):
            object.__setattr__(value, "__class__", fields[Part.CLASS])
        changed = {name: part for name, part in fields.items() if isinstance(name, str)}
        state = fields.get(Part.STATE, Part.GONE)
        if not hasattr(type(value), "__setstate__"):
            _set_attributes(value, changed if state is Part.GONE else state)
        elif state is not Part.GONE:
            value.__setstate__(state)
        elif changed:
            present = {} if is_new else self._attributes(value, reduce(value)[2]) or {}
            merged = present | changed
            _set_attributes(value, {n: part for n, part in changed.items() if part is Part.GONE})
            value.__setstate__({n: part for n, part in merged.items() if part is not Part.GONE})
        if Part.ITEMS in fields:
            items, entries = fields[Part.ITEMS]
            if not is_new:
                value.clear()
            for item in items:
                value.append(item)
            for key, item in entries:
                value[key] = item

    def _attributes(self, value: Any, state: Any) -> Fields | None:
        """Returns a pickled state as attributes, or None if it has to be written whole."""
        if type(state) is tuple and not hasattr(type(value), "__setstate__"):
            state = {**(state[0] or {}), **state[1]}  # the second has the slots
        if state is None or (type(state) is dict and all(type(name) is str for name in state)):
            return None if self.is_sealed else (state or {})
        return None


class DataTable(Instance):
    """A table, such as a pandas DataFrame.

    Its arrays are copied with it, because pandas keeps its own record of which frames share memory.
    """

    is_sealed = True


class Augmentation(Instance):
    """A pipeline of augmentations, such as albumentations'. The cores' changes to it are ignored.

    It notes each call in itself, and each core seeds its own.
    """

    is_sealed = True
    is_watched = False


class Function(Kind):
    """A function of the notebook. Its globals are the namespace of the side that it is on."""

    def read(self, value: Any) -> Fields:
        attributes = {name: getattr(value, name) for name in _FUNCTION_ATTRIBUTES}
        shell = _new_function, (value.__code__, value.__closure__)
        return {Part.SHELL: shell, **attributes, **vars(value)}


class ClosureCell(Kind):
    """A variable that a function has closed over. Several functions may share it."""

    def read(self, value: Any) -> Fields:
        try:
            return {"cell_contents": value.cell_contents}
        except ValueError:
            return {}

    def shell(self, value: Any, fields: Fields) -> Shell:
        return _new_cell, ()


class Class(Kind):
    """A class that the notebook defined. It has a field for each of its attributes."""

    def read(self, value: Any) -> Fields:
        make, arguments, (attributes, _), *_ = _CLASS_REDUCER.reducer_override(value)
        for cache in ("__slotnames__", "_abc_impl"):
            attributes.pop(cache, None)
        # Drop cloudpickle's tracking id, with which a process would make the class only once.
        # Cores that are threads of one process each need a class that is bound to their names.
        untracked = (*arguments[:-2], None, arguments[-1])
        return {Part.SHELL: Inline((make, untracked)), **attributes}


class Imported(Kind):
    """A module of the user's, or a class in one. Its code comes from its file, unless replaced."""

    is_imported = True

    def __init__(self) -> None:
        self._replaced: dict[tuple[Any, str], Any] = {}  # the file's code, to undo a replacement

    def read(self, value: Any) -> Fields:
        fields = {Part.CLASS: value.__bases__ if isinstance(value, type) else ()}
        return fields | {n: p for n, p in vars(value).items() if not _is_from_file(value, n, p)}

    def shell(self, value: Any, fields: Fields) -> Shell:
        return find, place_of(value)

    def write(self, value: Any, fields: Fields, is_new: bool = False) -> None:
        for name, part in fields.items():
            if name in vars(value) and _is_from_file(value, name, vars(value)[name]):
                self._replaced[value, name] = vars(value)[name]
            undone = self._replaced.get((value, name), part)
            super().write(value, {name: undone if part is Part.GONE else part})


class FromSetup(Kind):
    """A value that cannot be copied, which each side gets from its own run of `%%tpu_setup`.

    An example is a library's function that the setup cell has replaced.
    """

    def read(self, value: Any) -> Fields:
        return {}

    def shell(self, value: Any, fields: Fields) -> Shell:
        return _made_by_setup, (fields[Part.SHELL],)


class Tensor(Kind):
    """A dense tensor, on the host or on the device.

    Its elements are read and written by the heap, since only that knows where they lie.
    """

    def read(self, value: Any) -> Fields:
        fields = {Part.CLASS: type(value), Part.ELEMENTS: None}
        hooks = {
            name: table for name in TENSOR_HOOKS if (table := getattr(value, name)) is not None
        }
        return {**fields, Part.REQUIRES_GRAD: value.requires_grad, **hooks, **vars(value)}

    def write(self, value: Any, fields: Fields, is_new: bool = False) -> None:
        if fields.get(Part.CLASS, type(value)) is not type(value):
            value.__class__ = fields[Part.CLASS]
        if fields.get(Part.REQUIRES_GRAD, value.requires_grad) != value.requires_grad:
            value.requires_grad_(fields[Part.REQUIRES_GRAD])
        attributes = {name: part for name, part in fields.items() if isinstance(name, str)}
        for name in TENSOR_HOOKS:
            if (table := attributes.pop(name, Part.GONE)) is not Part.GONE:
                table.update(getattr(value, name) or ())  # this side's own go on running
                setattr(value, name, table)
        _set_attributes(value, attributes)


class DatalessParameter(Tensor):
    """A parameter that is lazy, sparse or on the meta device. It may turn into a plain one."""

    def read(self, value: Any) -> Fields:
        return {Part.SHELL: Inline(reduce(value)[:2])}


class Array(Kind):
    """A NumPy array of plain elements. As with a tensor, the heap reads and writes those."""

    def read(self, value: Any) -> Fields:
        return {Part.SHELL: (*value.shape, value.dtype.str), Part.ELEMENTS: None}


class ObjectArray(Kind):
    """A NumPy array of Python objects. Its items are one field."""

    def read(self, value: Any) -> Fields:
        shell = importlib.import_module("numpy").empty, (value.shape, "O")
        return {Part.SHELL: shell, Part.ITEMS: tuple(value.flat)}

    def write(self, value: Any, fields: Fields, is_new: bool = False) -> None:
        for index, item in enumerate(fields.get(Part.ITEMS, ())):
            value.flat[index : index + 1] = _array_of_one(item)


CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque, bytearray)
_CLASS_REDUCER = cloudpickle.Pickler(io.BytesIO())


def container_type(value: object) -> type:
    """Returns the built-in container type that a value's class derives from.

    We call that type's methods, because a subclass's may be frozen, or may do more.
    """
    return next(base for base in CONTAINERS if issubclass(type(value), base))


def find(module: str, path: str) -> Any:
    """Returns the object at a dotted path in a module. An empty path gives the module."""
    found = importlib.import_module(module)
    for name in path.split("."):
        if name:
            found = getattr(found, name)
    return found


def place_of(code: Any) -> tuple[str, str]:
    """Returns the module and the dotted path under which `find` finds a piece of code."""
    is_module = isinstance(code, types.ModuleType)
    return (code.__name__, "") if is_module else (code.__module__, code.__qualname__)


def reduce(value: Any) -> tuple[Any, ...]:
    """Returns pickle's five parts of a value: maker, arguments, state, items and entries."""
    kind = type(value)
    if kind.__name__ in _LOCK_HOLDERS and kind.__module__.startswith("torch_xla"):
        state = {name: part for name, part in vars(value).items() if name != "_lock"}
        return _new_lock_holder, (kind, str(id(value))), state, None, None
    if (whole := whole_state(value)) is not None:
        return NEW, (kind,), whole, None, None
    reduction = value.__reduce_ex__(5)
    return (None,) * 5 if isinstance(reduction, str) else (*reduction, None, None, None)[:5]


def _is_from_file(owner: Any, name: str, part: Any) -> bool:
    """Whether an attribute of a module or a class is one that importing its file gives it."""
    function = part.__func__ if type(part) in (classmethod, staticmethod) else part
    function = part.fget if type(part) is property else function
    is_special = name.startswith(("__", "_abc_"))
    if type(function) is not types.FunctionType:
        return is_special or (isinstance(owner, type) and hasattr(type(part), "__get__"))
    module, path = place_of(owner)
    is_at_home = place_of(function) == (module, f"{path}.{name}".lstrip("."))
    return (is_special or is_at_home) and function.__globals__.get("__name__") != "__main__"


def _made_by_setup(name: str) -> Any:
    return made_by_setup[name]


def _is_slot(value: object, name: str) -> bool:
    return type(getattr(type(value), name, None)) is types.MemberDescriptorType


def _set_attributes(value: Any, attributes: Fields) -> None:
    """Set or delete attributes and slots, without running the object's own `__setattr__`."""
    for name, part in attributes.items():
        if _is_slot(value, name):
            if part is not Part.GONE:
                object.__setattr__(value, name, part)
            elif hasattr(value, name):
                object.__delattr__(value, name)
        elif part is Part.GONE:
            getattr(value, "__dict__", {}).pop(name, None)
        else:
            vars(value)[name] = part


def _is_attribute(label: Hashable) -> bool:
    """Whether a container's label names an attribute, as `(Part.STATE, name)`, and not a key."""
    return type(label) is tuple and len(label) == 2 and label[0] is Part.STATE


def _container_attributes(value: Any) -> Fields:
    own = getattr(value, "__dict__", value)
    return {} if own is value else {(Part.STATE, name): part for name, part in own.items()}


def _write_container_attributes(value: Any, fields: Fields) -> None:
    if type(value) not in (list, dict):
        _set_attributes(value, {key[1]: fields[key] for key in filter(_is_attribute, fields)})


def _itself(value: Any) -> Any:
    return value


def _array_of_one(item: Any) -> Any:
    """Returns an array of this one item, since NumPy would spread a list over elements."""
    box = importlib.import_module("numpy").empty(1, "O")
    box[0] = item
    return box


def _new_deque(kind: Any, maxlen: int | None) -> Any:
    made = kind.__new__(kind)
    collections.deque.__init__(made, (), maxlen)
    return made


def _new_attribute_dict(kind: Any) -> Any:
    """Returns an empty dict that is its own `__dict__`, so that its keys are its attributes."""
    made = kind.__new__(kind)
    object.__setattr__(made, "__dict__", made)
    return made


def _new_cell() -> types.CellType:
    return types.CellType()


def _new_function(code: types.CodeType, closure: Any) -> types.FunctionType:
    return types.FunctionType(code, arriving_at.get()[0], closure=closure)


def _new_lock_holder(kind: Any, key: str) -> Any:
    """Returns an empty object of one of torch_xla's classes that hold a lock, with a file lock.

    Its own multiprocessing lock only passes to forks, while a file lock reaches every core.
    """
    import filelock

    holder = kind.__new__(kind)
    holder._lock = filelock.FileLock(os.path.join(arriving_at.get()[1], f"{key}.lock"))
    return holder
