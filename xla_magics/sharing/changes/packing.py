"""Puts one side's changes to shared objects into a shipment."""

from collections.abc import Collection, Iterator
from typing import Any

from xla_magics.sharing.changes.change_scan import ChangeScan
from xla_magics.sharing.changes.heap import Node
from xla_magics.sharing.changes.shipment import Pickled, Record, Shipment
from xla_magics.sharing.values import kinds, overlaps, pickling
from xla_magics.sharing.values.arrays import ElementLayout, Elements
from xla_magics.sharing.values.identity import ARRAY, DATA_SET, KINDS, TENSOR, is_code
from xla_magics.sharing.values.kinds import Contents, Fields, Inline, Kind, Part
from xla_magics.sharing.values.members import Members, members_of, states_of


class Packing:
    """Fills a shipment, one object at a time, with the fields that a scan has read."""

    def __init__(self, scan: ChangeScan, shipment: Shipment) -> None:
        self._scan = scan
        self._heap = scan.heap
        self.shipment = shipment
        self._new: list[Node] = []
        self.members: dict[Node, Members] = {}  # of the data sets in the shipment

    def add(self, node: Node, fields: Fields, kind: Kind | None = None) -> None:
        """Pack these fields of an object, and its shell if it is new. `kind` overrides its own."""
        kind = kind or node.kind
        shipment = self.shipment
        shell: Pickled | Elements | type | None = None
        elements = fields.pop(Part.ELEMENTS, None)
        if node.is_shared:
            if elements:
                shipment.patches[node.key] = elements
        else:
            if type(node.value) in (list, dict):
                shell = type(node.value)
            else:
                shell = elements or self._pickle(node, kind.shell(node.value, fields))
            self._new.append(node)
        fields.pop(Part.SHELL, None)
        if kind.is_imported:
            self._note_addresses(node, fields)
        if kind is DATA_SET and Part.ITEMS in fields:
            pairs = self._pickle_data_set(node, fields)
        elif fields or shell:  # as pairs: a key may have no hash until its own fields have arrived
            pairs = self._pickle(node, tuple(fields.items()))
        else:
            return
        shipment.records[node.key] = Record(KINDS.index(kind), shell, pairs)

    def note_members(self) -> None:
        """Note which of the new objects are inside a data set too. Call it after the last `add`."""
        new = {id(node.value): node for node in self._new}
        for owner, is_in_shipment, places in self._places([node.value for node in self._new]):
            is_written = not (is_in_shipment or self._heap.keeps_its_own(owner))
            for member_id, place in places.items():
                member = owner.key, place, is_in_shipment
                self.shipment.members.setdefault(new[member_id].key, (member, is_written))

    def note_views(self, new: Collection[Node], wholes: Collection[Node]) -> None:
        """Note which of the new arrays lie inside one of `wholes`, so that they arrive as views."""
        parts = [node.value for node in new if node.kind is ARRAY or node.kind is TENSOR]
        if not parts:
            return
        dense = (node.value for node in wholes if node.kind is ARRAY or node.kind is TENSOR)
        for part, whole in overlaps.with_wholes(parts, dense):
            view = overlaps.view_in(whole, self._heap.by_id[id(whole)].key, part)
            self.shipment.views[self._heap.by_id[id(part)].key] = view, ElementLayout.of(part)

    def _note_addresses(self, imported: Node, fields: Fields) -> None:
        """Note where the other side's own import has made a copy of each new object in it."""
        for name, part in fields.items():
            child = self._heap.by_id.get(id(part))
            if child and not (child.is_shared or is_code(part)):
                module, path = kinds.place_of(imported.value)
                self.shipment.addresses[child.key] = module, f"{path}.{name}"

    def _places(self, values: Collection[Any]) -> Iterator[tuple[Node, bool, dict[int, int]]]:
        """Yields each data set, whether it is this shipment's version, and the values' places."""
        if values:
            for node in self._heap.nodes.values():
                if node.members and node.is_shared:
                    yield node, False, node.members.places(values)
        for node, members in self.members.items():
            yield node, True, members.places(values)

    def _pickle_data_set(self, node: Node, fields: Fields) -> Pickled:
        """Pickle a data set's fields, with references to the members that the other side has."""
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
            return self._dump(self._scan.pickler(node), _pairs(fields, source))
        if node.is_shared and node.members:  # naming each of these one by one would take seconds
            lists = (source.items, members, *(each.objects for each in source.states))
            references |= {
                id(each): (node.key, None, False) for each in lists if node.members.are(each)
            }
        pickler = pickling.MembersPickler(self._heap.key_of, references)
        return self._dump(pickler, _pairs(fields, source))

    def _known_among(self, members: list[Any]) -> tuple[dict[int, Any], set[int]]:
        """Returns a reference to each of these members that the other side has, by its id.

        It also returns the ids of those whose state must be written there.
        """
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

    def _pickle(self, node: Node, value: Any) -> Pickled:
        scan = self._scan
        # With no shared object in it, there is no need to ask about each item.
        is_plain = not (scan.scanned[node].edges or node.rewinds)
        pickler = (
            pickling.Pickler(scan.heap.key_of, share_buffers=True)
            if is_plain
            else scan.pickler(node)
        )
        return self._dump(pickler, value)

    def _dump(self, pickler: pickling.Pickler, value: Any) -> Pickled:
        """Pickle a value, and put its big buffers in the shipment's shared memory."""
        return pickler.dumps(value), tuple(map(self.shipment.segments.put, pickler.buffers))


def _pairs(fields: Fields, contents: Contents) -> tuple[Any, ...]:
    """Returns a data set's fields as pairs, with `contents` as its items."""
    return tuple((fields | {Part.ITEMS: contents}).items())
