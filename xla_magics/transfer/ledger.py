"""Whose each name is, the notebook's or the cores', and so what the next run must send."""

import collections
import sys
import types
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from xla_magics.base.figures import join_names
from xla_magics.transfer import notes
from xla_magics.transfer.following import UNNAMED, Followed, follow
from xla_magics.transfer.heap import Node, reach
from xla_magics.transfer.home import Fetch, Home
from xla_magics.transfer.look import Why
from xla_magics.transfer.names import Names
from xla_magics.transfer.offers import Changes, Place, find_stale
from xla_magics.transfer.pickling import digest_of
from xla_magics.transfer.sending import Sending
from xla_magics.transfer.setup import Setup
from xla_magics.transfer.sorting import ATOMS, is_code, is_users_module

UNBOUND: Any = object()
_CHEAP = ATOMS | {types.ModuleType}  # an outdated name of these is refreshed, and not removed


@dataclass(frozen=True)
class Holding:
    """A name on a core."""

    kind: str
    device_bytes: int = 0
    trained: bool = False
    updated: bool = False  # trained in the latest run


@dataclass(frozen=True)
class Inventory:
    """What a core holds after a run."""

    holdings: dict[str, Holding] = field(default_factory=dict)
    assigned: frozenset[str] = frozenset()


@dataclass
class _Owned:
    """A name that the cores assigned, or that the notebook has a detached copy of."""

    binding: Any  # what it means in the notebook
    digest: bytes | None = None  # of that, to notice an edit which cannot reach the cores
    source: str | None = None  # of the cell that assigned it
    uses: frozenset[str] = frozenset()  # the globals that its code reads
    spare: Node | None = None  # the box of the cores' value, if the notebook has that too
    is_copy: bool = False
    is_behind: bool = False  # the cores have assigned or trained theirs since
    is_trained: bool = False
    is_lost: bool = False


@dataclass
class Plan:
    sending: Sending
    scope: Mapping[str, Any]
    notes: list[str]
    uses: frozenset[str]  # the globals that what it assigns may read


class Ledger:
    def __init__(self, namespace: dict[str, Any], home: Home | None = None) -> None:
        self.home = home or Home(namespace)
        self.holdings: dict[str, Holding] = {}
        self.bound: dict[str, Node] = {}  # the boxes whose values the cores' names have
        self.setup: Setup | None = None
        self.setup_on_cores: Setup | None = None
        self._followed: dict[str, Node] = {}  # the boxes of the notebook's own names
        self._owned: dict[str, _Owned] = {}
        self._only_on_cores: set[str] = set()  # trained there, and since rebound in the notebook
        self._is_untidy = False

    def plan(
        self, names: Names, given: Collection[str], local: Mapping[str, Any] | None = None
    ) -> Plan:
        """`local` has the variables of the function that runs the cell."""
        imported = filter(is_users_module, map(sys.modules.get, sorted(names.imports)))
        unnamed = (*imported, *(self.setup.held_by_libraries() if self.setup else ()))
        extra = {UNNAMED: unnamed} if unnamed else {}
        scope = collections.ChainMap(dict(local or {}), self.home.namespace, extra)
        self.notice_rebinding(scope)
        outdated = self.holdings.keys() - self.bound.keys() - self.owned_by_cores() - {*given}
        cheap = (name for name in outdated if type(scope.get(name, UNBOUND)) in _CHEAP)
        patched = {*setup.names.reads, *setup.names.function_reads} if (setup := self.setup) else ()
        guesses = sorted({*names.queried, *cheap, *patched, *extra})

        def source_of(name: str) -> Node | Collection[str]:
            if (owned := self._owned.get(name)) and (owned.spare or not owned.is_lost):
                return owned.spare if owned.spare and owned.is_lost else owned.uses
            box = self._followed.get(name)
            return box or (sending.look.box(name, scope[name]) if name in scope else ())

        with Sending(self.home) as sending:
            found = follow(names, guesses, given, scope, sending.look, source_of)
            outdated |= sending.pack(names, found, self.bound)
            sending.parcel.dropped = tuple(outdated - found.boxes.keys())
            said = [*self._notes(names, found), *notes.on_objects(sending, self.bound)]
        own = (self._owned[name].uses for name in found.uses if name in self._owned)
        classes = (name for name, box in found.boxes.items() if isinstance(box.value[0], type))
        uses = frozenset(names.function_reads.union(found.globals, classes, *own))
        return Plan(sending, scope, said, uses)

    def record_sent(self, plan: Plan) -> None:
        plan.sending.commit()
        self._only_on_cores.clear()
        dropped = plan.sending.parcel.dropped
        self.bound = {name: box for name, box in self.bound.items() if name not in dropped}
        for name, box in plan.sending.found.boxes.items():
            if name == UNNAMED:
                self.home.forget([box])
            elif box is self.spare_of(name):
                self.bound[name], self._owned[name].is_lost = box, False
            else:
                self._owned.pop(name, None)
                self.bound[name] = self._followed[name] = box

    def record_run(self, plan: Plan, source: str, inventories: Collection[Inventory]) -> None:
        self.holdings = {}
        for name, holding in (item for each in inventories for item in each.holdings.items()):
            if name not in self.holdings or holding.trained > self.holdings[name].trained:
                self.holdings[name] = holding
        assigned = {name for inventory in inventories for name in inventory.assigned}
        self.record_assignments(plan, source, sorted(assigned & self.holdings.keys()))
        self.bound = {name: box for name, box in self.bound.items() if name in self.holdings}
        for name, owned in list(self._owned.items()):
            if name in self.holdings:
                owned.is_trained = self.holdings[name].trained
                owned.is_behind |= self.holdings[name].updated
            elif not owned.is_lost:
                self._disown(name)

    def record_assignments(self, plan: Plan, source: str, names: Iterable[str]) -> None:
        for name in names:
            self.bound.pop(name, None)
            if (owned := self._owned.get(name)) is None:
                owned = self._owned[name] = _Owned(plan.scope.get(name, UNBOUND))
                owned.digest = digest_of(owned.binding) if name in self._followed else None
            self._is_untidy |= owned.spare is not None
            owned.source, owned.uses, owned.spare = source, plan.uses, None
            owned.is_behind, owned.is_lost = True, False

    def come_home(
        self,
        changes: Sequence[Changes],
        fetch: Fetch,
        independent: bool = False,
        is_everyone: bool = True,
    ) -> tuple[list[Place], list[int]]:
        """Returns what the notebook has taken, and the objects that no core needs any more."""
        home, namespace = self.home, self.home.namespace
        names = [
            n for n, box in self._followed.items() if namespace.get(n, UNBOUND) is box.value[0]
        ]
        stale = find_stale(changes, independent, is_everyone)
        accepted = home.come_home(changes[0], stale, self._boxes(), fetch)
        # What cannot change in place has come as a new value.
        namespace.update((name, self._followed[name].value[0]) for name in names if accepted)
        for name, key in changes[0].rescued.items():
            if key in home.nodes:
                owned = self._owned.setdefault(name, _Owned(namespace.get(name, UNBOUND)))
                owned.spare = home.nodes[key]
        gone = set.intersection(*(each.unreachable | each.released for each in changes))
        gone = gone.union(*(each.released for each in changes))
        for node in (dropped := home.find(gone)):
            node.elements = None  # the cores' mapping of them may have been written
        home.unshare(dropped)
        self._is_untidy |= bool(gone)
        return accepted, list(gone)

    def record_copy(self, name: str, value: Any) -> None:
        """Put a value from the cores in the notebook, without that counting as its write."""
        self.home.namespace[name] = value
        owned = self._owned.setdefault(name, _Owned(value))
        owned.binding, owned.digest = value, digest_of(value)
        owned.is_copy, owned.is_behind = True, False
        if holding := self.holdings.get(name):
            owned.is_trained = holding.trained
        owned.spare = self.bound.get(name, owned.spare)
        self._unfollow(name)

    def record_unset(self, name: str, is_awaited: bool, was_copy: bool) -> None:
        """The cores have dropped it: no earlier copy may pass for this run's."""
        self._disown(name)
        if is_awaited or was_copy:
            self.home.namespace.pop(name, None)

    def record_restart(self, rewinds: bool = False) -> list[str]:
        """The cores are gone. Returns the names that went with them."""
        stale = self.stale_names()
        for name, owned in self._owned.items():
            if owned.spare and (rewinds or (owned.is_copy and name in stale)):  # the copy is newer
                owned.is_lost, owned.spare = False, None
        lost = self.losable_names()
        for name, owned in list(self._owned.items()):
            owned.is_lost = True
            if name == "_" or self.holdings.get(name, Holding("")).kind == "module":
                self._disown(name)
        self.home.record_restart(rewinds)
        self.bound, self.holdings, self._only_on_cores = {}, {}, set()
        self.setup_on_cores, self._is_untidy = None, True
        return lost

    def notice_assignment(self, name: str) -> None:
        """`best = 0` run again binds the very same object."""
        if (owned := self._owned.get(name)) and not (owned.is_copy and owned.is_trained):
            self._disown(name)
        if name in self._followed and hasattr(type(self._followed[name].value[0]), "cache_clear"):
            self._unfollow(name)

    def notice_rebinding(self, scope: Mapping[str, Any] | None = None) -> None:
        scope = self.home.namespace if scope is None else scope
        for name in [n for n, o in self._owned.items() if scope.get(n, UNBOUND) is not o.binding]:
            if name in scope:
                self._disown(name)
            else:  # deleting the notebook's copy spares the cores'
                owned = self._owned[name]
                owned.binding, owned.digest, owned.is_copy = UNBOUND, None, False
        for name, box in list(self._followed.items()):
            if scope.get(name, UNBOUND) is not box.value[0]:
                self._unfollow(name)
        if self._is_untidy:
            registered = self.setup.held_by_libraries() if self.setup else ()
            self.home.collect(self._boxes(), [*scope.values(), *registered])
            self._is_untidy = False

    def spare_of(self, name: str) -> Node | None:
        return owned.spare if (owned := self._owned.get(name)) else None

    def copies(self) -> set[str]:
        return {name for name, owned in self._owned.items() if owned.is_copy}

    def owned_by_cores(self) -> set[str]:
        return {name for name, owned in self._owned.items() if not owned.is_lost}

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

    @property
    def is_ahead(self) -> bool:
        """Whether any name that the notebook has means something newer on the cores."""
        return any(o.is_behind and o.binding is not UNBOUND for o in self._owned.values())

    def take_warning(self, name: str) -> bool:
        """Whether the notebook's value lags behind the cores'. Said once, except of weights."""
        owned, holding = self._owned.get(name), self.holdings.get(name)
        if not (owned and holding and owned.is_behind) or owned.binding is UNBOUND:
            return False
        owned.is_behind = owned.is_trained
        return not is_code(owned.binding)

    def assigning_cells(self) -> dict[str, str]:
        """For each name that a cell set on the cores, lost ones too, that cell's source."""
        return {name: owned.source for name, owned in self._owned.items() if owned.source}

    def _notes(self, names: Names, found: Followed) -> Iterator[str]:
        own = {name: self._owned[name] for name in found.uses if name in self._owned}
        if replaced := [name for name in found.boxes if name in self._only_on_cores]:
            yield f"The notebook's new {join_names(replaced)} replaces the cores' trained copy."
        if kept := [name for name, owned in own.items() if owned.is_lost and owned.spare]:
            yield f"This run continues from {join_names(kept)}, as last kept from the old cores."
        for name, owned in own.items():
            lost = (
                f"The cores' {'trained ' * owned.is_trained}`{name}` was lost when they restarted"
            )
            if not owned.is_lost:
                if owned.digest and owned.digest != (digest := digest_of(owned.binding)):
                    owned.digest = digest  # say it once for each edit
                    yield notes.conflict([name])
            elif owned.spare or found.uses[name].is_guess:
                continue
            elif owned.binding is UNBOUND and name not in names.stores:
                yield f"{lost}. Run the cell that makes it again."
            elif owned.is_copy:
                yield f"{lost}: this run gets the copy that was brought back earlier."
            elif owned.is_trained and owned.binding is not UNBOUND:
                yield f"{lost}: this run gets the notebook's copy, without that training."

    def _boxes(self) -> list[Node]:
        return [*self._followed.values(), *(o.spare for o in self._owned.values() if o.spare)]

    def _disown(self, name: str) -> None:
        if owned := self._owned.pop(name, None):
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
