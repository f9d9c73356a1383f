"""What has changed in a side's objects since the sides last agreed, field by field."""

import collections
import operator
import types
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from xla_magics.transfer.heap import Heap, Node, reach
from xla_magics.transfer.kinds import Fields, Inline, Kind, Part
from xla_magics.transfer.pickling import KeyOf, Pickler, ReferringPickler
from xla_magics.transfer.sorting import (
    ARRAY,
    ATOMS,
    HOLLOW,
    MAPPING,
    SEQUENCE,
    TENSOR,
    is_code,
    is_lasting,
    kind_of,
    parts_of,
)

_Field = TypeVar("_Field", bound=tuple[Any, Any])


@dataclass(slots=True)
class Change:
    """An object as it is now."""

    fields: Fields = field(default_factory=dict)
    labels: list[Any] = field(default_factory=list)  # of the fields that differ from its base
    digests: Fields = field(default_factory=dict)
    edges: dict[Any, list[Node]] = field(default_factory=dict)
    sizes: dict[Any, int] = field(default_factory=dict)  # of the opaque values' pickles
    problems: dict[Any, str] = field(default_factory=dict)  # why a field cannot travel

    def value_of(self, label: Any) -> Any:
        if label is Part.ORDER:
            return tuple(self.fields)
        return self.fields.get(label, Part.GONE)


class Look:
    """Valid while the side stands still. It changes no base until `commit`."""

    def __init__(self, heap: Heap, salt: int, replaced: Collection[Node] = ()) -> None:
        """With the same `salt`, cores give the same key to new objects in the same place."""
        self.heap, self._salt, self._replaced = heap, salt, replaced
        self.changes: dict[Node, Change] = {}
        self.adopted: list[Node] = []
        self._seen: set[Node] = set()

    def box(self, name: str, value: Any) -> Node:
        """A holder, which gives even an immutable value a key."""
        return self._adopt([value], SEQUENCE, name)

    def visit(self, nodes: Iterable[Node], is_deep: bool = True) -> None:
        """These, and all that the other side would need in order to follow their changes."""
        waiting = collections.deque(nodes)
        opaque: collections.deque[tuple[Node, Change, list[Any]]] = collections.deque()
        while waiting or opaque:  # opaque values last, to refer to all that has a key by then
            if not waiting:
                node, change, labels = opaque.popleft()
                for label in labels:
                    self._digest(node, change, label)
            elif (node := waiting.popleft()) in self._seen:
                continue
            else:
                self._seen.add(node)
                if node.is_shared and not self._replaced and _is_plainly_unchanged(node):
                    continue
                change, labels = self._read(node)
                if labels:
                    opaque.append((node, change, labels))
                    waiting += (
                        _unshared(change, change.edges) if is_deep and not node.is_shared else ()
                    )
                    continue
            change.labels = self._differences(node, change)
            if change.labels or not node.is_shared:
                self.changes[node] = change
                if is_deep:
                    waiting += _unshared(change, self.labels_to_send(node))

    def labels_to_send(self, node: Node) -> list[Any]:
        change = self.changes[node]
        return change.labels if node.is_shared else list(change.fields or change.problems)

    def needs(self, node: Node, label: Any) -> list[Node]:
        """The objects that a field holds, and the other side lacks."""
        return _unshared(self.changes[node], [label])

    def reach(self, roots: Iterable[Node]) -> dict[Node, None]:
        def children(node: Node) -> Iterable[Node]:
            return _children(self.changes[node]) if node in self.changes else node.children

        return reach(roots, children)

    def commit(self, node: Node, labels: Iterable[Any] | None = None) -> None:
        """These fields, or else all, are now what the sides agree on."""
        if (change := self.changes.get(node)) is None:
            return
        if labels is None or node.base is None:
            node.base, node.digests = change.fields.copy(), change.digests.copy() or None
            node.base.update(dict.fromkeys(change.digests, Part.VOLATILE))
            node.children = _children(change)
            return
        labels, digests = dict.fromkeys(labels), node.digests or {}
        if all(label in labels for label in change.labels):
            return self.commit(node)
        for label in labels:
            digests.pop(label, None)
            if label in change.digests:
                node.base[label], digests[label] = Part.VOLATILE, change.digests[label]
            elif label in change.fields:
                node.base[label] = change.fields[label]
            else:
                node.base.pop(label, None)
        if Part.ORDER in labels:
            node.base = {
                key: node.base[key] for key in change.fields if key in node.base
            } | node.base
        node.digests = digests or None
        added = (child for label in labels for child in change.edges.get(label, ()))
        node.children = tuple({*node.children, *added})

    def close(self) -> None:
        self.heap.forget(node for node in self.adopted if node.base is None)
        self.changes, self.adopted, self._seen = {}, [], set()

    def pickler(self, node: Node, key_of: KeyOf | None = None) -> Pickler:
        make = Pickler if node.kind.is_sealed else ReferringPickler
        return make(key_of or self.heap.key_of, share_buffers=True)

    def label_id(self, label: Any) -> Hashable:
        """Equal on every side."""
        if type(label) in ATOMS or (type(label) is tuple and ATOMS.issuperset(map(type, label))):
            return label  # type: ignore[no-any-return]
        return Part.ITEMS, ReferringPickler(self.heap.key_of, True).digest(label)

    def _adopt(self, value: Any, kind: Kind, *place: Any) -> Node:
        self.adopted.append(node := self.heap.add(hash((self._salt, *place)), value, kind))
        return node

    def _read(self, node: Node) -> tuple[Change, list[Any]]:
        """With the labels of its opaque values."""
        try:
            return self._read_fields(node)
        except Exception as error:
            return Change(problems={Part.ALL: _reason(error)}), []

    def _read_fields(self, node: Node) -> tuple[Change, list[Any]]:
        if node.kind is HOLLOW and kind_of(node.value, {}) is TENSOR:
            node.kind, node.base = TENSOR, {Part.ELEMENTS: Part.VOLATILE}
        change = Change(node.kind.read(node.value))
        fields, opaque = change.fields, list[Any]()
        if node.kind in (TENSOR, ARRAY):
            change.digests[Part.ELEMENTS] = self.heap.digest_elements(node)
        if ATOMS.issuperset(map(type, fields.values())) and ATOMS.issuperset(map(type, fields)):
            return change, opaque
        for position, (label, value) in enumerate(fields.items()):
            if type(value) not in ATOMS or type(label) not in ATOMS:
                edges: list[Node] = []
                place = node.key, label if type(label) is str else position
                if not self._meet(label, edges, place) & self._meet(value, edges, place):
                    opaque.append(label)
                if edges:
                    change.edges[label] = edges
        return change, opaque

    def _meet(self, value: Any, edges: list[Node], place: tuple[Any, ...]) -> bool:
        """Find the objects that a value is or holds. False if that is not all there is to it."""
        cls = type(value)
        if cls in ATOMS:
            return True
        if node := self.heap.by_id.get(id(value)):
            edges.append(node)
            return True
        if cls is Inline:
            return False
        if issubclass(cls, types.ModuleType):
            self.heap.modules.add(value.__name__)
        kind = None if cls is tuple else kind_of(value, self.heap.namespace)
        if kind and (self.heap.adopts_imports or not kind.is_imported):
            edges.append(self._adopt(value, kind, *place, len(edges)))
            return True
        if (parts := parts_of(value)) is None:
            return False
        if ATOMS.issuperset(map(type, parts)):
            return True
        return all([self._meet(part, edges, place) for part in parts])  # noqa: C419

    def _digest(self, node: Node, change: Change, label: Any) -> None:
        """The pickler shows what an opaque value holds."""
        edges = change.edges.setdefault(label, [])
        place = node.key, repr(label) if type(label) in ATOMS else len(self.adopted), "in"

        def key_of(value: Any) -> int | None:
            if is_lasting(value) and (is_code(value) or not node.kind.is_sealed):
                self._meet(value, edges, place)
            elif id(value) in self.heap.by_id:
                edges.append(self.heap.by_id[id(value)])
            return self.heap.key_of(value)

        try:
            pickler, field = self.pickler(node, key_of), (label, change.fields[label])
            change.digests[label], change.sizes[label] = pickler.digest(field), pickler.size
            if not node.kind.is_sealed and change.digests[label] != (node.digests or {}).get(label):
                # A value that pickles differently each time would travel for ever.
                again = label, node.kind.read(node.value).get(label)
                if self.pickler(node).digest(again) != change.digests[label]:
                    change.digests[label] = b"unsteady"
        except Exception as error:
            change.problems[label] = change.digests[label] = _reason(error)

    def _differences(self, node: Node, change: Change) -> list[Any]:
        if Part.ALL in change.problems:
            return [Part.ALL]
        if (base := node.base) is None:
            return list(change.fields)
        fields, digests = change.fields, node.digests or {}
        labels = [
            label
            for label, value in fields.items()
            if (
                change.digests[label] != digests.get(label)
                if label in change.digests
                else not _is_same(base.get(label, Part.GONE), value)
            )
            or (self._replaced and any(n in self._replaced for n in change.edges.get(label, ())))
        ]
        labels += [label for label in base if label not in fields]
        if node.kind is MAPPING:
            natural = [key for key in base if key in fields] + [k for k in fields if k not in base]
            labels += [Part.ORDER] * (list(map(hash, natural)) != list(map(hash, fields)))
        return labels


def held_back(
    blocked: Iterable[_Field], needs: dict[_Field, Iterable[Any]], vital: Collection[_Field]
) -> dict[_Field, _Field]:
    """Each field that cannot go, with the blocked one that is the cause.

    A new object cannot go without its `vital` fields, nor a field without the objects it needs.
    """
    causes = {each: each for each in blocked}
    if not causes:
        return causes
    holders = collections.defaultdict(list)
    for holder, objects in needs.items():
        for each in objects:
            holders[each].append(holder)
    waiting = list(causes)
    for stuck in waiting:
        for holder in holders.pop(stuck[0], ()) if stuck in vital else ():
            if holder not in causes:
                causes[holder] = causes[stuck]
                waiting.append(holder)
    return causes


def _children(change: Change) -> tuple[Node, ...]:
    return tuple(child for edges in change.edges.values() for child in edges)


def _unshared(change: Change, labels: Iterable[Any]) -> list[Node]:
    edges = change.edges
    return [n for label in labels for n in edges.get(label, ()) if not n.is_shared] if edges else []


def _is_plainly_unchanged(node: Node) -> bool:
    """A shortcut for the many lists and dicts of a data set or a model."""
    value, base = node.value, node.base
    if node.digests or base is None:
        return False
    if type(value) is list:
        return _are_identical(value, base[Part.ITEMS])
    if type(value) is dict or (type(value) is collections.OrderedDict and not vars(value)):
        return _are_identical(value.values(), base.values()) and _are_identical(value, base)
    return False


def _are_identical(these: Collection[Any], those: Collection[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _is_same(old: Any, new: Any) -> bool:
    if old is new or (kind := type(old)) is not type(new):
        return old is new
    if kind is tuple:
        return _are_identical(old, new) or (len(old) == len(new) and all(map(_is_same, old, new)))
    if kind is float:
        return bool(old.hex() == new.hex())
    return (kind in ATOMS or kind is frozenset) and bool(old == new)


def _reason(error: Exception) -> str:
    reason = str(error).partition("\n")[0] or type(error).__name__
    return reason.replace("cannot pickle ", "it holds a ", reason.startswith("cannot pickle "))
