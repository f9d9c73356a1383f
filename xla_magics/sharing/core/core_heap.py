"""A core's side of the shared objects."""

import contextlib
import dataclasses
import importlib
import sys
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

from xla_magics.base.debug_log import Suppressed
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
from xla_magics.sharing.values.identity import (
    AUGMENTATION,
    DATALESS_PARAMETER,
    INSTANCE,
    MAPPING,
    TENSOR,
)
from xla_magics.sharing.values.kinds import Fields, Kind, Part

if TYPE_CHECKING:
    import torch

UNREAD = b"unread"  # in place of a digest that would cost a transfer


class Device(Protocol):
    """What a core's heap needs from the device that its tensors are on."""

    own: Any  # the `torch.device`

    def mark(self, tensor: Any) -> Hashable:
        """Returns a cheap token that changes when the tensor is written."""

    def is_readable(self, tensor: Any) -> bool:
        """Whether the tensor has its data, so that reading it neither fails nor runs a graph."""

    def sharding(self, tensor: Any) -> str:
        """Returns how the tensor is placed on the device, in the form that `move` takes."""

    def move(self, tensor: Any, sharding: str | None = None) -> None:
        """Move a host tensor to the device in place, unless `sharding` was for other cores."""

    def write(self, tensor: Any, values: Any) -> None:
        """Give a device tensor the values of a host tensor, whose shape and dtype may differ."""


class CoreHeap(Heap):
    """The shared objects on one core, and the names that it has from the notebook.

    A device tensor is read only if its `Device.mark` has changed, or if it may have been written
    without that: by an optimizer, a collective or batch norm (see `suspect`). Each core then hashes
    its own copy on the host. A checksum on the device would cost a compile for every set of shapes,
    and some HBM.
    """

    def __init__(self, namespace: dict[str, Any], folder: str, device: Device) -> None:
        super().__init__(namespace, folder)
        self.device = device
        self.salt = 0  # for the keys of new objects: the same on all cores
        self.boxes: dict[str, Node] = {}  # of the names that came from the notebook
        self.reached: tuple[int, ...] = ()  # the keys of what the run may change
        self.offered_imports: set[int] = set()  # by id: the user's modules that a cell imported
        self.sharded: set[Node] = set()  # inside a sharding wrapper
        self.released: set[int] = set()  # the keys of what `release` has forgotten in this run
        self.device_digests: dict[int, tuple[Hashable, bytes]] = {}  # by id, each with its mark
        self._mappings = Mappings()
        self._unnamed: list[Node] = []  # the box of `UNNAMED`, if the last parcel had one
        self._holding_all: set[Node] | None = None  # boxes that held every object at the last scan
        self._watched: dict[str, Any] = {}  # the names whose rebinding may free shared objects

    def kind_of(self, value: Any) -> Kind | None:
        """Returns a value's kind, but None for a module or class that only this core imported.

        The notebook's modules are the truth, unless it asks for one that a cell has imported.
        """
        kind = super().kind_of(value)
        return None if kind and kind.is_imported and id(value) not in self.offered_imports else kind

    def mark_elements(self, node: Node) -> bytes:
        """Returns the digest of the elements, or `UNREAD` where that is put off until needed."""
        value = node.value
        if is_on_device(value):
            mark, digest = self.device_digests.get(id(value), (None, UNREAD))
            return digest if mark is not None and mark == self.device.mark(value) else UNREAD
        sent = node.elements
        if sent and sent.span:
            _, size = sent.span
            if size >= MIB and sent.fits(value) and buffers.is_unwritten(*arrays.span_of(value)):
                return sent.digest
        return arrays.digest(value) if node.is_shared else UNREAD

    def receive(self, parcel: Parcel) -> list[Any]:
        """Apply a parcel, and return the tensors and arrays whose elements it has written.

        No object or name is changed unless every value loads.
        """
        for module in parcel.submodules:
            # The cell will fail by itself, if it does need the module.
            with Suppressed(ImportError, doing=f"importing {module} for the notebook's objects"):
                importlib.import_module(module)
        self.forget(self.find(parcel.forgotten))
        shipment = parcel.shipment
        bound = self.bound_boxes()
        if shipment.records or parcel.forgotten:
            self._holding_all = None
        unpacking = Unpacking(self, shipment, self._mappings)
        edits = self._load(parcel, unpacking)
        arrived = [node for node in unpacking.built.values() if node.kind is TENSOR]
        on_device = self._modules_on_device() if arrived else []
        self._apply_edits(parcel, unpacking, edits)
        self.reached = parcel.reached
        self.salt = parcel.salt + 1  # the notebook has used the parcel's own
        self.released = set()
        self._bind_names(parcel, bound)
        self._place(parcel, arrived, on_device)
        return [node.value for node in self.find(shipment.patches)]

    @contextlib.contextmanager
    def setting_up(self, parcel: Parcel) -> Iterator[None]:
        """Give the setup cell its names while it runs, and put the namespace back afterwards.

        That run leaves no names: they come from the notebook, as any others do. What it made is
        kept in `kinds.made_by_setup`. When such a name arrives, this core fills in the class or the
        object that its own run made, since a library may hold that one.
        """
        before = self.namespace.copy()
        start = before | {name: self.nodes[key].value[0] for name, key in parcel.names.items()}
        self.namespace.update(start)
        given = reach(self.find(parcel.names.values()))
        keys = {node: set(node.value) for node in given if node.kind is MAPPING}
        try:
            yield
        finally:
            # Drop the entries that it added, such as a hook: the notebook's run sends its own.
            for node, old in keys.items():
                node.kind.write(node.value, dict.fromkeys(node.value.keys() - old, Part.GONE))
            made = {n: v for n, v in self.namespace.items() if start.get(n) is not v}
            kinds.made_by_setup.update(made)
            self.namespace.clear()
            self.namespace.update(before)

    def bound_boxes(self) -> dict[str, Node]:
        """Returns the boxes of the names that still have the value which the notebook sent."""
        return {
            name: box
            for name, box in self.boxes.items()
            if box.is_shared and self.namespace.get(name, Part.GONE) is box.value[0]
        }

    def pipelines(self) -> list[Any]:
        """Returns the shared pipelines of augmentations, which have generators of their own."""
        has_any = any(
            name in sys.modules for each in AUGMENTATION_LIBRARIES for name in each.packages
        )
        return [n.value for n in self.nodes.values() if n.kind is AUGMENTATION] if has_any else []

    def modules_held(self) -> list["torch.nn.Module"]:
        """Returns the torch modules in the heap."""
        instances = (node.value for node in self.nodes.values() if node.kind is INSTANCE)
        return [value for value in instances if arrays.is_torch_module(value)]

    @contextlib.contextmanager
    def moving(self, tensor: "torch.Tensor") -> Iterator[None]:
        """Carry a tensor's digest over its move to the device, so that a move is no change."""
        node = self.by_id.get(id(tensor))
        dtype = tensor.dtype
        digest = self.mark_elements(node) if node and node.kind is TENSOR and tensor.is_cpu else b""
        yield
        if digest and tensor.is_xla and tensor.dtype == dtype:
            self.device_digests[id(tensor)] = self.device.mark(tensor), digest

    def suspect(self, tensors: Iterable["torch.Tensor"]) -> None:
        """Have these tensors read again, since a write may have left their marks as they were."""
        for tensor in tensors:
            self.device_digests.pop(id(tensor), None)

    def note_sharded(self, module: "torch.nn.Module") -> None:
        """Keep a module's changes from going home, since a sharding wrapper takes it apart."""
        self.sharded.update(reach(self.nodes_of(module.modules())))

    def release(self) -> None:
        """Forget the unchanged objects that the cell has let go of: a new model may need room."""
        if all(self.namespace.get(name) is value for name, value in self._watched.items()):
            return
        self._watched = {n: v for n, v in self._watched.items() if self.namespace.get(n) is v}
        running = [value for frame in notebook_frames() for _, value in function_locals(frame)]
        scan = ChangeScan(self, self.salt)
        nodes = self.unreachable(scan, running)
        scan.visit(nodes)
        is_unchanged = not scan.edits()
        scan.close()
        if is_unchanged:
            self.released.update(node.key for node in nodes)
            self.forget(nodes)

    def unreachable(self, scan: ChangeScan, also_held: Iterable[Any] = ()) -> list[Node]:
        """Returns the shared objects that no name, module or `also_held` value leads to."""
        bound = self.bound_boxes()
        roots = {box for box in (*bound.values(), *self._unnamed) if box.children}
        if self._holding_all is not None and roots >= self._holding_all and not scan.scanned:
            return []
        shared = self.shared()
        imported = (node for node in shared if node.kind.is_imported)
        alive = scan.reach([*bound.values(), *imported, *self._unnamed])
        left = [node for node in shared if node not in alive]
        self._holding_all = None if left or scan.scanned else roots
        if left:
            own = [v for name, v in self.namespace.items() if name not in bound]
            alive = scan.reach(self.nodes_of(held_by([*own, *also_held])))
        return [node for node in left if node not in alive]

    def _load(self, parcel: Parcel, unpacking: Unpacking) -> dict[Node, Fields]:
        """Build the parcel's new objects, and return its edits without applying them."""
        records = parcel.shipment.records
        what = ""  # is being loaded, for the message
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

    def _apply_edits(self, parcel: Parcel, unpacking: Unpacking, edits: dict[Node, Fields]) -> None:
        """Write the notebook's edits, and record them and the new objects as agreed."""
        shipment = parcel.shipment
        for key, elements in shipment.patches.items():
            self._patch(self.nodes[key], elements, unpacking.temporary_mappings)
        for node, fields in edits.items():
            node.kind.write(node.value, fields)
        unpacking.agree_on({node: list(fields) for node, fields in edits.items()}, ~parcel.salt)
        for key, node in unpacking.built.items():  # a view may show this core's own writes
            sent = shipment.records[key].shell
            if isinstance(sent, Elements) and sent.digest:
                node.marks = (node.marks or {}) | {Part.ELEMENTS: sent.digest}

    def _bind_names(self, parcel: Parcel, bound: dict[str, Node]) -> None:
        """Assign and delete names as the parcel says. `bound` has those from earlier parcels."""
        for name in parcel.dropped:
            self.namespace.pop(name, None)
            bound.pop(name, None)
        named = {name: self.nodes[key] for name, key in parcel.names.items()}
        self._unnamed = [named.pop(UNNAMED)] if UNNAMED in named else []
        self.boxes = bound if parcel.is_for_setup else bound | named
        self.namespace.update({name: box.value[0] for name, box in self.boxes.items()})
        self._watched = {name: box.value[0] for name, box in self.boxes.items() if box.children}

    def _patch(self, node: Node, new: Elements, temporary: Mappings) -> None:
        """Give a tensor or an array that this core has the elements that the notebook sent."""
        value, layout = node.value, new.layout
        if node.kind is DATALESS_PARAMETER:
            arrays.overwrite(value, new.open(self._mappings))
            node.kind, node.marks = TENSOR, {}
        elif is_on_device(value):
            self.device.write(value, new.open(temporary))
            self.device_digests[id(value)] = self.device.mark(value), new.digest
        elif (value.dtype, tuple(value.shape)) == (layout.dtype, layout.shape):
            arrays.copy_elements(new.raw(temporary), arrays.raw(value))
            if node.elements:
                node.elements = dataclasses.replace(node.elements, digest=new.digest)
        elif node.kind is TENSOR:
            arrays.overwrite(value, new.open(self._mappings))
            node.elements = new.at(value)
        node.marks = (node.marks or {}) | {Part.ELEMENTS: new.digest}

    def _modules_on_device(self) -> list["torch.nn.Module"]:
        modules = self.modules_held()
        return [module for module in modules if any(map(is_on_device, module.parameters()))]

    def _place(
        self, parcel: Parcel, arrived: Collection[Node], modules: list["torch.nn.Module"]
    ) -> None:
        """Move new tensors to the device, if they were there before or join one of `modules`."""
        parts = {id(t) for module in modules for t in (*module.parameters(), *module.buffers())}
        joining = {node.key: None for node in arrived if id(node.value) in parts}
        for key, placement in (joining | parcel.placements).items():
            node = self.nodes[key]
            if isinstance(placement, tuple):
                node.kind.write(node.value, dict.fromkeys(placement, self.device.own))
            else:
                with self.moving(node.value):
                    self.device.move(node.value, placement)
