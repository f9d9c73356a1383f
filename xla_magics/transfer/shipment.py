"""Changes to shared objects, packed on one side and made in place on the other."""

import contextlib
import mmap
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xla_magics.transfer import arrays, kinds, overlaps, pickling
from xla_magics.transfer.arrays import Elements, Layout
from xla_magics.transfer.buffers import Extent, Mappings, Segments
from xla_magics.transfer.heap import Heap, Node
from xla_magics.transfer.kinds import Contents, Fields, Inline, Kind, Part
from xla_magics.transfer.look import Cargo, Look
from xla_magics.transfer.members import Members, members_of, states_of
from xla_magics.transfer.overlaps import View
from xla_magics.transfer.sorting import ARRAY, CLASS, DATA_SET, KINDS, MAPPING, TENSOR, is_code

_Pickle = tuple[bytes, tuple[Extent, ...]]
# A data set's key, a place among its members or None for them all, and whether they are those of
# its version in this shipment.
_Member = tuple[int, int | None, bool]


class Record(NamedTuple):
    kind: int
    shell: _Pickle | Elements | type | None  # None for an object that the other side has
    fields: _Pickle


@dataclass
class Shipment:
    records: dict[int, Record] = field(default_factory=dict)
    patches: dict[int, Elements] = field(default_factory=dict)
    segments: Segments = field(default_factory=Segments)
    # The rest tells where the other side has a new object already. An import or the setup cell
    # has left it a copy, a data set holds it, or it lies inside another array.
    addresses: dict[int, tuple[str, str]] = field(default_factory=dict)
    members: dict[int, tuple[_Member, bool]] = field(default_factory=dict)  # and whether to write
    views: dict[int, tuple[View, Layout]] = field(default_factory=dict)


class Packing:
    """Fills a shipment."""

    def __init__(self, look: Look, shipment: Shipment) -> None:
        self._look, self._heap, self.shipment = look, look.heap, shipment
        self._new: list[Node] = []
        self.members: dict[Node, Members] = {}  # of the data sets in it

    def add(self, node: Node, fields: Fields, kind: Kind | None = None) -> None:
        kind, shipment = kind or node.kind, self.shipment
        shell: _Pickle | Elements | type | None = None
        if (elements := fields.pop(Part.ELEMENTS, None)) and node.is_shared:
            shipment.patches[node.key] = elements
        elif not node.is_shared and type(node.value) in (list, dict):
            shell = type(node.value)
        elif not node.is_shared:
            shell = elements or self._pickle(node, kind.shell(node.value, fields))
        if not node.is_shared:
            self._new.append(node)
        fields.pop(Part.SHELL, None)
        for name, part in fields.items() if kind.is_imported else ():
            if (child := self._heap.by_id.get(id(part))) and not (child.is_shared or is_code(part)):
                module, path = kinds.place_of(node.value)
                shipment.addresses[child.key] = module, f"{path}.{name}"
        if kind is DATA_SET and Part.ITEMS in fields:
            pairs = self._pickle_data_set(node, fields)
        elif fields or shell:  # as pairs: a key may have no hash until its own fields have arrived
            pairs = self._pickle(node, tuple(fields.items()))
        else:
            return
        shipment.records[node.key] = Record(KINDS.index(kind), shell, pairs)

    def note_members(self) -> None:
        """Call it last. It finds the new objects that are inside a data set too."""
        new = {id(node.value): node for node in self._new}
        for owner, is_in_shipment, places in self._places([node.value for node in self._new]):
            is_written = not (is_in_shipment or self._heap.keeps_its_own(owner))
            for member_id, place in places.items():
                member = owner.key, place, is_in_shipment
                self.shipment.members.setdefault(new[member_id].key, (member, is_written))

    def note_views(self, new: Collection[Node], wholes: Collection[Node]) -> None:
        """Finds the new arrays that lie inside one of the others."""
        parts = [node.value for node in new if node.kind is ARRAY or node.kind is TENSOR]
        dense = (node.value for node in wholes if node.kind is ARRAY or node.kind is TENSOR)
        for part, whole in overlaps.with_wholes(parts, dense) if parts else ():
            view = overlaps.view_in(whole, self._heap.by_id[id(whole)].key, part)
            self.shipment.views[self._heap.by_id[id(part)].key] = view, Layout.of(part)

    def _places(self, values: Collection[Any]) -> Iterator[tuple[Node, bool, dict[int, int]]]:
        """Each data set, whether it is this shipment's version, and the values' places in it."""
        for node in self._heap.nodes.values() if values else ():
            if node.members and node.is_shared:
                yield node, False, node.members.places(values)
        for node, members in self.members.items():
            yield node, True, members.places(values)

    def _pickle_data_set(self, node: Node, fields: Fields) -> _Pickle:
        # For a fresh start, the items are the kept `Contents`, or those of a list that was short.
        items = fields[Part.ITEMS]
        source: Any = items.value if type(items) is Inline else list(items)
        members = source.members if type(source) is Contents else members_of(source)
        references, written = self._known_among(members)
        if type(source) is not Contents:
            states = states_of([each for each in members if id(each) in written] if written else [])
            source = Contents(source.copy(), members, states)
        self.members[node] = Members(members)
        if not references:
            return self._dump(self._look.pickler(node), _pairs(fields, source))
        if node.is_shared and node.members:  # naming each of these one by one would take seconds
            lists = (source.items, members, *(each.objects for each in source.states))
            references |= {
                id(each): (node.key, None, False) for each in lists if node.members.are(each)
            }
        pickler = pickling.MembersPickler(self._heap.key_of, references)
        return self._dump(pickler, _pairs(fields, source))

    def _known_among(self, members: list[Any]) -> tuple[dict[int, Any], set[int]]:
        """By id: a reference to each that the other side has, and those to write a state into."""
        heap = self._heap
        references: dict[int, Any] = {}
        written, kept = set[int](), set[int]()
        for owner, is_in_shipment, places in self._places(members):
            found = {i: (owner.key, place, is_in_shipment) for i, place in places.items()}
            references = found | references
            if not is_in_shipment:
                (kept if heap.keeps_its_own(owner) else written).update(places)
        for shared in (each for each in heap.nodes_of(members) if each.is_shared):
            references[id(shared.value)] = shared.key
            (kept if heap.keeps_its_own(shared) else written).add(id(shared.value))
        return references, written - kept

    def _pickle(self, node: Node, value: Any) -> _Pickle:
        look = self._look
        # With no shared object in it, there is no need to ask about each item.
        is_plain = not (look.now[node].edges or node.rewinds)
        pickler = pickling.Pickler(look.heap.key_of, True) if is_plain else look.pickler(node)
        return self._dump(pickler, value)

    def _dump(self, pickler: pickling.Pickler, value: Any) -> _Pickle:
        return pickler.dumps(value), tuple(map(self.shipment.segments.put, pickler.buffers))


def _pairs(fields: Fields, contents: Contents) -> tuple[Any, ...]:
    return tuple((fields | {Part.ITEMS: contents}).items())


class Unpacking:
    """Builds new objects as pickle would: each when it is first needed."""

    def __init__(self, heap: Heap, shipment: Shipment, mappings: Mappings | None) -> None:
        """Without `mappings`, what is built gets memory of its own."""
        self._heap, self._shipment, self._mappings = heap, shipment, mappings
        self.passing = Mappings(mmap.ACCESS_WRITE)
        self.built: dict[int, Node] = {}
        self._data_sets: dict[int, Fields] = {}  # loaded once, since others refer into them

    def object_of(self, key: int) -> Any:
        record = self._shipment.records.get(key)
        if record is None or record.shell is None or key in self.built:
            return self._heap.nodes[key].value
        if key in self._shipment.members:
            return self._adopt_member(key, record)
        kind, own = KINDS[record.kind], self._own_copy(key)
        if (view := self._view(key)) is not None:
            value = view
        else:
            value = own if kind is CLASS and isinstance(own, type) else self._make(record.shell)
        if key in self.built:  # its shell led back to it
            return self.built[key].value
        is_own = type(own) is type(value) and not isinstance(record.shell, Elements)
        node = self.built[key] = self._heap.add(key, own if is_own else value, kind)
        try:
            fields = self._fields_of(key)
            if is_own and kind is MAPPING:
                own.clear()
            kind.write(node.value, fields, is_new=not is_own)
        except BaseException:
            self._heap.forget([self.built.pop(key)])
            raise
        if self._mappings and isinstance(record.shell, Elements) and view is None:
            node.elements = record.shell.at(value)
        return node.value

    def edit_of(self, node: Node) -> Fields:
        """The fields to write to an object that this side has."""
        if KINDS[self._shipment.records[node.key].kind] is DATA_SET and node.kind is not DATA_SET:
            node.kind, node.marks, node.items = DATA_SET, {}, None  # it has grown there
        return self._fields_of(node.key)

    def agree_on(self, edited: Cargo, salt: int) -> None:
        """What was built, and these fields as they are now, are no change of this side's."""
        for node in self.built.values():
            node.is_shared = True
        look = Look(self._heap, salt)
        look.visit([*self.built.values(), *edited])
        for node in (*self.built.values(), *look.adopted, *edited):
            look.commit(node, edited.get(node))
            if type(contents := self._data_sets.get(node.key, {}).get(Part.ITEMS)) is Contents:
                node.members = Members(contents.members)
        look.close()

    def _adopt_member(self, key: int, record: Record) -> Any:
        """Gives a key to an object that this side has inside a data set."""
        member, is_written = self._shipment.members[key]
        kind, value = KINDS[record.kind], self._resolve(member)
        if key not in self.built:
            self.built[key] = self._heap.add(key, value, kind)
            fields = self._fields_of(key)  # which gives keys to what it holds
            if is_written and isinstance(record.shell, Elements):
                arrays.copy_elements(record.shell.raw(self.passing), arrays.raw(value))
            if is_written and kind is MAPPING:
                value.clear()
            if is_written:
                kind.write(value, fields)
        return value

    def _resolve(self, reference: int | _Member) -> Any:
        if not isinstance(reference, tuple):
            return self.object_of(reference)
        key, place, is_in_shipment = reference
        if is_in_shipment:
            return self._fields_of(key)[Part.ITEMS].members[place]
        members = self._heap.nodes[key].members
        assert members
        return members.objects if place is None else members.objects[place]

    def _view(self, key: int) -> Any:
        """The new array as a view of this side's own. None if it is none, or cannot be one."""
        if key not in self._shipment.views:
            return None
        view, layout = self._shipment.views[key]
        whole = self.object_of(view.whole)
        if self._heap.keeps_its_own(self._heap.nodes[view.whole]):  # the new one's values differ
            return None
        return overlaps.open_view(view, whole, layout)

    def _fields_of(self, key: int) -> Fields:
        record = self._shipment.records[key]
        if KINDS[record.kind] is not DATA_SET:
            return dict(self._load(record.fields))
        if key not in self._data_sets:
            self._data_sets[key] = dict(self._load(record.fields))
        return self._data_sets[key]

    def _make(self, shell: _Pickle | Elements | type) -> Any:
        if isinstance(shell, type):
            return shell()
        if isinstance(shell, Elements):
            value = shell.open(self._mappings or self.passing)
            if self._mappings:
                return value
            return value.clone() if arrays.is_tensor(value) else value.copy()
        make, arguments = self._load(shell)
        outer = kinds.arriving_at.set((self._heap.namespace, self._heap.folder))
        try:
            return make(*arguments)
        finally:
            kinds.arriving_at.reset(outer)

    def _own_copy(self, key: int) -> Any:
        """Other modules, default arguments and libraries' tables hold that one."""
        with contextlib.suppress(KeyError, ImportError, AttributeError):
            module, path = self._shipment.addresses[key]
            own = kinds.find(module, path) if module else kinds.made_by_setup.pop(path)
            return None if id(own) in self._heap.by_id else own
        return None

    def _load(self, pickled: _Pickle) -> Any:
        stream, extents = pickled
        views = map((self._mappings or self.passing).view, extents)
        return pickling.load(
            stream, self._resolve, views if self._mappings else map(bytearray, views)
        )


@dataclass
class Parcel:
    """All that the cores need from the notebook's objects before a run."""

    salt: int = 0
    shipment: Shipment = field(default_factory=Shipment)
    names: dict[str, int] = field(default_factory=dict)  # each with the key of its box
    is_for_setup: bool = False  # then the names hold only while that cell runs
    dropped: tuple[str, ...] = ()  # outdated, and not needed
    forgotten: tuple[int, ...] = ()  # the notebook no longer has them
    submodules: tuple[str, ...] = ()
    placements: dict[int, str | tuple[Any, ...]] = field(default_factory=dict)  # of new objects
    reached: tuple[int, ...] = ()  # the objects to look at afterwards
    used: tuple[str, ...] = ()  # the names that the cell may read
    copies: tuple[str, ...] = ()  # the names of which the notebook has a detached copy
