"""The notebook's side of the shared objects: what comes home, and what is known to be stale."""

import contextlib
import secrets
import sys
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from xla_magics.transfer import arrays
from xla_magics.transfer.buffers import THREADS
from xla_magics.transfer.heap import Heap, Node, held_by, reach
from xla_magics.transfer.kinds import Fields, Part
from xla_magics.transfer.offers import Changes, Place, Role, Verdict, Why, judge
from xla_magics.transfer.shipment import Shipment, Unpacking
from xla_magics.transfer.sorting import HOLLOW, TENSOR


class Home(Heap):
    adopts_imports = True

    def __init__(self, namespace: dict[str, Any]) -> None:
        super().__init__(namespace)
        self.stale: dict[int, dict[Any, Why]] = {}  # by key, then by label
        self.lost: set[int] = set()  # they were stale, and the cores no longer have them
        self.hooked: set[int] = set()  # a cell gave them hooks, which only those cores have
        # What the notebook itself last put in the fields that the cores have changed since.
        self.given: dict[int, Fields] = {}
        self.born_on_cores: set[int] = set()
        self.rewinding: set[int] = set()  # they start from `given` when they are next sent
        self.on_device: dict[int, str] = {}
        self.devices: set[Place] = set()
        self.masks: dict[int, Any] = {}  # the elements of stale arrays that are edited, and unsent
        self.forgotten: list[int] = []  # the cores are yet to hear
        self._arrived: dict[int, bytes] = {}  # the digests of tensors that are coming home

    def digest_elements(self, node: Node) -> tuple[bytes, int]:
        """The version shows a checkpoint that is loaded over equal weights."""
        if (arrived := self._arrived.get(node.key)) and node.value.is_cpu:
            return arrived, arrays.version(node.value)
        if arrays.is_on_device(node.value):  # the notebook has started XLA itself
            return arrays.digest(node.value.detach().cpu()), 0
        return arrays.digest(node.value), arrays.version(node.value)

    def withholds(self, value: Any) -> bool:
        """Whether a tensor goes without its elements."""
        return False

    def forget(self, nodes: Iterable[Node]) -> None:
        for node in (nodes := list(nodes)):
            if node.is_shared:
                self.forgotten.append(node.key)
            for books in (self.stale, self.given, self.on_device, self.masks):
                books.pop(node.key, None)
            for keys in (self.lost, self.hooked, self.born_on_cores, self.rewinding):
                keys.discard(node.key)
        super().forget(nodes)

    def drop(self, box: Node) -> None:
        """With all in it that only our books still hold, so that `del` frees the memory."""
        nodes = list(reach([box]))[1:]
        self.forget([box])
        while True:
            count = len(nodes)
            for node in nodes:
                if sys.getrefcount(node.value) <= 2:  # the node's, and the argument
                    self.forget([node])
            if len(nodes := [node for node in nodes if node.base is not None]) == count:
                return

    def tidy(self, boxes: Iterable[Node]) -> None:
        """Forget what neither the cores nor the notebook hold, in cycles as well."""
        if loose := {node for node in self.nodes.values() if not node.is_shared}:
            loose -= reach(boxes).keys()
        if loose:
            held = self.nodes_of(held_by(self.namespace.values()))
            self.forget(loose - reach(held).keys())

    def judge(
        self,
        changes: Sequence[Changes],
        boxes: Iterable[Node],
        independent: bool,
        is_everyone: bool,
    ) -> Verdict:
        if not any(each.offers for each in changes):
            return Verdict()
        shared = {node.key for node in self.shared()}
        return judge(
            changes, shared, self._only_rewound(changes[0], boxes), independent, is_everyone
        )

    def receive(self, verdict: Verdict, shipment: Shipment | None) -> None:
        """What does not load is moved, in the verdict, to the stale."""
        arrived: set[int] = set()
        if shipment is not None:
            unpacking, edited = Unpacking(self, shipment, None), dict[Node, Any]()
            needed = {key: 0 for key, _ in verdict.accepted}
            patched = self.find(shipment.patches)
            new = [shipment.patches[node.key][0].open(unpacking.passing) for node in patched]
            for node in (node for node in patched if node.kind is HOLLOW):
                self.given[node.key] = node.kind.read(node.value)
            with ThreadPoolExecutor(THREADS) as pool:
                list(pool.map(_write_elements, patched, new))
            for node in [node for node in self.find(needed) if node.is_shared]:
                with contextlib.suppress(Exception):
                    self._write(node, shipment, unpacking)
                    edited[node] = None
            for key in verdict.rescued.values():
                with contextlib.suppress(Exception):
                    unpacking.object_of(key)
            self._arrived = {key: patch[0].digest for key, patch in shipment.patches.items()}
            unpacking.agree_on(edited, secrets.randbits(60))
            self._arrived = {}
            self.born_on_cores.update(unpacking.built)
            arrived = {*unpacking.built, *(node.key for node in edited)}
        for place in verdict.accepted:
            if place[0] not in arrived and place[0] in self.nodes:
                verdict.stale[place] = Why.CANNOT
        verdict.accepted = [place for place in verdict.accepted if place[0] in arrived]

    def settle(self, changes: Sequence[Changes], verdict: Verdict) -> None:
        self.stale = {}
        for (key, label), why in verdict.stale.items():
            self.stale.setdefault(key, {})[label] = why
        first, places = changes[0], self.on_device.items()
        self.on_device = {
            k: s for k, s in places if not self.nodes[k].is_shared or k in first.released
        }
        self.on_device.update(item for item in first.on_device.items() if item[0] in self.nodes)
        self.devices = first.devices | {
            place for place in self.devices if any(not n.is_shared for n in self.find(place[:1]))
        }
        self.hooked = first.hooked | {n.key for n in self.find(self.hooked) if not n.is_shared}
        gone = set.intersection(*(each.unreachable | each.released for each in changes))
        gone = gone.union(*(each.released for each in changes))
        for node in self.find(gone):
            node.elements = None  # the cores' mapping of them may have been written
        self._unshare(self.find(gone))
        verdict.forgotten = list(gone)

    def record_restart(self, rewinds: bool) -> None:
        self._unshare(self.shared())
        self.forgotten, self.masks = [], {}
        if rewinds:
            self.rewinding, self.on_device, self.devices = set(self.given), {}, set()
            self.hooked = set()

    def why_stale(self, nodes: Iterable[Node]) -> Why | None:
        found = (why for node in nodes for why in self.stale.get(node.key, {}).values())
        return next(found, None) if self.stale else None

    def _unshare(self, nodes: Collection[Node]) -> None:
        for node in nodes:
            node.is_shared = False
            if set(self.stale.pop(node.key, {}).values()) - {Why.REWOUND}:
                self.lost.add(node.key)

    def _only_rewound(self, changes: Changes, boxes: Iterable[Node]) -> dict[Place, Why]:
        """A run that only reads a model after `--fresh` must not cost the notebook's training."""
        held, changed = set[Place](), set[Place]()
        for box in boxes if any(offer.is_rewound for offer in changes.offers.values()) else ():
            keys = {node.key for node in reach([box])}
            offers = {place: offer for place, offer in changes.offers.items() if place[0] in keys}
            if any(offer.is_rewound for offer in offers.values()):
                weights = [offer for offer in offers.values() if offer.role is Role.WEIGHT]
                is_idle = all(offer.is_rewound for offer in weights or offers.values())
                (held if is_idle else changed).update(offers)
        return dict.fromkeys(held - changed, Why.REWOUND)

    def _write(self, node: Node, shipment: Shipment, unpacking: Unpacking) -> None:
        fields = unpacking.fields_of(node.key) if node.key in shipment.records else {}
        before = node.kind.read(node.value)
        replaced = {x: before.get(x, Part.GONE) for x in fields if x is not Part.ORDER}
        if node.key in shipment.patches:
            replaced |= {Part.ELEMENTS: node.elements} if node.elements else {}
            node.elements = None
        node.kind.write(node.value, fields)
        if node.key not in self.born_on_cores and Part.SHELL not in self.given.get(node.key, ()):
            self.given[node.key] = replaced | self.given.get(node.key, {})


def _write_elements(node: Node, new: Any) -> None:
    tensor = node.value
    if tensor.is_xla:
        tensor.data = new.to(tensor.device)
    elif node.kind is TENSOR and (new.dtype, new.shape) == (tensor.dtype, tensor.shape):
        arrays.raw(tensor)[...] = arrays.raw(new)  # in its own memory, which views may share
    else:
        arrays.overwrite(tensor, new.clone())
