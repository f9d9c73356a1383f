"""The notebook's edits and new objects, on their way to the cores."""

import functools
import mmap
import secrets
from collections.abc import Iterable
from typing import Any

from xla_magics.transfer import arrays
from xla_magics.transfer.arrays import Elements, Span
from xla_magics.transfer.buffers import Extent, Mappings
from xla_magics.transfer.heap import Node, reach
from xla_magics.transfer.home import Home
from xla_magics.transfer.kinds import Inline, Part
from xla_magics.transfer.look import Look, held_back
from xla_magics.transfer.offers import Why
from xla_magics.transfer.parcel import Parcel
from xla_magics.transfer.sorting import INSTANCE

_WHOLE = frozenset({Part.ELEMENTS, Part.ITEMS, Part.STATE})


class Sending:
    """Every shared object is looked at: any name on the cores may hold it."""

    def __init__(self, home: Home) -> None:
        self._home, self.parcel = home, Parcel(secrets.randbits(60))
        self.look = look = Look(home, self.parcel.salt)
        look.visit(shared := home.shared())
        if replaced := {
            n for n, c in look.changes.items() if n.is_shared and Part.SHELL in {*c.labels}
        }:
            look.close()  # these cannot be changed in place, so whatever holds them gets new ones
            for node in replaced:
                node.is_shared = False
            self.look = look = Look(home, self.parcel.salt, replaced)
            look.visit(shared)
        self.conflicts: set[Node] = set()  # stale, and edited: the cores keep theirs
        self.overwritten: set[Node] = set()  # stale, with a field assigned over the cores'
        self.rewound: set[Node] = set()
        self.restored: set[Node] = set()  # new to these cores, and changed by earlier ones
        self._labels: dict[Node, list[Any]] = {}
        self._blocked: dict[tuple[Node, Any], str] = {}
        self._unsendable: dict[Node, str] = {}
        self._mappings = Mappings(mmap.ACCESS_WRITE)

    def find_blocked(self) -> None:
        """Call it when all that is to be sent has been visited."""
        look, changes = self.look, self.look.changes
        problems = {(n, x): why for n, c in changes.items() for x, why in c.problems.items()}
        if not problems:
            return
        # What an import makes, the cores have made too: they can do without the notebook's.
        imported = {node for node in changes if node.kind.is_imported}
        imported |= {
            child
            for node in imported
            for edges in changes[node].edges.values()
            for child in edges
            if child.kind is INSTANCE
            and Part.ALL not in getattr(changes.get(child), "problems", ())
        }
        fields = [(node, label) for node in changes for label in look.labels_to_send(node)]
        vital = {(n, x) for n, x in fields if not n.is_shared and n not in imported}
        needs: dict[tuple[Node, Any], Iterable[Any]] = {each: look.needs(*each) for each in fields}
        causes = held_back(problems.keys() & set(fields), needs, vital)
        self._blocked = {each: problems[cause] for each, cause in causes.items()}
        self._unsendable = {n: why for (n, _), why in self._blocked.items() if n not in imported}

    def problem_with(self, box: Node) -> str | None:
        nodes = self.look.reach([box]) if self._unsendable else ()
        found = (self._unsendable.get(node) for node in nodes if node.is_shared or node is box)
        return next(filter(None, found), None)

    def pack(self, boxes: dict[str, Node]) -> None:
        home, look, parcel = self._home, self.look, self.parcel
        self._note_what_is_given()
        self._choose([*(node for node in look.changes if node.is_shared), *boxes.values()])
        self._rewind()
        dense = [node for node, labels in self._labels.items() if Part.ELEMENTS in set(labels)]
        self._share([node for node in dense if not self._rewrite(node)])
        for node, labels in self._labels.items():
            parcel.shipment.add(look, node, labels, node.elements)
        for node in (node for node in dense if node.is_shared and node.elements):
            mask = home.masks.get(node.key)
            mask = mask if mask is None else Elements.compact(mask, b"", parcel.shipment.segments)
            parcel.shipment.patches[node.key] = node.elements, mask  # type: ignore[assignment]
        new = {node.key for node in self._labels if not node.is_shared}
        self.restored = {n for n in home.find(new) if home.given.get(n.key)} - self.rewound
        parcel.names = {name: box.key for name, box in boxes.items()}
        parcel.forgotten = tuple(home.forgotten)
        parcel.on_device = {key: home.on_device[key] for key in home.on_device.keys() & new}
        parcel.devices = {place for place in home.devices if place[0] in new}

    def commit(self) -> None:
        """The cores have it."""
        home = self._home
        for node, labels in self._labels.items():
            is_partial = node.is_shared and node not in self.conflicts
            self.look.commit(node, labels if is_partial else None)
            node.is_shared = True
            home.masks.pop(node.key, None)
            home.lost.discard(node.key)
            home.rewinding.discard(node.key)
        del home.forgotten[: len(self.parcel.forgotten)]
        self.look.close()
        home.forget(home.find(filter(None, [self.parcel.rewinds])))

    def _note_what_is_given(self) -> None:
        """What the notebook edits is its own again, and `--fresh` leaves it."""
        home = self._home
        edited = {n: c.labels for n, c in self.look.changes.items() if n.base is not None}
        for node, labels in edited.items():
            given = home.given.get(node.key, {})
            for label in labels:
                given.pop(Part.SHELL, None)  # a lazy weight that is edited is lazy no more
                given.pop(label, None)
                home.devices.discard((node.key, self.look.label_id(label)))
        if adopted := {node for node in edited if node.key in home.born_on_cores and edited[node]}:
            for node in home.find(home.given):
                for label in list(home.given[node.key]):
                    child = home.by_id.get(id((node.base or {}).get(label)))
                    roots = node.children if label is Part.ITEMS else filter(None, [child])
                    if not adopted.isdisjoint(reach(roots)):
                        del home.given[node.key][label]

    def _choose(self, waiting: list[Node]) -> None:
        look = self.look
        for node in waiting:
            if node in self._labels or node not in look.changes:
                continue
            labels = [x for x in look.labels_to_send(node) if (node, x) not in self._blocked]
            if node.key in self._home.stale:
                labels = [label for label in labels if self._may_overwrite(node, label)]
            self._labels[node] = labels
            waiting += (child for label in labels for child in look.needs(node, label))

    def _may_overwrite(self, node: Node, label: Any) -> bool:
        stale, is_whole = self._home.stale[node.key], label in _WHOLE
        why = stale.get(self.look.label_id(label), stale.get(Part.ALL) if is_whole else None)
        if why in (None, Why.REWOUND):
            return True
        if label is Part.ELEMENTS and self._note_edited_elements(node):
            return True
        (self.conflicts if is_whole else self.overwritten).add(node)
        if label is Part.ELEMENTS:
            node.elements = None
        return not is_whole

    def _note_edited_elements(self, node: Node) -> bool:
        """The bytes that were sent tell which. Weights are not merged: they belong together."""
        home, value, sent = self._home, node.value, node.elements
        is_array = node.key not in home.on_device and not arrays.is_weight(value)
        if not (is_array and sent and sent.fits(value)):
            return False
        mask = arrays.raw(value)[None] != sent.raw(self._mappings)
        home.masks[node.key] = mask | home.masks.get(node.key, False)
        return True

    def _rewind(self) -> None:
        """Those that are sent may hold, by what the notebook gave them, others that are not."""
        home, look = self._home, self.look
        boxes: list[Node] = []
        while due := [
            node
            for node in home.find(home.rewinding)
            if node in self._labels and node not in self.rewound and home.given.get(node.key)
        ]:
            self.rewound.update(due)
            given = tuple((n.value, _as_pairs(home.given[n.key])) for n in self.rewound)
            for box in boxes:
                del self._labels[box]
            boxes = [look.box(f"rewinds {len(self.rewound)}", given)]
            look.visit(boxes)
            self._choose(list(boxes))
            self.parcel.rewinds = boxes[0].key

    def _digest(self, node: Node) -> bytes:
        digest: bytes = self.look.changes[node].digests[Part.ELEMENTS][0]
        return digest

    def _rewrite(self, node: Node) -> bool:
        """An edit goes over the bytes that were sent, so that the cores go on sharing them."""
        sent, digest = node.elements, self._digest(node)
        if not sent or arrays.is_on_device(node.value) or not sent.fits(node.value):
            return False
        if not node.is_shared:
            return sent.digest == digest
        if sent.extent in self._originals:
            return False
        node.digests = (node.digests or {}) | {Part.ELEMENTS: None}  # if this is never sent
        node.elements = sent.rewritten(node.value, digest, self._mappings)
        return True

    @functools.cached_property
    def _originals(self) -> set[Extent]:
        given = (fields.get(Part.ELEMENTS) for fields in self._home.given.values())
        return {elements.extent for elements in given if elements}

    def _share(self, nodes: list[Node]) -> None:
        """Views of one memory stay so, also when one of them was sent in an earlier run."""
        for node in nodes:
            node.elements = None
        earlier: dict[Span, Extent] = {}
        for node in self._home.nodes.values() if nodes else ():
            if (sent := node.elements) and sent.span and sent.fits(node.value):
                earlier[sent.span] = sent.extent
        now: dict[Span, Extent] = {}
        segments = self.parcel.shipment.segments
        for node in sorted(nodes, key=lambda node: -arrays.size_of(node.value)):
            value, digest = node.value, self._digest(node)
            if self._home.withholds(value):
                node.elements = arrays.NoElements.of(value)
                continue
            if arrays.is_on_device(value):
                node.elements = Elements.compact(value.detach().cpu(), digest, segments)
                continue
            if arrays.span_of(value) in earlier:
                node.elements = Elements.share(value, digest, segments, earlier)
                if arrays.are_equal(arrays.raw(value), node.elements.raw(self._mappings)):
                    continue
            node.elements = Elements.share(value, digest, segments, now)


def _as_pairs(fields: dict[Any, Any]) -> tuple[tuple[Any, Any], ...]:
    return tuple((x, Inline(v) if x is Part.ELEMENTS else v) for x, v in fields.items())
