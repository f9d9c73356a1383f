"""The notebook's books: what a run or a survey must send, and what it has brought back."""

import collections
import sys
import types
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xla_magics.base.figures import join_names
from xla_magics.sharing.changes.change_scan import ChangeScan, StaleReason
from xla_magics.sharing.changes.following import IPYTHON_OWN, UNNAMED, Followed, follow
from xla_magics.sharing.changes.heap import Node, reach
from xla_magics.sharing.changes.inventory import Inventory
from xla_magics.sharing.changes.offers import Changes, Links, Place, find_stale
from xla_magics.sharing.kernel import notes
from xla_magics.sharing.kernel.kernel_heap import Fetch, KernelHeap
from xla_magics.sharing.kernel.ownership import NameOwnership, OwnedName
from xla_magics.sharing.kernel.sending import Sending
from xla_magics.sharing.values.identity import ATOMS, is_users_module
from xla_magics.sharing.values.kinds import Part
from xla_magics.sharing.values.placeholders import UNBOUND, holds_placeholder, without_placeholders
from xla_magics.source.names import Names

_CHEAP = ATOMS | {types.ModuleType}  # an outdated name of these is refreshed, and not removed


@dataclass
class Plan:
    sending: Sending
    names: Names
    scope: Mapping[str, Any]
    local: Collection[str]  # the variables of the function that runs the cell
    notes: list[str]
    uses: frozenset[str]  # the globals that what it assigns may read


class SharedState(NameOwnership):
    def __init__(self, namespace: dict[str, Any], heap: KernelHeap | None = None) -> None:
        super().__init__(heap or KernelHeap(namespace))
        self.has_run = self._was_independent = False
        self._read_by_code: set[str] = set()  # by any function that these cores have had

    def plan(
        self,
        names: Names,
        given: Collection[str],
        local: Mapping[str, Any] | None = None,
        source: str | None = None,
    ) -> Plan:
        """`local` has the variables of the function that runs the cell, and `source` its text."""
        imported = filter(is_users_module, map(sys.modules.get, sorted(names.imports)))
        unnamed = (*imported, *(self.setup.held_by_libraries() if self.setup else ()))
        extra = {UNNAMED: unnamed} if unnamed else {}
        local = dict(local or {})
        scope = collections.ChainMap(local, without_placeholders(self.heap.namespace), extra)
        self.notice_rebinding(scope)
        outdated = self.holdings.keys() - self.bound.keys() - self.owned_by_cores() - {*given}
        cheap = (name for name in outdated if type(scope.get(name, UNBOUND)) in _CHEAP)
        patched = {*setup.names.reads, *setup.names.function_reads} if (setup := self.setup) else ()
        guesses = sorted({*names.queried, *cheap, *patched, *extra})

        def is_withheld(name: str) -> bool:
            return name not in local and self.unset.is_withheld(name, source)

        def find(scan: ChangeScan) -> Followed:
            def source_of(name: str) -> Node | Links | None:
                return None if is_withheld(name) else self._source(name, scope, scan)

            found = follow(names, guesses, given, scope, scan, source_of)
            found.linked += self._touched_under_code()
            return found

        with Sending(self.heap, find) as sending:
            found, said = sending.found, list[str]()
            for name in filter(is_withheld, found.uses):
                said += self.unset.check_step(name, found.uses[name], names, name in self.holdings)
            outdated |= sending.pack(names, self.bound)
            sending.parcel.dropped = tuple(outdated - found.boxes.keys())
            sending.parcel.copies = tuple(self.copies())
            said += [*self._notes(names, found), *self.notes_on_objects(sending)]
        own = (self._owned[name].uses for name in found.uses if name in self._owned)
        classes = (name for name, box in found.boxes.items() if isinstance(box.value[0], type))
        uses = frozenset(names.function_reads.union(found.globals, classes, *own))
        return Plan(sending, names, scope, local.keys(), said, uses)

    def record_sent(self, plan: Plan) -> None:
        plan.sending.commit()
        self.has_run = True
        self._only_on_cores.clear()
        self._read_by_code |= plan.uses
        found, dropped = plan.sending.found, plan.sending.parcel.dropped
        self.bound = {name: box for name, box in self.bound.items() if name not in dropped}
        for name, box in found.boxes.items():
            owned = self._owned.get(name)
            if name == UNNAMED:
                self.heap.forget([box])
            elif owned and (box is owned.spare or owned.is_rewound):
                self.bound[name], owned.spare, owned.is_lost = box, box, False
            else:
                if owned:
                    self._disown(name)
                self.bound[name] = self._followed[name] = box
                is_read = name not in plan.local and not found.uses[name].is_guess
                if is_read and holds_placeholder(self.heap.namespace, name):
                    self.heap.namespace[name] = box.value[0]  # both sides go on from this one
        for node in self.heap.shared():
            node.is_checked = node in self.heap.reached

    def record_run(
        self, plan: Plan, source: str, inventories: Collection[Inventory], independent: bool = False
    ) -> None:
        self.holdings, self._was_independent = {}, independent
        for name, holding in (item for each in inventories for item in each.holdings.items()):
            if name not in self.holdings or holding.trained > self.holdings[name].trained:
                self.holdings[name] = holding
        assigned = {name for each in inventories for name in each.assigned} & self.holdings.keys()
        results = {name for each in inventories for name in each.assigned - each.batch_variables}
        for name in sorted(assigned):
            if name not in results and self._is_the_notebooks_own(name, plan):
                self._owned.pop(name, None)
                self.bound.pop(name, None)
                continue
            self.record_assignments(plan, source, [name])
            self._owned[name].is_independent = independent
            if self._replaces_the_notebooks(name, plan):
                self._fall_behind(name, hides=name not in plan.local)
        self.bound = {name: box for name, box in self.bound.items() if name in self.holdings}
        for name, owned in list(self._owned.items()):
            if name in self.holdings:
                owned.is_trained = self.holdings[name].trained
                owned.is_behind |= self.holdings[name].updated
            elif not owned.is_lost:
                self._disown(name)

    def record_assignments(self, plan: Plan, source: str, names: Iterable[str]) -> None:
        """The cell has assigned these names, or may have."""
        for name in names:
            self.bound.pop(name, None)
            self.unset.discard(name)
            owned = self._owned.setdefault(name, OwnedName(plan.scope.get(name, UNBOUND)))
            self._is_untidy |= owned.spare is not None
            owned.source, owned.uses, owned.spare = source, plan.uses, None
            owned.held_back, owned.is_lost, owned.is_rewound = None, False, False

    def come_home(
        self,
        changes: Sequence[Changes],
        fetch: Fetch,
        independent: bool = False,
        is_everyone: bool = True,
    ) -> tuple[list[Place], list[int]]:
        """Returns what the notebook has taken, and the objects that no core needs any more."""
        heap = self.heap
        accepted = self._take(changes, find_stale(changes, independent, is_everyone), fetch)
        for name, key in changes[0].boxes.items():  # of a rescue
            if key in heap.nodes:
                binding = without_placeholders(heap.namespace).get(name, UNBOUND)
                self._owned.setdefault(name, OwnedName(binding)).spare = heap.nodes[key]
                self._fall_behind(name, hides=True)
        for name in self.copies() & {name for each in changes for name in each.changed_copies}:
            self._owned[name].is_behind = True
        gone = set.intersection(*(each.unreachable | each.released for each in changes))
        gone = gone.union(*(each.released for each in changes))
        for node in (dropped := heap.find(gone)):
            node.elements = None  # the cores' mapping of them may have been written
        heap.unshare(dropped)
        self._is_untidy |= bool(gone)
        return accepted, list(gone)

    def record_restart(self, rewinds: bool = False) -> list[str]:
        self._read_by_code = set()
        return super().record_restart(rewinds)

    def plan_survey(self, names: Iterable[str], nodes: Iterable[Node]) -> Sending:
        """What the cores need before they offer these names, and their changes to these objects."""
        keys = [key for name in names for key in self._owned[name].links.keys]
        linked = [*nodes, *self.heap.find(keys)]
        with Sending(self.heap, lambda scan: Followed(linked=linked)) as sending:
            sending.pack(Names())
        return sending

    def record_survey(
        self, names: Collection[str], changes: Sequence[Changes], fetch: Fetch
    ) -> tuple[list[Place], dict[str, str]]:
        """Returns what the notebook has taken, and why each of the other names cannot come."""
        independent = self._was_independent or any(self._owned[n].is_independent for n in names)
        stale, boxes = find_stale(changes, independent, True), changes[0].boxes
        accepted, refused = self._take(changes, stale, fetch), {}
        for name, key in boxes.items():
            if (key, Part.ITEMS) not in accepted:
                refused[name] = stale.get((key, Part.ITEMS), StaleReason.CANNOT).value
            elif self.is_behind(name) and name in self._owned and not self._owned[name].held_back:
                self._adopt(name, self.heap.nodes[key])
            else:  # it came for a view's sake, and the name stays the cores'
                self.heap.forget([self.heap.nodes[key]])
        self._is_untidy |= bool(refused)
        return accepted, refused | {
            name: StaleReason.DIFFERS.value for name in names if name not in boxes
        }

    def notes_on_objects(self, sending: Sending) -> Iterator[str]:
        return notes.on_objects(sending, self.bound, self.heap.stale)

    def _source(self, name: str, scope: Mapping[str, Any], scan: ChangeScan) -> Node | Links | None:
        """The box that gives the cores this name, or the links of the value that they have."""
        owned = self._owned.get(name)
        if owned and not owned.is_lost:
            # Code may be held where no search finds it, so its cell's globals must not be missing.
            missing = owned.uses - self.bound.keys() - self._owned.keys()
            return Links(owned.links.keys, owned.links.reads | missing)
        if owned and (owned.spare or owned.is_rewound):
            return owned.spare or scan.box(name, self._replaced[name])
        return self._followed.get(name) or (scan.box(name, scope[name]) if name in scope else None)

    def _touched_under_code(self) -> list[Node]:
        """What ordinary code may have edited, and a function that a library holds may read."""
        if not any(node.is_touched for node in self.heap.nodes.values()):
            return []
        boxes = [box for name, box in self.bound.items() if name in self._read_by_code]
        return [node for node in reach(boxes) if node.is_touched]

    def _notes(self, names: Names, found: Followed) -> Iterator[str]:
        own = {name: self._owned[name] for name in found.uses if name in self._owned}
        if replaced := [name for name in found.boxes if name in self._only_on_cores]:
            yield f"The notebook's new {join_names(replaced)} replaces the cores' trained copy."
        if kept := [name for name, owned in own.items() if owned.is_lost and owned.spare]:
            yield f"This run continues from {join_names(kept)}, as last kept from the old cores."
        if rewound := [n for n, o in own.items() if o.is_lost and o.is_rewound and not o.spare]:
            yield notes.rewound(rewound)
        for name, owned in own.items():
            yield from owned.notes_before_a_run(
                name, found.uses[name].is_guess, name in names.stores
            )

    def _take(
        self, changes: Sequence[Changes], stale: dict[Place, StaleReason], fetch: Fetch
    ) -> list[Place]:
        heap, namespace = self.heap, self.heap.namespace
        names = [
            n for n, box in self._followed.items() if namespace.get(n, UNBOUND) is box.value[0]
        ]
        accepted = heap.come_home(changes[0], stale, self._boxes(), fetch)
        # What cannot change in place has come as a new value.
        namespace.update((name, self._followed[name].value[0]) for name in names if accepted)
        for name, owned in self._owned.items():
            by_core = [each.links[name] for each in changes if name in each.links]
            keys = frozenset(key for links in by_core for key in links.keys)
            reads = frozenset(read for links in by_core for read in links.reads)
            owned.links = Links(keys, reads)
        heap.linked = {key for owned in self._owned.values() for key in owned.links.keys}
        return accepted

    def _is_the_notebooks_own(self, name: str, plan: Plan) -> bool:
        is_hidden = holds_placeholder(self.heap.namespace, name)
        is_a_steps = is_hidden or name in self._replaced or name in self.copies()
        return name in plan.local or (name in plan.scope and not is_a_steps)

    def _replaces_the_notebooks(self, name: str, plan: Plan) -> bool:
        """False for the same import, and for a device: the notebook would take the TPU with it."""
        if name == "_" or name in IPYTHON_OWN or self.holdings[name].kind == "device":
            return False
        module, attribute = plan.names.imported.get(name, ("", ""))
        imported = sys.modules.get(module)
        if imported and attribute:
            imported = vars(imported).get(attribute)
        return imported is None or imported is not plan.scope.get(name)
