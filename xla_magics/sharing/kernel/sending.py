"""The notebook's edits and new objects, on their way to the cores."""

import dataclasses
import functools
import mmap
from collections.abc import Callable, Hashable, Iterable, Mapping

from xla_magics.base.figures import MIB
from xla_magics.errors import XlaMagicsError
from xla_magics.sharing.changes.change_scan import ChangeScan, LabelsByNode, StaleReason, new_salt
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
    DATALESS_PARAMETER,
    FROM_SETUP,
    INSTANCE,
    TABLE,
    TENSOR,
)
from xla_magics.sharing.values.kinds import WHOLE, Fields, Part
from xla_magics.source.names import NameUsage

_PACKED_APART = frozenset(
    {Part.ELEMENTS, Part.SHELL}
)  # these fields are not pickled with the others


class Sending:
    """Scans what a cell can reach, and packs what the cores lack of it into `parcel`.

    Making it scans, `pack` fills the parcel, and `commit` records that the cores have loaded it. As
    a context manager, it closes its scan if an error comes between.

    The bytes that were sent stay in shared memory. They serve `--fresh`, and an edit is written
    over them, so that the cores go on sharing one copy.
    """

    def __init__(self, heap: KernelHeap, find: Callable[[ChangeScan], Followed]) -> None:
        """`find` returns the names that the cell may read, scanning them as it goes."""
        self._heap = heap
        self.parcel = Parcel(salt=new_salt())
        self._imported: set[Node] = set()  # the user's modules, and the instances in them
        self.scan = scan = ChangeScan(heap, self.parcel.salt)
        with self:
            self.found = self._scan_all_in_reach(find)
            while replaced := self._to_replace():
                scan.close()  # whatever holds them gets new ones
                heap.forget(replaced)
                self.found = self._scan_all_in_reach(find)
        scan.is_optional = lambda node, label: node in self._imported and label is not Part.ALL
        self.chosen: LabelsByNode = {}  # the fields that go
        self.conflicts: set[Node] = set()  # stale, and edited: the cores keep theirs
        self.overwritten: set[Node] = set()  # stale, with a field assigned over the cores'
        self.modules: set[str] = set()  # that the run is likely to import
        self._packing = Packing(scan, self.parcel.shipment)
        self._mappings = Mappings(mmap.ACCESS_WRITE)

    def __enter__(self) -> "Sending":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type:
            self.scan.close()

    def pack(self, names: NameUsage, bound: Mapping[str, Node] = {}) -> set[str]:
        """Fill the parcel, and return the names that it had to leave out.

        Those cannot be sent, and the cell can do without them. It raises for one that the cell
        needs. `bound` has the boxes that the cores have already.
        """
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
        self._claim_edited_fields()
        self._choose_fields(found.boxes.values())
        self._ship()
        submodules = loaded_submodules(heap.modules, names.attributes | found.attributes)
        self.modules = heap.modules | submodules | names.imports
        self.parcel.submodules = tuple(sorted(submodules))
        self.parcel.names = {name: box.key for name, box in found.boxes.items()}
        self.parcel.forgotten = tuple(heap.forgotten)
        self.parcel.used = (*found.uses, *names.stores)
        scanned = (node for node in self.scan.covered if node.is_shared)
        self.parcel.reached = tuple({node.key for node in (*scanned, *self.chosen)})
        return set(problems)

    def commit(self) -> None:
        """Record that the cores have loaded the parcel."""
        heap = self._heap
        for node, labels in self.chosen.items():
            is_partial = node.is_shared and node not in self.conflicts
            self.scan.commit(node, labels if is_partial else None)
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

    def _scan_all_in_reach(self, find: Callable[[ChangeScan], Followed]) -> Followed:
        """Scan what the names hold, and what the cores may use without naming it."""
        heap, scan = self._heap, self.scan
        shared = heap.shared()
        found = find(scan)
        unnamed = [node for node in shared if node.kind.is_imported or _is_worth_scanning(node)]
        waiting = [*found.linked, *unnamed]
        compared: set[Node] = set()
        while True:  # a write to an array also changes those that share its memory
            scan.visit_all(waiting)
            dense = [n for n in scan.covered - compared if n.kind is ARRAY or n.kind is TENSOR]
            compared.update(dense)
            others = [node for node in shared if node not in scan.covered] if dense else []
            aliases = heap.aliases([node.value for node in dense], others).values()
            waiting = [node for each in aliases for node in each if not node.members]
            if not waiting:
                return found

    def _to_replace(self) -> list[Node]:
        """Returns the shared objects that must be sent anew, since no edit in place would do.

        One is an object whose shell has changed. The other is a small view that went as a copy,
        when the rest of its array is about to go: it must lie in that. It does stay a copy if one
        of the cores' own names holds it, and the two then agree only between steps.
        """
        heap, scan = self._heap, self.scan
        replaced = [node for node, labels in scan.edits().items() if Part.SHELL in {*labels}]
        new = [node.value for node in scan.scanned if not node.is_shared]
        if not new:
            return replaced
        copies = [node.value for node in scan.covered if node.is_small_view and node.is_shared]
        for part, other in overlaps.pairs(copies, new):
            view = heap.by_id[id(part)]
            must_stay = view in heap.stale or view.key in heap.linked or view.placement
            if not (must_stay or overlaps.contains(part, other)):
                replaced.append(view)
        return replaced

    def _find_problems(self, boxes: dict[str, Node]) -> dict[str, str]:
        """Returns why each of these names cannot be sent, for those that cannot."""
        scan = self.scan
        if not scan.reasons:
            return {}
        # What an import makes, the cores have made too: they can do without the notebook's.
        for node in (node for node in scan.scanned if node.kind.is_imported):
            held = scan.scanned[node].children()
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

    def _choose_fields(self, boxes: Iterable[Node]) -> None:
        """Decide which fields go: the edits and the new boxes, with the new objects in them."""
        scan = self.scan
        new = {box: [Part.ITEMS] for box in boxes if not box.is_shared}
        for node, labels in (scan.edits() | new).items():
            if scan.reasons:
                labels = [label for label in labels if not scan.obstacle(node, label)]
            labels = [label for label in labels if self._may_overwrite(node, label)]
            self.chosen[node] = labels
            for label in labels:
                self.chosen |= scan.new_objects_in(node, label)
        waiting = list(self.chosen)
        for node in waiting:
            if node.rewinds:  # its earlier values may hold objects that its present ones do not
                given = (node.given or {}).items()
                earlier = tuple(
                    (label, part) for label, part in given if label not in _PACKED_APART
                )
                held = scan.new_objects_in(scan.box(node.key, earlier), Part.ITEMS)
                waiting += (each for each in held if each not in self.chosen)
                self.chosen |= held

    def _ship(self) -> None:
        """Put the chosen fields into the parcel's shipment."""
        heap, parcel = self._heap, self.parcel
        fields = self._values_to_send()
        self._fill_in_elements(fields)
        for node, own in fields.items():
            is_lazy_again = node.rewinds and Part.SHELL in (node.given or {}) and Part.SHELL in own
            if is_lazy_again:
                own = {Part.SHELL: own[Part.SHELL]}
            if node.kind is FROM_SETUP:
                own[Part.SHELL] = heap.setup_names[id(node.value)]
            elif id(node.value) in heap.setup_names and not node.is_shared:
                parcel.shipment.addresses[node.key] = "", heap.setup_names[id(node.value)]
            self._packing.add(node, own, DATALESS_PARAMETER if is_lazy_again else None)
        self._packing.note_members()
        parcel.placements = {n.key: n.placement for n in fields if n.placement and not n.is_shared}

    def _values_to_send(self) -> dict[Node, Fields]:
        """Returns the values of the chosen fields. A rewound object gives its earlier ones."""
        values = {}
        for node, labels in self.chosen.items():
            fields = values[node] = {
                label: self.scan.scanned[node].value_of(label) for label in labels
            }
            if node.rewinds:
                for label, earlier in (node.given or {}).items():
                    if label in fields or not node.is_shared:
                        fields[label] = earlier
        return values

    def _fill_in_elements(self, fields: dict[Node, Fields]) -> None:
        """Put the elements of the tensors and arrays in shared memory, and into their fields."""
        # A kind reads the elements as None. A rewound object has its earlier ones there already.
        dense = [node for node in fields if fields[node].get(Part.ELEMENTS, Part.GONE) is None]
        wholes = [node for node in self.scan.covered if node.is_shared and not node.rewinds]
        self._packing.note_views([node for node in dense if not node.is_shared], wholes)
        self._copy_to_shared_memory([node for node in dense if not self._reuse_sent_bytes(node)])
        for node in dense:
            fields[node][Part.ELEMENTS] = node.elements

    def _claim_edited_fields(self) -> None:
        """Make what the notebook has edited its own again, so that `--fresh` does not undo it."""
        scan = self.scan
        adopted: set[Node] = set()  # made on the cores, and edited here
        for node in scan.scanned:
            if node.marks is None:
                continue
            for label in scan.changed(node):
                if node.marks.get(label) is Part.AGAIN:
                    continue
                if node.given and label is Part.ITEMS:
                    node.given.clear()
                elif node.given:
                    node.given.pop(label, None)
                    node.given.pop(Part.SHELL, None)
                if type(node.placement) is tuple:
                    node.placement = tuple(other for other in node.placement if other != label)
                if node.is_from_cores:
                    adopted.add(node)
        if adopted:
            self._claim_fields_holding(adopted)
        for node in scan.scanned:
            node.rewinds &= bool(node.given)
        for node in adopted:
            node.is_from_cores = False

    def _claim_fields_holding(self, adopted: set[Node]) -> None:
        """Make the fields that hold these objects the notebook's own too.

        That keeps a checkpoint which was loaded into buffers that the cores had put in a model.
        """
        heap = self._heap
        for node in list(heap.nodes.values()):
            if not node.given:
                continue
            fields = node.kind.read(node.value)
            for label in list(node.given):
                roots = node.children if label is Part.ITEMS else heap.nodes_of([fields.get(label)])
                if not adopted.isdisjoint(reach(roots)):
                    del node.given[label]
                    if node.rewinds and node.is_shared:
                        node.send_again([label])

    def _may_overwrite(self, node: Node, label: Hashable) -> bool:
        """Whether an edited field may be sent, though the cores may have changed it too.

        An assigned part replaces theirs. An edit inside a stale value is a conflict, and stays
        here. Both are noted for the user.
        """
        stale = self._heap.stale.get(node, {})
        is_whole = label in WHOLE
        why = stale.get(self._heap.label_id(label), stale.get(Part.ALL) if is_whole else None)
        if why in (None, StaleReason.REWOUND):
            return True
        if is_whole:
            self.conflicts.add(node)
        else:
            self.overwritten.add(node)
        if label is Part.ELEMENTS:
            node.elements = None
        return not is_whole

    def _digest(self, node: Node) -> bytes:
        """Returns the digest of an object's elements, as the scan found them."""
        digest: bytes = self.scan.scanned[node].marks[Part.ELEMENTS][0]
        return digest

    def _reuse_sent_bytes(self, node: Node) -> bool:
        """Try to reuse the bytes that were sent, writing any edit over them. Returns if it did."""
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
        """The bytes that are kept for `--fresh`, and so must not be written over."""
        given = ((node.given or {}).get(Part.ELEMENTS) for node in self._heap.nodes.values())
        return {elements.extent for elements in given if elements}

    def _copy_to_shared_memory(self, nodes: list[Node]) -> None:
        """Copy these objects' elements into shared memory.

        Views of one memory stay so, also when one of them was sent in an earlier run.
        """
        if not nodes:
            return
        for node in nodes:
            node.elements = None
        earlier, written = self._memories_sent()
        new_memories: dict[Span, Extent] = {}
        segments, views = self.parcel.shipment.segments, self.parcel.shipment.views
        values = [node.value for node in nodes if not self._heap.withholds(node)]
        overlapping = overlaps.overlapping_ids(values)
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
                    # It opens in the memory that the cores have, and a patch brings its values.
                    node.elements = dataclasses.replace(node.elements, digest=b"")
                    patch = Elements.compact(value, digest, segments)
                    self.parcel.shipment.patches[node.key] = patch
                    continue
            has_overlap = id(value) in overlapping
            node.elements = Elements.share(value, digest, segments, new_memories, has_overlap)
            if not node.is_shared:
                node.is_small_view = not (node.elements.span or node.key in views)

    def _memories_sent(self) -> tuple[dict[Span, Extent], set[Span]]:
        """Returns the memories that earlier runs sent, and those that the cores wrote to."""
        earlier: dict[Span, Extent] = {}
        written: set[Span] = set()
        for node in self._heap.nodes.values():
            sent = node.elements or (None if node.placement else node.memory)
            if sent and sent.span and sent.fits(node.value):
                earlier[sent.span] = sent.extent
                if not node.elements:
                    written.add(sent.span)
        return earlier, written


def _is_worth_scanning(node: Node) -> bool:
    """Whether ordinary code may have edited an object, and scanning it is cheap.

    A library may hold a function of the user's that reads it, and no name leads to that.
    """
    if not node.is_touched or node.kind is DATA_SET or node.kind is TABLE:
        return False
    return node.kind not in (ARRAY, TENSOR) or arrays.size_of(node.value) < MIB
