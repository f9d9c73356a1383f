"""A cell with all that it reads, for a scratch process. Weights go as shapes."""

import builtins
import sys
import tempfile
import types
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from xla_magics.transfer import arrays, blanks
from xla_magics.transfer.arrays import Span
from xla_magics.transfer.cell import Cell, SourceFile, gather_sources
from xla_magics.transfer.following import GIVEN
from xla_magics.transfer.heap import Node
from xla_magics.transfer.home import Home
from xla_magics.transfer.ledger import Ledger
from xla_magics.transfer.library_edits import Spot
from xla_magics.transfer.parcel import Parcel
from xla_magics.transfer.replica import UNREAD, Device, Replica
from xla_magics.transfer.settings import Settings


def new_main_module() -> types.ModuleType:
    """With no `__file__`, `inspect` finds the notebook's source through linecache."""
    module = types.ModuleType("__main__")
    vars(module)["__builtins__"] = builtins
    return module


class _Lender(Home):
    """The notebook's side of a snapshot."""

    def __init__(self, namespace: dict[str, Any], on_device: Collection[int]) -> None:
        super().__init__(namespace)
        self._on_device = on_device  # by id
        self._weights: set[Span] = set()

    def withholds(self, value: Any) -> bool:
        if not (arrays.is_tensor(value) and blanks.is_worth_it(value)):
            return False
        if arrays.is_weight(value) and value.is_cpu:
            self._weights.add(arrays.span_of(value))  # for its `state_dict`
        is_weight = arrays.is_weight(value) or id(value) in self._on_device
        return is_weight or (value.is_cpu and arrays.span_of(value) in self._weights)

    def digest_elements(self, node: Node) -> tuple[bytes, int]:
        self.withholds(node.value)
        return b"", 0  # nothing is sent twice, so nothing is compared


class _Borrower(Replica):
    def digest_elements(self, node: Node) -> bytes:
        return UNREAD


@dataclass
class Snapshot:
    """Picklable. Its big buffers stay in the kernel's shared memory until `close`."""

    reads: frozenset[str]  # the cell's names, and those of the functions that it calls
    modules: frozenset[str]
    parcel: Parcel
    sources: tuple[SourceFile, ...]
    settings: Settings

    @classmethod
    def take(
        cls,
        shell: Any,
        source: str,
        cores: Home | None = None,
        edits: Mapping[Spot, Any] | None = None,
    ) -> "Snapshot":
        """`cores` knows which of the notebook's objects the cores hold on the device."""
        cell, names = Cell.parse(source)
        cores = cores or Home({})
        placed = {id(node.value): cores.on_device[node.key] for node in cores.find(cores.on_device)}
        lender = _Lender(shell.user_ns, placed)
        plan = Ledger(shell.user_ns, lender).plan(names, GIVEN, edits=edits)
        parcel, sent = plan.parcel, plan.parcel.shipment.records
        for node in (node for node in lender.nodes.values() if node.key in sent):
            if id(node.value) in placed:
                parcel.on_device[node.key] = placed[id(node.value)]
        for key, label in cores.devices:
            if key in cores.nodes and (found := lender.key_of(cores.nodes[key].value)) in sent:
                parcel.devices.add((found or 0, label))
        return cls(
            reads=frozenset(plan.followed.uses),
            modules=frozenset(plan.modules),
            parcel=parcel,
            sources=gather_sources(shell, cell, plan.filenames),
            settings=Settings.capture({}),
        )

    def hold(self) -> None:
        """In the scratch process, before it is confined."""
        segments: list[Any] = self.parcel.shipment.segments
        for address in segments:
            address.hold()

    def restore(self, device: Device) -> dict[str, Any]:
        """Become the notebook: returns the namespace of a new `__main__`."""
        self.settings.apply(None)
        for source in self.sources:
            source.install()
        main = sys.modules["__main__"] = new_main_module()
        _Borrower(vars(main), tempfile.gettempdir(), device).receive(self.parcel)
        return vars(main)

    def close(self) -> None:
        self.parcel = Parcel()
