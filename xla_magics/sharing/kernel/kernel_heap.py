"""The notebook's side of the shared objects: what comes home, and what is known to be stale."""

import types
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from xla_magics.base.debug_log import Suppressed, log_suppressed
from xla_magics.sharing.changes.change_scan import LabelsByNode, StaleReason, new_salt
from xla_magics.sharing.changes.heap import Heap, Node, held_by, reach
from xla_magics.sharing.changes.offers import Changes, Place
from xla_magics.sharing.changes.shipment import Shipment
from xla_magics.sharing.changes.unpacking import Unpacking
from xla_magics.sharing.values import arrays, overlaps
from xla_magics.sharing.values.arrays import Elements
from xla_magics.sharing.values.buffers import THREADS, Mappings
from xla_magics.sharing.values.identity import DATA_SET, DATALESS_PARAMETER, FROM_SETUP
from xla_magics.sharing.values.kinds import Fields, Inline, Kind, Part
from xla_magics.sharing.values.members import keep_contents

Fetch = Callable[[list[Place]], Shipment | None]  # asks the first core for these fields


class KernelHeap(Heap):
    """The shared objects in the notebook, and which of their fields are stale.

    For each field that comes home it keeps the notebook's own earlier value (`Node.given`). After
    `--fresh` the cores are sent those values, while the notebook goes on showing what came home.
    """

    def __init__(self, namespace: dict[str, Any]) -> None:
        super().__init__(namespace)
        self.stale: dict[Node, dict[Any, StaleReason]] = {}  # by label
        self.without_stale_members: set[int] = set()  # the ids of long containers, once searched
        self.reached: set[Node] = set()  # what the cores were last asked to scan
        self.linked: set[int] = set()  # the keys of what the cores' own names hold
        self.forgotten: list[int] = []  # the keys that the cores are yet to forget
        self.modules: set[str] = set()  # the names of the modules that its objects come from
        self.setup_names: dict[int, str] = {}  # by id, of all that the setup cell made
        self.from_setup: set[int] = set()  # of those, the ones that cannot be copied
        self._arrived: dict[int, bytes] = {}  # the digests of tensors that are coming home

    def kind_of(self, value: Any) -> Kind | None:
        if issubclass(type(value), types.ModuleType):
            self.modules.add(value.__name__)
        return FROM_SETUP if id(value) in self.from_setup else super().kind_of(value)

    def mark_elements(self, node: Node) -> tuple[bytes, int]:
        """Returns the digest of the elements, and torch's count of the writes to them.

        The count shows an edit that leaves equal values, as loading a checkpoint may.
        """
        if arrays.is_on_device(node.value):  # the notebook has started XLA itself
            return arrays.digest(node.value.detach().cpu()), 0
        return self._arrived.get(node.key) or arrays.digest(node.value), arrays.version(node.value)

    def withholds(self, node: Node) -> bool:
        """Whether a tensor is sent without its elements, as for a fit."""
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
        """Forget what neither the boxes nor the values hold, so that `del` frees the memory."""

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
        """Take in each change that the `first` core offers and that is not `stale`.

        Returns the fields that have arrived. Those that have not are added to `stale`.
        """
        accepted = [place for place in first.offers if place not in stale]
        to_rewind = self._objects_to_rewind(accepted, boxes)
        for node in self.shared():
            if node.rewinds and node not in to_rewind:
                for label in node.given or ():
                    stale[node.key, self.label_id(label)] = StaleReason.REWOUND
        accepted = [place for place in accepted if place not in stale]
        reached = self.reached
        self.reached = set()
        for node in reached | to_rewind:
            self.stale.pop(node, None)
        self._note_stale(stale)
        shipment = fetch(accepted) if accepted else None
        arrived = self._receive(shipment, to_rewind, first.boxes.values()) if shipment else set()
        stale |= {place: StaleReason.CANNOT for place in accepted if place[0] not in arrived}
        self._note_stale(stale)
        for node in reached.union(self.find(arrived)):
            node.is_checked = True
            if node.key not in first.released:
                node.placement = first.placements.get(node.key, ())
                node.has_hooks = node.key in first.hooked
        return [place for place in accepted if place not in stale]

    def unshare(self, nodes: Iterable[Node]) -> None:
        """Record that the cores no longer have these objects: what was stale in them is lost."""
        for node in nodes:
            node.is_shared = False
            node.memory = None
            node.is_checked = True
            lost = {
                label: StaleReason.LOST
                for label, why in self.stale.pop(node, {}).items()
                if why not in (StaleReason.REWOUND, StaleReason.FLAG)
            }
            if lost:
                self.stale[node] = lost
            else:
                node.members = None

    def record_restart(self, rewinds: bool) -> None:
        """Record that the cores are gone. With `rewinds`, new ones get the earlier values."""
        self.unshare(self.shared())
        self.forgotten = []
        self.reached = set()
        self.linked = set()
        if rewinds:
            for node in self.nodes.values():
                node.rewinds = bool(node.given)
                node.placement = ()
                node.has_hooks = False

    def notice_assignment(self, holder: Any, label: Hashable) -> None:
        """Count an assignment to a stale field as an edit, even if its value is the same."""
        node = self.by_id.get(id(holder))
        if node and node.marks is not None and label in self.stale.get(node, {}):
            node.marks = node.marks | {label: Part.ASSIGNED}
            node.items = None
            node.is_touched = True

    def why_stale(self, nodes: Iterable[Node]) -> StaleReason | None:
        """Returns the first reason why one of these objects is stale. A flag does not count."""
        reasons = (why for node in nodes for why in self.stale.get(node, {}).values())
        return next((why for why in reasons if why is not StaleReason.FLAG), None)

    def _note_stale(self, stale: dict[Place, StaleReason]) -> None:
        self.without_stale_members.clear()
        for (key, label), why in stale.items():
            if key in self.nodes:
                self.stale.setdefault(self.nodes[key], {})[label] = why

    def _objects_to_rewind(self, accepted: list[Place], boxes: Iterable[Node]) -> set[Node]:
        """Returns the objects for which the notebook follows the cores' fresh start.

        Those are the objects of each name that the run has trained, or has changed if it holds no
        weights. After `--fresh`, only reading a model must not cost the notebook its training.
        """
        to_rewind: set[Node] = set()
        changed = set(self.find(key for key, _ in accepted))
        if not changed or not any(node.rewinds for node in self.shared()):
            return to_rewind
        trained = set(self.find(key for key, label in accepted if label is Part.ELEMENTS))
        for box in boxes:
            held = reach([box])
            rewound = [node for node in held if node.rewinds and node.is_shared]
            weights = [node for node in rewound if arrays.is_weight(node.value)]
            is_untouched = trained.isdisjoint(weights) if weights else changed.isdisjoint(held)
            if not is_untouched:
                to_rewind.update(rewound)
        return to_rewind

    def _receive(self, shipment: Shipment, to_rewind: set[Node], boxes: Iterable[int]) -> set[int]:
        """Apply a shipment, and return the keys of the objects that have loaded.

        An object that fails to load is left out, and so becomes stale.
        """
        unpacking = Unpacking(self, shipment, mappings=None)
        edited: LabelsByNode = {}
        new = {self.nodes[key]: elements for key, elements in shipment.patches.items()}
        self._rewind(to_rewind, new, edited)
        failed = self._receive_elements(new, edited)
        changed = [n for n in self.find(shipment.records) if n.is_shared and n not in failed]
        for node, fields in self._load_edits(unpacking, changed).items():
            with Suppressed(Exception, doing="applying a change from the cores"):
                node.kind.write(node.value, fields)
                edited.setdefault(node, []).extend(fields)
        for key in shipment.records.keys() & boxes:
            with Suppressed(Exception, doing="building a name's value from the cores"):
                unpacking.object_of(key)
        for node in unpacking.built.values():
            node.is_from_cores = node.key not in shipment.members
        self._arrived = {node.key: elements.digest for node, elements in new.items()}
        unpacking.agree_on(edited, new_salt())
        self._arrived = {}
        return {*unpacking.built, *(node.key for node in edited)}

    def _rewind(self, nodes: set[Node], new: dict[Node, Elements], edited: LabelsByNode) -> None:
        """Put back the values that the cores started from, for their changes to apply to.

        The elements to write are added to `new`, and the written fields to `edited`.
        """
        for node in nodes:
            given = {
                label: value.value if type(value) is Inline else value
                for label, value in (node.given or {}).items()
            }
            if elements := given.pop(Part.ELEMENTS, None):
                new.setdefault(node, elements)
            node.kind.write(node.value, given)
            node.rewinds = False
            edited[node] = list(node.given or ())

    def _receive_elements(self, new: dict[Node, Elements], edited: LabelsByNode) -> list[Node]:
        """Write the new elements, and add their fields to `edited`.

        Returns the objects that could not be written, which it removes from both.
        """
        for node in new:
            own = {Part.ELEMENTS: node.elements} if node.elements else {}
            self._keep_given(
                node, node.kind.read(node.value) if node.kind is DATALESS_PARAMETER else own
            )
            node.memory = None if arrays.is_weight(node.value) else (node.elements or node.memory)
            node.elements = None
            edited.setdefault(node, []).append(Part.ELEMENTS)
        failed = _write_all(new)
        for node in failed:
            del edited[node], new[node]
        # A stale array changes with a view of it that has come, and that is no edit of the user's.
        for aliases in self.aliases([node.value for node in new], self.stale).values():
            for node in aliases:
                if node.is_shared and not node.members:
                    node.elements = None
                    edited[node] = [*edited.get(node, ()), Part.ELEMENTS]
        return failed

    def _load_edits(self, unpacking: Unpacking, nodes: list[Node]) -> dict[Node, Fields]:
        """Returns the fields to write to each object, and keeps the values that they will replace.

        All are kept before any is written, because data sets may share their items.
        """
        edits = {}
        for node in nodes:
            with Suppressed(Exception, doing="loading a change from the cores"):
                fields = unpacking.edit_of(node)
                before = node.kind.read(node.value)
                if node.kind is DATA_SET and not node.is_from_cores:
                    kept = (node.given or {}).get(Part.ITEMS)
                    before[Part.ITEMS] = kept or keep_contents(node.value)
                self._keep_given(node, {x: before.get(x, Part.GONE) for x in fields})
                edits[node] = fields
        return edits

    def _keep_given(self, node: Node, fields: dict[Any, Any]) -> None:
        """Keep the notebook's own values of these fields, unless earlier ones are kept."""
        fields.pop(Part.ORDER, None)
        if not node.is_from_cores and Part.SHELL not in (node.given or ()):  # else it was lazy
            node.given = fields | (node.given or {})


def _write_all(new: dict[Node, Elements]) -> list[Node]:
    """Write each object's new elements, and return the objects for which that failed."""
    overlapping = overlaps.overlapping_ids(node.value for node in new)
    # Those go in turn, the largest first: a small view may have been a copy on the cores.
    in_turn = [node for node in new if id(node.value) in overlapping]
    in_turn.sort(key=lambda node: (_is_read_only(node.value), -arrays.size_of(node.value)))
    writes: dict[Node, Future[None]] = {}
    for nodes, threads in ((new.keys() - in_turn, THREADS), (in_turn, 1)):
        with ThreadPoolExecutor(threads) as pool:
            writes |= {node: pool.submit(_write_elements, node, new[node]) for node in nodes}
    failed = []
    for node, write in writes.items():
        # Raising it here would put this frame in its traceback, and keep the callers' values alive.
        if error := write.exception():
            log_suppressed("writing the elements that came from the cores", error)
            failed.append(node)
    return failed


def _is_read_only(value: Any) -> bool:
    return not (arrays.is_tensor(value) or value.flags.writeable)


def _write_elements(node: Node, new: Elements) -> None:
    value, layout, mappings = node.value, new.layout, Mappings()
    if arrays.is_on_device(value):
        value.data = new.open(mappings).to(value.device)
    elif _is_read_only(value):  # only a write to the array around it can have changed it
        if arrays.digest(value) != new.digest:
            raise ValueError("The notebook's array is read-only.")
    elif node.kind is not DATALESS_PARAMETER and (layout.dtype, layout.shape) == (
        value.dtype,
        value.shape,
    ):
        new.copy_to(value, mappings)
    else:
        arrays.overwrite(value, new.open(mappings).clone())
