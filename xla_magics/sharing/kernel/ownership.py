"""Whose each name is, the notebook's or the cores', and which of them has its latest value."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from xla_magics.sharing.changes.change_scan import StaleReason
from xla_magics.sharing.changes.heap import Node, reach
from xla_magics.sharing.changes.inventory import Holding
from xla_magics.sharing.changes.offers import Links
from xla_magics.sharing.kernel import notes
from xla_magics.sharing.kernel.kernel_heap import KernelHeap
from xla_magics.sharing.kernel.setup import Setup
from xla_magics.sharing.kernel.unset import UnsetNames
from xla_magics.sharing.values.pickling import digest_of
from xla_magics.sharing.values.placeholders import (
    UNBOUND,
    Placeholder,
    holds_placeholder,
    without_placeholders,
)

_BY_RANK = "was asked for with `--out`, as a list by rank, and has changed on the cores since"
_UNSET = "is unset, since the budget ended the step that was to assign it"


@dataclass
class OwnedName:
    """A name that the cores assigned, or that the notebook has a detached copy of."""

    binding: Any  # the notebook's value, which a placeholder may hide
    placeholder: Placeholder | None = None
    digest: bytes | None = None  # of a copy, to notice an edit which cannot reach the cores
    source: str | None = None  # of the cell that assigned it
    uses: frozenset[str] = frozenset()  # the globals that the code of that cell reads
    links: Links = field(default_factory=Links)
    spare: Node | None = None  # the box of the cores' value, if the notebook has that too
    held_back: str | None = None  # why it must not come home by itself
    is_copy: bool = False
    is_behind: bool = False  # the cores have assigned or changed theirs since
    is_trained: bool = False
    is_independent: bool = False  # the cell that assigned it ran with `--independent`
    is_lost: bool = False
    is_rewound: bool = False  # it came home, and the cores start from the notebook's own again

    @property
    def is_hidden(self) -> bool:
        return self.placeholder is not None

    def notes_before_a_run(self, name: str, is_guess: bool, is_assigned: bool) -> Iterator[str]:
        """What to tell the user about a run that reads the name, and may assign it too."""
        lost = f"The cores' {'trained ' * self.is_trained}`{name}` was lost when they restarted"
        if not self.is_lost:
            if self.digest and self.digest != (digest := digest_of(self.binding)):
                self.digest = digest  # say it once for each edit
                yield notes.conflict([name])
        elif self.spare or self.is_rewound or is_guess:
            return
        elif self.binding is UNBOUND:
            if not is_assigned:
                yield f"{lost}. Run the cell that makes it again."
        elif self.is_copy:
            yield f"{lost}: this run gets the copy that was brought back earlier."
        elif self.is_trained:
            yield f"{lost}: this run gets the notebook's copy, without that training."
        elif self.is_hidden and not is_assigned:
            yield f"{lost}: this run gets the notebook's earlier value."


class NameOwnership:
    """A name is followed while the cores have the notebook's value, and owned while they differ."""

    def __init__(self, heap: KernelHeap) -> None:
        self.heap = heap
        self.holdings: dict[str, Holding] = {}
        self.bound: dict[str, Node] = {}  # the boxes whose values the cores' names have
        self.unset = UnsetNames(heap.namespace)
        self.setup: Setup | None = None
        self.setup_on_cores: Setup | None = None
        self._followed: dict[str, Node] = {}  # the boxes of the notebook's own names
        self._owned: dict[str, OwnedName] = {}
        # The names whose value is a step's, each with the notebook's own, for a fresh start.
        self._replaced: dict[str, Any] = {}
        self._only_on_cores: set[str] = set()  # trained there, and since rebound in the notebook
        self._is_untidy = False

    def record_copy(self, name: str, value: Any, is_by_rank: bool = False) -> None:
        """Put a value from the cores in the notebook, without that counting as its write."""
        self.heap.namespace[name] = value
        self._replaced.pop(name, None)
        owned = self._owned.setdefault(name, OwnedName(value))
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
        namespace = self.heap.namespace
        if name in self._replaced and not holds_placeholder(namespace, name):
            namespace[name] = Placeholder(name, UNBOUND)
        self._disown(name)
        if is_awaited or was_copy:
            namespace.pop(name, None)

    def withhold(self, name: str, source: str, on_kept: str) -> None:
        """A budget kept this cell from assigning the name, so its older value cannot be read."""
        placeholder = self.unset.add(name, source, on_kept)
        if placeholder is not None and name in self._owned:
            self._owned[name].placeholder = placeholder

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
                    self.heap.namespace.pop(name)
                    owned.placeholder = None
        if rewinds:
            self._rewind_names()
        self.heap.record_restart(rewinds)
        self.bound, self.holdings = {}, {}
        self._only_on_cores = set()
        self.setup_on_cores, self._is_untidy = None, True
        return lost

    def is_behind(self, name: str) -> bool:
        """Whether a step has given the name a value that the notebook does not show."""
        is_hidden = holds_placeholder(self.heap.namespace, name)
        return is_hidden or (name in self._owned and self._owned[name].is_behind)

    def take_at_once(self, names: Iterable[str]) -> tuple[list[str], dict[str, str]]:
        """Of names that are behind: those to ask the cores for, and why others cannot come."""
        to_ask, refused = [], {}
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
        """`best = 0` run again binds the very same object."""
        owned = self._owned.get(name)
        if not (owned and owned.is_copy and owned.is_trained and not owned.is_hidden):
            self._disown(name)
        if name in self._followed and hasattr(type(self._followed[name].value[0]), "cache_clear"):
            self._unfollow(name)

    def notice_rebinding(self, scope: Mapping[str, Any] | None = None) -> None:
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
            self.heap.collect(self._boxes(), held)
            self._is_untidy = False

    def spare_of(self, name: str) -> Node | None:
        return owned.spare if (owned := self._owned.get(name)) else None

    def copies(self) -> set[str]:
        return {name for name, owned in self._owned.items() if owned.is_copy}

    def owned_by_cores(self) -> set[str]:
        return {name for name, owned in self._owned.items() if not owned.is_lost}

    def has_come_home(self, name: str) -> bool:
        return name in self._replaced and name not in self._owned

    def was_lost(self, name: str) -> bool:
        return name in self._owned and self._owned[name].is_lost

    def stale_names(self) -> dict[str, StaleReason]:
        """The cores' names for what has not come home."""
        boxes = self.bound.items() if self.heap.stale else ()
        return {name: why for name, box in boxes if (why := self.heap.why_stale(reach([box])))}

    def losable_names(self) -> list[str]:
        """What only the cores have, the trained first."""
        stale = [name for name, why in self.stale_names().items() if why is not StaleReason.REWOUND]
        own = [name for name, o in self._owned.items() if not (o.is_lost or o.spare)]
        held = {name: self.holdings.get(name, Holding("")) for name in (*own, *stale)}
        names = (name for name, holding in held.items() if holding.kind != "module" and name != "_")
        return sorted(names, key=lambda name: not held[name].trained)

    def assigning_cells(self) -> dict[str, str]:
        """For each name that a cell set on the cores, lost ones too, that cell's source."""
        return {name: owned.source for name, owned in self._owned.items() if owned.source}

    def _fall_behind(self, name: str, hides: bool) -> None:
        """The cores have assigned the name. `hides` is False for a function's variable."""
        owned = self._owned[name]
        owned.is_behind = True
        if hides and not owned.is_hidden:
            self._replaced.setdefault(name, UNBOUND if owned.is_copy else owned.binding)
            owned.placeholder = self.heap.namespace[name] = Placeholder(name, owned.binding)
            owned.digest = None

    def _adopt(self, name: str, box: Node) -> None:
        """The cores' value has come home, and is shared from now on."""
        is_lost, value = self._owned.pop(name).is_lost, box.value[0]
        self._unfollow(name)
        self._replaced.setdefault(name, UNBOUND)
        self.heap.namespace[name], self._followed[name] = value, box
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
                value = self.heap.namespace[name]
                self._owned[name] = OwnedName(value, is_copy=True, is_lost=True, is_rewound=True)

    def _boxes(self) -> list[Node]:
        return [*self._followed.values(), *(o.spare for o in self._owned.values() if o.spare)]

    def _disown(self, name: str) -> None:
        """The name is the notebook's again. A placeholder stays only to hide an outdated value."""
        owned, own = self._owned.pop(name, None), self._replaced.pop(name, UNBOUND)
        if type(placeholder := self.heap.namespace.get(name)) is Placeholder:
            if own is not UNBOUND:
                placeholder.hidden_value = own
            if placeholder.hidden_value is UNBOUND:
                del self.heap.namespace[name]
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
            self.heap.forget([box])
