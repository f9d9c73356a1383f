"""cloudpickle, changed so that notebook functions use the namespace that they arrive in."""

import contextlib
import contextvars
import functools
import io
import logging
import marshal
import os
import pickle
import sys
import types
import uuid
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from xla_magics.base.figures import KIB
from xla_magics.transfer import tensors
from xla_magics.transfer.memmaps import reduce_memmap
from xla_magics.transfer.names import globals_read, nested_code

_SHARED_BUFFER_BYTES = 64 * KIB
_CACHED_FUNCTION = type(functools.lru_cache(len))
_LOCK_HOLDERS = ("MpModelWrapper", "MpSerialExecutor")
_FUNCTION_ATTRIBUTES = (*functools.WRAPPER_ASSIGNMENTS, "__defaults__", "__kwdefaults__")


@dataclass
class Side:
    """One end of the exchange: the notebook, or one core."""

    namespace: dict[str, Any]
    folder: str = ""  # for lock files that all cores see
    classes: dict[str, type] = field(default_factory=dict)  # the notebook's, by key
    objects: weakref.WeakValueDictionary[str, Any] = field(
        default_factory=weakref.WeakValueDictionary
    )  # trainable objects, by token

    def load(self, stream: bytes, buffers: Iterable[memoryview] = ()) -> Iterator[Any]:
        """Each value that one pickler dumped, in turn."""
        file = io.BytesIO(stream)
        unpickler = pickle.Unpickler(file, buffers=buffers)
        while file.tell() < len(stream):
            previous = _arriving_at.set(self)
            try:
                value = unpickler.load()
            finally:
                _arriving_at.reset(previous)
            yield value


_arriving_at: contextvars.ContextVar[Side] = contextvars.ContextVar("arriving_at")


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends tensors on the CPU, and the classes in `known` as references. Serves the way back."""

    def __init__(self, known: Mapping[type, str], share_buffers: bool = False) -> None:
        self.file = io.BytesIO()
        self.buffers: list[memoryview] = []
        self._known = known
        callback = functools.partial(_set_aside, self.buffers) if share_buffers else None
        super().__init__(self.file, protocol=5, buffer_callback=callback)

    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), type) and value in self._known:
            return _known_class, (self._known[value],)
        reduction = tensors.reduce_array(value)
        return super().reducer_override(value) if reduction is NotImplemented else reduction


def _set_aside(buffers: list[memoryview], buffer: pickle.PickleBuffer) -> bool:
    """True leaves a small buffer in the stream."""
    if buffer.raw().nbytes < _SHARED_BUFFER_BYTES:
        return True
    buffers.append(buffer.raw())
    return False


class NotebookPickler(Pickler):
    """The way out. It notes what a value needs beside itself: globals, source, modules."""

    def __init__(
        self,
        notebook: Side,
        by_value: Callable[[type], bool],
        token_on_cores: Callable[[Any], str | None] = lambda value: None,
    ) -> None:
        super().__init__({}, share_buffers=True)
        self._notebook, self._by_value, self._token_on_cores = notebook, by_value, token_on_cores
        self.code: list[types.CodeType] = []
        self.classes: list[type] = []
        self.modules: set[str] = set()
        self.trainables: list[Any] = []
        self.pipelines: list[Any] = []  # augmentations that carry a generator of their own

    @property
    def globals(self) -> set[str]:
        return {name for code in self.code for name in globals_read(code)}

    @property
    def attributes(self) -> set[str]:
        return {name for code in self.code for c in nested_code(code) for name in c.co_names}

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType and value.__globals__ is self._notebook.namespace:
            return self._reduce_function(value)
        if issubclass(kind, type) and value.__module__ == "__main__":
            return self._reduce_class(value)
        if kind is _CACHED_FUNCTION and value.__module__ == "__main__":
            return _cached_function, (value.__wrapped__, value.cache_parameters())
        if issubclass(kind, types.ModuleType):
            self.modules.add(value.__name__)
        elif issubclass(kind, type | types.FunctionType):
            self.modules.add(value.__module__ or "")
        elif tensors.is_trainable(value):
            if token := self._token_on_cores(value):
                return _kept_object, (token,)
            self.trainables.append(value)
        elif kind.__name__ in _LOCK_HOLDERS and kind.__module__.startswith("torch_xla"):
            key = str(id(value))
            return _lock_holder, (kind, key), {k: v for k, v in vars(value).items() if k != "_lock"}
        elif kind.__module__.startswith("albumentations") and hasattr(kind, "set_random_state"):
            self.pipelines.append(value)
        elif (reduction := reduce_memmap(value)) is not NotImplemented:
            return reduction
        elif issubclass(kind, logging.Logger):
            return logging.getLogger, (None if value is logging.root else value.name,)
        elif value is sys.stdout or value is sys.stderr:
            return getattr, (sys, "stdout" if value is sys.stdout else "stderr")
        return super().reducer_override(value)

    def _reduce_function(self, function: types.FunctionType) -> Any:
        self.code.append(function.__code__)
        state = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES} | vars(function)
        closure = {}
        for index, cell in enumerate(function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # a cell can be empty
                closure[index] = cell.cell_contents
        # Later versions of marshal depend on reference counts, which would look like an edit.
        code = marshal.dumps(function.__code__, 2)
        return _function, (code,), (state, closure), None, None, _fill_function

    def _reduce_class(self, cls: type) -> Any:
        self.classes.append(cls)
        key = class_key(self._notebook, cls)
        if not self._by_value(cls):
            return _known_class, (key,)
        make, arguments, state, *rest = cloudpickle.Pickler.reducer_override(self, cls)
        state[0].pop("__slotnames__", None)  # pickle's own cache, which would look like an edit
        # Untracked by cloudpickle, each thread of a process gets a class bound to its own names.
        return _class, (key, make, (*arguments[:-2], None, arguments[-1])), state, *rest


def class_key(side: Side, cls: type) -> str:
    key = next((key for key, known in side.classes.items() if known is cls), uuid.uuid4().hex)
    side.classes[key] = cls
    return key


def loaded_submodules(modules: Iterable[str], attributes: Collection[str]) -> set[str]:
    """`import a.b` binds only `a`, so follow the attributes that the code uses."""
    found, waiting = set[str](), list(modules)
    while waiting:
        parent = waiting.pop()
        children = {f"{parent}.{name}" for name in attributes} & sys.modules.keys()
        waiting += children - found
        found |= children
    return found


def _known_class(key: str) -> type:
    return _arriving_at.get().classes[key]


def _class(key: str, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    classes = _arriving_at.get().classes
    if key not in classes:
        classes[key] = make(*arguments)
    return classes[key]


def _kept_object(token: str) -> Any:
    return _arriving_at.get().objects[token]


def _function(marshalled: bytes) -> types.FunctionType:
    code = marshal.loads(marshalled)
    closure = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, _arriving_at.get().namespace, closure=closure)


def _fill_function(function: Any, state: tuple[dict[str, Any], dict[int, Any]]) -> None:
    attributes, closure = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for index, value in closure.items():
        function.__closure__[index].cell_contents = value


def _cached_function(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _lock_holder(kind: Any, key: str) -> Any:
    """A multiprocessing lock only passes to forks; a file lock reaches every core."""
    import filelock

    holder = kind.__new__(kind)
    holder._lock = filelock.FileLock(os.path.join(_arriving_at.get().folder, f"{key}.lock"))
    return holder
