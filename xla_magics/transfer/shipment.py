"""Changes to shared objects, packed on one side and made in place on the other."""

import contextlib
import mmap
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xla_magics.transfer import arrays, kinds, pickling
from xla_magics.transfer.arrays import Elements
from xla_magics.transfer.buffers import Extent, Mappings, Segments
from xla_magics.transfer.heap import Heap, Node
from xla_magics.transfer.kinds import Fields, Kind, Part
from xla_magics.transfer.look import Cargo, Look
from xla_magics.transfer.sorting import CLASS, DATA_SET, KINDS, MAPPING, is_code

_Pickle = tuple[bytes, tuple[Extent, ...]]


class Record(NamedTuple):
    kind: int
    shell: _Pickle | Elements | type | None  # None for an object that the other side has
    fields: _Pickle


@dataclass
class Shipment:
    records: dict[int, Record] = field(default_factory=dict)
    patches: dict[int, tuple[Elements, Elements | None]] = field(default_factory=dict)  # and a mask
    # Where an import or the setup cell has left the other side its own copy of a new object.
    addresses: dict[int, tuple[str, str]] = field(default_factory=dict)
    segments: Segments = field(default_factory=Segments)

    def add(self, look: Look, node: Node, fields: Fields, kind: Kind | None = None) -> None:
        kind = kind or node.kind
        shell: _Pickle | Elements | type | None = None
        if (elements := fields.pop(Part.ELEMENTS, None)) and node.is_shared:
            self.patches[node.key] = elements, None
        elif not node.is_shared and type(node.value) in (list, dict):
            shell = type(node.value)
        elif not node.is_shared:
            shell = elements or self._pickle(look, node, kind.shell(node.value, fields))
        fields.pop(Part.SHELL, None)
        for name, part in fields.items() if kind.is_imported else ():
            if (child := look.heap.by_id.get(id(part))) and not (child.is_shared or is_code(part)):
                module, path = kinds.place_of(node.value)
                self.addresses[child.key] = module, f"{path}.{name}"
        if fields or shell:
            # As pairs: a key may have no hash until its own fields have arrived.
            pairs = self._pickle(look, node, tuple(fields.items()))
            self.records[node.key] = Record(KINDS.index(kind), shell, pairs)

    def _pickle(self, look: Look, node: Node, value: Any) -> _Pickle:
        # With no shared object in it, there is no need to ask about each item.
        is_plain = not (look.now[node].edges or node.rewinds)
        pickler = pickling.Pickler(look.heap.key_of, True) if is_plain else look.pickler(node)
        return pickler.dumps(value), tuple(map(self.segments.put, pickler.buffers))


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
        kind, own = KINDS[record.kind], self._own_copy(key)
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
        if self._mappings and isinstance(record.shell, Elements):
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
        look.close()

    def _fields_of(self, key: int) -> Fields:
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
            stream, self.object_of, views if self._mappings else map(bytearray, views)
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
