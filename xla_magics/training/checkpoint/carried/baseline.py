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
from xla_magics.source.attributes import attributes_in, with_those_of_methods
from xla_magics.training.checkpoint.carried import contents, fields
from xla_magics.training.checkpoint.carried.fields import Path, is_constant

Action = Literal["assign", "remove", "refill"]
PART = "="  # ends the key of a part that was listed, which a variable's name cannot


@dataclass(eq=False, slots=True)
class Mark:
    """One object as it was. It does not keep the object alive, which may fill the device."""

    path: Path
    text: str  # as the user would write it
    kind: type
    address: int
    reference: "weakref.ref[Any] | None"
    is_followed: bool = True  # else only its identity counts
    is_in_a_part: bool = False  # so its contents are saved with that
    is_a_cache: bool = False  # a data set's list with gaps, which loading fills
    stamp: Hashable = None
    parts: dict[Any, Any] = field(default_factory=dict)  # each a Mark or a constant
    # What has differed once is saved from then on, even when it is as it was at the start.
    was_refilled: bool = False
    assigned: set[Any] = field(default_factory=set)

    def is_of(self, value: Any) -> bool:
        if self.reference:
            return value is not None and self.reference() is value  # a dead reference gives None
        is_same = id(value) == self.address and type(value) is self.kind
        if is_same and self.parts and is_kind(value, tuple):  # an address is used again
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
            return str(label).removesuffix(PART)
        is_indexed = issubclass(self.kind, (dict, list, tuple)) or type(label) is not str
        if is_indexed or label.isdigit():
            return f"{self.text}[{label!r}]" if is_indexed else f"{self.text}[{label}]"
        return f"{self.text}.{label}"


class Change(NamedTuple):
    """One difference from the baseline. A refill has no label, and its value is the holder."""

    action: Action
    holder: Mark
    label: Any
    value: Any

    @property
    def path(self) -> Path:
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
        self._parts = {name + PART: part for name, part in parts.items()}
        self._listed = {id(part) for part in parts.values()}
        self._in_parts = {id(each) for part in parts.values() for each in _saved_with(part)}
        self.root = Mark((), "", dict, 0, None)
        self.marks: list[Mark] = []
        seen: dict[int, tuple[Mark, Any]] = {}
        for roots in (self._parts, values):  # the parts first, whose names change least
            self._describe(self.root, roots, seen)
        self._describe_named_tools(attributes, seen)

    def objects(self, values: Mapping[str, Any]) -> dict[Mark, Any]:
        """The objects that are still there, given the variables' present values."""
        found: dict[Mark, Any] = {self.root: {**self._parts, **values}}
        found |= {m: v for m in self.marks if m.reference and (v := m.reference()) is not None}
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
        return [each for pair in objects.items() for each in self._changed_fields_of(*pair)]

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

    def find(self, path: Path) -> Any:
        """The mark or the constant that was at this path, or UNBOUND."""
        found: Any = self.root
        for label in path:
            found = found.parts.get(label, UNBOUND) if type(found) is Mark else UNBOUND
        return found

    def _describe_named_tools(
        self, attributes: Collection[str], seen: dict[int, tuple[Mark, Any]]
    ) -> None:
        """A data set's transform is followed only where the loop's code can get at it by name."""
        sources = [(m, v) for m, v in seen.values() if m.is_followed and fields.is_data_source(v)]
        codes = [value.__code__ for _, value in seen.values() if type(value) is FunctionType]
        running = (code for code in codes if is_users_code(code) and code.co_name != "__init__")
        names = {*attributes}.union(*map(attributes_in, running))
        for mark, source in sources:
            self._describe(mark, source, seen, with_those_of_methods(type(source), names))

    def _describe(
        self,
        first: Mark,
        start: Any,
        seen: dict[int, tuple[Mark, Any]],
        tools: Collection[str] = (),
    ) -> None:
        """Marks all that `start` leads to. `tools` are names of a data set's fields to follow."""
        waiting = [(first, start)]
        for holder, value in waiting:
            for label, part in self._fields_of(holder, value).items():
                if is_constant(part):
                    holder.parts[label] = part
                    continue
                is_followed = fields.is_followed(value, part)
                is_followed = is_followed or (label in tools and fields.is_a_tool(part))
                mark = seen[id(part)][0] if id(part) in seen else self._add(holder, label, part)
                if is_followed and not mark.is_followed:
                    mark.is_followed, mark.is_a_cache = True, False
                    mark.stamp = self._stamp_of(mark, part)
                    waiting.append((mark, part))
                elif not mark.is_followed and id(part) not in seen:
                    mark.is_a_cache = is_kind(part, list) and any(each is None for each in part)
                    mark.stamp = self._stamp_of(mark, part)
                holder.parts[label], seen[id(part)] = mark, (mark, part)

    def _stamp_of(self, mark: Mark, value: Any) -> Hashable:
        if mark.is_in_a_part or mark.is_a_cache:
            return None
        if mark.is_followed:
            return contents.stamp_of(value, self._device_mark)
        # A data set's list, which the loop may extend or shuffle.
        return hash(tuple(map(id, value))) if is_kind(value, (list, collections.deque)) else None

    def _add(self, holder: Mark, label: Any, value: Any) -> Mark:
        reference = None
        with contextlib.suppress(TypeError):  # a list or a dict has no weak reference
            reference = weakref.ref(value)
        path, text = (*holder.path, label), holder.spell(label)
        is_in_a_part = id(value) in self._in_parts
        mark = Mark(path, text, type(value), id(value), reference, False, is_in_a_part)
        self.marks.append(mark)
        return mark

    def _fields_of(self, mark: Mark, value: Any) -> Mapping[Any, Any]:
        if mark is self.root:
            return dict(value)
        found = fields.fields_of(value)
        has_all_fields = is_kind(value, (dict, torch.nn.Module, torch.optim.Optimizer))
        if has_all_fields or id(value) not in self._listed:
            return found
        # Its `state_dict` has its tensors and lists, and may well leave out a counter.
        return {n: p for n, p in found.items() if is_constant(p) or is_training_state(p)}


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
    if type(before) is Mark:
        return before.is_of(value)
    return before is value or (type(before) is type(value) and bool(before == value))


def _has_same_members(mark: Mark, sequence: Any) -> bool:
    if len(sequence) > len(mark.parts):
        return False
    members = fields.members_of(sequence)
    return len(members) == len(mark.parts) and all(map(_is_same, mark.parts.values(), members))


def _note_untraced_statistics(mark: Mark, module: Any) -> None:
    """On XLA, batch norm's write to its statistics shows only in its count of batches."""
    buffers = [each for name in module._buffers if type(each := mark.parts.get(name)) is Mark]
    if "running_mean" in module._buffers and any(each.was_refilled for each in buffers):
        for each in buffers:
            each.was_refilled = not each.is_in_a_part
