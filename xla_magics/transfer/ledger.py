"""Whose each name is, the notebook's or the cores', and so what the next run must send."""

import collections
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from xla_magics.errors import XlaMagicsError
from xla_magics.transfer import notes
from xla_magics.transfer.following import Followed, follow, loaded_submodules
from xla_magics.transfer.heap import Node, reach
from xla_magics.transfer.home import Home
from xla_magics.transfer.library_edits import Spot
from xla_magics.transfer.names import Names
from xla_magics.transfer.offers import Changes, Place, Verdict, Why
from xla_magics.transfer.owned import UNBOUND, Owned, digest_of
from xla_magics.transfer.parcel import IMPORTS, Parcel
from xla_magics.transfer.sending import Sending
from xla_magics.transfer.shipment import Shipment
from xla_magics.transfer.sorting import ATOMS, is_code, is_users_module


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
class _Followed:
    """A name whose value is the notebook's."""

    binding: Any
    box: Node


@dataclass
class Plan:
    sending: Sending
    followed: Followed
    scope: Mapping[str, Any]
    notes: list[str]
    missing: list[str]  # read, but neither side has them
    modules: set[str]
    uses: frozenset[str]

    @property
    def parcel(self) -> Parcel:
        return self.sending.parcel

    @property
    def filenames(self) -> set[str]:
        return {code.co_filename for code in self.followed.code}


class Ledger:
    def __init__(self, namespace: dict[str, Any], home: Home | None = None) -> None:
        self.home = home or Home(namespace)
        self.holdings: dict[str, Holding] = {}
        self._followed: dict[str, _Followed] = {}
        self._owned: dict[str, Owned] = {}
        self.bound: dict[str, Node] = {}  # the boxes whose values the cores' names have
        self._only_on_cores: set[str] = set()  # trained there, and since rebound in the notebook
        self._is_untidy = False

    def plan(
        self,
        names: Names,
        given: Collection[str],
        local: Mapping[str, Any] | None = None,
        edits: Mapping[Spot, Any] | None = None,
    ) -> Plan:
        """`local` has the variables of the function that runs the cell."""
        edited = {str(spot): value for spot, value in (edits or {}).items()}
        scope = collections.ChainMap(dict(local or {}), self.home.namespace, edited)
        self.notice_rebinding(scope)
        if self._is_untidy:
            self.home.tidy(self.boxes())
            self._is_untidy = False
        sending = Sending(self.home)
        sending.parcel.edits = {str(spot): spot for spot in edits or ()}
        try:
            return self._plan(names, given, scope, sending)
        except BaseException:
            sending.look.close()
            raise

    def record_sent(self, plan: Plan) -> None:
        plan.sending.commit()
        self._only_on_cores.clear()
        self.bound = {n: box for n, box in self.bound.items() if n not in plan.parcel.dropped}
        for name, box in plan.followed.boxes.items():
            if name == IMPORTS or name in plan.parcel.edits:
                self.home.forget([box])
                continue
            self.bound[name] = box
            if name in self._owned and self._owned[name].spare is box:
                self._owned[name].is_lost = False
            else:
                self._owned.pop(name, None)
                self._followed[name] = _Followed(box.value[0], box)

    def record_run(self, plan: Plan, source: str, inventories: Collection[Inventory]) -> None:
        self.holdings = {}
        for inventory in inventories:
            for name, holding in inventory.holdings.items():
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
                owned = self._owned[name] = Owned(plan.scope.get(name, UNBOUND))
                owned.digest = digest_of(owned.binding) if name in self._followed else None
            owned.source, owned.uses = source, plan.uses
            owned.is_behind, owned.is_lost = True, False
            self._set_spare(owned, None)

    def come_home(
        self,
        changes: Sequence[Changes],
        fetch: Callable[[list[Place]], Shipment | None],
        independent: bool = False,
        is_everyone: bool = True,
    ) -> Verdict:
        """`fetch` asks the first of these cores for what they agree on."""
        home, namespace = self.home, self.home.namespace
        verdict = home.judge(changes, self.boxes(), independent, is_everyone)
        if verdict.accepted:
            home.receive(verdict, fetch(verdict.accepted))
        home.settle(changes, verdict)
        self._is_untidy |= bool(verdict.forgotten)
        for name, followed in self._followed.items():  # what cannot change in place comes as new
            if namespace.get(name, UNBOUND) is followed.binding is not followed.box.value[0]:
                namespace[name] = followed.binding = followed.box.value[0]
        verdict.rescued = {name: key for name, key in verdict.rescued.items() if key in home.nodes}
        for name, key in verdict.rescued.items():
            owned = self._owned.setdefault(name, Owned(namespace.get(name, UNBOUND)))
            self._set_spare(owned, home.nodes[key])
        return verdict

    def record_copy(self, name: str, value: Any) -> None:
        """Put a value from the cores in the notebook, without that counting as its write."""
        self.home.namespace[name] = value
        owned = self._owned.setdefault(name, Owned(value))
        owned.binding, owned.digest = value, digest_of(value)
        owned.is_copy, owned.is_behind = True, False
        if holding := self.holdings.get(name):
            owned.is_trained = holding.trained
        self._set_spare(owned, self.bound.get(name, owned.spare))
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
                owned.is_lost = False
                self._set_spare(owned, None)
        lost = self.losable_names()
        for name, owned in list(self._owned.items()):
            owned.is_lost = True
            if name == "_" or self.holdings.get(name, Holding("")).kind == "module":
                self._disown(name)
        self.home.record_restart(rewinds)
        self.bound, self.holdings, self._only_on_cores, self._is_untidy = {}, {}, set(), True
        return lost

    def notice_assignment(self, name: str) -> None:
        """`best = 0` run again binds the very same object."""
        if (owned := self._owned.get(name)) and not (owned.is_copy and owned.is_trained):
            self._disown(name)
        if name in self._followed and hasattr(type(self._followed[name].binding), "cache_clear"):
            self._unfollow(name)

    def notice_rebinding(self, scope: Mapping[str, Any] | None = None) -> None:
        scope = self.home.namespace if scope is None else scope
        for name in [n for n, o in self._owned.items() if scope.get(n, UNBOUND) is not o.binding]:
            if name in scope:
                self._disown(name)
            else:  # deleting the notebook's copy spares the cores'
                owned = self._owned[name]
                owned.binding, owned.digest, owned.is_copy = UNBOUND, None, False
        for name in [
            n for n, f in self._followed.items() if scope.get(n, UNBOUND) is not f.binding
        ]:
            self._unfollow(name)

    def boxes(self) -> list[Node]:
        spares = (owned.spare for owned in self._owned.values() if owned.spare)
        return [*(followed.box for followed in self._followed.values()), *spares]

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

    def _plan(
        self, names: Names, given: Collection[str], scope: Mapping[str, Any], sending: Sending
    ) -> Plan:
        look, edits = sending.look, sending.parcel.edits

        def source_of(name: str) -> Node | Collection[str]:
            if (owned := self._owned.get(name)) and not owned.is_lost:
                return owned.uses
            if owned and owned.spare:
                return owned.spare
            if name in self._followed:
                return self._followed[name].box
            return look.box(name, scope[name]) if name in scope else ()

        outdated = self.holdings.keys() - self.bound.keys() - self.owned_by_cores() - {*given}
        cheap = sorted(name for name in outdated if type(scope.get(name, UNBOUND)) in ATOMS)
        guesses = [*sorted(names.queried), *cheap, *edits]
        found = follow(names, guesses, given, scope, look, source_of)
        imported = filter(is_users_module, map(sys.modules.get, sorted(names.imports)))
        if modules := tuple(imported):
            found.boxes[IMPORTS] = look.box(IMPORTS, modules)
            look.visit([found.boxes[IMPORTS]])
        sending.find_blocked()
        unsent: dict[Spot, str] = {}
        for name, box in (self.bound | found.boxes).items():
            if problem := sending.problem_with(box):
                use = found.uses.get(name)
                if use and not use.is_guess and name not in names.stores:  # else it makes its own
                    raise XlaMagicsError(
                        f"`{name}` ({use.place}) cannot be sent to the cores: {problem}. "
                        "Create it inside this cell."
                    )
                found.boxes.pop(name, None)
                outdated |= {name}
                if name in edits:
                    unsent[edits[name]] = problem
        sending.parcel.edits = {name: spot for name, spot in edits.items() if name in found.boxes}
        sending.pack(found.boxes)
        submodules = loaded_submodules(self.home.modules, names.attributes | found.attributes)
        sending.parcel.submodules = tuple(sorted(submodules))
        sending.parcel.dropped = tuple(outdated - found.boxes.keys())
        own = {name: self._owned[name] for name in found.uses if name in self._owned}
        return Plan(
            sending,
            found,
            scope,
            notes=[
                *notes.on_unsent_edits(unsent),
                *notes.on_names(names, found, own, self._only_on_cores),
                *notes.on_objects(sending, self.home, self.bound | found.boxes, found.boxes),
            ],
            missing=[name for name in found.uses if name not in scope and name not in own],
            modules=self.home.modules | submodules | names.imports,
            uses=frozenset(
                names.function_reads.union(
                    found.globals,
                    *(owned.uses for owned in own.values()),
                    (name for name, box in found.boxes.items() if isinstance(box.value[0], type)),
                )
            ),
        )

    def _disown(self, name: str) -> None:
        if owned := self._owned.pop(name, None):
            if owned.is_trained and not owned.is_lost and not owned.spare:
                self._only_on_cores.add(name)
            self.bound.pop(name, None)
            self._set_spare(owned, None)

    def _unfollow(self, name: str) -> None:
        if name in self._followed:
            box = self._followed.pop(name).box
            if box is not self.spare_of(name):
                is_trained = self.holdings.get(name, Holding("")).trained
                if self.bound.pop(name, None) and is_trained:
                    self._only_on_cores.add(name)
                self._drop(box)

    def _set_spare(self, owned: Owned, box: Node | None) -> None:
        old, owned.spare = owned.spare, box
        if old and old is not box:
            self._drop(old)

    def _drop(self, box: Node) -> None:
        self.home.drop(box)
        self._is_untidy = True
