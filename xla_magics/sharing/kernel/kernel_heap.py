"""The notebook's side of the shared objects: what comes home, and what is known to be stale."""

import contextlib
import secrets
import types
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from xla_magics.sharing.changes.change_scan import Cargo, StaleReason
from xla_magics.sharing.changes.heap import Heap, Node, held_by, reach
from xla_magics.sharing.changes.offers import Changes, Place
from xla_magics.sharing.changes.shipment import Shipment
from xla_magics.sharing.changes.unpacking import Unpacking
from xla_magics.sharing.values import arrays, overlaps
from xla_magics.sharing.values.arrays import Elements
from xla_magics.sharing.values.buffers import THREADS, Mappings
from xla_magics.sharing.values.identity import DATA_SET, FROM_SETUP, HOLLOW
from xla_magics.sharing.values.kinds import Fields, Inline, Kind, Part
from xla_magics.sharing.values.members import keep_contents

Fetch = Callable[[list[Place]], Shipment | None]  # asks the first core for these


class KernelHeap(Heap):
    def __init__(self, namespace: dict[str, Any]) -> None:
        super().__init__(namespace)
        self.stale: dict[Node, dict[Any, StaleReason]] = {}  # by label
        self.without_stale_members: set[int] = set()  # the ids of long containers, once searched
        self.reached: set[Node] = set()  # what the cores were last asked to look at
        self.linked: set[int] = set()  # the keys of what the cores' own names hold
        self.forgotten: list[int] = []  # the cores are yet to hear
        self.modules: set[str] = set()  # that its objects come from
        self.setup_names: dict[int, str] = {}  # by id, of all that the setup cell made
        self.from_setup: set[int] = set()  # of those, the ones that cannot be copied
        self._arrived: dict[int, bytes] = {}  # the digests of tensors that are coming home

    def kind_of(self, value: Any) -> Kind | None:
        if issubclass(type(value), types.ModuleType):
            self.modules.add(value.__name__)
        return FROM_SETUP if id(value) in self.from_setup else super().kind_of(value)

    def mark_elements(self, node: Node) -> tuple[bytes, int]:
        """The version shows a checkpoint that is loaded over equal weights."""
        if arrays.is_on_device(node.value):  # the notebook has started XLA itself
            return arrays.digest(node.value.detach().cpu()), 0
        return self._arrived.get(node.key) or arrays.digest(node.value), arrays.version(node.value)

    def withholds(self, node: Node) -> bool:
        """Whether a tensor goes without its elements."""
        return False

    def forget(self, nodes: Iterable[Node]) -> None:
        for node in (nodes := list(nodes)):
            if node.is_shared:
                self.forgotten.append(node.key)
            self.stale.pop(node, None)
        super().forget(nodes)

    def keeps_its_own(self, node: Node) -> bool:
        return node.rewinds or node in self.stale

    def collect(self, boxes: Iterable[Node], values: Iterable[Any]) -> None:
        """Forget what only our books still hold, so that `del` frees the memory."""

        def held(node: Node) -> Iterable[Node]:
            return *node.children, *self.nodes_of(held_by((node.given or {}).values()))

        imported = (node for node in self.nodes.values() if node.kind.is_imported)
        if loose := set(self.nodes.values()).difference(reach([*boxes, *imported], held)):
            parts = [*held_by(values)]
            # A stale view is all that tells that the array around it is outdated.
            aliases = self.aliases(parts, loose & self.stale.keys()).values()
            kept = [*self.nodes_of(parts), *(node for each in aliases for node in each)]
            self.forget(loose.difference(reach(kept, held)))

    def come_home(
        self, first: Changes, stale: dict[Place, StaleReason], boxes: Iterable[Node], fetch: Fetch
    ) -> list[Place]:
        """Takes in all that is not `stale`, and returns what has arrived."""
        accepted = [place for place in first.offers if place not in stale]
        going_on = self._going_on(accepted, boxes)
        for node in (node for node in self.shared() if node.rewinds and node not in going_on):
            stale |= {(node.key, self.label_id(x)): StaleReason.REWOUND for x in node.given or ()}
        accepted = [place for place in accepted if place not in stale]
        reached, self.reached = self.reached, set()
        for node in reached | going_on:
            self.stale.pop(node, None)
        self._note_stale(stale)
        shipment = fetch(accepted) if accepted else None
        arrived = self._receive(shipment, going_on, first.boxes.values()) if shipment else set()
        stale |= {place: StaleReason.CANNOT for place in accepted if place[0] not in arrived}
        self._note_stale(stale)
        for node in reached.union(self.find(arrived)):
            node.is_checked = True
            if node.key not in first.released:
                node.placement = first.placements.get(node.key, ())
                node.has_hooks = node.key in first.hooked
        return [place for place in accepted if place not in stale]

    def unshare(self, nodes: Iterable[Node]) -> None:
        """The cores no longer have them, so what was stale in them stays so for good."""
        for node in nodes:
            node.is_shared, node.memory, node.is_checked = False, None, True
            labels = self.stale.pop(node, {}).items()
            if lost := {
                x: StaleReason.LOST
                for x, why in labels
                if why not in (StaleReason.REWOUND, StaleReason.FLAG)
            }:
                self.stale[node] = lost
            else:
                node.members = None

    def record_restart(self, rewinds: bool) -> None:
        self.unshare(self.shared())
        self.forgotten, self.reached, self.linked = [], set(), set()
        if rewinds:
            for node in self.nodes.values():
                node.rewinds, node.placement, node.has_hooks = bool(node.given), (), False

    def notice_assignment(self, holder: Any, label: Any) -> None:
        """The notebook has set a part. That replaces a stale one, even with an equal value."""
        node = self.by_id.get(id(holder))
        if node and node.marks is not None and label in self.stale.get(node, {}):
            node.marks, node.items = node.marks | {label: Part.ASSIGNED}, None
            node.is_touched = True

    def why_stale(self, nodes: Iterable[Node]) -> StaleReason | None:
        reasons = (why for node in nodes for why in self.stale.get(node, {}).values())
        return next((why for why in reasons if why is not StaleReason.FLAG), None)

    def _note_stale(self, stale: dict[Place, StaleReason]) -> None:
        self.without_stale_members.clear()
        for (key, label), why in stale.items():
            if key in self.nodes:
                self.stale.setdefault(self.nodes[key], {})[label] = why

    def _going_on(self, accepted: list[Place], boxes: Iterable[Node]) -> set[Node]:
        """After `--fresh`, only reading a model must not cost the notebook its training."""
        going_on: set[Node] = set()
        changed = set(self.find(key for key, _ in accepted))
        trained = set(self.find(key for key, label in accepted if label is Part.ELEMENTS))
        for box in boxes if changed and any(node.rewinds for node in self.shared()) else ():
            rewound = [node for node in reach([box]) if node.rewinds and node.is_shared]
            weights = [node for node in rewound if arrays.is_weight(node.value)]
            if trained.intersection(weights) if weights else changed.intersection(reach([box])):
                going_on.update(rewound)
        return going_on

    def _receive(self, shipment: Shipment, going_on: set[Node], boxes: Iterable[int]) -> set[int]:
        """Returns the keys of the objects that have loaded."""
        unpacking, edited = Unpacking(self, shipment, None), Cargo()
        new = {self.nodes[key]: elements for key, elements in shipment.patches.items()}
        for node in going_on:
            given = {x: v.value if type(v) is Inline else v for x, v in (node.given or {}).items()}
            if elements := given.pop(Part.ELEMENTS, None):
                new.setdefault(node, elements)
            node.kind.write(node.value, given)
            node.rewinds, edited[node] = False, list(node.given or ())
        for node in new:
            own = {Part.ELEMENTS: node.elements} if node.elements else {}
            self._keep_given(node, node.kind.read(node.value) if node.kind is HOLLOW else own)
            node.memory = None if arrays.is_weight(node.value) else node.elements or node.memory
            node.elements = None
            edited.setdefault(node, []).append(Part.ELEMENTS)
        for node in (failed := _write_all(new)):
            del edited[node], new[node]
        # A stale array changes with a view of it that has come, and that is no edit of the user's.
        for nodes in self.aliases([node.value for node in new], self.stale).values():
            for node in (node for node in nodes if node.is_shared and not node.members):
                node.elements, edited[node] = None, [*edited.get(node, ()), Part.ELEMENTS]
        changed = [n for n in self.find(shipment.records) if n.is_shared and n not in failed]
        for node, fields in self._load_edits(unpacking, changed).items():
            with contextlib.suppress(Exception):  # then it is stale
                node.kind.write(node.value, fields)
                edited.setdefault(node, []).extend(fields)
        for key in shipment.records.keys() & boxes:
            with contextlib.suppress(Exception):
                unpacking.object_of(key)
        for node in unpacking.built.values():
            node.is_from_cores = node.key not in shipment.members
        self._arrived = {node.key: elements.digest for node, elements in new.items()}
        unpacking.agree_on(edited, secrets.randbits(60))
        self._arrived = {}
        return {*unpacking.built, *(node.key for node in edited)}

    def _load_edits(self, unpacking: Unpacking, nodes: list[Node]) -> dict[Node, Fields]:
        """Keeps what they replace before any is written: a data set may share its items."""
        edits = {}
        for node in nodes:
            with contextlib.suppress(Exception):  # then it is stale
                fields = unpacking.edit_of(node)
                before = node.kind.read(node.value)
                if node.kind is DATA_SET and not node.is_from_cores:
                    before[Part.ITEMS] = (node.given or {}).get(Part.ITEMS) or keep_contents(
                        node.value
                    )
                self._keep_given(node, {x: before.get(x, Part.GONE) for x in fields})
                edits[node] = fields
        return edits

    def _keep_given(self, node: Node, fields: dict[Any, Any]) -> None:
        fields.pop(Part.ORDER, None)
        if not node.is_from_cores and Part.SHELL not in (node.given or ()):  # else it was lazy
            node.given = fields | (node.given or {})


def _write_all(new: dict[Node, Elements]) -> list[Node]:
    """Returns those that could not be written."""
    overlapping = overlaps.entangled(node.value for node in new)
    # Those go in turn, the largest first: a small view may have been a copy on the cores.
    in_turn = [node for node in new if id(node.value) in overlapping]
    in_turn.sort(key=lambda node: (_is_read_only(node.value), -arrays.size_of(node.value)))
    writes: dict[Node, Future[None]] = {}
    for nodes, threads in ((new.keys() - in_turn, THREADS), (in_turn, 1)):
        with ThreadPoolExecutor(threads) as pool:
            writes |= {node: pool.submit(_write_elements, node, new[node]) for node in nodes}
    return [node for node, write in writes.items() if write.exception()]


def _is_read_only(value: Any) -> bool:
    return not (arrays.is_tensor(value) or value.flags.writeable)


def _write_elements(node: Node, new: Elements) -> None:
    value, layout, mappings = node.value, new.layout, Mappings()
    if arrays.is_on_device(value):
        value.data = new.open(mappings).to(value.device)
    elif _is_read_only(value):  # only a write to the array around it can have changed it
        if arrays.digest(value) != new.digest:
            raise ValueError("The notebook's array is read-only.")
    elif node.kind is not HOLLOW and (layout.dtype, layout.shape) == (value.dtype, value.shape):
        new.copy_to(value, mappings)
    else:
        arrays.overwrite(value, new.open(mappings).clone())
