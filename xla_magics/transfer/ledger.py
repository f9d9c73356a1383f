"""Whose each name is, the notebook's or the cores', and so what must travel before it is read."""

import collections
import sys
import types
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xla_magics.base.figures import join_names
from xla_magics.transfer import notes
from xla_magics.transfer.following import IPYTHON_OWN, UNNAMED, Followed, follow
from xla_magics.transfer.heap import Node, reach
from xla_magics.transfer.home import Fetch, Home
from xla_magics.transfer.inventory import Holding, Inventory
from xla_magics.transfer.kinds import Part
from xla_magics.transfer.look import Look, Why
from xla_magics.transfer.names import Names
from xla_magics.transfer.offers import Changes, Links, Place, find_stale
from xla_magics.transfer.ownership import Owned
from xla_magics.transfer.pickling import digest_of
from xla_magics.transfer.placeholders import UNBOUND, Placeholder, without_placeholders
from xla_magics.transfer.sending import Sending
from xla_magics.transfer.setup import Setup
from xla_magics.transfer.sorting import ATOMS, is_users_module

_CHEAP = ATOMS | {types.ModuleType}  # an outdated name of these is refreshed, and not removed
_BY_RANK = "was asked for with `--out`, as a list by rank, and has changed on the cores since"


@dataclass
class Plan:
    sending: Sending
    names: Names
    scope: Mapping[str, Any]
    local: Collection[str]  # the variables of the function that runs the cell
    notes: list[str]
    uses: frozenset[str]  # the globals that what it assigns may read


class Ledger:
    def __init__(self, namespace: dict[str, Any], home: Home | None = None) -> None:
        self.home = home or Home(namespace)
        self.holdings: dict[str, Holding] = {}
        self.bound: dict[str, Node] = {}  # the boxes whose values the cores' names have
        self.setup: Setup | None = None
        self.setup_on_cores: Setup | None = None
        self.has_run = False
        self._followed: dict[str, Node] = {}  # the boxes of the notebook's own names
        self._owned: dict[str, Owned] = {}
        # The names whose value is a step's, each with the notebook's own, for a fresh start.
        self._replaced: dict[str, Any] = {}
        self._only_on_cores: set[str] = set()  # trained there, and since rebound in the notebook
        self._read_by_code: set[str] = set()  # by any function that these cores have had
        self._was_independent = self._is_untidy = False

    # Before and after a run

    def plan(
        self, names: Names, given: Collection[str], local: Mapping[str, Any] | None = None
    ) -> Plan:
        """`local` has the variables of the function that runs the cell."""
        imported = filter(is_users_module, map(sys.modules.get, sorted(names.imports)))
        unnamed = (*imported, *(self.setup.held_by_libraries() if self.setup else ()))
        extra = {UNNAMED: unnamed} if unnamed else {}
        local = dict(local or {})
        scope = collections.ChainMap(local, without_placeholders(self.home.namespace), extra)
        self.notice_rebinding(scope)
        outdated = self.holdings.keys() - self.bound.keys() - self.owned_by_cores() - {*given}
        cheap = (name for name in outdated if type(scope.get(name, UNBOUND)) in _CHEAP)
        patched = {*setup.names.reads, *setup.names.function_reads} if (setup := self.setup) else ()
        guesses = sorted({*names.queried, *cheap, *patched, *extra})

        def find(look: Look) -> Followed:
            found = follow(
                names, guesses, given, scope, look, lambda n: self._source(n, scope, look)
            )
            found.linked += self._touched_under_code()
            return found

        with Sending(self.home, find) as sending:
            found = sending.found
            outdated |= sending.pack(names, self.bound)
            sending.parcel.dropped = tuple(outdated - found.boxes.keys())
            sending.parcel.copies = tuple(self.copies())
            said = [*self._notes(names, found), *self.notes_on_objects(sending)]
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
                self.home.forget([box])
            elif owned and (box is owned.spare or owned.is_rewound):
                self.bound[name], owned.spare, owned.is_lost = box, box, False
            else:
                if owned:
                    self._disown(name)
                self.bound[name] = self._followed[name] = box
                is_read = name not in plan.local and not found.uses[name].is_guess
                if is_read and type(self.home.namespace.get(name)) is Placeholder:
                    self.home.namespace[name] = box.value[0]  # both sides go on from this one
        for node in self.home.shared():
            node.is_checked = node in self.home.reached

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
            owned = self._owned.setdefault(name, Owned(plan.scope.get(name, UNBOUND)))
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
        home = self.home
        accepted = self._take(changes, find_stale(changes, independent, is_everyone), fetch)
        for name, key in changes[0].boxes.items():  # of a rescue
            if key in home.nodes:
                binding = without_placeholders(home.namespace).get(name, UNBOUND)
                self._owned.setdefault(name, Owned(binding)).spare = home.nodes[key]
                self._fall_behind(name, hides=True)
        for name in self.copies() & {name for each in changes for name in each.changed_copies}:
            self._owned[name].is_behind = True
        gone = set.intersection(*(each.unreachable | each.released for each in changes))
        gone = gone.union(*(each.released for each in changes))
        for node in (dropped := home.find(gone)):
            node.elements = None  # the cores' mapping of them may have been written
        home.unshare(dropped)
        self._is_untidy |= bool(gone)
        return accepted, list(gone)

    def record_copy(self, name: str, value: Any, is_by_rank: bool = False) -> None:
        """Put a value from the cores in the notebook, without that counting as its write."""
        self.home.namespace[name] = value
        self._replaced.pop(name, None)
        owned = self._owned.setdefault(name, Owned(value))
        owned.binding, owned.digest, owned.placeholder = value, digest_of(value), None
        owned.is_copy, owned.is_behind, owned.is_rewound = True, False, False
        owned.held_back = _BY_RANK if is_by_rank else None
        if holding := self.holdings.get(name):
            owned.is_trained = holding.trained
        owned.spare = self.bound.get(name, owned.spare)
        self._unfollow(name)

    def hold_back(self, name: str, why: str) -> None:
        """`--out` did not bring this name, so the cores' value must not pass for that result."""
        if owned := self._owned.get(name):
            owned.held_back = why

    def record_unset(self, name: str, is_awaited: bool, was_copy: bool) -> None:
        """The cores have dropped it: no earlier run's value may pass for this one's."""
        namespace = self.home.namespace
        if name in self._replaced and type(namespace.get(name)) is not Placeholder:
            namespace[name] = Placeholder(name, UNBOUND)
        self._disown(name)
        if is_awaited or was_copy:
            namespace.pop(name, None)

    def record_restart(self, rewinds: bool = False) -> list[str]:
        """The cores are gone. Returns the names that went with them."""
        self.notice_rebinding()
        stale = self.stale_names()
        for name, owned in self._owned.items():
            if owned.spare and (rewinds or (owned.is_copy and name in stale)):  # the copy is newer
                owned.is_lost, owned.spare = False, None
        lost = self.losable_names()
        for name, owned in list(self._owned.items()):
            owned.is_lost = True
            if name == "_" or self.holdings.get(name, Holding("")).kind == "module":
                self._disown(name)
            elif not owned.spare:
                owned.is_behind = False
                if owned.is_hidden and owned.binding is UNBOUND:
                    self.home.namespace.pop(name)
                    owned.placeholder = None
        if rewinds:
            self._rewind_names()
        self.home.record_restart(rewinds)
        self.bound, self.holdings = {}, {}
        self._only_on_cores, self._read_by_code = set(), set()
        self.setup_on_cores, self._is_untidy = None, True
        return lost

    # Between runs

    def is_behind(self, name: str) -> bool:
        """Whether a step has given the name a value that the notebook does not show."""
        is_hidden = type(self.home.namespace.get(name)) is Placeholder
        return is_hidden or (name in self._owned and self._owned[name].is_behind)

    def take_at_once(self, names: Iterable[str]) -> tuple[list[str], dict[str, str]]:
        """Of names that are behind: those to ask the cores for, and why others cannot come."""
        to_ask, refused = [], {}
        for name in names:
            owned = self._owned.get(name)
            if owned is None or (owned.is_lost and not owned.spare):
                refused[name] = Why.LOST.value
            elif owned.held_back:
                refused[name] = owned.held_back
            elif owned.spare:
                self._adopt(name, owned.spare)
            else:
                to_ask.append(name)
        return to_ask, refused

    def plan_survey(self, names: Iterable[str], nodes: Iterable[Node]) -> Sending:
        """What the cores need before they offer these names, and their changes to these objects."""
        keys = [key for name in names for key in self._owned[name].links.keys]
        linked = [*nodes, *self.home.find(keys)]
        with Sending(self.home, lambda look: Followed(linked=linked)) as sending:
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
                refused[name] = stale.get((key, Part.ITEMS), Why.CANNOT).value
            elif self.is_behind(name) and name in self._owned and not self._owned[name].held_back:
                self._adopt(name, self.home.nodes[key])
            else:  # it came for a view's sake, and the name stays the cores'
                self.home.forget([self.home.nodes[key]])
        self._is_untidy |= bool(refused)
        return accepted, refused | {name: Why.DIFFERS.value for name in names if name not in boxes}

    def notice_assignment(self, name: str) -> None:
        """`best = 0` run again binds the very same object."""
        owned = self._owned.get(name)
        if not (owned and owned.is_copy and owned.is_trained and not owned.is_hidden):
            self._disown(name)
        if name in self._followed and hasattr(type(self._followed[name].value[0]), "cache_clear"):
            self._unfollow(name)

    def notice_rebinding(self, scope: Mapping[str, Any] | None = None) -> None:
        namespace = self.home.namespace
        scope = without_placeholders(namespace) if scope is None else scope
        for name, owned in list(self._owned.items()):
            if owned.is_hidden and namespace.get(name) is not owned.placeholder:
                self._disown(name)
            elif scope.get(name, UNBOUND) is owned.binding:
                continue
            elif name in scope or owned.is_rewound:
                self._disown(name)
            else:  # deleting the notebook's copy spares the cores'
                owned.binding, owned.digest, owned.is_copy = UNBOUND, None, False
                self._replaced.pop(name, None)
        for name, box in list(self._followed.items()):
            if scope.get(name, UNBOUND) is not box.value[0]:
                self._unfollow(name)
                if name not in self._owned:
                    self._replaced.pop(name, None)
        if self._is_untidy:
            registered = self.setup.held_by_libraries() if self.setup else ()
            held = [*scope.values(), *self._replaced.values(), *registered]
            self.home.collect(self._boxes(), held)
            self._is_untidy = False

    # Questions

    def spare_of(self, name: str) -> Node | None:
        return owned.spare if (owned := self._owned.get(name)) else None

    def copies(self) -> set[str]:
        return {name for name, owned in self._owned.items() if owned.is_copy}

    def owned_by_cores(self) -> set[str]:
        return {name for name, owned in self._owned.items() if not owned.is_lost}

    def was_lost(self, name: str) -> bool:
        return name in self._owned and self._owned[name].is_lost

    def stale_names(self) -> dict[str, Why]:
        """The cores' names for what has not come home."""
        boxes = self.bound.items() if self.home.stale else ()
        return {name: why for name, box in boxes if (why := self.home.why_stale(reach([box])))}

    def losable_names(self) -> list[str]:
        """What only the cores have, the trained first."""
        stale = [name for name, why in self.stale_names().items() if why is not Why.REWOUND]
        own = [name for name, o in self._owned.items() if not (o.is_lost or o.spare)]
        held = {name: self.holdings.get(name, Holding("")) for name in (*own, *stale)}
        names = (name for name, holding in held.items() if holding.kind != "module" and name != "_")
        return sorted(names, key=lambda name: not held[name].trained)

    def assigning_cells(self) -> dict[str, str]:
        """For each name that a cell set on the cores, lost ones too, that cell's source."""
        return {name: owned.source for name, owned in self._owned.items() if owned.source}

    def notes_on_objects(self, sending: Sending) -> Iterator[str]:
        return notes.on_objects(sending, self.bound, self.home.stale)

    def _source(self, name: str, scope: Mapping[str, Any], look: Look) -> Node | Links | None:
        """The box that gives the cores this name, or the links of the value that they have."""
        owned = self._owned.get(name)
        if owned and not owned.is_lost:
            # Code may be held where no search finds it, so its cell's globals must not be missing.
            missing = owned.uses - self.bound.keys() - self._owned.keys()
            return Links(owned.links.keys, owned.links.reads | missing)
        if owned and (owned.spare or owned.is_rewound):
            return owned.spare or look.box(name, self._replaced[name])
        return self._followed.get(name) or (look.box(name, scope[name]) if name in scope else None)

    def _touched_under_code(self) -> list[Node]:
        """What ordinary code may have edited, and a function that a library holds may read."""
        if not any(node.is_touched for node in self.home.nodes.values()):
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
        self, changes: Sequence[Changes], stale: dict[Place, Why], fetch: Fetch
    ) -> list[Place]:
        home, namespace = self.home, self.home.namespace
        names = [
            n for n, box in self._followed.items() if namespace.get(n, UNBOUND) is box.value[0]
        ]
        accepted = home.come_home(changes[0], stale, self._boxes(), fetch)
        # What cannot change in place has come as a new value.
        namespace.update((name, self._followed[name].value[0]) for name in names if accepted)
        for name, owned in self._owned.items():
            if links := [each.links[name] for each in changes if name in each.links]:
                owned.links = Links(
                    *(frozenset().union(*part) for part in zip(*links, strict=True))
                )
            else:
                owned.links = Links()
        home.linked = {key for owned in self._owned.values() for key in owned.links.keys}
        return accepted

    def _is_the_notebooks_own(self, name: str, plan: Plan) -> bool:
        is_hidden = type(self.home.namespace.get(name)) is Placeholder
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

    def _fall_behind(self, name: str, hides: bool) -> None:
        """The cores have assigned the name. `hides` is False for a function's variable."""
        owned = self._owned[name]
        owned.is_behind = True
        if hides and not owned.is_hidden:
            self._replaced.setdefault(name, UNBOUND if owned.is_copy else owned.binding)
            owned.placeholder = self.home.namespace[name] = Placeholder(name, owned.binding)
            owned.digest = None

    def _adopt(self, name: str, box: Node) -> None:
        """The cores' value has come home, and is shared from now on."""
        is_lost, value = self._owned.pop(name).is_lost, box.value[0]
        self._unfollow(name)
        self._replaced.setdefault(name, UNBOUND)
        self.home.namespace[name], self._followed[name] = value, box
        if not is_lost:
            self.bound[name] = box

    def _rewind_names(self) -> None:
        """After a fresh start, the cores get what the notebook itself assigned to each name."""
        for name, own in [each for each in self._replaced.items() if each[1] is not UNBOUND]:
            owned = self._owned.get(name)
            if owned and owned.placeholder is not None:
                owned.binding = owned.placeholder.hidden_value = own
                owned.is_copy = False
            else:
                self._unfollow(name)
                value = self.home.namespace[name]
                self._owned[name] = Owned(value, is_copy=True, is_lost=True, is_rewound=True)

    def _boxes(self) -> list[Node]:
        return [*self._followed.values(), *(o.spare for o in self._owned.values() if o.spare)]

    def _disown(self, name: str) -> None:
        """The name is the notebook's again. A placeholder stays only to hide an outdated value."""
        owned, own = self._owned.pop(name, None), self._replaced.pop(name, UNBOUND)
        if type(placeholder := self.home.namespace.get(name)) is Placeholder:
            if own is not UNBOUND:
                placeholder.hidden_value = own
            if placeholder.hidden_value is UNBOUND:
                del self.home.namespace[name]
        if owned:
            if owned.is_trained and not owned.is_lost and not owned.spare:
                self._only_on_cores.add(name)
            self.bound.pop(name, None)
            self._is_untidy |= owned.spare is not None

    def _unfollow(self, name: str) -> None:
        if (box := self._followed.pop(name, None)) and box is not self.spare_of(name):
            if self.bound.pop(name, None) and self.holdings.get(name, Holding("")).trained:
                self._only_on_cores.add(name)
            self._is_untidy |= bool(box.children)
            self.home.forget([box])
