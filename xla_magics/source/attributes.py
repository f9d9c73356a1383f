"""Finds the attributes that code names.

They tell a data set's caches from what the loop changes in it.
"""

import dis
import functools
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FunctionType

from xla_magics.source.accesses import ATTRIBUTE_LOADS
from xla_magics.source.names import nested_code

ATTRIBUTE_OPERATIONS = (*ATTRIBUTE_LOADS, "STORE_ATTR")
_LOADING_METHODS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__len__")


@functools.lru_cache(maxsize=1024)
def attributes_in(
    code: CodeType, operations: tuple[str, ...] = ATTRIBUTE_OPERATIONS
) -> frozenset[str]:
    """The attributes that this code, or any inside it, uses in these operations."""
    instructions = (each for inner in nested_code(code) for each in dis.get_instructions(inner))
    return frozenset(each.argval for each in instructions if each.opname in operations)


def attributes_reached_from(kind: type, names: Collection[str]) -> set[str]:
    """These names, and the attributes in the methods of this class that they lead to."""
    reached = set(names)
    for code in _methods_reached(kind, names):
        reached |= attributes_in(code)
    return reached


def is_assigned_by_loading(kind: type, name: str) -> bool:
    """Whether a data set of this class may assign the attribute while it loads a sample."""
    if any(isinstance(vars(base).get(name), functools.cached_property) for base in kind.__mro__):
        return True
    methods = _methods_reached(kind, _LOADING_METHODS)
    return any(name in attributes_in(code, ("STORE_ATTR",)) for code in methods)


def _methods_reached(kind: type, names: Iterable[str]) -> Iterator[CodeType]:
    """The code of a class's methods with these names, and of all that those name in turn."""
    waiting = [*names]
    seen = {*waiting}
    for name in waiting:
        for base in kind.__mro__:
            for function in _functions_of(vars(base).get(name)):
                yield function.__code__
                waiting += attributes_in(function.__code__) - seen
                seen |= attributes_in(function.__code__)


def _functions_of(member: object) -> list[FunctionType]:
    """The plain functions behind a method, a decorated method or a property."""
    links = ("fget", "fset", "func", "__wrapped__")
    candidates = (member, *(getattr(member, link, None) for link in links))
    return [each for each in candidates if type(each) is FunctionType]
