"""Builds a shipment's new objects, and loads its edits, on the side that gets it."""

import contextlib
import mmap
from typing import Any

from xla_magics.sharing.changes.change_scan import ChangeScan, LabelsByNode
from xla_magics.sharing.changes.heap import Heap, Node
from xla_magics.sharing.changes.shipment import Member, Pickled, Record, Shipment
from xla_magics.sharing.values import arrays, kinds, overlaps, pickling
from xla_magics.sharing.values.arrays import Elements
from xla_magics.sharing.values.buffers import Mappings
from xla_magics.sharing.values.identity import CLASS, DATA_SET, KINDS, MAPPING
from xla_magics.sharing.values.kinds import Contents, Fields, Part
from xla_magics.sharing.values.members import Members


class Unpacking:
    """Builds the new objects of one shipment as pickle would: each when it is first needed."""

    def __init__(self, heap: Heap, shipment: Shipment, mappings: Mappings | None) -> None:
        """With `mappings`, new arrays lie in the shared memory. Without, they are copied out."""
        self._heap = heap
        self._shipment = shipment
        self._mappings = mappings
        self.temporary_mappings = Mappings(mmap.ACCESS_WRITE)  # for bytes that are only copied from
        self.built: dict[int, Node] = {}
        self._data_sets: dict[int, Fields] = {}  # loaded once, since others refer into them

    def object_of(self, key: int) -> Any:
        """Returns the object with this key, building it first if it is new."""
        record = self._shipment.records.get(key)
        if record is None or record.shell is None or key in self.built:
            return self._heap.nodes[key].value
        if key in self._shipment.members:
            return self._adopt_member(key, record)
        kind = KINDS[record.kind]
        own = self._own_copy(key)
        view = self._view(key)
        if view is not None:
            value = view
        elif kind is CLASS and isinstance(own, type):
            value = own
        else:
            value = self._make(record.shell)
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
        """Returns the fields to write to an object that this side has already."""
        if KINDS[self._shipment.records[node.key].kind] is DATA_SET and node.kind is not DATA_SET:
            node.kind = DATA_SET  # it has grown on the other side
            node.marks = {}
            node.items = None
        return self._fields_of(node.key)

    def agree_on(self, edited: LabelsByNode, salt: int) -> None:
        """Record the new objects and the `edited` fields as agreed, so that they are no change."""
        for node in self.built.values():
            node.is_shared = True
        scan = ChangeScan(self._heap, salt)
        scan.visit([*self.built.values(), *edited])
        for node in (*self.built.values(), *scan.adopted, *edited):
            scan.commit(node, edited.get(node))
            if type(contents := self._data_sets.get(node.key, {}).get(Part.ITEMS)) is Contents:
                node.members = Members(contents.members)
        scan.close()

    def _adopt_member(self, key: int, record: Record) -> Any:
        """Give a key to an object that this side has inside a data set, and return the object."""
        member, is_written = self._shipment.members[key]
        kind, value = KINDS[record.kind], self._resolve(member)
        if key not in self.built:
            self.built[key] = self._heap.add(key, value, kind)
            fields = self._fields_of(key)  # which gives keys to what it holds
            if is_written:
                if isinstance(record.shell, Elements):
                    arrays.copy_elements(
                        record.shell.raw(self.temporary_mappings), arrays.raw(value)
                    )
                if kind is MAPPING:
                    value.clear()
                kind.write(value, fields)
        return value

    def _resolve(self, reference: int | Member) -> Any:
        """Returns the object that a pickle refers to, by its key or as a member of a data set."""
        if not isinstance(reference, tuple):
            return self.object_of(reference)
        key, place, is_in_shipment = reference
        if is_in_shipment:
            return self._fields_of(key)[Part.ITEMS].members[place]
        members = self._heap.nodes[key].members
        assert members
        return members.objects if place is None else members.objects[place]

    def _view(self, key: int) -> Any:
        """Returns a new array as a view of one of this side's, or None if it cannot be one."""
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

    def _make(self, shell: Pickled | Elements | type) -> Any:
        """Returns a new object, still without its fields."""
        if isinstance(shell, type):
            return shell()
        if isinstance(shell, Elements):
            value = shell.open(self._mappings or self.temporary_mappings)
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
        """Returns the copy of a new object that an import or the setup cell has left here, if any.

        That one is filled in, because other modules, default arguments and libraries may hold it.
        """
        with contextlib.suppress(KeyError, ImportError, AttributeError):
            module, path = self._shipment.addresses[key]
            own = kinds.find(module, path) if module else kinds.made_by_setup.pop(path)
            return None if id(own) in self._heap.by_id else own
        return None

    def _load(self, pickled: Pickled) -> Any:
        stream, extents = pickled
        views = map((self._mappings or self.temporary_mappings).view, extents)
        buffers = views if self._mappings else map(bytearray, views)
        return pickling.load(stream, self._resolve, buffers)
