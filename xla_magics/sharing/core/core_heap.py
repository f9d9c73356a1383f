"""A core's side of the shared objects."""

import contextlib
import dataclasses
import importlib
import sys
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import Any, Protocol

from xla_magics.base.figures import MIB
from xla_magics.base.frames import function_locals, notebook_frames
from xla_magics.errors import XlaMagicsError
from xla_magics.integrations.registry import AUGMENTATION_LIBRARIES
from xla_magics.sharing.changes.change_scan import ChangeScan
from xla_magics.sharing.changes.following import UNNAMED
from xla_magics.sharing.changes.heap import Heap, Node, held_by, reach
from xla_magics.sharing.changes.shipment import Parcel
from xla_magics.sharing.changes.unpacking import Unpacking
from xla_magics.sharing.values import arrays, buffers, kinds
from xla_magics.sharing.values.arrays import Elements, is_on_device
from xla_magics.sharing.values.buffers import Mappings
from xla_magics.sharing.values.identity import AUGMENTATION, HOLLOW, INSTANCE, MAPPING, TENSOR
from xla_magics.sharing.values.kinds import Fields, Kind, Part

UNREAD = b"unread"  # in place of a digest that would cost a transfer


class Device(Protocol):
    own: Any  # the `torch.device`

    def mark(self, tensor: Any) -> Hashable:
        """Changes when the tensor is written."""

    def is_readable(self, tensor: Any) -> bool: ...

    def sharding(self, tensor: Any) -> str: ...

    def move(self, tensor: Any, sharding: str | None = None) -> None: ...

    def write(self, tensor: Any, values: Any) -> None: ...


class CoreHeap(Heap):
    def __init__(self, namespace: dict[str, Any], folder: str, device: Device) -> None:
        super().__init__(namespace, folder)
        self.device, self.salt = device, 0
        self.boxes: dict[str, Node] = {}  # of the names that came from the notebook
        self.reached: tuple[int, ...] = ()  # the keys of what the run may change
        self.offered_imports: set[int] = set()  # by id: the user's modules that a cell imported
        self.sharded: set[Node] = set()
        self.released: set[int] = set()
        self.device_digests: dict[int, tuple[Hashable, bytes]] = {}  # by id, each with its mark
        self._mappings = Mappings()
        self._unnamed: list[Node] = []
        self._holding_all: set[Node] | None = None  # boxes that held every object at the last look
        self._watched: dict[str, Any] = {}

    def kind_of(self, value: Any) -> Kind | None:
        """The notebook's modules are the truth, unless it asks for one that a cell imported."""
        kind = super().kind_of(value)
        return None if kind and kind.is_imported and id(value) not in self.offered_imports else kind

    def mark_elements(self, node: Node) -> bytes:
        value, elements = node.value, node.elements
        if is_on_device(value):
            mark, digest = self.device_digests.get(id(value), (None, UNREAD))
            return digest if mark is not None and mark == self.device.mark(value) else UNREAD
        is_mapped = elements and elements.span and elements.span[1] >= MIB and elements.fits(value)
        if elements and is_mapped and buffers.is_unwritten(*arrays.span_of(value)):
            return elements.digest
        return arrays.digest(value) if node.is_shared else UNREAD

    def receive(self, parcel: Parcel) -> list[Any]:
        """Changes nothing unless every value loads. Returns the tensors that it wrote to."""
        for module in parcel.submodules:
            with contextlib.suppress(ImportError):  # the cell will say so, if it matters
                importlib.import_module(module)
        self.forget(self.find(parcel.forgotten))
        shipment, bound = parcel.shipment, self.bound_boxes()
        if shipment.records or parcel.forgotten:
            self._holding_all = None
        unpacking = Unpacking(self, shipment, self._mappings)
        edits = self._load(parcel, unpacking)
        arrived = [node for node in unpacking.built.values() if node.kind is TENSOR]
        moved = self._modules_on_device() if arrived else []
        for key, elements in shipment.patches.items():
            self._patch(self.nodes[key], elements, unpacking.passing)
        for node, fields in edits.items():
            node.kind.write(node.value, fields)
        unpacking.agree_on({node: list(fields) for node, fields in edits.items()}, ~parcel.salt)
        for key, node in unpacking.built.items():  # a view may show this core's own writes
            if isinstance(sent := shipment.records[key].shell, Elements) and sent.digest:
                node.marks = (node.marks or {}) | {Part.ELEMENTS: sent.digest}
        self.reached = parcel.reached

        for name in parcel.dropped:
            self.namespace.pop(name, None)
            bound.pop(name, None)
        named = {name: self.nodes[key] for name, key in parcel.names.items()}
        self._unnamed = [named.pop(UNNAMED)] if UNNAMED in named else []
        self.boxes = bound if parcel.is_for_setup else bound | named
        self.salt, self.released = parcel.salt + 1, set()  # the notebook has used its own
        self.namespace.update({name: box.value[0] for name, box in self.boxes.items()})
        self._watched = {name: box.value[0] for name, box in self.boxes.items() if box.children}
        self._place(parcel, arrived, moved)
        return [node.value for node in self.find(shipment.patches)]

    @contextlib.contextmanager
    def setting_up(self, parcel: Parcel) -> Iterator[None]:
        """The setup cell leaves no names: they come from the notebook, as any others do."""
        before = self.namespace.copy()
        start = before | {name: self.nodes[key].value[0] for name, key in parcel.names.items()}
        self.namespace.update(start)
        given = reach(self.find(parcel.names.values()))
        keys = {node: set(node.value) for node in given if node.kind is MAPPING}
        try:
            yield
        finally:
            for node, old in keys.items():  # the notebook's run has added its own, such as a hook
                node.kind.write(node.value, dict.fromkeys(node.value.keys() - old, Part.GONE))
            made = {n: v for n, v in self.namespace.items() if start.get(n) is not v}
            kinds.made_by_setup.update(made)
            self.namespace.clear()
            self.namespace.update(before)

    def bound_boxes(self) -> dict[str, Node]:
        return {
            name: box
            for name, box in self.boxes.items()
            if box.is_shared and self.namespace.get(name, Part.GONE) is box.value[0]
        }

    def pipelines(self) -> list[Any]:
        """Augmentations that carry a generator of their own."""
        has_any = any(
            name in sys.modules for each in AUGMENTATION_LIBRARIES for name in each.packages
        )
        return [n.value for n in self.nodes.values() if n.kind is AUGMENTATION] if has_any else []

    def modules_held(self) -> list[Any]:
        instances = (node.value for node in self.nodes.values() if node.kind is INSTANCE)
        return [value for value in instances if arrays.is_torch_module(value)]

    @contextlib.contextmanager
    def moving(self, tensor: Any) -> Iterator[None]:
        """A move alone is no change."""
        node, dtype = self.by_id.get(id(tensor)), tensor.dtype
        digest = self.mark_elements(node) if node and node.kind is TENSOR and tensor.is_cpu else b""
        yield
        if digest and tensor.is_xla and tensor.dtype == dtype:
            self.device_digests[id(tensor)] = self.device.mark(tensor), digest

    def suspect(self, tensors: Iterable[Any]) -> None:
        """For writes that may leave the mark as it was."""
        for tensor in tensors:
            self.device_digests.pop(id(tensor), None)

    def note_sharded(self, module: Any) -> None:
        """Its wrapper takes it apart, so the notebook's is better left as it is."""
        self.sharded.update(reach(self.nodes_of(module.modules())))

    def release(self) -> None:
        """Let go of what the cell has let go of unchanged: a new model may need the room."""
        if all(self.namespace.get(name) is value for name, value in self._watched.items()):
            return
        self._watched = {n: v for n, v in self._watched.items() if self.namespace.get(n) is v}
        running = [value for frame in notebook_frames() for _, value in function_locals(frame)]
        scan = ChangeScan(self, self.salt)
        scan.visit(nodes := self.unreachable(scan, running))
        is_unchanged = not scan.edits()
        scan.close()
        if is_unchanged:
            self.released.update(node.key for node in nodes)
            self.forget(nodes)

    def unreachable(self, scan: ChangeScan, also_held: Iterable[Any] = ()) -> list[Node]:
        bound = self.bound_boxes()
        roots = {box for box in (*bound.values(), *self._unnamed) if box.children}
        if self._holding_all is not None and roots >= self._holding_all and not scan.now:
            return []
        shared = self.shared()
        imported = (node for node in shared if node.kind.is_imported)
        alive = scan.reach([*bound.values(), *imported, *self._unnamed])
        left = [node for node in shared if node not in alive]
        self._holding_all = None if left or scan.now else roots
        if left:
            own = [v for name, v in self.namespace.items() if name not in bound]
            alive = scan.reach(self.nodes_of(held_by([*own, *also_held])))
        return [node for node in left if node not in alive]

    def _load(self, parcel: Parcel, unpacking: Unpacking) -> dict[Node, Fields]:
        records, what = parcel.shipment.records, ""
        try:
            for name, key in parcel.names.items():
                what = f"`{name}`"
                unpacking.object_of(key)
            what = "An edit made in the notebook"
            for key, record in records.items():  # a module is needed, though nothing refers to it
                if record.shell is not None:
                    unpacking.object_of(key)
            edited = (self.nodes[key] for key, record in records.items() if record.shell is None)
            return {node: unpacking.edit_of(node) for node in edited}
        except Exception as error:
            self.forget(unpacking.built.values())
            raise XlaMagicsError(
                f"{what} could not be rebuilt on the cores ({type(error).__name__}: {error}). "
                "Create it inside this cell."
            ) from None

    def _patch(self, node: Node, new: Elements, passing: Mappings) -> None:
        value, layout = node.value, new.layout
        if node.kind is HOLLOW:
            arrays.overwrite(value, new.open(self._mappings))
            node.kind, node.marks = TENSOR, {}
        elif is_on_device(value):
            self.device.write(value, new.open(passing))
            self.device_digests[id(value)] = self.device.mark(value), new.digest
        elif (value.dtype, tuple(value.shape)) == (layout.dtype, layout.shape):
            arrays.copy_elements(new.raw(passing), arrays.raw(value))
            if node.elements:
                node.elements = dataclasses.replace(node.elements, digest=new.digest)
        elif node.kind is TENSOR:
            arrays.overwrite(value, new.open(self._mappings))
            node.elements = new.at(value)
        node.marks = (node.marks or {}) | {Part.ELEMENTS: new.digest}

    def _modules_on_device(self) -> list[Any]:
        modules = self.modules_held()
        return [module for module in modules if any(map(is_on_device, module.parameters()))]

    def _place(self, parcel: Parcel, arrived: Collection[Node], modules: list[Any]) -> None:
        """What was on the device is there again, and a new part follows its model."""
        parts = {id(t) for module in modules for t in (*module.parameters(), *module.buffers())}
        joining = {node.key: None for node in arrived if id(node.value) in parts}
        for key, placement in (joining | parcel.placements).items():
            node = self.nodes[key]
            if isinstance(placement, tuple):
                node.kind.write(node.value, dict.fromkeys(placement, self.device.own))
            else:
                with self.moving(node.value):
                    self.device.move(node.value, placement)
