"""Changes to shared objects, packed on one side and made in place on the other."""

import mmap
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xla_magics.transfer import arrays, kinds, pickling
from xla_magics.transfer.arrays import Elements
from xla_magics.transfer.buffers import Extent, Mappings, Segments
from xla_magics.transfer.heap import Heap, Node
from xla_magics.transfer.kinds import Fields, Part
from xla_magics.transfer.look import Look
from xla_magics.transfer.sorting import ARRAY, KINDS, MAPPING, TENSOR, is_code

_Pickle = tuple[bytes, tuple[Extent, ...]]


class Record(NamedTuple):
    kind: int
    shell: _Pickle | Elements | type | None  # None for an object that the other side has
    fields: _Pickle


@dataclass
class Shipment:
    records: dict[int, Record] = field(default_factory=dict)
    patches: dict[int, tuple[Elements, Elements | None]] = field(default_factory=dict)  # and a mask
    # Where in a user's module the other side has its own copy of a new object.
    addresses: dict[int, tuple[str, str]] = field(default_factory=dict)
    segments: Segments = field(default_factory=Segments)

    def add(self, look: Look, node: Node, labels: Iterable[Any], elements: Elements | None) -> None:
        """A new tensor or array is made of its `elements`. An old one's go in `patches`."""
        change = look.changes[node]
        shell: _Pickle | Elements | type | None = None
        apart = (Part.SHELL, Part.ELEMENTS)
        fields = {label: change.value_of(label) for label in labels if not _is_in(label, apart)}
        if not node.is_shared and type(node.value) in (list, dict):
            shell = type(node.value)
        elif not node.is_shared:
            shell = elements or self._pickle(look, node, node.kind.shell(node.value, change.fields))
        if node.kind.is_imported:
            module, path = change.fields[Part.SHELL][1]
            for name, part in fields.items():
                if (child := look.heap.by_id.get(id(part))) and not child.is_shared:
                    self.addresses[child.key] = module, f"{path}.{name}"
        if fields or shell:
            # As pairs: a key may have no hash until its own fields have arrived.
            pairs = self._pickle(look, node, tuple(fields.items()))
            self.records[node.key] = Record(KINDS.index(node.kind), shell, pairs)

    def _pickle(self, look: Look, node: Node, value: Any) -> _Pickle:
        change = look.changes[node]
        is_flat = type(node.value) in (list, dict) and not (change.edges or change.digests)
        pickler = pickling.Pickler(share_buffers=True) if is_flat else look.pickler(node)
        return pickler.dumps(value), tuple(map(self.segments.put, pickler.buffers))


def _is_in(label: Any, parts: tuple[Part, ...]) -> bool:
    return type(label) is Part and label in parts


class Unpacking:
    """Builds new objects as pickle would: each when it is first needed."""

    def __init__(self, heap: Heap, shipment: Shipment, mappings: Mappings | None) -> None:
        """Without `mappings`, what is built gets memory of its own."""
        self._heap, self._shipment, self._mappings = heap, shipment, mappings
        self.passing = Mappings(mmap.ACCESS_WRITE)
        self.built: dict[int, Node] = {}

    def object_of(self, key: int) -> Any:
        record = self._shipment.records.get(key)
        if record is None or record.shell is None or key in self.built:
            return self._heap.nodes[key].value
        value, kind = self._make(record.shell), KINDS[record.kind]
        if key in self.built:  # its shell led back to it
            return self.built[key].value
        if (own := self._own_copy(key, value)) is not None:
            value = own
        node = self.built[key] = self._heap.add(key, value, kind)
        try:
            fields = self.fields_of(key)
            if own is not None and kind is MAPPING:
                value.clear()
            kind.write(value, fields, is_new=own is None)
        except BaseException:
            self._heap.forget([self.built.pop(key)])
            raise
        if self._mappings and isinstance(record.shell, Elements):
            node.elements = record.shell.at(value)
        return value

    def agree_on(self, edited: dict[Node, list[Any] | None], salt: int) -> None:
        """What was built, and these fields as they are now, are no change of this side's."""
        for node in self.built.values():
            node.is_shared = True
        look = Look(self._heap, salt)
        look.visit([*self.built.values(), *edited])
        for node in (*self.built.values(), *look.adopted, *edited):
            look.commit(node, edited.get(node))
        look.close()

    def fields_of(self, key: int) -> Fields:
        return dict(self._load(self._shipment.records[key].fields))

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

    def _own_copy(self, key: int, made: Any) -> Any:
        """Other modules, and default arguments, hold the one that the import made here."""
        record, address = self._shipment.records[key], self._shipment.addresses.get(key)
        if address is None or KINDS[record.kind] in (TENSOR, ARRAY):
            return None
        try:
            own = kinds.find(*address)
        except (ImportError, AttributeError):
            return None
        is_free = id(own) not in self._heap.by_id and not is_code(own)
        return own if type(own) is type(made) and is_free else None

    def _load(self, pickled: _Pickle) -> Any:
        stream, extents = pickled
        views = map((self._mappings or self.passing).view, extents)
        return pickling.load(
            stream, self.object_of, views if self._mappings else map(bytearray, views)
        )
