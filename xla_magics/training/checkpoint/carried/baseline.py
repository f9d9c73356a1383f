"""How a loop's values looked at one moment, and what has changed in them since."""

import collections
import contextlib
import weakref
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, Literal, NamedTuple

import torch

from xla_magics.base.frames import is_users_code
from xla_magics.base.type_checks import is_kind
from xla_magics.sharing.core.outgoing_changes import is_training_state
from xla_magics.sharing.values.arrays import is_torch_module
from xla_magics.sharing.values.placeholders import UNBOUND
from xla_magics.source.attributes import attributes_in, attributes_reached_from
from xla_magics.training.checkpoint.carried import contents, fields
from xla_magics.training.checkpoint.carried.fields import FieldPath, is_constant

Action = Literal["assign", "remove", "refill"]
PART_SUFFIX = "="  # ends the key of a listed part, so that it differs from any variable's name


@dataclass(eq=False, slots=True)
class Mark:
    """The record of one object as it was at the baseline.

    It does not keep the object alive, which could fill the device.
    """

    path: FieldPath
    text: str  # as the user would write it
    kind: type
    address: int
    reference: "weakref.ref[Any] | None"
    is_followed: bool = True  # else only its identity counts
    is_in_a_part: bool = False  # so its contents are saved with that
    is_a_cache: bool = False  # a data set's list with gaps, which loading fills
    stamp: Hashable = None  # of its contents, if it has any that can change in place
    parts: dict[Any, Any] = field(default_factory=dict)  # its fields, each a Mark or a constant
    # What has differed once is saved from then on, even when it is as it was at the start.
    was_refilled: bool = False
    assigned: set[Any] = field(default_factory=set)  # the labels of the fields that have differed

    def is_of(self, value: object) -> bool:
        """Whether this is the mark of that very object."""
        if self.reference:
            return value is not None and self.reference() is value  # a dead reference gives None
        is_same = id(value) == self.address and type(value) is self.kind
        if is_same and self.parts and is_kind(value, tuple):  # a new one may reuse its address
            return _has_same_members(self, value)
        return is_same

    def descendants(self) -> set["Mark"]:
        """This mark, and all that its parts lead to."""
        waiting, found = [self], {self}
        for mark in waiting:
            new = {part for part in mark.parts.values() if type(part) is Mark} - found
            waiting += new
            found |= new
        return found

    def spell(self, label: Any) -> str:
        """How the user would write one of its fields."""
        if not self.path:
            return str(label).removesuffix(PART_SUFFIX)
        if issubclass(self.kind, (dict, list, tuple)) or type(label) is not str:
            return f"{self.text}[{label!r}]"
        if label.isdigit():  # a layer of a `Sequential`
            return f"{self.text}[{label}]"
        return f"{self.text}.{label}"


class Change(NamedTuple):
    """One difference from the baseline. A refill has no label, and its value is the holder."""

    action: Action
    holder: Mark
    label: Any
    value: Any

    @property
    def path(self) -> FieldPath:
        return self.holder.path if self.action == "refill" else (*self.holder.path, self.label)

    @property
    def text(self) -> str:
        return self.holder.text if self.action == "refill" else self.holder.spell(self.label)


class Baseline:
    """The listed parts and a loop's variables, with all that they hold, as they are now."""

    def __init__(
        self,
        parts: Mapping[str, Any],
        values: Mapping[str, Any],
        attributes: Collection[str],
        device_mark: contents.DeviceMark,
    ) -> None:
        """`attributes` are those that the loop's own lines name."""
        self._device_mark = device_mark
        self._parts = {name + PART_SUFFIX: part for name, part in parts.items()}
        self._listed_ids = {id(part) for part in parts.values()}
        self._ids_in_parts = {id(each) for part in parts.values() for each in _saved_with(part)}
        self.root = Mark(path=(), text="", kind=dict, address=0, reference=None)
        self.marks: list[Mark] = []
        seen: dict[int, tuple[Mark, Any]] = {}
        for roots in (self._parts, values):  # the parts first, whose names change least
            self._mark_reachable(self.root, roots, seen)
        self._mark_named_transforms(attributes, seen)

    def objects(self, values: Mapping[str, Any]) -> dict[Mark, Any]:
        """The objects that are still there, given the variables' present values."""
        found: dict[Mark, Any] = {self.root: {**self._parts, **values}}
        for mark in self.marks:
            if mark.reference:
                value = mark.reference()
                if value is not None:
                    found[mark] = value
        # A list or a dict has no weak reference, so it is looked for in what held it.
        waiting = [*found.items()]
        for mark, value in waiting:
            missing = {
                label: part
                for label, part in mark.parts.items()
                if type(part) is Mark and part not in found
            }
            now = self._fields_of(mark, value) if missing else {}
            for label, part in missing.items():
                if part.is_of(now.get(label, UNBOUND)):
                    found[part] = now[label]
                    waiting.append((part, now[label]))
        return found

    def changes(self, objects: Mapping[Mark, Any]) -> list[Change]:
        """All differences from the baseline: in fields, and in contents."""
        changes = self.changed_fields(objects)
        for mark, value in objects.items():
            if mark.stamp is not None and not mark.was_refilled:
                mark.was_refilled = mark.stamp != self._stamp_of(mark, value)
        for mark, value in objects.items():
            if is_torch_module(value):
                _note_untraced_statistics(mark, value)
        refilled = ((mark, value) for mark, value in objects.items() if mark.was_refilled)
        return changes + [Change("refill", mark, None, value) for mark, value in refilled]

    def changed_fields(self, objects: Mapping[Mark, Any]) -> list[Change]:
        """The fields that were assigned or removed. It reads no tensor."""
        changes: list[Change] = []
        for mark, value in objects.items():
            changes += self._changed_fields_of(mark, value)
        return changes

    def _changed_fields_of(self, mark: Mark, value: Any) -> Iterator[Change]:
        if not mark.is_followed or (mark.is_in_a_part and is_kind(value, (dict, list, tuple))):
            return
        if mark is not self.root and fields.is_sequence(value):
            mark.was_refilled |= mark.stamp is None and not _has_same_members(mark, value)
            return
        now = self._fields_of(mark, value)
        for label, part in now.items():
            if label in mark.assigned or not _is_same(mark.parts.get(label, UNBOUND), part):
                mark.assigned.add(label)
                yield Change("assign", mark, label, part)
        for label in mark.parts.keys() - now.keys():
            if label not in fields.attributes_of(value):  # else it is only no longer followed
                yield Change("remove", mark, label, None)

    def find(self, path: FieldPath) -> Any:
        """The mark or the constant that was at this path, or UNBOUND."""
        found: Any = self.root
        for label in path:
            found = found.parts.get(label, UNBOUND) if type(found) is Mark else UNBOUND
        return found

    def _mark_named_transforms(
        self, attributes: Collection[str], seen: dict[int, tuple[Mark, Any]]
    ) -> None:
        """Follow a data set's transforms and settings, where the loop's code names them."""
        sources = []
        names = set(attributes)
        for mark, value in seen.values():
            if mark.is_followed and fields.is_data_source(value):
                sources.append((mark, value))
            elif type(value) is FunctionType:
                code = value.__code__
                if is_users_code(code) and code.co_name != "__init__":
                    names |= attributes_in(code)
        for mark, source in sources:
            self._mark_reachable(mark, source, seen, attributes_reached_from(type(source), names))

    def _mark_reachable(
        self,
        first: Mark,
        start: Any,
        seen: dict[int, tuple[Mark, Any]],
        also_followed: Collection[str] = (),
    ) -> None:
        """Make a mark for all that `start` leads to. `first` is the mark of `start` itself.

        `seen` has each object so far with its mark, by id. `also_followed` names a data set's
        fields that are followed if they are transforms or settings.
        """
        waiting = [(first, start)]
        for holder, value in waiting:
            for label, part in self._fields_of(holder, value).items():
                if is_constant(part):
                    holder.parts[label] = part
                    continue
                is_followed = fields.is_followed(value, part)
                is_followed = is_followed or (
                    label in also_followed and fields.is_transform_or_settings(part)
                )
                mark = (
                    seen[id(part)][0] if id(part) in seen else self._add_mark(holder, label, part)
                )
                if is_followed and not mark.is_followed:
                    mark.is_followed = True
                    mark.is_a_cache = False
                    mark.stamp = self._stamp_of(mark, part)
                    waiting.append((mark, part))
                elif not mark.is_followed and id(part) not in seen:
                    mark.is_a_cache = is_kind(part, list) and any(each is None for each in part)
                    mark.stamp = self._stamp_of(mark, part)
                holder.parts[label] = mark
                seen[id(part)] = mark, part

    def _stamp_of(self, mark: Mark, value: Any) -> Hashable:
        if mark.is_in_a_part or mark.is_a_cache:
            return None
        if mark.is_followed:
            return contents.stamp_of(value, self._device_mark)
        # A data set's list, which the loop may extend or shuffle.
        return hash(tuple(map(id, value))) if is_kind(value, (list, collections.deque)) else None

    def _add_mark(self, holder: Mark, label: Any, value: Any) -> Mark:
        reference = None
        with contextlib.suppress(TypeError):  # a list or a dict has no weak reference
            reference = weakref.ref(value)
        mark = Mark(
            path=(*holder.path, label),
            text=holder.spell(label),
            kind=type(value),
            address=id(value),
            reference=reference,
            is_followed=False,
            is_in_a_part=id(value) in self._ids_in_parts,
        )
        self.marks.append(mark)
        return mark

    def _fields_of(self, mark: Mark, value: Any) -> Mapping[Any, Any]:
        if mark is self.root:
            return dict(value)
        found = fields.fields_of(value)
        has_all_fields = is_kind(value, (dict, torch.nn.Module, torch.optim.Optimizer))
        if has_all_fields or id(value) not in self._listed_ids:
            return found
        # Its `state_dict` has its tensors and lists, and may well leave out a counter.
        return {
            name: part
            for name, part in found.items()
            if is_constant(part) or is_training_state(part)
        }


def _saved_with(part: Any) -> Collection[Any]:
    """The objects whose contents a listed part's state holds."""
    if not is_torch_module(part):
        return [*fields.descendants([part])] if is_kind(part, dict) else [part]
    buffers = (
        buffer
        for module in part.modules()
        for name, buffer in module._buffers.items()
        if name not in module._non_persistent_buffers_set
    )
    return [*part.parameters(), *buffers]


def _is_same(before: Any, value: Any) -> bool:
    """Whether a value is the object that a mark is of, or equals a constant."""
    if type(before) is Mark:
        return before.is_of(value)
    return before is value or (type(before) is type(value) and bool(before == value))


def _has_same_members(mark: Mark, sequence: Any) -> bool:
    if len(sequence) > len(mark.parts):
        return False
    members = fields.members_of(sequence)
    return len(members) == len(mark.parts) and all(map(_is_same, mark.parts.values(), members))


def _note_untraced_statistics(mark: Mark, module: torch.nn.Module) -> None:
    """Count all of a batch norm's buffers as changed if one has.

    On XLA, its write to its statistics shows only in its count of batches.
    """
    if "running_mean" not in module._buffers:
        return
    parts = (mark.parts.get(name) for name in module._buffers)
    buffers = [part for part in parts if type(part) is Mark]
    if any(each.was_refilled for each in buffers):
        for each in buffers:
            each.was_refilled = not each.is_in_a_part
