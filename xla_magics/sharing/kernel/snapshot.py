"""A cell with all that it reads, for a scratch process. Weights go as shapes."""

import builtins
import sys
import tempfile
import types
from dataclasses import dataclass
from typing import Any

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


def new_main_module() -> types.ModuleType:
    """With no `__file__`, `inspect` finds the notebook's source through linecache."""
    module = types.ModuleType("__main__")
    vars(module)["__builtins__"] = builtins
    return module


class _Lender(KernelHeap):
    """The notebook's side of a snapshot. It places each object as the cores have it."""

    def __init__(self, heap: KernelHeap) -> None:
        super().__init__(heap.namespace)
        self._heap = heap
        self._weights: set[Span] = set()

    def add(self, key: int, value: Any, kind: Kind) -> Node:
        node = super().add(key, value, kind)
        node.placement = self._heap.by_id.get(id(value), node).placement
        return node

    def withholds(self, node: Node) -> bool:
        if not (arrays.is_tensor(value := node.value) and empty_weights.is_worth_it(value)):
            return False
        if arrays.is_weight(value) and value.is_cpu:
            self._weights.add(arrays.span_of(value))  # for its `state_dict`
        is_weight = arrays.is_weight(value) or bool(node.placement)
        return is_weight or (value.is_cpu and arrays.span_of(value) in self._weights)

    def mark_elements(self, node: Node) -> tuple[bytes, int]:
        self.withholds(node)
        return b"", 0  # nothing is edited meanwhile, so nothing is compared


class _Borrower(CoreHeap):
    def mark_elements(self, node: Node) -> bytes:
        return UNREAD


@dataclass
class Snapshot:
    """Picklable. Its big buffers stay in the kernel's shared memory until `close`."""

    reads: frozenset[str]  # the cell's names, and those of the functions that it calls
    modules: frozenset[str]
    parcel: Parcel
    sources: tuple[SourceFile, ...]
    settings: Settings
    setup: tuple[Cell, Parcel, Settings] | None

    @classmethod
    def take(cls, shell: Any, source: str, collector: SharedState) -> "Snapshot":
        cell, names = Cell.parse(source)
        shared_state, first = SharedState(collector.heap.namespace, _Lender(collector.heap)), None
        if setup := collector.setup:
            sending = setup.plan(shared_state.heap, GIVEN)
            setup.record_run(shared_state.heap, sending)
            shared_state.setup, first = setup, (setup.cell, sending.parcel, setup.settings)
        sending = shared_state.plan(names, GIVEN).sending
        sending.parcel.shipment.patches.clear()  # they only repeat what the setup cell was given
        files = sending.found.filenames | ({setup.cell.filename} if setup else set())
        return cls(
            frozenset(sending.found.uses),
            frozenset(sending.modules | (setup.names.imports if setup else set())),
            sending.parcel,
            gather_sources(shell, cell, files),
            Settings.capture(),
            first,
        )

    def hold(self) -> None:
        """In the scratch process, before it is confined."""
        for parcel in (self.parcel, *([self.setup[1]] if self.setup else [])):
            segments: list[Any] = parcel.shipment.segments
            for address in segments:
                address.hold()

    def restore(self, device: Device) -> dict[str, Any]:
        """Become the notebook: returns the namespace of a new `__main__`."""
        for source in self.sources:
            source.install()
        main = sys.modules["__main__"] = new_main_module()
        core_heap = _Borrower(vars(main), tempfile.gettempdir(), device)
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
        self.parcel, self.setup = Parcel(), None
