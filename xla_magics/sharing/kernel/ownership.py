"""Whose each name is, the notebook's or the cores', and which of them has its latest value."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from xla_magics.base.figures import join_names
from xla_magics.sharing.changes.change_scan import ChangeScan, StaleReason
from xla_magics.sharing.changes.following import UNNAMED, Followed
from xla_magics.sharing.changes.heap import Node, reach
from xla_magics.sharing.changes.inventory import Holding
from xla_magics.sharing.changes.offers import Changes, Links
from xla_magics.sharing.kernel import notes
from xla_magics.sharing.kernel.kernel_heap import KernelHeap
from xla_magics.sharing.kernel.owned_name import OwnedName
from xla_magics.sharing.kernel.setup import Setup
from xla_magics.sharing.kernel.unset import UnsetNames
from xla_magics.sharing.values.pickling import digest_of
from xla_magics.sharing.values.placeholders import (
    UNBOUND,
    Placeholder,
    holds_placeholder,
    without_placeholders,
)
from xla_magics.source.names import NameUsage

_BY_RANK = "was asked for with `--out`, as a list by rank, and has changed on the cores since"
_UNSET = "is unset, since the budget ended the step that was to assign it"


class NameOwnership:
    """Records whose each name is, and which side has its latest value.

    A name is *followed* while the cores have the notebook's value, and *owned* while the cores have
    a value of their own. An owned name is *behind* while the notebook does not show that value, and
    is then usually hidden by a placeholder. Once its value has come home, it is followed again.
    """

    def __init__(self, heap: KernelHeap) -> None:
        self.heap = heap
        self.holdings: dict[str, Holding] = {}  # all the names on the cores
        self.bound: dict[str, Node] = {}  # the boxes whose values the cores' names have
        self.unset = UnsetNames(heap.namespace)
        self.setup: Setup | None = None  # the notebook's latest `%%tpu_setup` cell
        self.setup_on_cores: Setup | None = None  # the one that these cores have run
        self._followed: dict[str, Node] = {}  # the boxes of the notebook's own names
        self._owned: dict[str, OwnedName] = {}
        # The names whose value is a step's, each with the notebook's own, for a fresh start.
        self._replaced: dict[str, Any] = {}
        self._only_on_cores: set[str] = set()  # trained there, and since rebound in the notebook
        self._needs_collecting = False  # the heap may hold objects that nothing else does

    def record_copy(self, name: str, value: Any, is_by_rank: bool = False) -> None:
        """Put a detached copy from the cores in the notebook, without that counting as its edit."""
        self.heap.namespace[name] = value
        self._replaced.pop(name, None)
        owned = self._owned.setdefault(name, OwnedName(value))
        owned.binding = value
        owned.digest = digest_of(value)
        owned.placeholder = None
        owned.is_copy = True
        owned.is_behind = False
        owned.is_rewound = False
        owned.held_back = _BY_RANK if is_by_rank else None
        if holding := self.holdings.get(name):
            owned.is_trained = holding.trained
        owned.spare = self.bound.get(name, owned.spare)
        self._unfollow(name)

    def record_names_sent(
        self, found: Followed, dropped: Collection[str], local: Collection[str]
    ) -> None:
        """Record that the cores have got the names in `found`, and have deleted those `dropped`.

        `local` has the variables of the function that runs the cell.
        """
        self._only_on_cores.clear()
        self.bound = {name: box for name, box in self.bound.items() if name not in dropped}
        for name, box in found.boxes.items():
            owned = self._owned.get(name)
            if name == UNNAMED:
                self.heap.forget([box])
            elif owned and (box is owned.spare or owned.is_rewound):
                self.bound[name] = owned.spare = box
                owned.is_lost = False
            else:
                if owned:
                    self._disown(name)
                self.bound[name] = self._followed[name] = box
                is_read = name not in local and not found.uses[name].is_guess
                if is_read and holds_placeholder(self.heap.namespace, name):
                    self.heap.namespace[name] = box.value[0]  # both sides go on from this one

    def record_assignment(self, name: str, binding: Any, source: str, uses: frozenset[str]) -> None:
        """Record that a step has assigned a name, or may have. `OwnedName` explains the rest."""
        self.bound.pop(name, None)
        self.unset.discard(name)
        owned = self._owned.setdefault(name, OwnedName(binding))
        self._needs_collecting |= owned.spare is not None
        owned.source = source
        owned.uses = uses
        owned.spare = None
        owned.held_back = None
        owned.is_lost = False
        owned.is_rewound = False

    def record_independence(self, name: str, independent: bool) -> None:
        """Record whether the step that assigned an owned name ran with `--independent`."""
        self._owned[name].is_independent = independent

    def leave_to_the_notebook(self, name: str) -> None:
        """Ignore the cores' value of a name, so that they get the notebook's when they read it."""
        self._owned.pop(name, None)
        self.bound.pop(name, None)

    def fall_behind(self, name: str, hides: bool) -> None:
        """Record that the cores have a newer value for an owned name than the notebook has.

        With `hides`, a placeholder takes the place of the notebook's. That is not done for a
        function's variable.
        """
        owned = self._owned[name]
        owned.is_behind = True
        if hides and not owned.is_hidden:
            self._replaced.setdefault(name, UNBOUND if owned.is_copy else owned.binding)
            owned.placeholder = self.heap.namespace[name] = Placeholder(name, owned.binding)
            owned.digest = None

    def follow_holdings(self) -> None:
        """Bring the names in line with `holdings`: a run may have trained or deleted some."""
        self.bound = {name: box for name, box in self.bound.items() if name in self.holdings}
        for name, owned in list(self._owned.items()):
            if name in self.holdings:
                owned.is_trained = self.holdings[name].trained
                owned.is_behind |= self.holdings[name].updated
            elif not owned.is_lost:
                self._disown(name)

    def record_rescued(self, name: str, box: Node) -> None:
        """Keep a value that was rescued from the cores, until the name is next read."""
        binding = without_placeholders(self.heap.namespace).get(name, UNBOUND)
        self._owned.setdefault(name, OwnedName(binding)).spare = box
        self.fall_behind(name, hides=True)

    def record_changed_copies(self, names: set[str]) -> None:
        """Record that the cores have changed these names, so the notebook's copies are behind."""
        for name in self.copies() & names:
            self._owned[name].is_behind = True

    def record_arrival(self, name: str, box: Node) -> None:
        """Give the notebook the value that a survey has brought, if the name was waiting for it."""
        if self.is_behind(name) and name in self._owned and not self._owned[name].held_back:
            self._adopt(name, box)
        else:  # it came for a view's sake, and the name stays the cores'
            self.heap.forget([box])

    def record_links(self, changes: Sequence[Changes]) -> None:
        """Record what each owned name leads to, on any core."""
        for name, owned in self._owned.items():
            by_core = [core.links[name] for core in changes if name in core.links]
            keys = frozenset(key for links in by_core for key in links.keys)
            reads = frozenset(read for links in by_core for read in links.reads)
            owned.links = Links(keys, reads)
        self.heap.linked = {key for owned in self._owned.values() for key in owned.links.keys}

    def collect_later(self) -> None:
        """Have the next `notice_rebinding` free the objects that only the heap still holds."""
        self._needs_collecting = True

    def hold_back(self, name: str, why: str) -> None:
        """Keep a name from coming home by itself, as when `--out` has failed to bring it."""
        if owned := self._owned.get(name):
            owned.held_back = why

    def record_unset(self, name: str, is_awaited: bool, was_copy: bool) -> None:
        """Record that the cores have dropped a name, so that no older value passes for this run's.

        The notebook's name is deleted if the user was waiting for it, or if it held a copy.
        """
        namespace = self.heap.namespace
        if name in self._replaced and not holds_placeholder(namespace, name):
            namespace[name] = Placeholder(name, UNBOUND)
        self._disown(name)
        if is_awaited or was_copy:
            namespace.pop(name, None)

    def withhold(self, name: str, source: str, on_kept: str) -> None:
        """Forbid reading a name's older value, since a budget kept this cell from assigning it."""
        placeholder = self.unset.add(name, source, on_kept)
        if placeholder is not None and name in self._owned:
            self._owned[name].placeholder = placeholder

    def record_restart(self, rewinds: bool = False) -> list[str]:
        """Record that the cores are gone, and return the names that were lost with them.

        With `rewinds`, as for `--fresh`, the next cores start from the notebook's own values.
        """
        self.notice_rebinding()
        stale = self.stale_names()
        for name, owned in self._owned.items():
            if owned.spare and (rewinds or (owned.is_copy and name in stale)):  # the copy is newer
                owned.is_lost = False
                owned.spare = None
        lost = self.losable_names()
        for name, owned in list(self._owned.items()):
            owned.is_lost = True
            if name == "_" or self.holdings.get(name, Holding("")).kind == "module":
                self._disown(name)
            elif not owned.spare:
                owned.is_behind = False
                if owned.is_hidden and owned.binding is UNBOUND:
                    self.heap.namespace.pop(name)
                    owned.placeholder = None
        if rewinds:
            self._rewind_names()
        self.heap.record_restart(rewinds)
        self.bound = {}
        self.holdings = {}
        self._only_on_cores = set()
        self.setup_on_cores = None
        self._needs_collecting = True
        return lost

    def is_behind(self, name: str) -> bool:
        """Whether a step has given the name a value that the notebook does not show."""
        is_hidden = holds_placeholder(self.heap.namespace, name)
        return is_hidden or (name in self._owned and self._owned[name].is_behind)

    def take_spares(self, names: Iterable[str]) -> tuple[list[str], dict[str, str]]:
        """Give the notebook those of these names whose values it holds already, as spares.

        Of the others, it returns the names to ask the cores for, and why the rest cannot come.
        """
        to_ask: list[str] = []
        refused: dict[str, str] = {}
        for name in names:
            owned = self._owned.get(name)
            if name in self.unset:
                refused[name] = _UNSET
            elif owned is None or (owned.is_lost and not owned.spare):
                refused[name] = StaleReason.LOST.value
            elif owned.held_back:
                refused[name] = owned.held_back
            elif owned.spare:
                self._adopt(name, owned.spare)
            else:
                to_ask.append(name)
        return to_ask, refused

    def notice_assignment(self, name: str) -> None:
        """Take a name back from the cores, since the notebook has assigned it.

        `notice_rebinding` would miss `best = 0` run again, which binds the very same object.
        """
        owned = self._owned.get(name)
        is_a_trained_copy = owned and owned.is_copy and owned.is_trained and not owned.is_hidden
        if not is_a_trained_copy:
            self._disown(name)
        if name in self._followed and hasattr(type(self._followed[name].value[0]), "cache_clear"):
            self._unfollow(name)  # the cores get the function anew, with an empty cache

    def notice_rebinding(self, scope: Mapping[str, Any] | None = None) -> None:
        """Catch up with the names that the notebook has rebound or deleted, and free memory."""
        namespace = self.heap.namespace
        self.unset.discard_assigned()
        scope = without_placeholders(namespace) if scope is None else scope
        for name, owned in list(self._owned.items()):
            if owned.is_hidden and namespace.get(name) is not owned.placeholder:
                self._disown(name)
            elif scope.get(name, UNBOUND) is owned.binding:
                continue
            elif name in scope or owned.is_rewound:
                self._disown(name)
            else:  # deleting the notebook's copy spares the cores'
                owned.binding = UNBOUND
                owned.digest = None
                owned.is_copy = False
                self._replaced.pop(name, None)
        for name, box in list(self._followed.items()):
            if scope.get(name, UNBOUND) is not box.value[0]:
                self._unfollow(name)
                if name not in self._owned:
                    self._replaced.pop(name, None)
        if self._needs_collecting:
            registered = self.setup.held_by_libraries() if self.setup else ()
            held = [*scope.values(), *self._replaced.values(), *registered]
            self.heap.collect(self.boxes(), held)
            self._needs_collecting = False

    def spare_of(self, name: str) -> Node | None:
        """Returns the box of the cores' value of an owned name, if the notebook has that too."""
        return owned.spare if (owned := self._owned.get(name)) else None

    def copies(self) -> set[str]:
        """Returns the names for which the notebook has a detached copy of the cores' value."""
        return {name for name, owned in self._owned.items() if owned.is_copy}

    def owned_by_cores(self) -> set[str]:
        return {name for name, owned in self._owned.items() if not owned.is_lost}

    def has_come_home(self, name: str) -> bool:
        """Whether a name holds a step's value that has come home."""
        return name in self._replaced and name not in self._owned

    def was_lost(self, name: str) -> bool:
        return name in self._owned and self._owned[name].is_lost

    def stale_names(self) -> dict[str, StaleReason]:
        """Returns the cores' names that hold a change which has not come home, each with why."""
        if not self.heap.stale:
            return {}
        reasons = {name: self.heap.why_stale(reach([box])) for name, box in self.bound.items()}
        return {name: why for name, why in reasons.items() if why}

    def losable_names(self) -> list[str]:
        """Returns the names whose latest values only the cores have, the trained ones first."""
        stale = [name for name, why in self.stale_names().items() if why is not StaleReason.REWOUND]
        own = [name for name, o in self._owned.items() if not (o.is_lost or o.spare)]
        held = {name: self.holdings.get(name, Holding("")) for name in (*own, *stale)}
        names = (name for name, holding in held.items() if holding.kind != "module" and name != "_")
        return sorted(names, key=lambda name: not held[name].trained)

    def assigning_cells(self) -> dict[str, str]:
        """Returns the source of the cell that assigned each owned name, lost ones too."""
        return {name: owned.source for name, owned in self._owned.items() if owned.source}

    def boxes(self) -> list[Node]:
        """Returns the boxes of the followed names, and the spares of the owned ones."""
        spares = (owned.spare for owned in self._owned.values() if owned.spare)
        return [*self._followed.values(), *spares]

    def current_boxes(self) -> dict[str, Node]:
        """Returns the boxes of the followed names that the notebook has not rebound since."""
        namespace = self.heap.namespace
        return {
            name: box
            for name, box in self._followed.items()
            if namespace.get(name, UNBOUND) is box.value[0]
        }

    def has_a_steps_value(self, name: str) -> bool:
        """Whether a name in the notebook holds a step's value, a copy of one, or a placeholder."""
        is_hidden = holds_placeholder(self.heap.namespace, name)
        return is_hidden or name in self._replaced or name in self.copies()

    def is_independent(self, name: str) -> bool:
        """Whether the step that assigned an owned name ran with `--independent`."""
        return self._owned[name].is_independent

    def links_of(self, name: str) -> Links:
        """Returns what an owned name leads to on the cores."""
        return self._owned[name].links

    def globals_used_by(self, names: Iterable[str]) -> set[str]:
        """Returns the globals read by the code of the cells that assigned any of these names."""
        return {used for name in names if name in self._owned for used in self._owned[name].uses}

    def source_of(
        self, name: str, scope: Mapping[str, Any], scan: ChangeScan
    ) -> Node | Links | None:
        """Returns the box that gives the cores a name, or the links of the value that they have."""
        owned = self._owned.get(name)
        if owned and not owned.is_lost:
            # Code may be held where no search finds it, so its cell's globals must not be missing.
            missing = owned.uses - self.bound.keys() - self._owned.keys()
            return Links(owned.links.keys, owned.links.reads | missing)
        if owned and (owned.spare or owned.is_rewound):
            return owned.spare or scan.box(name, self._replaced[name])
        if name in self._followed:
            return self._followed[name]
        return scan.box(name, scope[name]) if name in scope else None

    def notes_on_names(self, names: NameUsage, found: Followed) -> Iterator[str]:
        """Yields what to tell the user about the names that a run is about to read."""
        read = {name: self._owned[name] for name in found.uses if name in self._owned}
        lost = {name: owned for name, owned in read.items() if owned.is_lost}
        if replaced := [name for name in found.boxes if name in self._only_on_cores]:
            yield f"The notebook's new {join_names(replaced)} replaces the cores' trained copy."
        if kept := [name for name, owned in lost.items() if owned.spare]:
            yield f"This run continues from {join_names(kept)}, as last kept from the old cores."
        if rewound := [
            name for name, owned in lost.items() if owned.is_rewound and not owned.spare
        ]:
            yield notes.rewound(rewound)
        for name, owned in read.items():
            is_guess = found.uses[name].is_guess
            yield from owned.notes_before_a_run(name, is_guess, is_assigned=name in names.stores)

    def _adopt(self, name: str, box: Node) -> None:
        """Give the notebook the cores' value of a name, which is followed from then on."""
        owned = self._owned.pop(name)
        value = box.value[0]
        self._unfollow(name)
        self._replaced.setdefault(name, UNBOUND)
        self.heap.namespace[name] = value
        self._followed[name] = box
        if not owned.is_lost:
            self.bound[name] = box

    def _rewind_names(self) -> None:
        """Arrange that fresh cores get what the notebook itself assigned to each name."""
        for name, own in list(self._replaced.items()):
            if own is UNBOUND:
                continue
            owned = self._owned.get(name)
            if owned and owned.placeholder is not None:
                owned.binding = owned.placeholder.hidden_value = own
                owned.is_copy = False
            else:
                self._unfollow(name)
                value = self.heap.namespace[name]
                self._owned[name] = OwnedName(value, is_copy=True, is_lost=True, is_rewound=True)

    def _disown(self, name: str) -> None:
        """Make a name the notebook's again. A placeholder stays only to hide an outdated value."""
        owned = self._owned.pop(name, None)
        own = self._replaced.pop(name, UNBOUND)
        placeholder = self.heap.namespace.get(name)
        if type(placeholder) is Placeholder:
            if own is not UNBOUND:
                placeholder.hidden_value = own
            if placeholder.hidden_value is UNBOUND:
                del self.heap.namespace[name]
        if owned:
            if owned.is_trained and not owned.is_lost and not owned.spare:
                self._only_on_cores.add(name)
            self.bound.pop(name, None)
            self._needs_collecting |= owned.spare is not None

    def _unfollow(self, name: str) -> None:
        """Drop a followed name's box, unless it is also the name's spare."""
        box = self._followed.pop(name, None)
        if box and box is not self.spare_of(name):
            if self.bound.pop(name, None) and self.holdings.get(name, Holding("")).trained:
                self._only_on_cores.add(name)
            self._needs_collecting |= bool(box.children)
            self.heap.forget([box])
