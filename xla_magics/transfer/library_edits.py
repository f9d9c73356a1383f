"""What the notebook has put into libraries, as in `LlamaAttention.forward = mine`."""

import contextlib
import types
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from xla_magics.transfer.kinds import Part, find
from xla_magics.transfer.reductions import Reduction
from xla_magics.transfer.sorting import ATOMS, is_importable

_NAMED = (type, types.FunctionType, types.BuiltinFunctionType)


class Spot(NamedTuple):
    module: str
    path: str  # of a class or a table in that module, or empty
    name: str
    is_key: bool = False

    def __str__(self) -> str:
        owner = ".".join(filter(None, [self.module, self.path]))
        return f"{owner}[{self.name!r}]" if self.is_key else f"{owner}.{self.name}"

    def read(self) -> Any:
        owner = find(self.module, self.path)
        if self.is_key:  # a subclass may build a new value at each lookup
            return (dict.get if isinstance(owner, dict) else Mapping.get)(
                owner, self.name, Part.GONE
            )
        if isinstance(owner, type):
            return vars(owner).get(self.name, Part.GONE)
        return getattr(owner, self.name, Part.GONE)

    def write(self, value: Any) -> None:
        owner = find(self.module, self.path)
        if self.is_key and value is Part.GONE:
            del owner[self.name]
        elif self.is_key:
            owner[self.name] = value
        elif value is Part.GONE:
            delattr(owner, self.name)
        else:
            setattr(owner, self.name, value)


SAFE_GLOBALS = Spot("torch._weights_only_unpickler", "", "_marked_safe_globals_set")
# What the library had there. The notebook learns it only when it sends that.
_originals: dict[Spot, Any] = {}


def read_edits(spots: Collection[Spot]) -> dict[Spot, Any]:
    """In the notebook. A spot that has its original again is left out."""
    edits = {}
    for spot in sorted(spots):
        value = Part.GONE
        with contextlib.suppress(Exception):  # its owner may have gone since
            value = spot.read()
        function = _function_in(value)
        if _home_of(function) == spot:
            if not hasattr(function, "__wrapped__") or function is _originals.get(spot):
                continue
            if function is value:
                value = _nameless(function)
        if value is not Part.GONE:
            edits[spot] = value
            if not isinstance(value, property):  # its three functions have one name
                _originals.setdefault(spot, Part.GONE)
    return edits


def reduce_original(value: Any) -> Reduction | None:
    """For `old` in `old = A.f; A.f = new`, which its name no longer finds."""
    if not _originals or (home := _home_of(value)) not in _originals or is_importable(value):
        return None
    if _originals[home] is Part.GONE:
        _originals[home] = value
    return _original, (home,)


class AppliedEdits:
    """On a core. Only what has changed is written, so that a cell's own edits last."""

    def __init__(self) -> None:
        self._values: dict[Spot, Any] = {}

    def undo_all_but(self, spots: Collection[Spot]) -> None:
        for spot in self._values.keys() - spots:
            del self._values[spot]
            with contextlib.suppress(Exception):
                spot.write(_originals[spot])

    def apply(self, spot: Spot, value: Any) -> None:
        last = self._values.get(spot, Part.GONE)
        if last is value or (type(value) in ATOMS and type(last) is type(value) and last == value):
            return
        self._values[spot] = value
        with contextlib.suppress(Exception):  # it may be only for a GPU
            _originals.setdefault(spot, spot.read())
            if spot == SAFE_GLOBALS:  # a cell, or an import here, may have added its own
                value = value | spot.read().difference(() if last is Part.GONE else last)
            spot.write(value)


def is_made_in_notebook(value: Any) -> bool:
    """`functools.wraps` gives a function another's module, but not its globals."""
    value = _function_in(value)
    if type(value) is types.FunctionType:
        return value.__globals__.get("__name__") == "__main__"
    return issubclass(type(value), type) and vars(value).get("__module__") == "__main__"


def _function_in(value: Any) -> Any:
    if type(value) is classmethod or type(value) is staticmethod:
        return value.__func__
    return value.fget if type(value) is property else value


def _home_of(value: Any) -> Spot | None:
    if not issubclass(type(value), _NAMED) or is_made_in_notebook(value):
        return None
    path, _, name = value.__qualname__.rpartition(".")
    return Spot(value.__module__, path, name)


def _nameless(wrapper: Any) -> Any:
    """`torch.no_grad()(A.f)` takes the name of `A.f`, by which the cores would find their own."""
    if type(wrapper) is not types.FunctionType:
        return wrapper
    copy = types.FunctionType(
        wrapper.__code__, wrapper.__globals__, None, wrapper.__defaults__, wrapper.__closure__
    )
    copy.__kwdefaults__, copy.__dict__ = wrapper.__kwdefaults__, vars(wrapper)
    return copy


def _original(spot: Spot) -> Any:
    known = _originals.get(spot, Part.GONE)
    return _function_in(spot.read() if known is Part.GONE else known)
