"""Judges the objects that ordinary code reads, where the cores' changes have not come home."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from xla_magics.base.type_checks import is_kind
from xla_magics.integrations.registry import is_table
from xla_magics.sharing.changes.change_scan import ChangeScan, StaleReason
from xla_magics.sharing.changes.heap import Node, held_by
from xla_magics.sharing.kernel.kernel_heap import KernelHeap
from xla_magics.sharing.kernel.ordinary_reads import OrdinaryReads, PartUse
from xla_magics.sharing.values import overlaps
from xla_magics.sharing.values.arrays import MODULE_TABLES, is_optimizer, is_weight
from xla_magics.sharing.values.identity import ATOMS, MOST_ITEMS, is_long
from xla_magics.sharing.values.kinds import WHOLE, Part
from xla_magics.sharing.values.members import members_of
from xla_magics.sharing.values.paths import SEQUENCES, parts_of, spell_part
from xla_magics.sharing.values.placeholders import UNBOUND


class Outdated(NamedTuple):
    """A value that the code would read, and that the cores have changed."""

    name: str  # through which the code gets at it
    text: str  # as the user would write it
    why: StaleReason
    node: Node  # the stale object
    is_error: bool = True  # else it is a part that the code may well not use


def find_outdated(heap: KernelHeap, reading: OrdinaryReads) -> list[Outdated]:
    """Returns the worst finding for each of the code's uses, in the order of the code."""
    if not heap.stale:
        return []
    judge = _Judge(heap, reading)
    if not judge.has_any:
        return []
    found = []
    for use in reading.uses:
        judge.note_assignment(use)
        if findings := [*judge.findings(use)]:
            worst = max(
                findings, key=lambda each: each.is_error and each.why is not StaleReason.REWOUND
            )
            # After a fresh start the notebook's value is the later one, and may be read.
            is_error = worst.is_error and use.is_certain and worst.why is not StaleReason.REWOUND
            found.append(worst._replace(is_error=is_error))
    return found


class _Judge:
    """Decides which of the values and parts that one piece of code reads are outdated."""

    def __init__(self, heap: KernelHeap, reading: OrdinaryReads) -> None:
        self._heap = heap
        self._words = reading.words
        parts = [*reading.parts.values()]
        self._fields = _still_stale(heap, [n for n in heap.nodes_of(parts) if n in heap.stale])
        self._wholes = self._find_wholes(parts)  # by id
        self.has_any = bool(self._fields or self._wholes)

    def note_assignment(self, use: PartUse) -> None:
        """Count a part that the code assigns as up to date for its later lines."""
        for holder, label, _ in use.path.assigned:
            self._stale_fields(holder).pop(label, None)
            for field, old in parts_of(holder, ""):
                if type(field.label) in ATOMS and field.label == label and type(old) not in ATOMS:
                    self._wholes.pop(id(old), None)
                    self._stale_fields(old).clear()

    def findings(self, use: PartUse) -> Iterator[Outdated]:
        """Yields all that is outdated on the way to a use's value, and inside that value."""
        name, path = use.access.name, use.path
        for owner, (holder, label, text) in path.passed:
            if whole := self._wholes.get(id(holder)):
                yield Outdated(name, owner, *whole)
            elif why := self._stale_fields(holder).get(label):
                yield Outdated(name, text, why, self._heap.by_id[id(holder)])
        if path.value is not UNBOUND:
            yield from self._findings_inside(name, path.value, path.text)

    def _stale_fields(self, value: Any) -> dict[Any, StaleReason]:
        """Returns a value's stale fields, each with the reason."""
        node = self._heap.by_id.get(id(value))
        return self._fields.get(node, {}) if node else {}

    def _find_wholes(self, parts: list[Any]) -> dict[int, tuple[StaleReason, Node]]:
        """Returns the objects that are outdated as a whole, by their own change or an alias's."""
        heap = self._heap
        wholes: dict[int, tuple[StaleReason, Node]] = {}
        for node, labels in self._fields.items():
            for label in (Part.ALL, *WHOLE):
                if label in labels:
                    wholes[id(node.value)] = labels[label], node
                    break
        values = {id(part): part for part in parts}
        for value_id, nodes in heap.aliases(parts, heap.stale).items():
            for node in (
                node for node in nodes if not self._is_current_view(values[value_id], node)
            ):
                if why := heap.why_stale([node]):
                    wholes.setdefault(value_id, (why, node))
        for part in filter(is_long, parts):
            if found := self._stale_member(part):
                wholes.setdefault(id(part), found)
        if not wholes:
            return wholes
        for part in filter(is_table, parts):
            columns = held_by([part])
            if outdated := [wholes[id(each)] for each in columns if id(each) in wholes]:
                wholes.setdefault(id(part), outdated[0])
        return wholes

    def _stale_member(self, container: Any) -> tuple[StaleReason, Node] | None:
        """Returns a stale object inside a long container that the cores do not have, if any."""
        heap = self._heap
        own = heap.by_id.get(id(container))
        if (own and own.is_shared) or id(container) in heap.without_stale_members:
            return None
        members = members_of(container)
        aliases = (node for each in heap.aliases(members, heap.stale).values() for node in each)
        for node in (*heap.nodes_of(members), *aliases):
            if why := heap.why_stale([node]):
                return why, node
        heap.without_stale_members.add(id(container))
        return None

    def _is_current_view(self, value: Any, stale: Node) -> bool:
        """Whether a view is up to date, though the array around it is not."""
        node = self._heap.by_id.get(id(value))
        if stale.members or not (node and node.is_shared and stale.is_shared):
            return False
        return overlaps.contains(stale.value, value)

    def _why_outdated_whole(self, value: Any, seen: set[int]) -> tuple[StaleReason, Node] | None:
        """Returns why a value is outdated as a whole. A container of data is if its items are."""
        if type(value) in ATOMS or id(value) in seen:
            return None
        if whole := self._wholes.get(id(value)):
            return whole
        if not is_kind(value, (dict, *SEQUENCES)) or len(value) > MOST_ITEMS:
            return None
        seen = seen | {id(value)}
        if not is_kind(value, dict):
            for item in value:
                if found := self._why_outdated_whole(item, seen) or self._stale_row(item):
                    return found
            return None
        entries = {key: self._why_outdated_whole(part, seen) for key, part in dict.items(value)}
        for key, why in self._stale_fields(value).items():
            if key is not Part.ORDER:
                entries[key] = why, self._heap.by_id[id(value)]
        # Keys of text name parts, as attributes do. Other keys number the rows of one value.
        is_record = not all(entries.values())
        for key, found in entries.items():
            if found and not (is_record and type(key) is str):
                return found
        return None

    def _stale_row(self, row: Any) -> tuple[StaleReason, Node] | None:
        """Returns why a dict in a list is outdated, if any of its keys is."""
        if is_kind(row, dict):
            for why in self._stale_fields(row).values():
                return why, self._heap.by_id[id(row)]
        return None

    def _findings_inside(self, name: str, value: Any, text: str) -> Iterator[Outdated]:
        """Yields the outdated parts of a value that the code uses as a whole."""
        held = [*held_by([value])]
        stale = [part for part in held if id(part) in self._wholes or self._stale_fields(part)]
        if not stale:
            return
        seen: set[int] = set()
        # Each part comes with whether the code needs it: if it names it, or a model or an
        # optimizer works with it.
        waiting = collections.deque([(value, text, True)])
        is_of_an_optimizer = is_optimizer(value)
        while waiting:
            part, place, is_needed = waiting.popleft()
            if type(part) in ATOMS or id(part) in seen:
                continue
            seen.add(id(part))
            is_in_a_table = place.rpartition(".")[2] in MODULE_TABLES or is_of_an_optimizer
            if not is_in_a_table and (whole := self._why_outdated_whole(part, set())):
                yield Outdated(name, place, *whole, is_needed or is_weight(part))
                continue
            if whole := self._wholes.get(id(part)):
                yield Outdated(name, place, *whole)
            yield from self._field_findings(name, part, place, is_in_a_table)
            if not is_long(part):
                for (_, label, inner), child in parts_of(part, place):
                    is_named = is_needed if label is None else label in self._words
                    waiting.append((child, inner, is_in_a_table or is_named))
        for part in (part for part in stale if id(part) not in seen):  # held in some other way
            if whole := self._wholes.get(id(part)):
                yield Outdated(name, text, *whole, is_weight(part))
            yield from self._field_findings(name, part, text, is_needed=False)

    def _field_findings(
        self, name: str, part: Any, place: str, is_needed: bool
    ) -> Iterator[Outdated]:
        """Yields a finding for each stale field of one part, other than a flag."""
        for label, why in self._stale_fields(part).items():
            if why is not StaleReason.FLAG:
                text, node = spell_part(place, part, label), self._heap.by_id[id(part)]
                yield Outdated(name, text, why, node, is_needed or label in self._words)


def _still_stale(heap: KernelHeap, nodes: Iterable[Node]) -> dict[Node, dict[Any, StaleReason]]:
    """Returns the objects' stale fields, but for those that the notebook has assigned since."""
    fields = {node: dict(heap.stale[node]) for node in nodes}
    with_parts = [node for node in fields if fields[node].keys() - {Part.ALL, *WHOLE}]
    scan = ChangeScan(heap, salt=0)
    scan.visit(with_parts)
    for node in with_parts:
        for label in scan.changed(node):
            if label not in WHOLE:
                fields[node].pop(heap.label_id(label), None)
    scan.close()
    return fields
