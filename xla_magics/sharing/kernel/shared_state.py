"""The kernel's record of what it shares: what a run or a survey must send, and what came back.

A run goes through `plan`, `record_sent`, `record_run` and `come_home`. A survey asks idle cores for
what an ordinary cell is about to read, and goes through `plan_survey` and `record_survey`.
"""

import collections
import sys
import types
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xla_magics.sharing.changes.change_scan import ChangeScan, StaleReason
from xla_magics.sharing.changes.following import IPYTHON_OWN, UNNAMED, Followed, follow
from xla_magics.sharing.changes.heap import Node, reach
from xla_magics.sharing.changes.inventory import Holding, Inventory
from xla_magics.sharing.changes.offers import Changes, Links, Place, find_stale
from xla_magics.sharing.kernel import notes
from xla_magics.sharing.kernel.kernel_heap import Fetch, KernelHeap
from xla_magics.sharing.kernel.ownership import NameOwnership
from xla_magics.sharing.kernel.sending import Sending
from xla_magics.sharing.values.identity import ATOMS, is_users_module
from xla_magics.sharing.values.kinds import Part
from xla_magics.sharing.values.placeholders import UNBOUND, without_placeholders
from xla_magics.source.names import NameUsage

_CHEAP = ATOMS | {types.ModuleType}  # an outdated name of these is refreshed, and not removed


@dataclass
class Plan:
    """What was worked out before a run, and is needed again to record its results."""

    sending: Sending
    names: NameUsage  # what the cell's own code reads and assigns
    scope: Mapping[str, Any]  # the values that its names have in the notebook
    local: Collection[str]  # the variables of the function that runs the cell
    notes: list[str]  # for the user
    uses: frozenset[str]  # the globals that what it assigns may read


class SharedState(NameOwnership):
    """Plans each exchange with the cores, and records its results in the names and the heap.

    It changes the ownership of names only through `NameOwnership`'s public methods.
    """

    def __init__(self, namespace: dict[str, Any], heap: KernelHeap | None = None) -> None:
        super().__init__(heap or KernelHeap(namespace))
        self.has_run = False
        self._was_independent = False  # the latest run had `--independent`
        self._read_by_code: set[str] = set()  # the globals of any function these cores have had

    def plan(
        self,
        names: NameUsage,
        given: Collection[str],
        local: Mapping[str, Any] | None = None,
        source: str | None = None,
    ) -> Plan:
        """Returns the plan for a run of a cell that uses `names`, with its parcel packed.

        The cores provide the `given` names themselves. `local` has the variables of the function
        that runs the cell, and `source` is the cell's text.
        """
        unnamed = self._unnamed_code(names)
        extra = {UNNAMED: unnamed} if unnamed else {}
        local = dict(local or {})
        scope = collections.ChainMap(local, without_placeholders(self.heap.namespace), extra)
        self.notice_rebinding(scope)
        outdated = self.holdings.keys() - self.bound.keys() - self.owned_by_cores() - {*given}
        guesses = {*names.queried, *extra}
        guesses.update(name for name in outdated if type(scope.get(name, UNBOUND)) in _CHEAP)
        if self.setup:  # a library may call what that cell has defined
            guesses.update(self.setup.names.reads, self.setup.names.function_reads)

        def is_withheld(name: str) -> bool:
            return name not in local and self.unset.is_withheld(name, source)

        def find(scan: ChangeScan) -> Followed:
            def source_of(name: str) -> Node | Links | None:
                return None if is_withheld(name) else self.source_of(name, scope, scan)

            found = follow(names, sorted(guesses), given, scope, scan, source_of)
            found.linked += self._touched_under_code()
            return found

        said: list[str] = []
        with Sending(self.heap, find) as sending:
            found = sending.found
            for name in filter(is_withheld, found.uses):
                said += self.unset.check_step(name, found.uses[name], names, name in self.holdings)
            outdated |= sending.pack(names, self.bound)
            sending.parcel.dropped = tuple(outdated - found.boxes.keys())
            sending.parcel.copies = tuple(self.copies())
            said += self.notes_on_names(names, found)
            said += self.notes_on_objects(sending)
        classes = (name for name, box in found.boxes.items() if isinstance(box.value[0], type))
        uses = names.function_reads.union(found.globals, classes, self.globals_used_by(found.uses))
        return Plan(sending, names, scope, local=local.keys(), notes=said, uses=frozenset(uses))

    def record_sent(self, plan: Plan) -> None:
        """Record that the cores have loaded the plan's parcel."""
        plan.sending.commit()
        self.has_run = True
        self._read_by_code |= plan.uses
        self.record_names_sent(plan.sending.found, plan.sending.parcel.dropped, plan.local)
        for node in self.heap.shared():
            node.is_checked = node in self.heap.reached

    def record_run(
        self, plan: Plan, source: str, inventories: Collection[Inventory], independent: bool = False
    ) -> None:
        """Record which names a run has assigned, trained or deleted, from the cores' inventories.

        A variable that only holds a loader's batch does not replace a name of the notebook's own.
        """
        self._was_independent = independent
        self.holdings = _merge_holdings(inventories)
        assigned = {name for core in inventories for name in core.assigned} & self.holdings.keys()
        results = {name for core in inventories for name in core.assigned - core.batch_variables}
        for name in sorted(assigned):
            if name not in results and self._is_the_notebooks_own(name, plan):
                self.leave_to_the_notebook(name)
                continue
            self.record_assignments(plan, source, [name])
            self.record_independence(name, independent)
            if self._replaces_the_notebooks(name, plan):
                self.fall_behind(name, hides=name not in plan.local)
        self.follow_holdings()

    def record_assignments(self, plan: Plan, source: str, names: Iterable[str]) -> None:
        """Record that the cell has assigned these names, or may have."""
        for name in names:
            self.record_assignment(name, plan.scope.get(name, UNBOUND), source, plan.uses)

    def come_home(
        self,
        changes: Sequence[Changes],
        fetch: Fetch,
        independent: bool = False,
        is_everyone: bool = True,
    ) -> tuple[list[Place], list[int]]:
        """Take in the changes that the cores agree on after a run, and mark the rest as stale.

        Returns the fields that were taken, and the keys of the objects that no core needs any more.
        """
        heap = self.heap
        accepted = self._take(changes, find_stale(changes, independent, is_everyone), fetch)
        for name, key in changes[0].boxes.items():  # of a rescue
            if key in heap.nodes:
                self.record_rescued(name, heap.nodes[key])
        self.record_changed_copies({name for core in changes for name in core.changed_copies})
        # An object is gone once all cores can do without it, or one has already forgotten it.
        gone = set.intersection(*(core.unreachable | core.released for core in changes))
        gone = gone.union(*(core.released for core in changes))
        dropped = heap.find(gone)
        for node in dropped:
            node.elements = None  # the cores' mapping of them may have been written
        heap.unshare(dropped)
        if gone:
            self.collect_later()
        return accepted, list(gone)

    def record_restart(self, rewinds: bool = False) -> list[str]:
        self._read_by_code = set()
        return super().record_restart(rewinds)

    def plan_survey(self, names: Iterable[str], nodes: Iterable[Node]) -> Sending:
        """Returns what the cores need before they offer these names and these objects' changes."""
        keys = [key for name in names for key in self.links_of(name).keys]
        linked = [*nodes, *self.heap.find(keys)]
        with Sending(self.heap, lambda scan: Followed(linked=linked)) as sending:
            sending.pack(NameUsage())
        return sending

    def record_survey(
        self, names: Collection[str], changes: Sequence[Changes], fetch: Fetch
    ) -> tuple[list[Place], dict[str, str]]:
        """Take in what the cores agree on in a survey for these names.

        Returns the fields that were taken, and why each of the other names cannot come.
        """
        independent = self._was_independent or any(map(self.is_independent, names))
        stale = find_stale(changes, independent, is_everyone=True)
        boxes = changes[0].boxes
        accepted = self._take(changes, stale, fetch)
        refused = {}
        for name, key in boxes.items():
            if (key, Part.ITEMS) in accepted:
                self.record_arrival(name, self.heap.nodes[key])
            else:
                refused[name] = stale.get((key, Part.ITEMS), StaleReason.CANNOT).value
        if refused:
            self.collect_later()
        not_on_first_core = (name for name in names if name not in boxes)
        return accepted, refused | dict.fromkeys(not_on_first_core, StaleReason.DIFFERS.value)

    def notes_on_objects(self, sending: Sending) -> Iterator[str]:
        """Yields what to tell the user about the objects that are about to be sent."""
        return notes.on_objects(sending, self.bound, self.heap.stale)

    def _unnamed_code(self, names: NameUsage) -> tuple[Any, ...]:
        """Returns the code that a cell may use though no name of the notebook leads to it.

        That is the user's modules that it imports, and what the setup cell may have registered.
        """
        modules = (sys.modules.get(name) for name in sorted(names.imports))
        registered = self.setup.held_by_libraries() if self.setup else ()
        return (*filter(is_users_module, modules), *registered)

    def _touched_under_code(self) -> list[Node]:
        """Returns what ordinary code may have edited, and a function on the cores may read."""
        if not any(node.is_touched for node in self.heap.nodes.values()):
            return []
        boxes = [box for name, box in self.bound.items() if name in self._read_by_code]
        return [node for node in reach(boxes) if node.is_touched]

    def _take(
        self, changes: Sequence[Changes], stale: dict[Place, StaleReason], fetch: Fetch
    ) -> list[Place]:
        """Fetch and apply the changes that are not `stale`, and return those that arrived."""
        boxes = self.current_boxes()
        accepted = self.heap.come_home(changes[0], stale, self.boxes(), fetch)
        if accepted:  # what cannot change in place has come as a new value in its box
            self.heap.namespace.update((name, box.value[0]) for name, box in boxes.items())
        self.record_links(changes)
        return accepted

    def _is_the_notebooks_own(self, name: str, plan: Plan) -> bool:
        """Whether the notebook has a value for a name that no step gave it."""
        return name in plan.local or (name in plan.scope and not self.has_a_steps_value(name))

    def _replaces_the_notebooks(self, name: str, plan: Plan) -> bool:
        """Whether the value that a step assigned to a name should replace the notebook's.

        It should not for the same import, nor for a device, with which the notebook would take the
        TPU.
        """
        if name == "_" or name in IPYTHON_OWN or self.holdings[name].kind == "device":
            return False
        module, attribute = plan.names.imported.get(name, ("", ""))
        imported = sys.modules.get(module)
        if imported and attribute:
            imported = vars(imported).get(attribute)
        return imported is None or imported is not plan.scope.get(name)


def _merge_holdings(inventories: Iterable[Inventory]) -> dict[str, Holding]:
    """Returns each name's holding on the first core that has it, preferring a trained one."""
    holdings: dict[str, Holding] = {}
    for inventory in inventories:
        for name, holding in inventory.holdings.items():
            if name not in holdings or (holding.trained and not holdings[name].trained):
                holdings[name] = holding
    return holdings
