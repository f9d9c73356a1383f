"""The `%%tpu_setup` cell, which each side runs for itself: libraries' state does not travel."""

import ast
import types
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from xla_magics.sharing.changes.change_scan import ChangeScan
from xla_magics.sharing.changes.following import Followed, follow
from xla_magics.sharing.changes.heap import Node, reach
from xla_magics.sharing.kernel.kernel_heap import KernelHeap
from xla_magics.sharing.kernel.sending import Sending
from xla_magics.sharing.values.identity import ATOMS, FROM_SETUP, is_code, is_importable, kind_of
from xla_magics.sharing.values.kinds import Part
from xla_magics.sharing.values.pickling import digest_of
from xla_magics.sharing.values.placeholders import without_placeholders
from xla_magics.sharing.values.settings import Settings
from xla_magics.source.cell import Cell
from xla_magics.source.names import NameUsage


@dataclass(eq=False)
class Setup:
    """A `%%tpu_setup` cell that the notebook has run, with what the cores need to run it too.

    On the cores it is a run of its own, before the step. See `CoreHeap.setting_up`.
    """

    cell: Cell
    names: NameUsage
    # The values and settings that it found in the notebook, so that it does the same on the cores.
    inputs: dict[str, Any]
    settings: Settings
    made: dict[str, Any]  # what it assigned there

    def is_like(self, other: "Setup") -> bool:
        """Whether two setup cells have the same code, apart from comments and layout."""
        return ast.dump(ast.parse(self.cell.source)) == ast.dump(ast.parse(other.cell.source))

    def held_by_libraries(self) -> tuple[Any, ...]:
        """Returns the code that it may have registered, which any cell may use unnamed."""
        return tuple(filter(is_code, (*self.inputs.values(), *self.made.values())))

    def plan(self, heap: KernelHeap, given: Collection[str]) -> Sending:
        """Returns what the cores need in order to run it, packed."""
        heap.forget([node for node in heap.nodes.values() if node.kind is FROM_SETUP])
        heap.setup_names = {}
        heap.from_setup = set()
        values = without_placeholders(heap.namespace)
        scope = {n: v for n, v in values.items() if n not in self.made} | self.inputs

        def find(scan: ChangeScan) -> Followed:
            def box_of(name: str) -> Node | None:
                return scan.box(name, scope[name]) if name in scope else None

            return follow(self.names, (), given, scope, scan, box_of)

        with Sending(heap, find) as sending:
            sending.pack(self.names)
            sending.parcel.is_for_setup = True
        return sending

    def record_run(self, heap: KernelHeap, sending: Sending) -> None:
        """Record that the cores have run it.

        Its changes to the notebook's objects must count only once, so the cores get those again.
        """
        sending.commit()
        boxes = sending.found.boxes.values()
        for node in reach(boxes):
            if node.is_shared and node.marks and node not in heap.stale:
                node.send_again(node.marks.keys() - {Part.SHELL})
        heap.forget(boxes)
        made = {n: v for n, v in self.made.items() if type(v) not in ATOMS}
        heap.unshare(heap.nodes_of(made.values()))
        heap.setup_names = {id(value): name for name, value in made.items()}
        heap.from_setup = {id(v) for v in made.values() if _cannot_be_copied(v, heap.namespace)}


def _cannot_be_copied(value: Any, namespace: Mapping[str, Any]) -> bool:
    """Whether a value that the setup cell made has to come from each side's own run.

    An example is `old` in `old = A.f; A.f = new`, since pickle would look for it as `A.f`.
    """
    if isinstance(value, types.ModuleType) or (is_code(value) and is_importable(value)):
        return False
    if callable(value) and kind_of(value, namespace) is None:
        return True
    return type(value).__module__ not in ("builtins", "__main__") and digest_of(value) is None
