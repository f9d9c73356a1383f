"""Which objects can be changed in place, and so have an identity that both sides share."""

import collections
import contextlib
import datetime
import enum
import functools
import itertools
import logging
import pathlib
import re
import sys
import types
from typing import Any

import cloudpickle

from xla_magics.base.frames import is_users_file
from xla_magics.base.type_checks import is_a
from xla_magics.integrations.registry import TABLE_LIBRARIES, is_table, library_of_pipeline
from xla_magics.sharing.values import kinds
from xla_magics.sharing.values.arrays import is_dense, is_optimizer, is_tensor, is_torch_module
from xla_magics.sharing.values.kinds import Kind, Part
from xla_magics.sharing.values.memmaps import reduce_memmap

# The immutable types that hold no other object.
ATOMS = frozenset({str, bytes, int, float, complex, bool, type(None), Part})
MOST_ITEMS = 10_000  # a longer list or dict is taken for a data set

SEQUENCE = kinds.Sequence()
MAPPING = kinds.Mapping()
DATA_SET = kinds.DataSet()
INSTANCE = kinds.Instance()
FUNCTION = kinds.Function()
CLASS = kinds.Class()
IMPORTED = kinds.Imported()
FROM_SETUP = kinds.FromSetup()
TENSOR = kinds.Tensor()
DATALESS_PARAMETER = kinds.DatalessParameter()
ARRAY = kinds.Array()
OBJECT_ARRAY = kinds.ObjectArray()
TABLE = kinds.DataTable()
AUGMENTATION = kinds.Augmentation()
CLOSURE_CELL = kinds.ClosureCell()
# A kind travels as its index here.
KINDS = (
    SEQUENCE,
    MAPPING,
    DATA_SET,
    INSTANCE,
    FUNCTION,
    CLASS,
    IMPORTED,
    FROM_SETUP,
    TENSOR,
    DATALESS_PARAMETER,
    ARRAY,
    OBJECT_ARRAY,
    TABLE,
    AUGMENTATION,
    CLOSURE_CELL,
)

_MOST_FILES = 100  # a package with more is taken for a library, wherever it lies
_SAMPLED_ITEMS = 99  # of a long container, to tell whether it is a data set
_CONSTANTS = (
    enum.Enum,
    logging.Logger,
    pathlib.PurePath,
    re.Pattern,
    range,
    types.CodeType,
    datetime.date,
    datetime.time,
    datetime.timedelta,
    types.EllipsisType,
)
_LIBRARY_CONSTANTS = (
    *(("numpy", name) for name in ("number", "bool_", "character", "dtype", "ufunc")),
    *(("torch", name) for name in ("dtype", "device", "layout", "memory_format")),
)
# By the name of its class: the module and the attribute that hold a global random generator.
_GENERATORS = {
    "Random": ("random", "_inst"),
    "RandomState": ("numpy.random.mtrand", "_rand"),
    "Generator": ("torch", "default_generator"),
}
_REPLACED_WHOLE = (str, bytes, int, float, tuple, frozenset, BaseException, types.ModuleType)
_STANDARD_BASES = (object, collections.defaultdict, collections.Counter, *kinds.CONTAINERS)
_REDUCERS = ("__reduce_ex__", "__reduce__")
_PICKLE_PROTOCOL = (*_REDUCERS, "__getstate__", "__setstate__", "__slots__")


def kind_of(value: Any, namespace: object) -> Kind | None:
    """Returns the kind of a mutable object, or None for a value that can only be replaced.

    `namespace` has this side's globals, which tell the notebook's functions from all others.
    """
    cls = type(value)
    if cls is dict or cls is list:
        if len(value) > MOST_ITEMS and _is_data_set(value):
            return DATA_SET
        return MAPPING if cls is dict else SEQUENCE
    if cls is types.FunctionType:
        return FUNCTION if value.__globals__ is namespace else None
    if issubclass(cls, type):
        if value.__module__ == "__main__":
            return CLASS
        is_plain = not issubclass(value, enum.Enum) and is_importable(value)
        return IMPORTED if is_plain and is_users_module(sys.modules[value.__module__]) else None
    if issubclass(cls, types.ModuleType):
        return IMPORTED if is_users_module(value) else None
    if is_tensor(value):
        if is_dense(value):
            return TENSOR
        return DATALESS_PARAMETER if is_a(value, "torch.nn", "Parameter") else None
    if is_a(value, "numpy", "ndarray"):
        return _array_kind(value)
    return _instance_kind(value)


def may_change_kind(value: Any, kind: Kind) -> bool:
    """Whether an object of this kind may have become another kind since it was last read.

    A lazy parameter gets its elements, and a list or a dict grows into a data set.
    """
    return kind is DATALESS_PARAMETER or is_long(value)


def is_long(value: Any) -> bool:
    """Whether a value is a list or a dict with too many items to give each a key."""
    return type(value) in (list, dict) and len(value) > MOST_ITEMS


def is_flat(value: Any) -> bool:
    """Whether a value is a tuple or a frozenset that holds only atoms."""
    return type(value) in (tuple, frozenset) and ATOMS.issuperset(map(type, value))


def parts_of(value: Any) -> tuple[Any, ...] | frozenset[Any] | None:
    """Returns all that an immutable value holds, or None if the value itself may change."""
    cls = type(value)
    if cls is tuple or cls is frozenset:
        return value  # type: ignore[no-any-return]
    if issubclass(cls, tuple) and not hasattr(value, "__dict__"):
        return cls, *value
    if cls is types.MethodType:
        return value.__self__, value.__func__
    if cls is types.BuiltinFunctionType:
        return (value.__self__,)
    if cls is functools.partial:
        return value.func, value.args, value.keywords, *vars(value).values()
    if cls is property:
        return value.fget, value.fset, value.fdel
    if cls is classmethod or cls is staticmethod:
        return (value.__func__,)
    if cls is types.FunctionType or issubclass(cls, type):
        return (sys.modules[value.__module__],) if is_importable(value) else None
    if issubclass(cls, types.ModuleType) or global_generator(value):
        return ()
    if is_a(value, "numpy.random", "Generator"):
        return (value.bit_generator,)
    is_constant = issubclass(cls, _CONSTANTS) or any(is_a(value, *c) for c in _LIBRARY_CONSTANTS)
    return (cls,) if is_constant else None


def is_lasting(value: Any) -> bool:
    """Whether an object keeps its identity even when it is found only by pickling its holder.

    That is so for code, models, weights and the like, which no `__getstate__` makes as a temporary.
    """
    cls = type(value)
    if cls in ATOMS or cls is tuple or cls is list or cls is dict:
        return False
    if is_tensor(value):
        return bool(value.is_xla) or is_a(value, "torch.nn", "Parameter")
    return (
        is_code(value)
        or cls.__module__ == "__main__"
        or is_torch_module(value)
        or is_optimizer(value)
        or is_a(value, "numpy.random", "BitGenerator")
    )


def global_generator(value: object) -> tuple[str, str] | None:
    """Returns the module and attribute that hold a value, if it is a global random generator.

    Every process has its own, such as the one behind `from random import shuffle`.
    """
    if (place := _GENERATORS.get(type(value).__name__)) and place[0] in sys.modules:
        return place if getattr(sys.modules[place[0]], place[1]) is value else None
    return None


def is_code(value: object) -> bool:
    """Whether a value is a class, a Python function or a module."""
    return issubclass(type(value), type | types.FunctionType | types.ModuleType)


def is_users_module(module: object) -> bool:
    """Whether a value is a module that was imported from one of the user's own files."""
    own = object.__getattribute__(module, "__dict__") if is_code(module) else {}
    path, name = own.get("__file__"), own.get("__name__", "")
    is_source = isinstance(path, str) and path.endswith(".py") and is_users_file(path)
    is_loaded = name != "__main__" and sys.modules.get(name) is module
    return is_source and is_loaded and not _is_library(name.partition(".")[0])


def is_users_class(cls: type) -> bool:
    """Whether a class was defined in the notebook, or in one of the user's modules."""
    return cls.__module__ == "__main__" or is_users_module(sys.modules.get(cls.__module__))


@functools.cache
def _is_library(package: str) -> bool:
    """Whether a package has so many files that it is a library, though it is not installed.

    A copy of timm in a Kaggle data set is one: to follow all its globals would take seconds.
    """
    folders = getattr(sys.modules.get(package), "__path__", ())
    files = (path for folder in folders for path in pathlib.Path(folder).rglob("*.py"))
    return len(list(itertools.islice(files, _MOST_FILES + 1))) > _MOST_FILES


def is_importable(value: Any) -> bool:
    """Whether a class or a function is found under its own name in a module, as pickle needs."""
    found = None if value.__module__ == "__main__" else sys.modules.get(value.__module__)
    if found:
        for name in value.__qualname__.split("."):
            found = getattr(found, name, None)
    return found is value


def _is_data_set(container: Any) -> bool:
    """Whether a long container holds data, and not models or code, by its first items."""
    items = container.values() if type(container) is dict else container
    first = itertools.islice(items, _SAMPLED_ITEMS)
    return not any(is_lasting(item) and type(item).__module__ != "__main__" for item in first)


def _array_kind(array: Any) -> Kind | None:
    numpy = sys.modules["numpy"]
    if type(array) not in (numpy.ndarray, numpy.memmap) or not array.itemsize:
        return None
    if array.dtype.hasobject:
        return OBJECT_ARRAY if array.dtype == object else None
    return ARRAY if reduce_memmap(array) is NotImplemented else None


def _instance_kind(value: Any) -> Kind | None:
    """Returns the kind of any other object, by how it is pickled."""
    cls = type(value)
    if cls is types.CellType:
        return CLOSURE_CELL
    if (
        issubclass(cls, _REPLACED_WHOLE)
        or cls in cloudpickle.Pickler.dispatch_table  # which includes copyreg's
        or type(cls).__name__ == "pybind11_type"  # it ignores a second `__setstate__`
        or parts_of(value) is not None
    ):
        return None
    packages = {base.__module__.partition(".")[0] for base in cls.__mro__}
    if any(packages.intersection(library.packages) for library in TABLE_LIBRARIES):
        return TABLE if is_table(value) else None
    if library_of_pipeline(cls):
        return AUGMENTATION
    own = [base for base in cls.__mro__ if base not in _STANDARD_BASES]
    special = {name for base in own for name in _PICKLE_PROTOCOL if name in vars(base)}
    if issubclass(cls, kinds.CONTAINERS) and not special:
        return MAPPING if issubclass(cls, dict) else SEQUENCE
    if special.isdisjoint(_REDUCERS):
        return INSTANCE
    with contextlib.suppress(Exception):  # the error is reported when the value is pickled
        state_and_items = kinds.reduce(value)[2:]  # without these, nothing can be written in place
        if any(part is not None for part in state_and_items):
            return INSTANCE
    return None
