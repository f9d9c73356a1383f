"""Pickles values with cloudpickle, with tensors on the CPU and shared objects as their keys.

A pickle names the functions here that rebuild a value, so renaming one changes its digest.
"""

import contextvars
import functools
import io
import itertools
import logging
import marshal
import math
import pickle
import sys
import types
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import cloudpickle
import xxhash

from xla_magics.base.debug_log import log_suppressed
from xla_magics.base.figures import KIB
from xla_magics.base.type_checks import is_a
from xla_magics.sharing.values import buffers
from xla_magics.sharing.values.arrays import is_on_device, is_tensor, memory_at
from xla_magics.sharing.values.identity import ATOMS, global_generator, is_code, is_importable
from xla_magics.sharing.values.kinds import find
from xla_magics.sharing.values.memmaps import reduce_memmap
from xla_magics.sharing.values.reductions import reduce_closure, reduce_for_copy

if TYPE_CHECKING:
    import torch

KeyOf = Callable[[Any], int | None]  # gives a shared object's key, and None for any other

_SHARED_BUFFER_BYTES = 64 * KIB
_SAMPLED_ITEMS = 256
_MOST_REPETITION = 10  # how many times larger a pickle may grow without the memo
_SAMPLING_MARGIN = 10  # how many times larger the other items may be than the sampled ones
_CACHED_FUNCTION = type(functools.lru_cache(len))
_object_of: contextvars.ContextVar[Callable[[int], Any]] = contextvars.ContextVar("object_of")


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that copies all but the functions, classes and modules that `key_of` knows.

    With `share_buffers`, big buffers are left out of the stream and listed in `buffers`, and a
    memmap goes as the name of its file.
    """

    def __init__(self, key_of: KeyOf = lambda value: None, share_buffers: bool = False) -> None:
        self.file = io.BytesIO()
        self.key_of = key_of
        self._is_copy = not share_buffers
        self._plain_types: set[type] = set()  # whose instances need nothing of ours
        self.buffers: list[memoryview] = []
        callback = functools.partial(_set_aside, self.buffers) if share_buffers else None
        super().__init__(self.file, protocol=5, buffer_callback=callback)

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        self.clear_memo()
        return self.file.getvalue()

    def digest(self, value: Any) -> bytes:
        """Returns a digest of the value's pickle, and of the buffers that were left out of it."""
        return b"".join(map(buffers.digest, [memoryview(self.dumps(value)), *self.buffers]))

    @property
    def size(self) -> int:
        """The bytes pickled so far, with the buffers that were left out."""
        return self.file.tell() + sum(map(len, self.buffers))

    def reducer_override(self, value: Any) -> Any:
        """Returns our own reduction where cloudpickle's would fail, or would lose something."""
        if (kind := type(value)) in self._plain_types:  # a data set may have a million of them
            return value.__reduce_ex__(5)
        if is_code(value) and (key := self.key_of(value)) is not None:
            return _shared, (key,)
        if special := reduce_for_copy(value):
            return special
        if kind is _CACHED_FUNCTION and value.__module__ == "__main__":
            return _cached_function, (value.__wrapped__, value.cache_parameters())
        if kind is types.FunctionType and vars(value).keys() >= {"hooked", "__wrapped__"}:
            return _optimizer_step, (value.__wrapped__,)
        is_nested = kind is types.FunctionType and not is_importable(value)
        if is_nested and (special := reduce_closure(value)):
            return special
        if issubclass(kind, logging.Logger):
            return logging.getLogger, (None if value is logging.root else value.name,)
        if kind is types.CodeType:
            # Later versions of marshal depend on reference counts, which would look like an edit.
            return marshal.loads, (marshal.dumps(value, 2),)
        if place := global_generator(value):
            return find, place
        if value is sys.stdout or value is sys.stderr:
            return getattr, (sys, "stdout" if value is sys.stdout else "stderr")
        if not self._is_copy and (reduction := reduce_memmap(value)) is not NotImplemented:
            return reduction
        if (reduction := _reduce_array(value)) is not NotImplemented:
            return reduction
        is_common = kind.__module__ == "__main__" or is_a(value, "numpy", "generic")
        if is_common and not (is_code(value) or is_tensor(value) or kind in self.dispatch_table):
            self._plain_types.add(kind)
        return super().reducer_override(value)


class ReferringPickler(Pickler):
    """A pickler that refers to every shared object by its key, and not only to code.

    It asks `key_of` about each object, since lists and dicts never reach `reducer_override`.
    """

    def persistent_id(self, value: Any) -> int | None:
        return self.key_of(value)


class MembersPickler(Pickler):
    """A pickler that refers to the members of a data set that the other side has, by their ids."""

    def __init__(self, key_of: KeyOf, references: dict[int, Any]) -> None:
        self._references = references
        super().__init__(key_of, share_buffers=True)

    def persistent_id(self, value: Any) -> Any:
        return self._references.get(id(value))


class _PlainPickler(pickle.Pickler):
    """A pickler that refuses all but built-in values."""

    def reducer_override(self, value: Any) -> Any:
        raise pickle.PicklingError("it holds more than built-in values")


class _Hasher:
    """A file that keeps only the digest and the size of what is written to it."""

    def __init__(self, most_bytes: float) -> None:
        self.hash = xxhash.xxh3_128()
        self.size = 0
        self._most_bytes = most_bytes

    def write(self, data: bytes) -> None:
        self.hash.update(data)
        self.size += len(data)
        if self.size > self._most_bytes:
            raise pickle.PicklingError("its items repeat something large")


def digest_of_plain_data(container: Any) -> tuple[bytes, int] | None:
    """Returns a long container's digest and size, if it has only built-in values and no cycle.

    Pickle is several times as fast without its memo, but then repeats whatever the items share. So
    this also returns None if the pickle grows far beyond what a sample of the items suggests.
    """

    def hashed(value: Any, has_memo: bool, most_bytes: float) -> _Hasher:
        hasher = _Hasher(most_bytes)
        pickler = _PlainPickler(hasher, protocol=5)
        pickler.fast = not has_memo
        pickler.dump(value)
        return hasher

    items = container.values() if type(container) is dict else container
    sample = [*itertools.islice(items, _SAMPLED_ITEMS)]
    try:
        most_bytes = _MOST_REPETITION * hashed(sample, has_memo=True, most_bytes=math.inf).size
        hashed(sample, has_memo=False, most_bytes=most_bytes)  # to give up early
        most_in_all = most_bytes * (1 + len(container) / _SAMPLED_ITEMS) * _SAMPLING_MARGIN
        whole = hashed(container, has_memo=False, most_bytes=most_in_all)
    except (pickle.PicklingError, ValueError, RecursionError):
        return None
    return whole.hash.digest(), whole.size


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, key: Any) -> Any:
        return _shared(key)


def load(stream: bytes, object_of: Callable[[Any], Any], shared: Iterable[Any] = ()) -> Any:
    """Unpickle a stream. `object_of` gives the object for a key, and `shared` has the buffers."""
    outer = _object_of.set(object_of)
    try:
        return _Unpickler(io.BytesIO(stream), buffers=shared).load()
    finally:
        _object_of.reset(outer)


def digest_of(value: object) -> bytes | None:
    """Returns a digest of all that a value holds, or None if it cannot be edited or pickled."""
    if type(value) in ATOMS or is_code(value):
        return None
    try:
        return Pickler(_by_identity, share_buffers=True).digest(value)
    except Exception:
        log_suppressed("pickling a value for its digest")
        return None


def stands_alone(stream: bytes) -> bool:
    """Whether plain pickle can load it: it refers to no shared object."""
    return _shared.__name__.encode() not in stream


def _by_identity(code: Any) -> int | None:
    """Returns a stand-in key for the notebook's own code, so that a digest leaves it out."""
    return id(code) if getattr(code, "__module__", None) == "__main__" else None


def _shared(key: int) -> Any:
    """Returns the shared object with this key, on the side that is loading."""
    return _object_of.get()(key)


def _set_aside(buffers: list[memoryview], buffer: pickle.PickleBuffer) -> bool:
    """Add a big buffer to `buffers`. Returns True for a small one, which stays in the stream."""
    if buffer.raw().nbytes < _SHARED_BUFFER_BYTES:
        return True
    buffers.append(buffer.raw())
    return False


def _cached_function(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _optimizer_step(step: Callable[..., Any]) -> Any:
    """Wrap the `step` of an optimizer class of the notebook, as torch does at its first use.

    A copy of torch's wrapper would miss this process's hooks.
    """
    import torch

    hooked = torch.optim.Optimizer.profile_hook_step(step)
    vars(hooked)["hooked"] = True
    return hooked


def _reduce_array(value: Any) -> Any:
    """Returns a reduction that leaves the data to protocol 5's buffers, or NotImplemented."""
    numpy = sys.modules.get("numpy")
    if numpy and type(value) is numpy.ndarray and not value.flags.forc:
        return numpy.ascontiguousarray(value).__reduce_ex__(5)
    # Unpickled as it is, an XLA tensor would take the device. A parameter's data comes next.
    if is_on_device(value) and not is_a(value, "torch.nn", "Parameter"):
        return value.detach().cpu().requires_grad_(value.requires_grad).__reduce_ex__(5)
    if is_a(value, "torch.storage", "TypedStorage"):
        return _typed_storage, (value._untyped_storage, value.dtype)
    if is_a(value, "torch", "UntypedStorage") and value.device.type == "cpu" and len(value):
        memory = memory_at(value.data_ptr(), len(value), value)
        return _untyped_storage, (pickle.PickleBuffer(memory),)
    return NotImplemented


def _typed_storage(storage: "torch.UntypedStorage", dtype: "torch.dtype") -> "torch.TypedStorage":
    import torch

    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _untyped_storage(buffer: bytearray | memoryview) -> "torch.UntypedStorage":
    import torch

    data = torch.frombuffer(buffer, dtype=torch.uint8)
    # A shared mapping stays where it is; a private copy becomes an ordinary, resizable storage.
    return (data.clone() if isinstance(buffer, bytearray) else data).untyped_storage()
