"""What a core knows of the names that its cells have assigned, and the notebook cannot see."""

from collections.abc import Collection, Iterable
from types import FunctionType
from typing import Any

from xla_magics.sharing.changes.following import GIVEN
from xla_magics.sharing.changes.heap import held_by
from xla_magics.sharing.changes.offers import Links
from xla_magics.sharing.changes.shipment import Parcel
from xla_magics.sharing.core.core_heap import CoreHeap
from xla_magics.sharing.values import overlaps
from xla_magics.sharing.values.arrays import is_weight
from xla_magics.sharing.values.identity import ATOMS, is_code
from xla_magics.sharing.values.pickling import digest_of
from xla_magics.source.names import globals_read


def own_values(core_heap: CoreHeap) -> dict[str, Any]:
    """Returns the names that this core's cells have assigned, with their values."""
    bound = core_heap.bound_boxes().keys() | GIVEN
    names = core_heap.namespace.items()
    return {name: value for name, value in names if not (name in bound or name.startswith("__"))}


def find_links(core_heap: CoreHeap) -> dict[str, Links]:
    """Returns what a cell can get at through each of the core's own names."""
    links = {}
    for name, value in own_values(core_heap).items():
        if type(value) in ATOMS:
            continue
        parts = [*held_by([value])]
        reads = {each for part in parts for each in _globals_needed(part, core_heap.namespace)}
        keys = (node.key for node in core_heap.nodes_behind(parts))
        links[name] = Links(frozenset(keys), frozenset(reads))
    return links


def with_their_wholes(core_heap: CoreHeap, names: Collection[str]) -> dict[str, Any]:
    """Returns these names' values, and the core's own names for the arrays that they are views of.

    A view must come home together with its whole, or it would be a copy there.
    """
    values = {name: core_heap.namespace[name] for name in names if name in core_heap.namespace}
    own = own_values(core_heap)
    views = overlaps.with_wholes(held_by(values.values()), own.values())
    wholes = {id(whole) for _, whole in views}
    return values | {name: value for name, value in own.items() if id(value) in wholes}


class CopyWatch:
    """Notices that a run changes a value of which the notebook has a detached copy."""

    def __init__(self, namespace: dict[str, Any], parcel: Parcel) -> None:
        """Take a digest of each such value that the run may reach. Make it before the run.

        A model is left out: the count of its updates tells the same, and costs nothing.
        """
        self._namespace = namespace
        self._digests: dict[str, bytes | None] = {}
        if copies := namespace.keys() & parcel.copies:
            reached = set(map(id, _data_in(map(namespace.get, parcel.used))))
            for name in copies:
                parts = _data_in([namespace[name]])
                may_change = not parts or not reached.isdisjoint(map(id, parts))
                if may_change and not any(map(is_weight, parts)):
                    self._digests[name] = digest_of([namespace[name]])

    def changed(self) -> set[str]:
        """Returns the watched names whose values have changed since."""
        now = {name: digest_of([self._namespace.get(name)]) for name in self._digests}
        return {name for name, before in self._digests.items() if now[name] != before}


def _data_in(values: Iterable[Any]) -> list[Any]:
    return [part for part in held_by(values) if not is_code(part)]


def _globals_needed(part: Any, namespace: dict[str, Any]) -> Collection[str]:
    """Returns the global names that a function or a class of the notebook needs."""
    if type(part) is FunctionType and part.__globals__ is namespace:
        return globals_read(part.__code__)
    # Pickle finds a class by its name, as in `torch.save(model)`.
    is_own_class = issubclass(type(part), type) and part.__module__ == "__main__"
    return [part.__qualname__] if is_own_class else ()
