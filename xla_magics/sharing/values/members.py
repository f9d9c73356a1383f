"""The mutable objects inside a long list or dict, which keep their identity without a key each.

Both sides list them in the same order, so a place in that list names one. A change travels as the
states of all of them, and is written into the objects that the other side already has.
"""

import functools
import gc
import operator
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from xla_magics.base.type_checks import is_a
from xla_magics.sharing.values import arrays
from xla_magics.sharing.values.identity import (
    ARRAY,
    ATOMS,
    INSTANCE,
    MAPPING,
    OBJECT_ARRAY,
    SEQUENCE,
    TENSOR,
    is_code,
    is_lasting,
    kind_of,
)
from xla_magics.sharing.values.kinds import (
    Contents,
    Fields,
    Inline,
    Kind,
    Part,
    States,
    replace_items,
)

_AT_ONCE = 4096  # containers whose items are listed together
_kinds_by_class = weakref.WeakKeyDictionary[type, Kind | None]()


class Members:
    """The members of one data set, in the order that the sides last agreed on."""

    def __init__(self, objects: list[Any]) -> None:
        self.objects = objects

    def are(self, values: Any) -> bool:
        """Whether this is a list of the very same objects."""
        is_alike = type(values) is list and len(values) == len(self.objects)
        return is_alike and all(map(operator.is_, values, self.objects))

    def places(self, values: Collection[Any]) -> dict[int, int]:
        """Returns the place of each of the values that is a member, by the value's id."""
        if not (values and self.objects):
            return {}
        ids, order = self._index
        wanted = _ids(values)
        found = ids.searchsorted(wanted).clip(max=len(ids) - 1)
        is_member = ids[found] == wanted
        return dict(zip(wanted[is_member].tolist(), order[found[is_member]].tolist(), strict=True))

    @functools.cached_property
    def _index(self) -> tuple[Any, Any]:
        """The sorted ids, and the place of each. A dict would take six times the memory."""
        ids = _ids(self.objects)
        order = ids.argsort()
        return ids[order], order


def members_of(container: Any) -> list[Any]:
    """Returns all inside a container that can be changed in place, except models and code."""
    members = []
    seen = {id(container)}
    inner: Iterable[Any] = container.values() if type(container) is dict else container
    while True:
        level = []
        for part in (part for part in inner if type(part) not in ATOMS):
            if id(part) in seen:
                continue
            seen.add(id(part))
            if type(part) is dict or type(part) is list or _kind_of_member(part):
                members.append(part)
                level.append(part)
            elif isinstance(part, tuple):
                level.append(part)
        if not level:
            return members
        inner = _parts_of_all(level)


def states_of(members: Iterable[Any], copies_elements: bool = False) -> list[States]:
    """Returns what each member holds now.

    Without `copies_elements`, the result has views of the arrays, so use it before any is written.
    """
    containers, dense, others = [], [], []
    for member in members:
        if type(member) is dict or type(member) is list:
            containers.append(member)
        elif (kind := _kind_of_member(member)) is ARRAY or kind is TENSOR:
            dense.append(member)
        elif kind:
            others.append(member)
    elements = _copy_of_elements if copies_elements else _view_of_elements
    return [
        States(replace_items, containers, [each.copy() for each in containers]),
        States(_write_elements, dense, [*map(elements, dense)]),
        States(_write_fields, others, [*map(_read_fields, others)]),
    ]


def keep_contents(container: Any) -> Inline:
    """Returns a copy of the container's present contents, for putting back later."""
    members = members_of(container)
    return Inline(Contents(container.copy(), members, states_of(members, copies_elements=True)))


def _ids(values: Collection[Any]) -> Any:
    import numpy

    return numpy.fromiter(map(id, values), numpy.int64, len(values))


def _parts_of_all(holders: list[Any]) -> Iterator[Any]:
    """Yields what these objects hold directly. It may leave out numbers and text."""
    for start in range(0, len(holders), _AT_ONCE):
        some = holders[start : start + _AT_ONCE]
        parts = gc.get_referents(*(each for each in some if type(each) in (dict, list)))
        for holder in (each for each in some if type(each) not in (dict, list)):
            parts += _parts_of(holder)
        if not ATOMS.issuperset(map(type, parts)):
            yield from parts


def _parts_of(holder: Any) -> Iterable[Any]:
    if isinstance(holder, tuple):
        return holder
    if hasattr(type(holder), "__setstate__") and not is_a(holder, "numpy", "ndarray"):
        return ()  # the parts of its state may be temporaries
    fields = _read_fields(holder)
    return *fields.values(), *fields.get(Part.ITEMS, ())


def _kind_of_member(value: Any) -> Kind | None:
    """Returns the kind of a value inside a data set, or None if it cannot be a member."""
    if arrays.is_tensor(value) or is_a(value, "numpy", "ndarray"):
        kind = None if is_lasting(value) else kind_of(value, None)
        return kind if kind in (ARRAY, OBJECT_ARRAY, TENSOR) else None
    if (cls := type(value)) not in _kinds_by_class:
        _kinds_by_class[cls] = _kind_of_instance(value)
    return _kinds_by_class[cls]


def _kind_of_instance(value: Any) -> Kind | None:
    is_model = arrays.is_torch_module(value) or arrays.is_optimizer(value)
    kind = None if is_model or is_code(value) else kind_of(value, None)
    if kind is INSTANCE:  # one that pickle rebuilds from arguments cannot change in place
        cls: Any = type(value)
        is_plain = cls.__reduce_ex__ is object.__reduce_ex__ and cls.__reduce__ is object.__reduce__
        return kind if is_plain else None
    return kind if kind in (MAPPING, SEQUENCE) else None


def _read_fields(member: Any) -> Fields:
    kind = _kind_of_member(member)
    assert kind
    fields = kind.read(member)
    return {label: part.value if type(part) is Inline else part for label, part in fields.items()}


def _write_fields(member: Any, fields: Fields) -> None:
    """Give a member exactly these fields, and delete its others."""
    kind = _kind_of_member(member)
    assert kind
    order = {Part.ORDER: tuple(fields)} if kind is MAPPING else {}
    kind.write(member, dict.fromkeys(kind.read(member), Part.GONE) | fields | order)


def _view_of_elements(member: Any) -> Any:
    return member.detach() if arrays.is_tensor(member) else member.view()


def _copy_of_elements(member: Any) -> Any:
    return member.detach().clone() if arrays.is_tensor(member) else member.copy()


def _write_elements(member: Any, new: Any) -> None:
    if arrays.is_tensor(member) and (member.dtype, member.shape) != (new.dtype, new.shape):
        arrays.overwrite(member, new)
    else:
        arrays.copy_elements(arrays.raw(new), arrays.raw(member))
