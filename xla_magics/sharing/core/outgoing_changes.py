"""A core's changes after a run: offered as digests, and packed if the kernel asks for them."""

import collections
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from xla_magics.base.figures import MIB
from xla_magics.base.host_memory import read_memory
from xla_magics.base.type_checks import is_a
from xla_magics.sharing.changes.change_scan import Cargo, ChangeScan, StaleReason
from xla_magics.sharing.changes.heap import Node
from xla_magics.sharing.changes.offers import Changes, Offer, Place
from xla_magics.sharing.changes.packing import Packing
from xla_magics.sharing.changes.shipment import Shipment
from xla_magics.sharing.core.core_heap import UNREAD, CoreHeap
from xla_magics.sharing.core.hooks import Hooks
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

_WRAPPERS = ("FullyShardedDataParallel", "DistributedDataParallel")


def is_training_state(value: Any) -> bool:
    """A model, an optimizer or a scheduler, whoever wrote it."""
    if is_torch_module(value) or is_optimizer(value):
        return True
    is_scheduler = hasattr(type(value), "step") and hasattr(type(value), "load_state_dict")
    return is_scheduler and "optimizer" in getattr(value, "__dict__", ())


class OutgoingChanges:
    def __init__(
        self,
        core_heap: CoreHeap,
        most_bytes: float,
        keeps_copies: bool = False,
        own: Mapping[str, Any] = {},
        is_rescue: bool = False,
    ) -> None:
        """`own` has the core's own names that are to leave as well."""
        self._core_heap, self._is_rescue = core_heap, is_rescue
        self._scan = scan = ChangeScan(core_heap, core_heap.salt)
        self._offered: dict[Place, tuple[Node, Any]] = {}
        self._copies: dict[Node, Any] | None = {} if keeps_copies else None  # to read once
        self._buffers: set[Node] = set()
        self._packing: Packing | None = None
        self.changes = changes = Changes(released=set(core_heap.released))

        reached = [node for node in core_heap.find(core_heap.reached) if node.is_shared]
        scan.visit(n for n in reached if n.kind.is_watched and n not in core_heap.sharded)
        core_heap.offered_imports = _imports_among(own.values())
        self._boxes = boxes = {name: scan.box(name, own[name]) for name in sorted(own)}
        core_heap.offered_imports = set()
        self._training = set(scan.reach(boxes.values()))
        self._hooks = Hooks([*reached, *scan.adopted] if scan.now else ())
        scan.stays, scan.is_optional = self._stays, self._is_optional
        if scan.now:
            self._study_models()
        edits = scan.edits() | {box: [Part.ITEMS] for box in boxes.values()}
        fields = [(n, x) for n, labels in edits.items() for x in labels if not self._stays(n, x)]
        if fields:  # a core's copy, then the notebook's
            self._read_elements(fields, min(most_bytes, read_memory().free / 2))
        for node, label in fields:
            self._offer(node, label)
        for node in (node for node in core_heap.sharded if node.is_shared):
            changes.offers[node.key, Part.ALL] = Offer(StaleReason.SHARDED)
        changes.hooked = self._hooks.left_by_the_user
        changes.boxes = {name: box.key for name, box in boxes.items()}
        changes.unreachable = {node.key for node in core_heap.unreachable(scan)}
        changes.links = {} if is_rescue else find_links(core_heap)
        for node in scan.now:
            if held := self._fields_with_device(node):
                changes.placements[node.key] = held
        tensors = [n for n in (*reached, *scan.now) if n.kind is TENSOR and n.value.is_xla]
        changes.placements |= {n.key: core_heap.device.sharding(n.value) for n in tensors}

    def pack(self, accepted: Iterable[Place], may_lend: bool) -> Shipment:
        """A rescue never lends: its core may be ended at any moment."""
        shipment, cargo = Shipment(), self._cargo(accepted)
        self._packing = packing = Packing(self._scan, shipment)
        segments = None if may_lend and not self._is_rescue else shipment.segments
        if new := [node for node in cargo if not node.is_shared]:
            packing.note_views(new, [*self._core_heap.shared(), *new])
        for node, labels in cargo.items():
            now = self._scan.now[node]
            fields = {label: now.value_of(label) for label in labels}
            if Part.ELEMENTS in fields:
                values = _on_host((self._copies or {}).pop(node, node.value))
                fields[Part.ELEMENTS] = Elements.compact(values, now.marks[Part.ELEMENTS], segments)
            if not node.is_shared:  # its tensors arrive on the CPU too
                fields |= {x: type(fields[x])("cpu") for x in self._fields_with_device(node)}
            packing.add(node, fields)
        packing.note_members()
        return shipment

    def close(self, accepted: Iterable[Place] = ()) -> None:
        """The notebook has taken these."""
        core_heap, packed = self._core_heap, self._packing.members if self._packing else {}
        for node, labels in self._cargo(accepted).items():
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

    def _fields_with_device(self, node: Node) -> tuple[Any, ...]:
        fields = self._scan.now[node].fields
        return tuple(label for label, value in fields.items() if _is_device(value))

    def _cargo(self, places: Iterable[Place]) -> Cargo:
        found: Cargo = {}
        for node, label in filter(None, map(self._offered.get, places)):
            found.setdefault(node, []).append(label)
            found |= self._scan.cargo(node, label)
        return found

    def _field_with_cargo(self, node: Node, label: Any) -> Cargo:
        return {node: [label]} | self._scan.cargo(node, label)

    def _stays(self, node: Node, label: Any) -> bool:
        value = self._scan.now[node].fields.get(label, Part.GONE)
        if value is Part.GONE:
            return False
        return (node.is_shared and _is_device(value)) or self._hooks.stays(node, label, value)

    def _is_optional(self, node: Node, label: Any) -> bool:
        """A rescued model is worth having without, say, the loss that it kept."""
        if issubclass(type(self._scan.now[node].fields.get(label)), Iterator):
            return True
        if node.kind.is_imported or (
            type(label) is str and label == "forward" and is_torch_module(node.value)
        ):
            return label is not Part.ALL  # the notebook's import, or its class, has one too
        is_extra = self._is_rescue and isinstance(label, str) and label not in MODULE_TABLES
        return id(node.value) in self._hooks.tables or (is_extra and is_torch_module(node.value))

    def _refuse(self, nodes: Iterable[Node], why: StaleReason) -> None:
        for node in filter(self._scan.now.__contains__, nodes):
            self._scan.now[node].marks = {Part.ALL: why}

    def _study_models(self) -> None:
        core_heap, scan = self._core_heap, self._scan
        for node in core_heap.nodes_of(core_heap.modules_held()):
            own = vars(node.value)
            self._buffers.update(core_heap.nodes_of(own.get("_buffers", {}).values()))
            if any(name in c.__name__ for c in type(node.value).__mro__ for name in _WRAPPERS):
                self._refuse([node], StaleReason.SHARDED)
            elif node in scan.now and Part.ALL in scan.now[node].marks:
                # Half of such a change, as a wrapper makes, would break the notebook's module.
                self._refuse(core_heap.nodes_of(map(own.get, MODULE_TABLES)), StaleReason.CANNOT)
        if self._is_rescue:
            instances = (node for node in core_heap.nodes.values() if node.kind is INSTANCE)
            self._study_training([node for node in instances if is_training_state(node.value)])

    def _study_training(self, holders: list[Node]) -> None:
        """A model, its optimizer and its scheduler leave as of one step, or not at all."""
        wholes, lost = {node: self._scan.reach([node]) for node in holders}, set[Node]()
        for node, parts in wholes.items():
            tensors = [part.value for part in parts if part.kind is TENSOR]
            if is_torch_module(node.value):
                tensors = [*node.value.parameters(), *node.value.buffers()]
                self._buffers.update(part for part in parts if not arrays.is_weight(part.value))
            if not all(map(self._core_heap.device.is_readable, filter(is_on_device, tensors))):
                lost.update(part for part in parts if arrays.is_weight(part.value))
            self._training.update(parts)
        for parts in (parts for parts in wholes.values() if not lost.isdisjoint(parts)):
            # Not its classes and functions, which other models may need.
            self._refuse((part for part in parts if not is_code(part.value)), StaleReason.CANNOT)

    def _read_elements(self, fields: list[tuple[Node, Any]], most_bytes: float) -> None:
        """Models first: they may fit where their optimizers' state does not."""
        scan, dense = self._scan, dict[Node, None]()
        for node, label in (each for each in fields if not scan.obstacle(*each)):
            for part, labels in self._field_with_cargo(node, label).items():
                if Part.ELEMENTS in set(labels):
                    dense[part] = None
        models = {n for n in dense if n in self._buffers or arrays.is_weight(n.value)}
        for group in (models, dense.keys() - models):
            most_bytes -= sum(arrays.size_of(node.value) for node in group)
            for node in group:
                is_doubtful = self._is_rescue and is_on_device(node.value)
                if most_bytes < 0:
                    scan.now[node].marks[Part.ELEMENTS] = StaleReason.LARGE
                elif is_doubtful and not self._core_heap.device.is_readable(node.value):
                    scan.now[node].marks[Part.ELEMENTS] = StaleReason.CANNOT
        self._read([node for node in dense if scan.now[node].marks[Part.ELEMENTS] == UNREAD])
        large = [(n, x) for (n, x), size in scan.sizes.items() if size > MIB and n in scan.now]
        large = [(n, x) for n, x in large if x in set(scan.changed(n))]
        if sum(scan.sizes[each] for each in large) > most_bytes:
            for node, label in large:
                scan.now[node].marks[label] = StaleReason.LARGE

    def _read(self, nodes: list[Node]) -> None:
        """Each is hashed while the next comes from the device."""
        core_heap, now = self._core_heap, self._scan.now

        def keep(node: Node, values: Any) -> None:
            now[node].marks[Part.ELEMENTS] = arrays.digest(values)
            if self._copies is not None and not self._is_as_agreed(node, Part.ELEMENTS):
                self._copies[node] = values

        with ThreadPoolExecutor(buffers.THREADS) as pool:
            busy = collections.deque[Future[None]]()
            for node in nodes:
                if arrays.size_of(values := _on_host(node.value)) < MIB:
                    keep(node, values)
                else:
                    busy.append(pool.submit(keep, node, values))
                while len(busy) > buffers.THREADS or (busy and node is nodes[-1]):
                    busy.popleft().result()
        for node in (node for node in nodes if is_on_device(node.value)):
            digest = now[node].marks[Part.ELEMENTS]
            core_heap.device_digests[id(node.value)] = core_heap.device.mark(node.value), digest

    def _is_as_agreed(self, node: Node, label: Any) -> bool:
        mark = self._scan.now[node].marks.get(label)
        return node.is_shared and label is Part.ELEMENTS and mark == (node.marks or {}).get(label)

    def _offer(self, node: Node, label: Any) -> None:
        scan, label_id = self._scan, self._core_heap.label_id
        if self._is_as_agreed(node, label) or scan.is_left_out(node, label):
            return
        place = node.key, Part.ALL if label is Part.SHELL else label_id(label)
        if (found := scan.obstacle(node, label)) or label is Part.SHELL:
            why = scan.now[found[0]].marks[found[1]] if found else StaleReason.CANNOT
            self.changes.offers[place] = Offer(why)
            return
        parts = {
            part: [(label_id(x), self._mark(part, x)) for x in labels]
            for part, labels in self._field_with_cargo(node, label).items()
        }
        if label is Part.ORDER:
            parts[node] = [(label_id(x), None) for x in scan.now[node].marks]
        common = [marks for part, marks in parts.items() if part not in self._buffers]
        has_weights = any(is_a(part.value, "torch.nn", "Parameter") for part in parts)
        self._offered[place] = node, label
        self.changes.offers[place] = Offer(
            buffers.digest(repr([*parts.values()]).encode()),
            buffers.digest(repr(common).encode()) if common else None,
            has_weights,
            has_weights or node in self._training or node in self._buffers,
            is_flag=node.kind is not MAPPING and type(scan.now[node].value_of(label)) is bool,
        )

    def _mark(self, node: Node, label: Any) -> Any:
        """A field's mark for the comparison of cores, to each of which `device` is its own."""
        now = self._scan.now[node]
        return "device" if _is_device(now.fields.get(label)) else now.marks.get(label, Part.GONE)


def _imports_among(values: Iterable[Any]) -> set[int]:
    """The ids of the modules and classes among these, and of the classes in those modules."""
    code = [value for value in values if is_code(value)]
    inner = (part for module in filter(is_users_module, code) for part in vars(module).values())
    return {*map(id, code), *(id(part) for part in inner if issubclass(type(part), type))}


def _is_device(value: Any) -> bool:
    """With it, the notebook would take the TPU."""
    return is_a(value, "torch", "device") and value.type == "xla"


def _on_host(value: Any) -> Any:
    return value.detach().cpu() if arrays.is_tensor(value) else value


class ChangeExchange:
    """A core's part in the exchange, from one run to the next."""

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
        self.settle()
        core_heap = self._core_heap
        try:
            self.latest = OutgoingChanges(core_heap, most_bytes, keeps_copies, own, is_rescue)
        except Exception:  # better stale than lost with the core
            core_heap.forget([node for node in core_heap.nodes.values() if node.marks is None])
            values = (node for box in core_heap.boxes.values() for node in box.children)
            keys = {node.key for node in values}.intersection(core_heap.reached)
            return Changes({(key, Part.ALL): Offer(StaleReason.CANNOT) for key in keys})
        return self.latest.changes

    def settle(self, accepted: Iterable[Place] = (), forgotten: Iterable[int] = ()) -> None:
        if self.latest:
            self.latest.close(accepted)
            self.latest = None
        self._core_heap.forget(self._core_heap.find(forgotten))
