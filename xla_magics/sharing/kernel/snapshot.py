"""A cell with all that it reads, for a scratch process. Weights go as shapes."""

import builtins
import sys
import tempfile
import types
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from xla_magics.errors import XlaMagicsError
from xla_magics.sharing.changes.following import GIVEN
from xla_magics.sharing.changes.heap import Node
from xla_magics.sharing.changes.shipment import Parcel
from xla_magics.sharing.core.core_heap import UNREAD, CoreHeap, Device
from xla_magics.sharing.kernel.kernel_heap import KernelHeap
from xla_magics.sharing.kernel.shared_state import SharedState
from xla_magics.sharing.values import arrays, empty_weights
from xla_magics.sharing.values.arrays import Span
from xla_magics.sharing.values.kinds import Kind
from xla_magics.sharing.values.settings import Settings
from xla_magics.source.cell import Cell, SourceFile, gather_sources

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


def new_main_module() -> types.ModuleType:
    """Returns an empty `__main__` module for the notebook's code to run in.

    It has no `__file__`, so that `inspect` finds the notebook's source through linecache.
    """
    module = types.ModuleType("__main__")
    vars(module)["__builtins__"] = builtins
    return module


class _SnapshotKernelHeap(KernelHeap):
    """The notebook's side of a snapshot. It places each object as the real cores have it."""

    def __init__(self, heap: KernelHeap) -> None:
        super().__init__(heap.namespace)
        self._heap = heap
        self._weights: set[Span] = set()  # the memories of the weights met so far

    def add(self, key: int, value: Any, kind: Kind) -> Node:
        node = super().add(key, value, kind)
        node.placement = self._heap.by_id.get(id(value), node).placement
        return node

    def withholds(self, node: Node) -> bool:
        """Whether a tensor goes as an empty weight: a large one that is or shares a weight."""
        value = node.value
        if not (arrays.is_tensor(value) and empty_weights.may_be_empty(value)):
            return False
        if arrays.is_weight(value) and value.is_cpu:
            self._weights.add(arrays.span_of(value))  # a `state_dict` has views of it
        is_weight = arrays.is_weight(value) or bool(node.placement)
        return is_weight or (value.is_cpu and arrays.span_of(value) in self._weights)

    def mark_elements(self, node: Node) -> tuple[bytes, int]:
        self.withholds(node)  # to note each weight's memory before any is packed
        return b"", 0  # nothing is edited meanwhile, so nothing is compared


class _ScratchHeap(CoreHeap):
    """The scratch process's side of a snapshot. Nothing goes home, so it hashes no elements."""

    def mark_elements(self, node: Node) -> bytes:
        return UNREAD


@dataclass
class Snapshot:
    """A cell's objects, sources and settings, from which a scratch process imitates the notebook.

    It can be pickled. Its big buffers stay in the kernel's shared memory until `close`.
    """

    reads: frozenset[str]  # the cell's names, and those of the functions that it calls
    modules: frozenset[str]  # that it is likely to import
    parcel: Parcel
    sources: tuple[SourceFile, ...]
    settings: Settings
    setup: tuple[Cell, Parcel, Settings] | None  # the `%%tpu_setup` cell, with what it needs

    @classmethod
    def take(cls, shell: "InteractiveShell", source: str, notebook: SharedState) -> "Snapshot":
        """Returns the snapshot for a cell, made with a heap of its own beside `notebook`'s."""
        cell, names = Cell.parse(source)
        shared_state = SharedState(notebook.heap.namespace, _SnapshotKernelHeap(notebook.heap))
        setup = notebook.setup
        setup_run = None
        if setup:
            sending = setup.plan(shared_state.heap, GIVEN)
            setup.record_run(shared_state.heap, sending)
            shared_state.setup = setup
            setup_run = setup.cell, sending.parcel, setup.settings
        sending = shared_state.plan(names, GIVEN).sending
        sending.parcel.shipment.patches.clear()  # they only repeat what the setup cell was given
        files = sending.found.filenames | ({setup.cell.filename} if setup else set())
        return cls(
            reads=frozenset(sending.found.uses),
            modules=frozenset(sending.modules | (setup.names.imports if setup else set())),
            parcel=sending.parcel,
            sources=gather_sources(shell, cell, files),
            settings=Settings.capture(),
            setup=setup_run,
        )

    def hold(self) -> None:
        """Open the kernel's shared memory. The scratch process does so before it is confined."""
        parcels = [self.parcel]
        if self.setup:
            _, setup_parcel, _ = self.setup
            parcels.append(setup_parcel)
        for parcel in parcels:
            segments: list[Any] = parcel.shipment.segments  # each has unpickled as an `Address`
            for address in segments:
                address.hold()

    def restore(self, device: Device) -> dict[str, Any]:
        """Rebuild the notebook's objects in a new `__main__`, and return its namespace."""
        for source in self.sources:
            source.install()
        main = sys.modules["__main__"] = new_main_module()
        core_heap = _ScratchHeap(vars(main), tempfile.gettempdir(), device)
        if self.setup:
            cell, parcel, settings = self.setup
            settings.apply(None)
            core_heap.receive(parcel)
            try:
                with core_heap.setting_up(parcel):
                    exec(cell.compile(), vars(main))
            except Exception as error:
                raise XlaMagicsError(f"The `%%tpu_setup` cell failed: {error!r}") from None
        self.settings.apply(None)
        core_heap.receive(self.parcel)
        return vars(main)

    def close(self) -> None:
        """Let go of the shared memory."""
        self.parcel = Parcel()
        self.setup = None
