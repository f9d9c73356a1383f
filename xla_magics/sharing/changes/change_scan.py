"""What has changed in a side's objects since the sides last agreed.

Each field has a *mark*: a string itself, the key of a shared object, or else the digest of a pickle
in which shared objects are keys. A change is a new mark, and equal changes have equal marks.
"""

import collections
import enum
import operator
import pickle
import secrets
from collections.abc import Callable, Collection, Hashable, Iterable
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

LabelsByNode = dict[Node, list[Any]]  # objects, each with the labels of some of its fields
FieldTest = Callable[[Node, Any], bool]  # takes an object and the label of a field

_SALT_BITS = 60
_NUMBERS = frozenset({int, float, bool})


class StaleReason(enum.Enum):
    """Why a field does not travel, in words that follow the field's name in a message.

    As a field's mark, it also holds back every change that needs that field.
    """

    DIFFERS = "differs from core to core"
    FLAG = "is a flag that differs from core to core"
    LARGE = "has changed on the cores, and is too large to come home by itself"
    SHARDED = "is inside a sharding wrapper on the cores"
    CANNOT = "holds something on the cores that cannot travel"
    REWOUND = "has started again on the cores, from the values that the notebook gave"
    LOST = "had changed on the cores, and that was lost with them"


@dataclass(slots=True)
class ScannedObject:
    """One object as a scan has read it."""

    fields: Fields = field(default_factory=dict)
    marks: Fields = field(default_factory=dict)
    edges: dict[Any, list[Node]] = field(default_factory=dict)  # the objects in each field
    items: tuple[Any, ...] | None = None  # see `Node.items`

    def value_of(self, label: Hashable) -> Any:
        """Returns the value that travels for a label, which is `Part.GONE` for a deleted field."""
        return tuple(self.fields) if label is Part.ORDER else self.fields.get(label, Part.GONE)

    def children(self) -> tuple[Node, ...]:
        return tuple(child for edges in self.edges.values() for child in edges)


class ChangeScan:
    """One search of a heap for new objects and changed fields.

    Its findings hold only while none of the user's code runs on this side. It changes no object's
    marks until `commit`, and must be closed afterwards.

    A new object's key is the hash of `salt` and of the place where it was found. Cores use the same
    salt, so that equal changes on two cores have equal keys and marks.
    """

    def __init__(self, heap: Heap, salt: int) -> None:
        self.heap = heap
        self._salt = salt
        self.scanned: dict[Node, ScannedObject] = {}  # the objects that are new, or have changed
        self.adopted: list[Node] = []  # the objects that this scan has added to the heap
        self.reasons: dict[tuple[Node, Any], str] = {}  # for each `StaleReason.CANNOT`
        self.sizes: dict[tuple[Node, Any], int] = {}  # of the fields' pickles
        self.stays: FieldTest = lambda node, label: False  # such a field never travels
        self.is_optional: FieldTest = lambda node, label: False  # its object may go without it
        self.covered: set[Node] = set()  # all that `visit_all` has scanned
        self._seen: set[Node] = set()
        self._library_code: dict[int, tuple[str, str]] = {}  # by id, each with its name as a mark

    def box(self, name: Any, value: Any) -> Node:
        """Returns a new box for a name's value, and scans it. It gives any value a key."""
        box = self._adopt([value], SEQUENCE, name)
        self.visit([box])
        return box

    def visit_all(self, roots: Collection[Node]) -> dict[Node, None]:
        """Scan these objects and all that they hold, and return all of those as they are now."""
        while True:  # an edit may have put another shared object into one
            reached = self.reach(roots)
            nodes = [node for node in reached if node not in self.covered]
            if not nodes:
                return reached
            self.covered.update(nodes)
            changed_before = len(self.scanned)
            self.visit(node for node in nodes if self.heap.nodes.get(node.key) is node)
            if len(self.scanned) == changed_before:
                return reached

    def visit(self, nodes: Iterable[Node]) -> None:
        """Scan these objects, and all in them that the other side lacks."""
        waiting = collections.deque(nodes)
        unfinished: collections.deque[tuple[Node, ScannedObject, Fields]] = collections.deque()
        while waiting or unfinished:  # pickles come last, to refer to all that has a key by then
            if not waiting:
                node, scanned, opaque = unfinished.popleft()
                for label, is_plain in opaque.items():
                    self._mark_by_pickling(node, scanned, label, is_plain)
            else:
                node = waiting.popleft()
                if node in self._seen or _is_plainly_unchanged(node):
                    continue
                self._seen.add(node)
                scanned, opaque = self._read(node)
                if opaque:
                    unfinished.append((node, scanned, opaque))
                    waiting += (child for child in scanned.children() if not child.is_shared)
                    continue
            is_same = scanned.marks == node.marks and not _is_reordered(node, scanned)
            if node.rewinds or not (is_same and node.is_shared):
                self.scanned[node] = scanned
            if scanned.edges:
                waiting += (child for child in scanned.children() if not child.is_shared)

    def changed(self, node: Node) -> list[Any]:
        """Returns the labels of an object's fields that differ from what was agreed."""
        if (scanned := self.scanned.get(node)) is None:
            return []
        before = node.marks or {}
        labels = [
            label for label, mark in scanned.marks.items() if before.get(label, Part.GONE) != mark
        ]
        if Part.ALL in scanned.marks:
            return labels
        labels += [old for old in before if old not in scanned.marks]  # the deleted ones
        if _is_reordered(node, scanned):
            labels.append(Part.ORDER)
        return labels

    def edits(self) -> LabelsByNode:
        """Returns the changed fields of the objects that the other side has."""
        return {node: self.changed(node) for node in self.scanned if node.is_shared}

    def obstacle(self, node: Node, label: Hashable) -> tuple[Node, Any] | None:
        """Returns the field whose `StaleReason` keeps this one from travelling, if there is one.

        That is either the field itself, or a field of a new object in it.
        """
        for holder, labels in [
            (node, [label]),
            *self._find_new_objects(node, label, self._may_lack).items(),
        ]:
            for each in labels:
                if type(self.scanned[holder].marks.get(each)) is StaleReason:
                    return holder, each
        return None

    def new_objects_in(self, node: Node, label: Hashable) -> LabelsByNode:
        """Returns the objects in a field that the other side lacks, with their fields to send."""
        return self._find_new_objects(node, label, self.is_left_out)

    def is_left_out(self, node: Node, label: Hashable) -> bool:
        """Whether a field stays on this side, without holding back the rest of its object."""
        if self.is_optional(node, label) and self.obstacle(node, label):
            return True
        return self.stays(node, label)

    def reach(self, roots: Iterable[Node]) -> dict[Node, None]:
        """Returns these objects and all that they hold, with the changes found so far."""
        return reach(
            roots, lambda n: self.scanned[n].children() if n in self.scanned else n.children
        )

    def commit(self, node: Node, labels: Collection[Hashable] | None = None) -> None:
        """Record that the sides now agree on these fields of an object, by default on all."""
        if (scanned := self.scanned.get(node)) is None:
            return
        marks, children = scanned.marks.copy(), scanned.children()
        if labels is not None and node.marks is not None:
            for label in set(self.changed(node)).difference(labels):
                marks.pop(label, None)
                if label in node.marks:
                    marks[label] = node.marks[label]
            marks = node.marks if Part.ALL in scanned.marks else marks
            children = children if marks == scanned.marks else tuple({*children, *node.children})
        node.marks, node.children = marks, children
        node.items = scanned.items if marks == scanned.marks else None

    def close(self) -> None:
        """Drop the findings, and take the new objects that were not committed off the heap."""
        self.heap.forget(node for node in self.adopted if node.marks is None)
        self.scanned = {}
        self.adopted = []
        self._seen = set()
        self.covered = set()

    def pickler(self, node: Node, key_of: KeyOf | None = None) -> Pickler:
        """Returns a pickler for this object's fields."""
        make = Pickler if node.kind.is_sealed else ReferringPickler
        return make(key_of or self.heap.key_of, share_buffers=True)

    def _may_lack(self, node: Node, label: Hashable) -> bool:
        return self.is_optional(node, label) or self.stays(node, label)

    def _find_new_objects(self, node: Node, label: Hashable, skips: FieldTest) -> LabelsByNode:
        """Returns the new objects in a field, without the fields that `skips` is true of."""
        found: LabelsByNode = {}
        waiting = list(self.scanned[node].edges.get(label, ()))
        for child in waiting:
            if not child.is_shared and child not in found:
                scanned = self.scanned[child]
                found[child] = [x for x in scanned.marks if not skips(child, x)]
                waiting += (each for x in found[child] for each in scanned.edges.get(x, ()))
        return found

    def _adopt(self, value: Any, kind: Kind, *place: Any) -> Node:
        """Add a new object to the heap, under a key that follows from its place."""
        node = self.heap.add(hash((self._salt, *place)), value, kind)
        self.adopted.append(node)
        return node

    def _read(self, node: Node) -> tuple[ScannedObject, Fields]:
        """Read an object, and mark those of its fields that need no pickler.

        It also returns the labels of the other fields, each with whether `_find_objects` has seen
        all that is in it. This is one loop, since it runs for every field of every object.
        """
        scanned = ScannedObject()
        opaque: dict[Any, bool] = {}
        by_id = self.heap.by_id
        try:
            if may_change_kind(node.value, node.kind):
                kind = self.heap.kind_of(node.value)
                if kind and kind is not node.kind:
                    node.kind = kind
                    if node.marks:  # they describe the fields of its former kind
                        node.marks = {}
            items = None if node.kind is DATA_SET else _items_of(node.value)
            scanned.fields = node.kind.read(node.value)
            for position, (label, value) in enumerate(scanned.fields.items()):
                is_simple = type(label) in ATOMS  # else the label has to be pickled too
                mark = None
                if label is Part.ELEMENTS:
                    mark = self.heap.mark_elements(node)
                elif is_simple and (type(value) is str or value is None):
                    mark = value
                elif is_simple and type(value) in _NUMBERS:
                    mark = pickle.dumps(value)  # 1 is not 1.0, and NaN is itself
                elif is_simple and is_flat(value):
                    mark = buffers.digest(pickle.dumps(value))
                elif is_simple and (child := by_id.get(id(value))):
                    mark = child.key
                    scanned.edges[label] = [child]
                elif is_simple and (known_code := self._library_code.get(id(value))):
                    mark = known_code
                else:
                    edges = scanned.edges[label] = []
                    place = node.key, label if type(label) is str else position
                    is_plain = self._find_objects(value, edges, place)
                    is_plain &= self._find_objects(label, edges, place)
                    if is_simple and id(value) in by_id:
                        mark = by_id[id(value)].key
                    elif is_simple and is_plain and is_code(value) and not edges:
                        mark = self._library_code[id(value)] = place_of(value)
                    else:
                        opaque[label] = is_plain
                scanned.marks[label] = mark
            scanned.items = items if all(opaque.values()) or is_flat(items) else None
        except Exception as error:
            scanned = ScannedObject(edges={Part.ALL: list(node.children)})
            opaque = {}
            self._mark_as_unpicklable(node, scanned, Part.ALL, error)
        return scanned, opaque

    def _find_objects(self, value: Any, edges: list[Node], place: tuple[Any, ...]) -> bool:
        """Add the mutable objects that a value is or holds to `edges`, adopting the new ones.

        Returns False if the value may hold more, which only pickling it will show.
        """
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
        if parts is None:
            return False
        is_plain = True
        for part in parts:
            is_plain &= self._find_objects(part, edges, place)
        return is_plain

    def _mark_by_pickling(
        self, node: Node, scanned: ScannedObject, label: Hashable, is_plain: bool
    ) -> None:
        """Mark a field with the digest of its pickle, and note the objects that pickle meets."""
        edges, value = scanned.edges[label], scanned.fields[label]
        place = node.key, repr(label) if type(label) in ATOMS else len(self.adopted), "in"

        def key_of(part: Any) -> int | None:
            if is_lasting(part) and (is_code(part) or not node.kind.is_sealed):
                self._find_objects(part, edges, place)
            elif id(part) in self.heap.by_id:
                edges.append(self.heap.by_id[id(part)])
            return self.heap.key_of(part)

        if node.kind is DATA_SET and (plain := digest_of_plain_data(node.value)):
            scanned.marks[label], self.sizes[node, label] = plain
            return
        try:
            pickler = self.pickler(node, None if is_plain else key_of)
            key = None if type(label) in ATOMS else label  # a dict's key has to travel too
            scanned.marks[label] = mark = pickler.digest((key, value))
            self.sizes[node, label] = pickler.size
            if not (is_plain or node.kind.is_sealed or mark == (node.marks or {}).get(label)):
                # A value that pickles differently each time would travel for ever.
                again = node.kind.read(node.value).get(label) if type(value) is Inline else value
                if self.pickler(node).digest((key, again)) != mark:
                    scanned.marks[label] = b"unsteady"
        except Exception as error:
            self._mark_as_unpicklable(node, scanned, label, error)

    def _mark_as_unpicklable(
        self, node: Node, scanned: ScannedObject, label: Hashable, error: Exception
    ) -> None:
        """Mark a field as unable to travel, and keep the reason in words for the user."""
        reason = str(error).partition("\n")[0] or type(error).__name__
        if reason.startswith("cannot pickle "):
            reason = "it holds a " + reason.removeprefix("cannot pickle ")
        self.reasons[node, label] = reason
        scanned.marks[label] = StaleReason.CANNOT


def new_salt() -> int:
    """Returns a random salt for a scan, so that the keys which it gives are new."""
    return secrets.randbits(_SALT_BITS)


def _items_of(value: Any) -> tuple[Any, ...] | None:
    """Returns a list's items, or a dict's keys and values. Any other value gives None."""
    if type(value) is dict or (type(value) is collections.OrderedDict and not vars(value)):
        return *value, *value.values()
    return tuple(value) if type(value) is list else None


def _is_plainly_unchanged(node: Node) -> bool:
    """Whether a list or a dict still holds the very objects that it held when last agreed.

    This spares reading the many lists and dicts of a data set or a model.
    """
    if node.items is None or node.rewinds or not node.is_shared:
        return False
    if (items := _items_of(node.value)) is None or len(items) != len(node.items):
        return False
    return all(map(operator.is_, items, node.items)) and all(c.is_shared for c in node.children)


def _is_reordered(node: Node, scanned: ScannedObject) -> bool:
    """Whether writing a dict's changed keys would leave them in another order."""
    if node.kind is not MAPPING or len(scanned.marks) < 2 or not (before := node.marks):
        return False
    natural = [x for x in before if x in scanned.marks] + [
        x for x in scanned.marks if x not in before
    ]
    return list(map(hash, natural)) != list(
        map(hash, scanned.marks)
    )  # a tensor's `==` is no answer
