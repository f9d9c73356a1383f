"""The notebook's edits and new objects, on their way to the cores."""

import dataclasses
import functools
import mmap
import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from xla_magics.base.figures import MIB
from xla_magics.errors import XlaMagicsError
from xla_magics.sharing.changes.change_scan import Cargo, ChangeScan, StaleReason
from xla_magics.sharing.changes.following import Followed, loaded_submodules
from xla_magics.sharing.changes.heap import Node, reach
from xla_magics.sharing.changes.packing import Packing
from xla_magics.sharing.changes.shipment import Parcel
from xla_magics.sharing.kernel.kernel_heap import KernelHeap
from xla_magics.sharing.values import arrays, overlaps
from xla_magics.sharing.values.arrays import Elements, Span
from xla_magics.sharing.values.buffers import Extent, Mappings
from xla_magics.sharing.values.identity import (
    ARRAY,
    DATA_SET,
    FRAME,
    FROM_SETUP,
    HOLLOW,
    INSTANCE,
    TENSOR,
)
from xla_magics.sharing.values.kinds import WHOLE, Part
from xla_magics.source.names import Names

_APART = frozenset({Part.ELEMENTS, Part.SHELL})


class Sending:
    """Looks at what a cell can reach, and packs what the cores lack of it."""

    def __init__(self, heap: KernelHeap, find: Callable[[ChangeScan], Followed]) -> None:
        """`find` gives the names that the cell may read."""
        self._heap, self.parcel = heap, Parcel(secrets.randbits(60))
        self._imported: set[Node] = set()
        self.scan = scan = ChangeScan(heap, self.parcel.salt)
        with self:
            self.found = self._look_around(find)
            while replaced := self._to_replace():
                scan.close()  # whatever holds them gets new ones
                heap.forget(replaced)
                self.found = self._look_around(find)
        scan.is_optional = lambda node, label: node in self._imported and label is not Part.ALL
        self.cargo: Cargo = {}
        self.conflicts: set[Node] = set()  # stale, and edited: the cores keep theirs
        self.overwritten: set[Node] = set()  # stale, with a field assigned over the cores'
        self.modules: set[str] = set()  # that the run is likely to import
        self._packing = Packing(scan, self.parcel.shipment)
        self._mappings = Mappings(mmap.ACCESS_WRITE)

    def __enter__(self) -> "Sending":
        return self

    def __exit__(self, error_type: Any, *_: Any) -> None:
        if error_type:
            self.scan.close()

    def pack(self, names: Names, bound: Mapping[str, Node] = {}) -> set[str]:
        """Returns the names that cannot be sent, and that the cell can do without."""
        found, heap = self.found, self._heap
        problems = self._find_problems({**bound, **found.boxes})
        for name, problem in problems.items():
            use = found.uses.get(name)
            if use and not use.is_guess and name not in names.stores:  # else it makes its own
                raise XlaMagicsError(
                    f"`{name}` ({use.place}) cannot be sent to the cores: {problem}. "
                    "Create it inside this cell."
                )
            found.boxes.pop(name, None)
        self._note_what_is_given()
        self._choose(found.boxes.values())
        self._ship()
        submodules = loaded_submodules(heap.modules, names.attributes | found.attributes)
        self.modules = heap.modules | submodules | names.imports
        self.parcel.submodules = tuple(sorted(submodules))
        self.parcel.names = {name: box.key for name, box in found.boxes.items()}
        self.parcel.forgotten = tuple(heap.forgotten)
        self.parcel.used = (*found.uses, *names.stores)
        looked_at = (node for node in self.scan.covered if node.is_shared)
        self.parcel.reached = tuple({node.key for node in (*looked_at, *self.cargo)})
        return set(problems)

    def commit(self) -> None:
        """The cores have it."""
        heap = self._heap
        for node, labels in self.cargo.items():
            self.scan.commit(
                node, labels if node.is_shared and node not in self.conflicts else None
            )
            if not node.is_shared:
                heap.stale.pop(node, None)
            node.is_shared = True
        for node, members in self._packing.members.items():
            node.members = members
        heap.reached = set(heap.find(self.parcel.reached))
        for node in heap.reached:
            node.is_touched = False
        del heap.forgotten[: len(self.parcel.forgotten)]
        self.scan.close()

    def _look_around(self, find: Callable[[ChangeScan], Followed]) -> Followed:
        """Looks at what the names hold, and at what the cores may use without naming it."""
        heap, scan, shared = self._heap, self.scan, self._heap.shared()
        found = find(scan)
        unnamed = [node for node in shared if node.kind.is_imported or _is_worth_a_look(node)]
        waiting = [*found.linked, *unnamed]
        compared: set[Node] = set()
        while True:  # a write to an array also changes those that share its memory
            scan.visit_all(waiting)
            dense = [n for n in scan.covered - compared if n.kind is ARRAY or n.kind is TENSOR]
            compared.update(dense)
            others = [node for node in shared if node not in scan.covered] if dense else []
            aliases = heap.aliases([node.value for node in dense], others).values()
            if not (waiting := [node for each in aliases for node in each if not node.members]):
                return found

    def _to_replace(self) -> list[Node]:
        """The shared objects that the cores cannot change in place as they need to."""
        heap, scan = self._heap, self.scan
        reshaped = [node for node, labels in scan.edits().items() if Part.SHELL in {*labels}]
        # A small view went as a copy. Now that the rest of its array goes, it must lie in that.
        new = [node.value for node in scan.now if not node.is_shared]
        copies = [n for n in scan.covered if n.is_small_view and n.is_shared] if new else []
        return reshaped + [
            view
            for part, other in overlaps.pairs([node.value for node in copies], new)
            if (view := heap.by_id[id(part)]) not in heap.stale
            and not (view.key in heap.linked or view.placement or overlaps.contains(part, other))
        ]

    def _find_problems(self, boxes: dict[str, Node]) -> dict[str, str]:
        scan = self.scan
        if not scan.reasons:
            return {}
        # What an import makes, the cores have made too: they can do without the notebook's.
        for node in (node for node in scan.now if node.kind.is_imported):
            held = scan.now[node].children()
            self._imported.update([node], (child for child in held if child.kind is INSTANCE))
        fields = scan.edits() | {box: [Part.ITEMS] for box in boxes.values() if not box.is_shared}
        problems = {
            node: scan.reasons[found]
            for node, labels in fields.items()
            for label in labels
            if not scan.is_optional(node, label) and (found := scan.obstacle(node, label))
        }
        reached = ((name, node) for name, box in boxes.items() for node in scan.reach([box]))
        return {name: problems[node] for name, node in reached if node in problems}

    def _choose(self, boxes: Iterable[Node]) -> None:
        scan, new = self.scan, {box: [Part.ITEMS] for box in boxes if not box.is_shared}
        for node, labels in (scan.edits() | new).items():
            labels = [x for x in labels if not (scan.reasons and scan.obstacle(node, x))]
            self.cargo[node] = labels = [x for x in labels if self._may_overwrite(node, x)]
            for label in labels:
                self.cargo |= scan.cargo(node, label)
        for node in (waiting := list(self.cargo)):
            if node.rewinds:  # it may have held objects then that it does not now
                given = [x for x in (node.given or {}).items() if x[0] not in _APART]
                held = scan.cargo(scan.box(node.key, tuple(given)), Part.ITEMS)
                waiting += (each for each in held if each not in self.cargo)
                self.cargo |= held

    def _ship(self) -> None:
        heap, scan, parcel = self._heap, self.scan, self.parcel
        fields = {n: {x: scan.now[n].value_of(x) for x in xs} for n, xs in self.cargo.items()}
        for node in (node for node in fields if node.rewinds):
            due = (x for x in node.given or () if x in fields[node] or not node.is_shared)
            fields[node] |= {label: (node.given or {})[label] for label in due}
        dense = [node for node in fields if fields[node].get(Part.ELEMENTS, False) is None]
        wholes = [node for node in scan.covered if node.is_shared and not node.rewinds]
        self._packing.note_views([node for node in dense if not node.is_shared], wholes)
        self._share([node for node in dense if not self._rewrite(node)])
        for node in dense:
            fields[node][Part.ELEMENTS] = node.elements
        for node, own in fields.items():
            is_lazy_again = node.rewinds and Part.SHELL in (node.given or {}).keys() & own.keys()
            own = {Part.SHELL: own[Part.SHELL]} if is_lazy_again else own
            if node.kind is FROM_SETUP:
                own[Part.SHELL] = heap.setup_names[id(node.value)]
            elif id(node.value) in heap.setup_names and not node.is_shared:
                parcel.shipment.addresses[node.key] = "", heap.setup_names[id(node.value)]
            self._packing.add(node, own, HOLLOW if is_lazy_again else None)
        self._packing.note_members()
        parcel.placements = {n.key: n.placement for n in fields if n.placement and not n.is_shared}

    def _note_what_is_given(self) -> None:
        """What the notebook edits is its own again, and `--fresh` leaves it."""
        heap, scan, adopted = self._heap, self.scan, set[Node]()
        for node in (node for node in scan.now if node.marks is not None):
            for label in scan.changed(node):
                if (node.marks or {}).get(label) is Part.AGAIN:
                    continue
                given = node.given or {}
                for dropped in [*given] if label is Part.ITEMS else (label, Part.SHELL):
                    given.pop(dropped, None)
                if type(node.placement) is tuple:
                    node.placement = tuple(x for x in node.placement if x != label)
                if node.is_from_cores:
                    adopted.add(node)
        # So is a checkpoint that is loaded into the buffers which the cores had put in a model.
        for node in [node for node in heap.nodes.values() if node.given] if adopted else ():
            given, fields = node.given or {}, node.kind.read(node.value)
            for label in list(given):
                roots = node.children if label is Part.ITEMS else heap.nodes_of([fields.get(label)])
                if not adopted.isdisjoint(reach(roots)):
                    del given[label]
                    if node.rewinds and node.is_shared:
                        node.send_again([label])
        for node in scan.now:
            node.rewinds &= bool(node.given)
        for node in adopted:
            node.is_from_cores = False

    def _may_overwrite(self, node: Node, label: Any) -> bool:
        stale, is_whole = self._heap.stale.get(node, {}), label in WHOLE
        why = stale.get(self._heap.label_id(label), stale.get(Part.ALL) if is_whole else None)
        if why in (None, StaleReason.REWOUND):
            return True
        (self.conflicts if is_whole else self.overwritten).add(node)
        if label is Part.ELEMENTS:
            node.elements = None
        return not is_whole

    def _digest(self, node: Node) -> bytes:
        digest: bytes = self.scan.now[node].marks[Part.ELEMENTS][0]
        return digest

    def _rewrite(self, node: Node) -> bool:
        """An edit goes over the bytes that were sent, so that the cores go on sharing them."""
        sent, digest = node.elements, self._digest(node)
        if not sent or arrays.is_on_device(node.value) or not sent.fits(node.value):
            return False
        if not node.is_shared or sent.digest == digest:
            return sent.digest == digest
        if sent.extent in self._originals:
            return False
        node.send_again([Part.ELEMENTS])  # if this is never sent
        node.elements = sent.rewritten(node.value, digest, self._mappings)
        return True

    @functools.cached_property
    def _originals(self) -> set[Extent]:
        given = ((node.given or {}).get(Part.ELEMENTS) for node in self._heap.nodes.values())
        return {elements.extent for elements in given if elements}

    def _share(self, nodes: list[Node]) -> None:
        """Views of one memory stay so, also when one of them was sent in an earlier run."""
        for node in nodes:
            node.elements = None
        earlier: dict[Span, Extent] = {}
        written: set[Span] = set()  # on the cores, so the bytes that were sent are out of date
        for node in self._heap.nodes.values() if nodes else ():
            sent = node.elements or (None if node.placement else node.memory)
            if sent and sent.span and sent.fits(node.value):
                earlier[sent.span] = sent.extent
                if not node.elements:
                    written.add(sent.span)
        now: dict[Span, Extent] = {}
        segments, views = self.parcel.shipment.segments, self.parcel.shipment.views
        values = [node.value for node in nodes if not self._heap.withholds(node)]
        overlapping = overlaps.entangled(values)
        for node in sorted(nodes, key=lambda node: -arrays.size_of(node.value)):
            value, digest = node.value, self._digest(node)
            if self._heap.withholds(node):
                node.elements = arrays.NoElements.of(value)
                continue
            if arrays.is_on_device(value):
                node.elements = Elements.compact(value.detach().cpu(), digest, segments)
                continue
            if arrays.span_of(value) in earlier:
                node.elements = Elements.share(value, digest, segments, earlier)
                if arrays.are_equal(arrays.raw(value), node.elements.raw(self._mappings)):
                    continue
                if node.elements.span in written and not (node.is_shared or node.key in views):
                    node.elements = dataclasses.replace(node.elements, digest=b"")
                    patch = Elements.compact(value, digest, segments)
                    self.parcel.shipment.patches[node.key] = patch
                    continue
            node.elements = Elements.share(value, digest, segments, now, id(value) in overlapping)
            if not node.is_shared:
                node.is_small_view = not (node.elements.span or node.key in views)


def _is_worth_a_look(node: Node) -> bool:
    """Whether ordinary code may have edited it, and a look is cheap.

    A library may hold a function of the user's that reads it, and no name leads to that.
    """
    if not node.is_touched or node.kind is DATA_SET or node.kind is FRAME:
        return False
    return node.kind not in (ARRAY, TENSOR) or arrays.size_of(node.value) < MIB
