"""What has changed in a side's objects since the sides last agreed.

Each field has a *mark*: a string itself, the key of a shared object, or else the digest of a pickle
in which shared objects are keys. A change is a new mark, and equal changes have equal marks.
"""

import collections
import enum
import operator
import pickle
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from xla_magics.sharing.changes.heap import Heap, Node, reach
from xla_magics.sharing.values import buffers
from xla_magics.sharing.values.identity import (
    ATOMS,
    DATA_SET,
    MAPPING,
    SEQUENCE,
    is_code,
    is_flat,
    is_lasting,
    may_change_kind,
    parts_of,
)
from xla_magics.sharing.values.kinds import Fields, Inline, Kind, Part, place_of
from xla_magics.sharing.values.pickling import (
    KeyOf,
    Pickler,
    ReferringPickler,
    digest_of_plain_data,
)

Cargo = dict[Node, list[Any]]  # objects, each with the labels of the fields that travel
Choice = Callable[[Node, Any], bool]

_NUMBERS = frozenset({int, float, bool})


class StaleReason(enum.Enum):
    """That a field does not travel. As its mark, it holds back all that needs the field."""

    DIFFERS = "differs from core to core"
    FLAG = "is a flag that differs from core to core"
    LARGE = "has changed on the cores, and is too large to come home by itself"
    SHARDED = "is inside a sharding wrapper on the cores"
    CANNOT = "holds something on the cores that cannot travel"
    REWOUND = "has started again on the cores, from the values that the notebook gave"
    LOST = "had changed on the cores, and that was lost with them"


@dataclass(slots=True)
class ScannedObject:
    fields: Fields = field(default_factory=dict)
    marks: Fields = field(default_factory=dict)
    edges: dict[Any, list[Node]] = field(default_factory=dict)
    items: tuple[Any, ...] | None = None

    def value_of(self, label: Any) -> Any:
        return tuple(self.fields) if label is Part.ORDER else self.fields.get(label, Part.GONE)

    def children(self) -> tuple[Node, ...]:
        return tuple(child for edges in self.edges.values() for child in edges)


class ChangeScan:
    """Valid while the side stands still. It changes no object's marks until `commit`."""

    def __init__(self, heap: Heap, salt: int) -> None:
        """With the same `salt`, cores give the same key to new objects in the same place."""
        self.heap, self._salt = heap, salt
        self.now: dict[Node, ScannedObject] = {}  # of those that are new, or have changed
        self.adopted: list[Node] = []
        self.reasons: dict[tuple[Node, Any], str] = {}  # for each `Why.CANNOT`
        self.sizes: dict[tuple[Node, Any], int] = {}  # of the fields' pickles
        self.stays: Choice = lambda node, label: False  # such a field never travels
        self.is_optional: Choice = lambda node, label: False  # its object may go without it
        self.covered: set[Node] = set()  # all that `visit_all` has looked at
        self._seen: set[Node] = set()
        self._library_code: dict[int, tuple[str, str]] = {}  # by id, each with its name as a mark

    def box(self, name: Any, value: Any) -> Node:
        """A holder, which gives even an immutable value a key."""
        self.visit([box := self._adopt([value], SEQUENCE, name)])
        return box

    def visit_all(self, roots: Collection[Node]) -> dict[Node, None]:
        """Looks at these and at all that they hold, and returns what they hold now."""
        while True:  # an edit may have put another shared object into one
            reached = self.reach(roots)
            if not (nodes := [node for node in reached if node not in self.covered]):
                return reached
            self.covered.update(nodes)
            changed_before = len(self.now)
            self.visit(node for node in nodes if self.heap.nodes.get(node.key) is node)
            if len(self.now) == changed_before:
                return reached

    def visit(self, nodes: Iterable[Node]) -> None:
        """These, and all in them that the other side lacks."""
        waiting = collections.deque(nodes)
        unfinished: collections.deque[tuple[Node, ScannedObject, Fields]] = collections.deque()
        while waiting or unfinished:  # pickles come last, to refer to all that has a key by then
            if not waiting:
                node, now, opaque = unfinished.popleft()
                for label, is_plain in opaque.items():
                    self._pickle(node, now, label, is_plain)
            elif (node := waiting.popleft()) in self._seen or _is_plainly_unchanged(node):
                continue
            else:
                self._seen.add(node)
                now, opaque = self._read(node)
                if opaque:
                    unfinished.append((node, now, opaque))
                    waiting += (child for child in now.children() if not child.is_shared)
                    continue
            is_same = now.marks == node.marks and not _is_reordered(node, now)
            if node.rewinds or not (is_same and node.is_shared):
                self.now[node] = now
            if now.edges:
                waiting += (child for child in now.children() if not child.is_shared)

    def changed(self, node: Node) -> list[Any]:
        """The labels of the fields that differ from what was agreed."""
        if (now := self.now.get(node)) is None:
            return []
        before = node.marks or {}
        labels = [x for x, mark in now.marks.items() if before.get(x, Part.GONE) != mark]
        if Part.ALL in now.marks:
            return labels
        gone = [label for label in before if label not in now.marks]
        return labels + gone + [Part.ORDER] * _is_reordered(node, now)

    def edits(self) -> Cargo:
        """Of the objects that the other side has."""
        return {node: self.changed(node) for node in self.now if node.is_shared}

    def obstacle(self, node: Node, label: Any) -> tuple[Node, Any] | None:
        """The field whose `StaleReason` holds this one back."""
        for holder, labels in [(node, [label]), *self._new(node, label, self._may_lack).items()]:
            for each in labels:
                if type(self.now[holder].marks.get(each)) is StaleReason:
                    return holder, each
        return None

    def cargo(self, node: Node, label: Any) -> Cargo:
        """The objects that a field needs, and the other side lacks."""
        return self._new(node, label, self.is_left_out)

    def is_left_out(self, node: Node, label: Any) -> bool:
        if self.is_optional(node, label) and self.obstacle(node, label):
            return True
        return self.stays(node, label)

    def reach(self, roots: Iterable[Node]) -> dict[Node, None]:
        return reach(roots, lambda n: self.now[n].children() if n in self.now else n.children)

    def commit(self, node: Node, labels: Collection[Any] | None = None) -> None:
        """These fields, or else all, are now what the sides agree on."""
        if (now := self.now.get(node)) is None:
            return
        marks, children = now.marks.copy(), now.children()
        if labels is not None and node.marks is not None:
            for label in set(self.changed(node)).difference(labels):
                marks.pop(label, None)
                if label in node.marks:
                    marks[label] = node.marks[label]
            marks = node.marks if Part.ALL in now.marks else marks
            children = children if marks == now.marks else tuple({*children, *node.children})
        node.marks, node.children = marks, children
        node.items = now.items if marks == now.marks else None

    def close(self) -> None:
        self.heap.forget(node for node in self.adopted if node.marks is None)
        self.now, self.adopted, self._seen, self.covered = {}, [], set(), set()

    def pickler(self, node: Node, key_of: KeyOf | None = None) -> Pickler:
        make = Pickler if node.kind.is_sealed else ReferringPickler
        return make(key_of or self.heap.key_of, share_buffers=True)

    def _may_lack(self, node: Node, label: Any) -> bool:
        return self.is_optional(node, label) or self.stays(node, label)

    def _new(self, node: Node, label: Any, skips: Choice) -> Cargo:
        found: Cargo = {}
        waiting = list(self.now[node].edges.get(label, ()))
        for child in waiting:
            if not child.is_shared and child not in found:
                now = self.now[child]
                found[child] = [x for x in now.marks if not skips(child, x)]
                waiting += (each for x in found[child] for each in now.edges.get(x, ()))
        return found

    def _adopt(self, value: Any, kind: Kind, *place: Any) -> Node:
        self.adopted.append(node := self.heap.add(hash((self._salt, *place)), value, kind))
        return node

    def _read(self, node: Node) -> tuple[ScannedObject, Fields]:
        """With the fields that are yet to be pickled, and whether each is all that it shows."""
        now, opaque, by_id = ScannedObject(), dict[Any, bool](), self.heap.by_id
        try:
            if may_change_kind(node.value, node.kind):
                kind = self.heap.kind_of(node.value)
                if kind and kind is not node.kind:
                    node.kind, node.marks = kind, node.marks and {}
            items = None if node.kind is DATA_SET else _items_of(node.value)
            now.fields = node.kind.read(node.value)
            for position, (label, value) in enumerate(now.fields.items()):
                is_simple, mark = type(label) in ATOMS, None
                if label is Part.ELEMENTS:
                    mark = self.heap.mark_elements(node)
                elif is_simple and (type(value) is str or value is None):
                    mark = value
                elif is_simple and type(value) in _NUMBERS:
                    mark = pickle.dumps(value)  # 1 is not 1.0, and NaN is itself
                elif is_simple and is_flat(value):
                    mark = buffers.digest(pickle.dumps(value))
                elif is_simple and (child := by_id.get(id(value))):
                    mark, now.edges[label] = child.key, [child]
                elif not (is_simple and (mark := self._library_code.get(id(value)))):
                    edges = now.edges[label] = []
                    place = node.key, label if type(label) is str else position
                    is_plain = self._meet(value, edges, place) & self._meet(label, edges, place)
                    if is_simple and id(value) in by_id:
                        mark = by_id[id(value)].key
                    elif is_simple and is_plain and is_code(value) and not edges:
                        mark = self._library_code[id(value)] = place_of(value)
                    else:
                        opaque[label] = is_plain
                now.marks[label] = mark
            now.items = items if all(opaque.values()) or is_flat(items) else None
        except Exception as error:
            now, opaque = ScannedObject(edges={Part.ALL: list(node.children)}), {}
            self._refuse(node, now, Part.ALL, error)
        return now, opaque

    def _meet(self, value: Any, edges: list[Node], place: tuple[Any, ...]) -> bool:
        """Find the objects that a value is or holds. False if that is not all there is to it."""
        if type(value) in ATOMS:
            return True
        if node := self.heap.by_id.get(id(value)):
            edges.append(node)
            return True
        if type(value) is Inline:
            return False
        if type(value) is not tuple and (kind := self.heap.kind_of(value)):
            edges.append(self._adopt(value, kind, *place, len(edges)))
            return True
        parts = parts_of(value)
        return parts is not None and all([self._meet(p, edges, place) for p in parts])  # noqa: C419

    def _pickle(self, node: Node, now: ScannedObject, label: Any, is_plain: bool) -> None:
        """The pickler shows what an opaque value holds."""
        edges, value = now.edges[label], now.fields[label]
        place = node.key, repr(label) if type(label) in ATOMS else len(self.adopted), "in"

        def key_of(part: Any) -> int | None:
            if is_lasting(part) and (is_code(part) or not node.kind.is_sealed):
                self._meet(part, edges, place)
            elif id(part) in self.heap.by_id:
                edges.append(self.heap.by_id[id(part)])
            return self.heap.key_of(part)

        if node.kind is DATA_SET and (plain := digest_of_plain_data(node.value)):
            now.marks[label], self.sizes[node, label] = plain
            return
        try:
            pickler = self.pickler(node, None if is_plain else key_of)
            key = None if type(label) in ATOMS else label  # a dict's key has to travel too
            now.marks[label] = mark = pickler.digest((key, value))
            self.sizes[node, label] = pickler.size
            if not (is_plain or node.kind.is_sealed or mark == (node.marks or {}).get(label)):
                # A value that pickles differently each time would travel for ever.
                again = node.kind.read(node.value).get(label) if type(value) is Inline else value
                if self.pickler(node).digest((key, again)) != mark:
                    now.marks[label] = b"unsteady"
        except Exception as error:
            self._refuse(node, now, label, error)

    def _refuse(self, node: Node, now: ScannedObject, label: Any, error: Exception) -> None:
        reason = str(error).partition("\n")[0] or type(error).__name__
        is_about_a_type = reason.startswith("cannot pickle ")
        self.reasons[node, label] = reason.replace("cannot pickle ", "it holds a ", is_about_a_type)
        now.marks[label] = StaleReason.CANNOT


def _items_of(value: Any) -> tuple[Any, ...] | None:
    if type(value) is dict or (type(value) is collections.OrderedDict and not vars(value)):
        return *value, *value.values()
    return tuple(value) if type(value) is list else None


def _is_plainly_unchanged(node: Node) -> bool:
    """A shortcut for the many lists and dicts of a data set or a model."""
    if node.items is None or node.rewinds or not node.is_shared:
        return False
    if (items := _items_of(node.value)) is None or len(items) != len(node.items):
        return False
    return all(map(operator.is_, items, node.items)) and all(c.is_shared for c in node.children)


def _is_reordered(node: Node, now: ScannedObject) -> bool:
    """Whether writing a dict's changed keys would leave them in another order."""
    if node.kind is not MAPPING or len(now.marks) < 2 or not (before := node.marks):
        return False
    natural = [x for x in before if x in now.marks] + [x for x in now.marks if x not in before]
    return list(map(hash, natural)) != list(map(hash, now.marks))  # a tensor's `==` is no answer
