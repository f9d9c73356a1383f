"""A core's changes after a run: offered as digests, and packed if the kernel asks for them."""

import collections
from collections.abc import Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from xla_magics.base.debug_log import log_suppressed
from xla_magics.base.figures import MIB
from xla_magics.base.host_memory import read_memory
from xla_magics.base.type_checks import is_a
from xla_magics.sharing.changes.change_scan import ChangeScan, LabelsByNode, StaleReason
from xla_magics.sharing.changes.heap import Node
from xla_magics.sharing.changes.offers import Changes, Offer, Place
from xla_magics.sharing.changes.packing import Packing
from xla_magics.sharing.changes.shipment import Shipment
from xla_magics.sharing.core.core_heap import UNREAD, CoreHeap
from xla_magics.sharing.core.hooks import HookFilter
from xla_magics.sharing.core.own_names import find_links
from xla_magics.sharing.values import arrays, buffers
from xla_magics.sharing.values.arrays import (
    MODULE_TABLES,
    Elements,
    is_on_device,
    is_optimizer,
    is_torch_module,
)
from xla_magics.sharing.values.identity import (
    DATA_SET,
    INSTANCE,
    MAPPING,
    TENSOR,
    is_code,
    is_users_module,
)
from xla_magics.sharing.values.kinds import Part
from xla_magics.sharing.values.members import Members, members_of

_PARALLEL_WRAPPERS = ("FullyShardedDataParallel", "DistributedDataParallel")


def is_training_state(value: object) -> bool:
    """Whether a value is a model, an optimizer or a scheduler, whoever wrote its class."""
    if is_torch_module(value) or is_optimizer(value):
        return True
    is_scheduler = hasattr(type(value), "step") and hasattr(type(value), "load_state_dict")
    return is_scheduler and "optimizer" in getattr(value, "__dict__", ())


class OutgoingChanges:
    """One core's changes at one moment, from their offer until the kernel has answered.

    Making it scans the heap and fills `changes`. Then `pack` may ship some of them, and `close`
    records which the notebook has taken.
    """

    def __init__(
        self,
        core_heap: CoreHeap,
        most_bytes: float,
        keeps_copies: bool = False,
        own: Mapping[str, Any] = {},
        is_rescue: bool = False,
    ) -> None:
        """Find the changes. Those beyond `most_bytes` are offered as too large.

        `keeps_copies` is for the core that will be asked to pack: it keeps what it has read from
        the device. `own` has the core's own names that are to go home as well. A rescue
        (`is_rescue`) saves what it can from cores that are about to be ended.
        """
        self._core_heap = core_heap
        self._is_rescue = is_rescue
        self._scan = scan = ChangeScan(core_heap, core_heap.salt)
        self._offered: dict[Place, tuple[Node, Any]] = {}  # each with its object and label
        self._copies: dict[Node, Any] | None = {} if keeps_copies else None  # on the host
        self._buffers: set[Node] = set()  # the models' buffers, in which replicas may differ
        self._packing: Packing | None = None
        self.changes = Changes(released=set(core_heap.released))

        reached = [node for node in core_heap.find(core_heap.reached) if node.is_shared]
        scan.visit(n for n in reached if n.kind.is_watched and n not in core_heap.sharded)
        self._boxes = self._box_own_names(own)
        self._training = set(scan.reach(self._boxes.values()))  # what counts as training state
        self._hooks = HookFilter([*reached, *scan.adopted] if scan.scanned else ())
        scan.stays = self._stays
        scan.is_optional = self._is_optional
        if scan.scanned:
            self._check_models()
        self._offer_all(most_bytes)
        self.changes.hooked = self._hooks.left_by_the_user
        self.changes.boxes = {name: box.key for name, box in self._boxes.items()}
        self.changes.unreachable = {node.key for node in core_heap.unreachable(scan)}
        self.changes.links = {} if is_rescue else find_links(core_heap)
        self.changes.placements = self._placements(reached)

    def pack(self, accepted: Iterable[Place], may_lend: bool) -> Shipment:
        """Returns a shipment of the offered fields that the kernel has accepted.

        With `may_lend`, the kernel reads the tensors straight from this core's memory. A rescue
        never lends, since its core may be ended at any moment: it fills a memory file instead,
        which outlasts the core.
        """
        shipment = Shipment()
        to_send = self._fields_to_send(accepted)
        self._packing = packing = Packing(self._scan, shipment)
        segments = None if may_lend and not self._is_rescue else shipment.segments
        if new := [node for node in to_send if not node.is_shared]:
            packing.note_views(new, [*self._core_heap.shared(), *new])
        for node, labels in to_send.items():
            scanned = self._scan.scanned[node]
            fields = {label: scanned.value_of(label) for label in labels}
            if Part.ELEMENTS in fields:
                values = _on_host((self._copies or {}).pop(node, node.value))
                fields[Part.ELEMENTS] = Elements.compact(
                    values, scanned.marks[Part.ELEMENTS], segments
                )
            if not node.is_shared:  # its tensors arrive on the CPU too
                for label in self._fields_with_device(node):
                    torch_device = type(fields[label])
                    fields[label] = torch_device("cpu")
            packing.add(node, fields)
        packing.note_members()
        return shipment

    def close(self, accepted: Iterable[Place] = ()) -> None:
        """Record that the notebook has taken these fields. The rest are still changes."""
        core_heap = self._core_heap
        packed = self._packing.members if self._packing else {}
        for node, labels in self._fields_to_send(accepted).items():
            devices = () if node.is_shared else self._fields_with_device(node)
            self._scan.commit(node, labels if node.is_shared else None)
            node.is_shared = True
            if devices:  # they stay this core's own
                node.send_again(devices)
            if node.kind is DATA_SET:
                node.members = packed.get(node) or Members(members_of(node.value))
        core_heap.boxes |= {name: box for name, box in self._boxes.items() if box.is_shared}
        self._scan.close()
        digests = core_heap.device_digests.items()
        core_heap.device_digests = {i: digest for i, digest in digests if i in core_heap.by_id}

    def _box_own_names(self, own: Mapping[str, Any]) -> dict[str, Node]:
        """Returns a box for each of these names. The modules among them count as shareable."""
        self._core_heap.offered_imports = _imports_among(own.values())
        boxes = {name: self._scan.box(name, own[name]) for name in sorted(own)}
        self._core_heap.offered_imports = set()
        return boxes

    def _offer_all(self, most_bytes: float) -> None:
        """Make an offer for each changed field, each box, and each object that was sharded."""
        edits = self._scan.edits() | {box: [Part.ITEMS] for box in self._boxes.values()}
        fields = [
            (node, label)
            for node, labels in edits.items()
            for label in labels
            if not self._stays(node, label)
        ]
        if fields:  # the RAM must hold two copies: a core's, and then the notebook's
            self._read_elements(fields, min(most_bytes, read_memory().free / 2))
        for node, label in fields:
            self._offer(node, label)
        for node in self._core_heap.sharded:
            if node.is_shared:
                self.changes.offers[node.key, Part.ALL] = Offer(StaleReason.SHARDED)

    def _placements(self, reached: list[Node]) -> dict[int, str | tuple[Any, ...]]:
        """Returns what is on the device or holds it, so that new cores can do the same."""
        placements: dict[int, str | tuple[Any, ...]] = {}
        for node in self._scan.scanned:
            if labels := self._fields_with_device(node):
                placements[node.key] = labels
        for node in (*reached, *self._scan.scanned):
            if node.kind is TENSOR and node.value.is_xla:
                placements[node.key] = self._core_heap.device.sharding(node.value)
        return placements

    def _fields_with_device(self, node: Node) -> tuple[Any, ...]:
        """Returns the labels of an object's fields that hold an XLA `torch.device`."""
        fields = self._scan.scanned[node].fields
        return tuple(label for label, value in fields.items() if _is_device(value))

    def _fields_to_send(self, places: Iterable[Place]) -> LabelsByNode:
        """Returns the offered fields at these places, and the new objects in them."""
        found: LabelsByNode = {}
        for node, label in filter(None, map(self._offered.get, places)):
            found.setdefault(node, []).append(label)
            found |= self._scan.new_objects_in(node, label)
        return found

    def _field_with_new_objects(self, node: Node, label: Hashable) -> LabelsByNode:
        return {node: [label]} | self._scan.new_objects_in(node, label)

    def _stays(self, node: Node, label: Hashable) -> bool:
        """Whether a field stays on the core, as the device and most hooks do."""
        value = self._scan.scanned[node].fields.get(label, Part.GONE)
        if value is Part.GONE:
            return False
        return (node.is_shared and _is_device(value)) or self._hooks.stays(node, label, value)

    def _is_optional(self, node: Node, label: Hashable) -> bool:
        """Whether an object may go home without this field, if the field cannot travel.

        A rescued model, for one, is worth having without the loss that it kept.
        """
        if issubclass(type(self._scan.scanned[node].fields.get(label)), Iterator):
            return True
        is_forward = type(label) is str and label == "forward" and is_torch_module(node.value)
        if node.kind.is_imported or is_forward:
            return label is not Part.ALL  # the notebook's import, or its class, has one too
        is_extra = self._is_rescue and isinstance(label, str) and label not in MODULE_TABLES
        return id(node.value) in self._hooks.tables or (is_extra and is_torch_module(node.value))

    def _refuse(self, nodes: Iterable[Node], why: StaleReason) -> None:
        """Keep all changes to these objects from going home."""
        for node in nodes:
            if node in self._scan.scanned:
                self._scan.scanned[node].marks = {Part.ALL: why}

    def _check_models(self) -> None:
        """Note the models' buffers, and refuse the models that must not go home as they are."""
        core_heap, scan = self._core_heap, self._scan
        for node in core_heap.nodes_of(core_heap.modules_held()):
            own = vars(node.value)
            self._buffers.update(core_heap.nodes_of(own.get("_buffers", {}).values()))
            if any(
                name in c.__name__ for c in type(node.value).__mro__ for name in _PARALLEL_WRAPPERS
            ):
                self._refuse([node], StaleReason.SHARDED)
            elif node in scan.scanned and Part.ALL in scan.scanned[node].marks:
                # Half of such a change, as a wrapper makes, would break the notebook's module.
                self._refuse(core_heap.nodes_of(map(own.get, MODULE_TABLES)), StaleReason.CANNOT)
        if self._is_rescue:
            instances = (node for node in core_heap.nodes.values() if node.kind is INSTANCE)
            self._check_training_state(
                [node for node in instances if is_training_state(node.value)]
            )

    def _check_training_state(self, holders: list[Node]) -> None:
        """Have a rescue take a model, its optimizer and its scheduler together, or not at all."""
        wholes = {node: self._scan.reach([node]) for node in holders}
        lost: set[Node] = set()  # the weights of any holder with a tensor that cannot be read
        for node, parts in wholes.items():
            tensors = [part.value for part in parts if part.kind is TENSOR]
            if is_torch_module(node.value):
                tensors = [*node.value.parameters(), *node.value.buffers()]
                self._buffers.update(part for part in parts if not arrays.is_weight(part.value))
            if not all(map(self._core_heap.device.is_readable, filter(is_on_device, tensors))):
                lost.update(part for part in parts if arrays.is_weight(part.value))
            self._training.update(parts)
        for parts in wholes.values():
            if not lost.isdisjoint(parts):
                # Spare its classes and functions, which other models may need.
                data = (part for part in parts if not is_code(part.value))
                self._refuse(data, StaleReason.CANNOT)

    def _read_elements(self, fields: list[tuple[Node, Any]], most_bytes: float) -> None:
        """Hash the tensors and arrays in these fields, and refuse what exceeds `most_bytes`.

        Models come first: they may fit where their optimizers' state does not.
        """
        scan = self._scan
        dense = self._nodes_with_elements(fields)
        models = {n for n in dense if n in self._buffers or arrays.is_weight(n.value)}
        for group in (models, dense.keys() - models):
            most_bytes -= sum(arrays.size_of(node.value) for node in group)
            for node in group:
                is_doubtful = self._is_rescue and is_on_device(node.value)
                if most_bytes < 0:
                    scan.scanned[node].marks[Part.ELEMENTS] = StaleReason.LARGE
                elif is_doubtful and not self._core_heap.device.is_readable(node.value):
                    scan.scanned[node].marks[Part.ELEMENTS] = StaleReason.CANNOT
        self._hash_elements(
            [node for node in dense if scan.scanned[node].marks[Part.ELEMENTS] == UNREAD]
        )
        self._limit_pickles(most_bytes)

    def _nodes_with_elements(self, fields: list[tuple[Node, Any]]) -> dict[Node, None]:
        """Returns the tensors and arrays whose elements would travel with these fields."""
        dense: dict[Node, None] = {}
        for node, label in fields:
            if self._scan.obstacle(node, label):
                continue
            for part, labels in self._field_with_new_objects(node, label).items():
                if Part.ELEMENTS in set(labels):  # a list would compare with `==`, also a tensor
                    dense[part] = None
        return dense

    def _limit_pickles(self, most_bytes: float) -> None:
        """Refuse all changed fields with big pickles, if together they exceed `most_bytes`."""
        scan = self._scan
        large = [
            (node, label)
            for (node, label), size in scan.sizes.items()
            if size > MIB and node in scan.scanned and label in set(scan.changed(node))
        ]
        if sum(scan.sizes[field] for field in large) > most_bytes:
            for node, label in large:
                scan.scanned[node].marks[label] = StaleReason.LARGE

    def _hash_elements(self, nodes: list[Node]) -> None:
        """Mark each tensor or array with its digest. One is hashed while the next is fetched."""
        core_heap, scanned = self._core_heap, self._scan.scanned

        def hash_and_keep(node: Node, values: Any) -> None:
            scanned[node].marks[Part.ELEMENTS] = arrays.digest(values)
            if self._copies is not None and not self._is_as_agreed(node, Part.ELEMENTS):
                self._copies[node] = values

        with ThreadPoolExecutor(buffers.THREADS) as pool:
            hashing = collections.deque[Future[None]]()
            for node in nodes:
                values = _on_host(node.value)
                if arrays.size_of(values) < MIB:
                    hash_and_keep(node, values)
                else:
                    hashing.append(pool.submit(hash_and_keep, node, values))
                while len(hashing) > buffers.THREADS or (hashing and node is nodes[-1]):
                    hashing.popleft().result()
        for node in (node for node in nodes if is_on_device(node.value)):
            digest = scanned[node].marks[Part.ELEMENTS]
            core_heap.device_digests[id(node.value)] = core_heap.device.mark(node.value), digest

    def _is_as_agreed(self, node: Node, label: Hashable) -> bool:
        """Whether a field is elements that have turned out, once read, to be unchanged."""
        mark = self._scan.scanned[node].marks.get(label)
        return node.is_shared and label is Part.ELEMENTS and mark == (node.marks or {}).get(label)

    def _offer(self, node: Node, label: Hashable) -> None:
        """Add the offer for one changed field: its digests, or why it cannot travel."""
        scan, label_id = self._scan, self._core_heap.label_id
        if self._is_as_agreed(node, label) or scan.is_left_out(node, label):
            return
        place = node.key, Part.ALL if label is Part.SHELL else label_id(label)
        if obstacle := scan.obstacle(node, label):
            holder, its_label = obstacle
            self.changes.offers[place] = Offer(scan.scanned[holder].marks[its_label])
            return
        if label is Part.SHELL:  # the notebook's object cannot be changed so in place
            self.changes.offers[place] = Offer(StaleReason.CANNOT)
            return
        parts = {
            part: [(label_id(x), self._comparable_mark(part, x)) for x in labels]
            for part, labels in self._field_with_new_objects(node, label).items()
        }
        if label is Part.ORDER:
            parts[node] = [(label_id(x), None) for x in scan.scanned[node].marks]
        common = [marks for part, marks in parts.items() if part not in self._buffers]
        has_weights = any(is_a(part.value, "torch.nn", "Parameter") for part in parts)
        self._offered[place] = node, label
        self.changes.offers[place] = Offer(
            digest=buffers.digest(repr([*parts.values()]).encode()),
            common=buffers.digest(repr(common).encode()) if common else None,
            has_weights=has_weights,
            is_training=has_weights or node in self._training or node in self._buffers,
            is_flag=node.kind is not MAPPING and type(scan.scanned[node].value_of(label)) is bool,
        )

    def _comparable_mark(self, node: Node, label: Hashable) -> Any:
        """Returns a field's mark for comparing the cores, whose own devices count as equal."""
        scanned = self._scan.scanned[node]
        return (
            "device"
            if _is_device(scanned.fields.get(label))
            else scanned.marks.get(label, Part.GONE)
        )


def _imports_among(values: Iterable[Any]) -> set[int]:
    """Returns the ids of the code among these values, and of the classes in their modules."""
    code = [value for value in values if is_code(value)]
    inner = (part for module in filter(is_users_module, code) for part in vars(module).values())
    return {*map(id, code), *(id(part) for part in inner if issubclass(type(part), type))}


def _is_device(value: Any) -> bool:
    """Whether a value is an XLA `torch.device`. With one, the notebook would take the TPU."""
    return is_a(value, "torch", "device") and value.type == "xla"


def _on_host(value: Any) -> Any:
    return value.detach().cpu() if arrays.is_tensor(value) else value


class ChangeExchange:
    """Holds a core's latest offer of changes until the kernel says which it has taken."""

    def __init__(self, core_heap: CoreHeap) -> None:
        self._core_heap = core_heap
        self.latest: OutgoingChanges | None = None

    def offer(
        self,
        most_bytes: float,
        keeps_copies: bool = False,
        own: Mapping[str, Any] = {},
        is_rescue: bool = False,
    ) -> Changes:
        """Returns this core's changes. `OutgoingChanges` explains the arguments.

        If finding them fails, all that the run could reach is offered as stale.
        """
        self.settle()
        core_heap = self._core_heap
        try:
            self.latest = OutgoingChanges(core_heap, most_bytes, keeps_copies, own, is_rescue)
        except Exception:  # better stale than lost with the core
            log_suppressed("finding a core's changes")
            core_heap.forget([node for node in core_heap.nodes.values() if node.marks is None])
            values = (node for box in core_heap.boxes.values() for node in box.children)
            keys = {node.key for node in values}.intersection(core_heap.reached)
            return Changes({(key, Part.ALL): Offer(StaleReason.CANNOT) for key in keys})
        return self.latest.changes

    def settle(self, accepted: Iterable[Place] = (), forgotten: Iterable[int] = ()) -> None:
        """End the latest offer, and forget the objects that no core needs any more."""
        if self.latest:
            self.latest.close(accepted)
            self.latest = None
        self._core_heap.forget(self._core_heap.find(forgotten))
