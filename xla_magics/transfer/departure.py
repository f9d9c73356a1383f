"""A core's changes after a run: offered as digests, and packed if the kernel asks for them."""

import collections
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from xla_magics.base.figures import MIB
from xla_magics.base.host_memory import read_memory
from xla_magics.transfer import arrays, buffers
from xla_magics.transfer.arrays import Elements, is_a, is_on_device
from xla_magics.transfer.heap import Node
from xla_magics.transfer.hooks import Hooks
from xla_magics.transfer.kinds import Part
from xla_magics.transfer.look import Look
from xla_magics.transfer.offers import Changes, Offer, Place, Role, Why
from xla_magics.transfer.parcel import Parcel
from xla_magics.transfer.replica import UNREAD, Replica
from xla_magics.transfer.shipment import Shipment
from xla_magics.transfer.sorting import ARRAY, TENSOR
from xla_magics.transfer.training_state import study_training_state

_MOST_LABELS = 256  # more are offered as one
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_WRAPPERS = ("FullyShardedDataParallel", "DistributedDataParallel")


class Departure:
    def __init__(
        self,
        replica: Replica,
        most_bytes: float,
        keeps_copies: bool = False,
        rewound: Mapping[Place, Any] | None = None,
        rescued: Mapping[str, Any] | None = None,
    ) -> None:
        """`rescued` has the names that are to leave as well, from a core whose step has failed."""
        self._replica, self._is_rescue = replica, rescued is not None
        self._look = look = Look(replica, replica.salt)
        self._labels: dict[Place, tuple[Node, list[Any]]] = {}
        self._shipment = Shipment()
        self._copies: dict[Node, Elements] = {}  # so that no tensor is read twice
        self._keeps_copies = keeps_copies
        self._hooks = Hooks()
        self._roles: dict[int, Role] = {}
        self._refused: dict[Node, Why] = dict.fromkeys(replica.sharded, Why.SHARDED)
        self.changes = Changes(released=set(replica.released))

        boxes = {name: look.box(name, value) for name, value in (rescued or {}).items()}
        shared = replica.shared()
        look.visit(n for n in shared if n.kind.is_watched and n not in self._refused)
        look.visit(boxes.values())
        self._roles.update((id(part.value), Role.TRAINING) for part in look.reach(boxes.values()))
        if look.changes:
            self._hooks = Hooks(replica.nodes.values())
            self._study_models()
        wanted = self._wanted([*filter(look.changes.__contains__, shared), *boxes.values()])
        if wanted:
            # A core's copy and the shared one, then the notebook's.
            self._read_elements(wanted, min(most_bytes, read_memory().free / 2))
        for node, labels in wanted.items():
            self._offer(node, labels, rewound or {})
        for node in replica.sharded.intersection(shared):
            self.changes.offers[node.key, Part.ALL] = Offer(Why.SHARDED)
        self.changes.hooked = self._hooks.left_by_the_user
        self.changes.rescued = {name: box.key for name, box in boxes.items()}
        self.changes.unreachable = {node.key for node in replica.unreachable(look)}
        tensors = [n for n in (*shared, *wanted) if n.kind is TENSOR and n.value.is_xla]
        self.changes.on_device = {n.key: replica.device.sharding(n.value) for n in tensors}
        kept = {id(node.value) for node in tensors}
        replica.device_digests = {i: d for i, d in replica.device_digests.items() if i in kept}

    def pack(self, accepted: Iterable[Place]) -> Shipment:
        shipment = self._shipment
        for node, labels in self._by_node(accepted).items():
            elements = None
            if Part.ELEMENTS in set(labels):
                digest = self._look.changes[node].digests[Part.ELEMENTS]
                elements = self._copies.get(node) or Elements.compact(
                    _on_host(node.value), digest, shipment.segments
                )
                if node.is_shared:
                    shipment.patches[node.key] = elements, None
            shipment.add(self._look, node, labels, elements)
        return shipment

    def close(self, accepted: Iterable[Place] = ()) -> None:
        """The notebook has taken these."""
        for node, labels in self._by_node(accepted).items():
            self._look.commit(node, labels if node.is_shared else None)
            node.is_shared = True
        self._look.close()

    def _by_node(self, places: Iterable[Place]) -> dict[Node, list[Any]]:
        found = collections.defaultdict[Node, list[Any]](list)
        for node, labels in filter(None, map(self._labels.get, places)):
            found[node] += labels
        return found

    def _study_models(self) -> None:
        look, by_id = self._look, self._replica.by_id
        for module in self._replica.modules_held():
            own, node = vars(module), by_id[id(module)]
            self._roles.update(
                dict.fromkeys(map(id, own.get("_buffers", {}).values()), Role.BUFFER)
            )
            if any(name in base.__name__ for base in type(module).__mro__ for name in _WRAPPERS):
                self._refused[node] = Why.SHARDED
            elif node in look.changes and Part.ALL in look.changes[node].problems:
                # Half of such a change, as a wrapper makes, would break the notebook's module.
                parts = self._replica.nodes_of(map(own.get, _MODULE_PARTS))
                self._refused.update(dict.fromkeys(parts, Why.CANNOT))
        if self._is_rescue:
            broken = study_training_state(self._replica, look, self._roles)
            self._refused.update(dict.fromkeys(broken, Why.CANNOT))

    def _wanted(self, roots: list[Node]) -> dict[Node, list[Any]]:
        look, wanted = self._look, {}
        for node in roots:
            if node not in wanted:
                labels = [x for x in look.labels_to_send(node) if not self._stays(node, x)]
                wanted[node] = labels
                if node not in self._refused:
                    roots += (child for label in labels for child in look.needs(node, label))
        return wanted

    def _stays(self, node: Node, label: Any) -> bool:
        """What would harm the notebook's object: its hooks, and a device that it must not take."""
        value = self._look.changes[node].value_of(label)
        if node.is_shared and is_a(value, "torch", "device") and value.type == "xla":
            self.changes.devices.add((node.key, self._look.label_id(label)))
            return True
        return self._hooks.stays(node, label, value)

    def _read_elements(self, wanted: dict[Node, list[Any]], most_bytes: float) -> None:
        """Models first: they may fit where their optimizers' state does not."""
        changes, replica = self._look.changes, self._replica
        dense = [
            n for n in wanted if Part.ELEMENTS in changes[n].digests and n not in self._refused
        ]
        dense = [n for n in dense if not n.is_shared or Part.ELEMENTS in set(wanted[n])]
        for node in dense:
            if node.is_shared and node.kind is ARRAY:
                changes[node].digests[Part.ELEMENTS] = Why.OWN
        dense = [node for node in dense if not (node.is_shared and node.kind is ARRAY)]
        for is_model in (True, False):
            group = [n for n in dense if (self._role(n) in (Role.WEIGHT, Role.BUFFER)) is is_model]
            most_bytes -= sum(arrays.size_of(node.value) for node in group)
            for node in group:
                if most_bytes < 0:
                    changes[node].digests[Part.ELEMENTS] = Why.LARGE
                elif (
                    self._is_rescue
                    and is_on_device(node.value)
                    and not replica.device.is_readable(node.value)
                ):
                    changes[node].digests[Part.ELEMENTS] = Why.CANNOT
        self._read([node for node in dense if changes[node].digests[Part.ELEMENTS] == UNREAD])
        for node in dense:
            if changes[node].digests[Part.ELEMENTS] == self._agreed_digest(node):
                wanted[node] = [label for label in wanted[node] if label is not Part.ELEMENTS]
        opaque = [
            (changes[n], x) for n, labels in wanted.items() for x in labels if x in changes[n].sizes
        ]
        if sum(change.sizes[label] for change, label in opaque) > max(most_bytes, MIB):
            for change, label in opaque:
                if change.sizes[label] > MIB:
                    change.digests[label] = Why.LARGE

    def _agreed_digest(self, node: Node) -> Any:
        return (node.digests or {}).get(Part.ELEMENTS) if node.is_shared else None

    def _read(self, nodes: list[Node]) -> None:
        """Each is hashed and put in shared memory while the next comes from the device."""
        replica = self._replica

        def keep(node: Node, values: Any) -> None:
            self._look.changes[node].digests[Part.ELEMENTS] = digest = arrays.digest(values)
            if self._keeps_copies and digest != self._agreed_digest(node):
                self._copies[node] = Elements.compact(values, digest, self._shipment.segments)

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
            digest = self._look.changes[node].digests[Part.ELEMENTS]
            replica.device_digests[id(node.value)] = replica.device.mark(node.value), digest

    def _role(self, node: Node) -> Role:
        is_a_weight = node.kind is TENSOR and is_a(node.value, "torch.nn", "Parameter")
        return Role.WEIGHT if is_a_weight else self._roles.get(id(node.value), Role.PLAIN)

    def _offer(self, node: Node, labels: list[Any], rewound: Mapping[Place, Any]) -> None:
        look = self._look
        for name, group, is_optional in self._groups(node, labels):
            place, digest = (node.key, name), self._digest(node, group)
            needs = {child.key: 0 for label in group for child in look.needs(node, label)}
            self._labels[place] = node, group
            self.changes.offers[place] = Offer(
                digest, tuple(needs), self._role(node), is_optional, rewound.get(place) == digest
            )

    def _groups(self, node: Node, labels: list[Any]) -> Iterator[tuple[Any, list[Any], bool]]:
        """A field for each offer, except where they are many, or can only go together."""
        optional = {x: 0 for x in labels if self._is_optional(node, x)}
        rest = [label for label in labels if label not in optional]
        if not node.is_shared or len(rest) > _MOST_LABELS:
            yield Part.ALL, rest, False
            rest = []
        for label in (*rest, *optional):
            yield self._look.label_id(label), [label], label in optional

    def _is_optional(self, node: Node, label: Any) -> bool:
        change = self._look.changes[node]
        if label not in change.edges and label not in change.digests:
            return False
        if self._hooks.is_table(node) or issubclass(type(change.value_of(label)), Iterator):
            return True
        is_module = self._is_rescue and is_a(node.value, "torch.nn", "Module")
        return is_module and isinstance(label, str) and label not in _MODULE_PARTS

    def _digest(self, node: Node, labels: Collection[Any]) -> bytes | Why:
        look, change = self._look, self._look.changes[node]
        if node in self._refused:
            return self._refused[node]
        if any(x in change.problems or (node.is_shared and x is Part.SHELL) for x in labels):
            return Why.CANNOT
        known = [change.digests[label] for label in labels if label in change.digests]
        if why := next((digest for digest in known if isinstance(digest, Why)), None):
            return why
        fields = tuple((x, change.value_of(x)) for x in labels if x not in change.digests)
        try:
            return buffers.digest(b"".join([look.pickler(node).digest(fields), *known]))
        except Exception:
            return Why.CANNOT


def _on_host(value: Any) -> Any:
    return value.detach().cpu() if arrays.is_tensor(value) else value


class Departures:
    """A core's part in the exchange, from one run to the next."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._open: Departure | None = None
        self._rewound: dict[Place, Any] = {}

    def receive(self, parcel: Parcel) -> None:
        self.settle((), ())
        self._replica.receive(parcel)
        if parcel.rewinds is not None:
            offers = self.offer(math.inf).offers
            self._rewound |= {place: offer.digest for place, offer in offers.items()}
            self.settle((), ())

    def offer(
        self,
        most_bytes: float,
        keeps_copies: bool = False,
        rescued: Mapping[str, Any] | None = None,
    ) -> Changes:
        self.settle((), ())
        replica = self._replica
        try:
            self._open = Departure(replica, most_bytes, keeps_copies, self._rewound, rescued)
        except Exception:  # better stale than lost with the core
            replica.forget([node for node in replica.nodes.values() if node.base is None])
            return Changes({(n.key, Part.ALL): Offer(Why.CANNOT) for n in replica.boxes.values()})
        return self._open.changes

    def pack(self, accepted: Iterable[Place]) -> Shipment:
        assert self._open
        return self._open.pack(accepted)

    def settle(self, accepted: Collection[Place], forgotten: Iterable[int]) -> None:
        if self._open:
            self._open.close(accepted)
            self._open = None
        self._replica.forget(self._replica.find(forgotten))
        for place in accepted if self._rewound else ():
            self._rewound.pop(place, None)
