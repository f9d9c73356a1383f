"""Who owns each name, the notebook or the cores, and so what the next run must send."""

import dataclasses
import uuid
import weakref
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from xla_magics.base.figures import join_names
from xla_magics.transfer.buffers import Segment
from xla_magics.transfer.names import Names
from xla_magics.transfer.parcel import Parcel, pack
from xla_magics.transfer.pickling import NotebookPickler, Side, loaded_submodules
from xla_magics.transfer.survey import Survey
from xla_magics.transfer.tensors import trainables_in

_UNBOUND: Any = object()
_REBOUND: Any = object()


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
    # Tokens of the notebook's objects that the core moved or trained; True for trained.
    taken: dict[str, bool] = field(default_factory=dict)


@dataclass
class _Entry:
    binding: Any  # what the name meant in the notebook when the cores got or set theirs
    digest: bytes | None = None
    part_ids: frozenset[int] = frozenset()
    segments: Collection[Segment] = ()
    uses: frozenset[str] = frozenset()  # the globals that its code reads
    assigned_by: str | None = None  # the source of the cell that set it on the cores
    trained: bool = False
    is_copy: bool = False  # the binding came back from the cores
    is_current: bool = False  # and they have not trained since

    @property
    def belongs_to_cores(self) -> bool:
        return self.binding is not _REBOUND and (
            self.trained or self.is_copy or self.assigned_by is not None
        )


@dataclass
class Plan:
    parcel: Parcel
    notes: list[str]
    missing: list[str]  # read, but neither side has them
    filenames: set[str]
    modules: set[str]
    trainable_names: list[str]
    uses: frozenset[str]
    entries: dict[str, _Entry]
    class_digests: dict[type, bytes]
    segments: set[Segment]


class Ledger:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self.notebook = Side(namespace)
        self.holdings: dict[str, Holding] = {}
        self._entries: dict[str, _Entry] = {}
        self._lost: dict[str, _Entry] = {}
        self._class_digests: dict[type, bytes] = {}
        self._tokens: dict[int, str] = {}
        self._taken: dict[str, bool] = {}
        self._copies: dict[str, int] = {}  # the id of what last came back under each name

    def plan(self, names: Names, given: Iterable[str]) -> Plan:
        self.notice_rebinding()
        namespace, survey = self.notebook.namespace, Survey(self.notebook)
        owned = {name: e.uses for name, e in self._entries.items() if e.belongs_to_cores}
        reads = list(survey.follow(names, given, owned))
        present = [name for name in reads if name in namespace and name not in owned]
        edited = [name for name in present if self._is_edited(name, survey)]
        new = [name for name in present if name not in self._entries or self._was_rebound(name)]
        sending = self._with_sharers([*edited, *new], survey)

        contents = [survey.of(name) for name in {*present, *sending}]
        notes = self._conflicts([name for name in reads if name in owned], survey)
        notes += self._replacements(sending) + self._losses(reads)
        class_digests = {
            cls: own.digest
            for cls, own in survey.classes.items()
            if own.digest != self._class_digests.get(cls)
            and (cls in self._class_digests or any(cls in c.classes for c in contents))
        }
        parcel, segments = self._pack(sending, edited, class_digests, survey)
        modules = {module for c in contents for module in c.modules}
        attributes = names.attributes.union(*(c.attributes for c in contents))
        submodules = loaded_submodules(modules, attributes)
        dropped = [n for n in self._entries if self._was_rebound(n) and n not in namespace]
        return Plan(
            parcel=dataclasses.replace(
                parcel, submodules=tuple(sorted(submodules)), dropped=tuple(dropped)
            ),
            notes=notes,
            missing=[name for name in reads if name not in namespace and name not in owned],
            filenames={filename for c in contents for filename in c.filenames},
            trainable_names=[name for name in present if survey.of(name).trainables],
            modules=modules | submodules | names.imports,
            uses=frozenset(
                names.function_reads.union(
                    *(c.globals for c in contents),
                    *(owned[name] for name in reads if name in owned),
                    (name for name in present if isinstance(namespace[name], type)),
                )
            ),
            entries={name: self._entry_for(name, survey, segments) for name in sending},
            class_digests=class_digests,
            segments=segments,
        )

    def record_run(self, plan: Plan, source: str, inventories: Collection[Inventory]) -> None:
        """The cores received `plan` and ran the cell."""
        self._entries.update(plan.entries)
        self._class_digests.update(plan.class_digests)
        self.holdings = {}
        for inventory in inventories:
            for name, holding in inventory.holdings.items():
                if name not in self.holdings or holding.trained > self.holdings[name].trained:
                    self.holdings[name] = holding
            for name in sorted(inventory.assigned):
                self._record_assignment(name, source, plan.uses)
        self._entries = {n: entry for n, entry in self._entries.items() if n in self.holdings}
        for name, entry in self._entries.items():
            entry.trained = self.holdings[name].trained
            entry.is_current &= not self.holdings[name].updated
            self._lost.pop(name, None)
        everywhere = set.intersection(*(set(inventory.taken) for inventory in inventories))
        self._taken = {token: any(i.taken[token] for i in inventories) for token in everywhere}

    def record_copy(self, name: str, value: Any, tokens: Mapping[str, Any] | None = None) -> None:
        """Put a value from the cores in the notebook, without that counting as its write."""
        self.notebook.namespace[name], self._copies[name] = value, id(value)
        entry = self._entries.setdefault(name, _Entry(value))
        entry.binding, entry.is_copy, entry.is_current = value, True, True
        entry.digest, entry.part_ids = None, frozenset()
        if tokens:  # a pulled model: what is built on it means the cores' one, and edits conflict
            for token, trainable in tokens.items():
                self._remember(trainable, token)
                self._taken[token] = entry.trained
            contents = Survey(self.notebook).try_of(name)
            entry.digest = contents.digest if contents else None

    def record_unset(self, name: str, is_awaited: bool) -> None:
        """The cores have dropped it: no earlier copy may pass for this run's."""
        self._lost.pop(name, None)
        namespace = self.notebook.namespace
        if is_awaited or self._copies.pop(name, None) == id(namespace.get(name, _UNBOUND)):
            namespace.pop(name, None)

    def notice_rebinding(self, assigned: Collection[str] = ()) -> None:
        """`assigned` catches `step = 0` run again, which binds the very same object."""
        namespace = self.notebook.namespace
        for entries in (self._entries, self._lost):
            for name, entry in entries.items():
                if name not in namespace and entry.belongs_to_cores:
                    entry.binding = _UNBOUND  # deleting the notebook's copy spares the cores'
                elif namespace.get(name, _UNBOUND) is not entry.binding or (
                    name in assigned and entry.belongs_to_cores and not entry.trained
                ):
                    entry.binding, entry.segments = _REBOUND, ()

    def record_loss(self, plan: Plan, source: str, stores: Iterable[str], trained: bool) -> None:
        """The cores ran `plan` and cannot report: assume what the cell would have left."""
        self._entries.update(plan.entries)
        for name in plan.trainable_names if trained else ():
            self._entries[name].trained = True
        for name in stores:
            self._record_assignment(name, source, plan.uses)

    def losable_names(self) -> list[str]:
        """What only the cores have, the trained first."""
        names = (
            name
            for name, entry in self._entries.items()
            if entry.belongs_to_cores and self.holdings.get(name, Holding("")).kind != "module"
            if name != "_"
        )
        return sorted(names, key=lambda name: not self._entries[name].trained)

    def record_restart(self) -> list[str]:
        """The cores are gone. Returns the names that went with them."""
        lost = self.losable_names()
        for name in lost:
            self._lost[name] = dataclasses.replace(self._entries[name], segments=())
        self._entries, self._class_digests, self._taken, self.holdings = {}, {}, {}, {}
        self.notebook.classes.clear()
        return lost

    def is_stale(self, name: str) -> bool:
        """Whether the notebook's value lags behind weights that the cores have trained."""
        if name not in self.notebook.namespace:
            return False
        entry = self._entries.get(name)
        if entry and entry.belongs_to_cores:
            return entry.trained and not entry.is_current
        pulled = any(entry.is_current and entry.trained for entry in self._entries.values())
        return not pulled and any(
            self._taken.get(self._tokens.get(id(trainable), ""))
            for trainable in trainables_in(self.notebook.namespace[name])
        )

    def owned_by_cores(self) -> set[str]:
        return {name for name, entry in self._entries.items() if entry.belongs_to_cores}

    def assigning_cells(self) -> dict[str, str]:
        """For each name that a cell set on the cores, lost ones too, that cell's source."""
        entries = self._lost | self._entries
        return {
            n: e.assigned_by for n, e in entries.items() if e.assigned_by and e.belongs_to_cores
        }

    def _record_assignment(self, name: str, source: str, uses: frozenset[str]) -> None:
        if name not in self._entries or self._was_rebound(name):
            self._entries[name] = _Entry(self.notebook.namespace.get(name, _UNBOUND))
        self._entries[name].assigned_by, self._entries[name].uses = source, uses

    def _was_rebound(self, name: str) -> bool:
        return self._entries[name].binding is _REBOUND

    def _is_edited(self, name: str, survey: Survey) -> bool:
        entry = self._entries.get(name)
        if entry is None or entry.digest is None:
            return False
        if entry.binding is _REBOUND or entry.binding is _UNBOUND:
            return False
        contents = survey.try_of(name)
        return contents is None or contents.digest != entry.digest

    def _with_sharers(self, names: list[str], survey: Survey) -> list[str]:
        """Add the names that share a mutable object with these: sent apart, they would not."""
        names = list(names)
        for name in names:
            parts = survey.of(name).parts.keys()
            for other, entry in self._entries.items():
                if other in names or entry.belongs_to_cores or entry.binding is _REBOUND:
                    continue
                # Stored ids may have been reused since, so a match is checked afresh.
                theirs = None if parts.isdisjoint(entry.part_ids) else survey.try_of(other)
                if theirs and not parts.isdisjoint(theirs.parts):
                    names.append(other)
        return names

    def _pack(
        self, names: list[str], edited: list[str], classes: Collection[type], survey: Survey
    ) -> tuple[Parcel, set[Segment]]:
        following = {id(trainable) for name in edited for trainable in survey.of(name).trainables}

        def token_on_cores(trainable: Any) -> str | None:
            token = self._tokens.get(id(trainable), "")
            if token not in self._taken or (id(trainable) in following and not self._taken[token]):
                return None
            return token

        pickler = NotebookPickler(self.notebook, classes.__contains__, token_on_cores)
        values = {name: self.notebook.namespace[name] for name in names}
        segments = {segment for entry in self._entries.values() for segment in entry.segments}
        return pack(pickler, values, classes, self._token_for, segments)

    def _entry_for(self, name: str, survey: Survey, segments: set[Segment]) -> _Entry:
        contents = survey.of(name)
        return _Entry(
            self.notebook.namespace[name],
            contents.digest,
            frozenset(contents.parts),
            segments if contents.has_buffers else (),
            frozenset(contents.globals),
        )

    def _token_for(self, trainable: Any) -> str:
        if id(trainable) not in self._tokens:
            self._remember(trainable, uuid.uuid4().hex)
        return self._tokens[id(trainable)]

    def _remember(self, trainable: Any, token: str) -> None:
        self._tokens[id(trainable)] = token
        weakref.finalize(trainable, self._tokens.pop, id(trainable), None)

    def _conflicts(self, names: list[str], survey: Survey) -> list[str]:
        notes = []
        for name in names:
            if self._is_edited(name, survey):
                entry, contents = self._entries[name], survey.try_of(name)
                entry.digest = contents.digest if contents else None  # say it once for each edit
                what = "trained" if entry.trained else "assigned"
                notes.append(
                    f"Conflict: `{name}` was edited in place in the notebook, and the cores have "
                    f"{what} their own. They keep theirs, without the edit. Make the edit inside "
                    f"this cell, or assign a new `{name}` in the notebook to replace theirs."
                )
        return notes

    def _replacements(self, names: list[str]) -> list[str]:
        replaced = [name for name in names if name in self._entries and self._entries[name].trained]
        if not replaced:
            return []
        return [f"The notebook's new {join_names(replaced)} replaces the cores' trained copy."]

    def _losses(self, names: list[str]) -> list[str]:
        notes = []
        for name in names:
            entry = self._lost.get(name)
            if entry is None or entry.binding is _REBOUND:
                continue
            lost = f"The cores' {'trained ' * entry.trained}`{name}` was lost when they restarted"
            if entry.binding is _UNBOUND:
                notes.append(f"{lost}. Run the cell that makes it again.")
            elif entry.is_copy:
                notes.append(f"{lost}: this run gets the copy that was brought back earlier.")
            elif entry.trained:
                notes.append(f"{lost}: this run gets the notebook's copy, without that training.")
        return notes
