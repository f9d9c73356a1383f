"""What a loop has changed in its variables, as data for a save, and how that is put back.

A save has two lists of changes. The first leads from the loop's start to the save. The second is
for a save in mid-pass: a resume runs the epoch's first lines again, and it leads on from there.
"""

import collections
import io
from collections.abc import Iterator, Mapping
from types import GeneratorType
from typing import Any, NamedTuple

import torch

from xla_magics.base.debug_log import log_suppressed
from xla_magics.base.figures import MIB
from xla_magics.base.type_checks import is_kind
from xla_magics.sharing.changes.heap import held_by
from xla_magics.sharing.core.outgoing_changes import is_training_state
from xla_magics.sharing.values.arrays import is_optimizer, is_torch_module, size_of
from xla_magics.sharing.values.placeholders import UNBOUND
from xla_magics.source.attributes import is_assigned_by_loading
from xla_magics.training.checkpoint.carried import contents, fields
from xla_magics.training.checkpoint.carried.baseline import PART_SUFFIX, Baseline, Change, Mark
from xla_magics.training.checkpoint.carried.encoding import (
    Decoder,
    Encoder,
    NotDataError,
    RebuildableClasses,
)
from xla_magics.training.checkpoint.carried.fields import FieldPath, is_clock_reading, is_constant
from xla_magics.training.checkpoint.carried.gradients import PendingGradients
from xla_magics.training.checkpoint.carried.hooks import HookCounts
from xla_magics.training.checkpoint.carried.variables import LoopVariables
from xla_magics.training.checkpoint.randomness import GENERATORS
from xla_magics.training.context import LoopContext

_MOST_BYTES_OF_A_PASS = 16 * MIB  # a larger array that the first lines made is made by them again


class UnsavedValue(NamedTuple):
    """A value that cannot be put back."""

    name: str  # of its variable
    text: str  # the value as the user would write it
    why: str
    bears_on_updates: bool = True  # if so, a resume without it is refused


class LoopStage:
    """A loop's variables, and how they looked when the loop or one of its passes began."""

    def __init__(
        self, context: LoopContext, parts: Mapping[str, Any], variables: LoopVariables
    ) -> None:
        self._context = context
        self.variables = variables
        self.baseline = Baseline(
            parts, variables.read(), variables.loop.flow.attributes, device_mark=context.mark
        )
        self._classes = RebuildableClasses({mark.kind for mark in self.baseline.marks})

    def objects(self) -> dict[Mark, Any]:
        """The baseline's objects that are still alive, by their marks."""
        return self.baseline.objects(self.variables.read())

    def encode(
        self, objects: Mapping[Mark, Any], results: Mapping[str, Any], pending: list[torch.Tensor]
    ) -> "_Encoded":
        """Encode the changes to `objects`, the `results`, and the gradients of `pending`."""
        given = {mark.path: value for mark, value in objects.items() if mark.path}
        encoder = Encoder(given, self._classes)
        encoded = _Encoded(
            stored=[], changes=[], unsaved=[*_unsaved_iterators(objects)], new_ids=encoder.numbers
        )
        for change in self._changes_to_save(objects, results, pending):
            try:
                with encoder.attempt():
                    tree = _encode(change, encoder)
            except NotDataError as error:
                is_result = change.holder is self.baseline.root and change.label in results
                if unsaved := _unsaved_change(change, error.part, objects, is_result):
                    encoded.unsaved.append(unsaved)
            else:
                kind = type(change.value).__name__
                encoded.stored.append((change.action, change.path, change.text, kind, tree))
                encoded.changes.append(change)
        return encoded

    def _changes_to_save(
        self, objects: Mapping[Mark, Any], results: Mapping[str, Any], pending: list[torch.Tensor]
    ) -> list[Change]:
        changes = [each for each in self.baseline.changes(objects) if _is_state(each, objects)]
        pending_ids = {id(weight) for weight in pending}
        for mark, value in objects.items():
            if id(value) in pending_ids:
                changes.append(Change("assign", mark, "grad", value.grad))
        for key, value in results.items():
            changes.append(Change("assign", self.baseline.root, key, value))
        return changes

    def put_back(self, stored: list[Any]) -> list[UnsavedValue]:
        """Apply a save's changes, and return the values that the cell has no place for.

        A variable that the cell no longer has is left out, and not returned.
        """
        objects = self.objects()
        for action, path, *_ in stored:  # the device may have no room for two states
            if action == "refill":
                value = self._object_at(path, objects)
                if is_optimizer(value):
                    value.state.clear()

        def find(path: FieldPath) -> Any:
            value = self._object_at(path, objects)
            if value is UNBOUND:
                raise LookupError("the cell no longer has it, or a part of it")
            return value

        decoder = Decoder(find, self._classes, self._context.place)
        unsaved = []
        for action, path, text, kind, tree in stored:
            try:
                if action == "refill":
                    self._refill(path, kind, decoder.decode_contents(tree), find(path))
                else:
                    self._assign(action, path, decoder.decode(tree), find(path[:-1]))
            except (LookupError, ValueError, RuntimeError) as error:
                if path[0] in self.variables.by_key or path[0].endswith(PART_SUFFIX):
                    why = str(error).partition("\n")[0].rstrip(".")
                    unsaved.append(UnsavedValue(_variable_of(path), text, why))
                else:
                    log_suppressed("putting back a variable that the loop no longer has")
        return unsaved

    def _object_at(self, path: FieldPath, objects: Mapping[Mark, Any]) -> Any:
        """The object that the baseline has at this path, or UNBOUND."""
        mark = self.baseline.find(path)
        return objects.get(mark, UNBOUND) if type(mark) is Mark else UNBOUND

    def _refill(self, path: FieldPath, kind: str, new: Any, value: Any) -> None:
        if type(value).__name__ != kind:
            raise ValueError(f"it was a `{kind}`, and is now a `{type(value).__name__}`")
        contents.refill(value, new)
        self.baseline.find(path).was_refilled = True

    def _assign(self, action: str, path: FieldPath, value: Any, holder: Any) -> None:
        """Assign or remove the field at this path, which is a variable if it has one label."""
        mark, label = self.baseline.find(path[:-1]), path[-1]
        if action == "remove":
            if mark.path:
                fields.remove(holder, label)
            return
        if type(value) is collections.defaultdict and value.default_factory is None:
            # Its factory was a lambda, which could not be saved: take the one that the cell gives.
            old = fields.fields_of(holder).get(label)
            value.default_factory = getattr(old, "default_factory", None)
        if mark.path:
            fields.assign(holder, label, value)
        else:
            self.variables.by_key[label].write(value)
        mark.assigned.add(label)


class _Encoded(NamedTuple):
    """One stage's changes, ready for a save."""

    stored: list[Any]  # for each change: its action, path, text, class name and encoded value
    changes: list[Change]  # that those stand for
    unsaved: list[UnsavedValue]
    new_ids: Mapping[int, int]  # of the objects that the loop has made


class CarriedState:
    """The state of one running loop. Make it when the loop takes its first item."""

    def __init__(
        self, context: LoopContext, parts: Mapping[str, Any], is_over_batches: bool
    ) -> None:
        self._context = context
        self._parts = parts
        self.start = LoopStage(context, parts, LoopVariables.at_the_start(is_over_batches))
        self._this_pass: LoopStage | None = None
        self.has_optimizer = _has_optimizer(self.start)
        self.gradients = PendingGradients(self.start.objects().values())
        self._hooks = HookCounts(self.start.baseline.marks)

    def begin_epoch(self) -> None:
        self._hooks.begin_epoch()

    def begin_pass(self) -> LoopStage:
        """Take a second baseline, after the epoch's first lines have run."""
        self._hooks.begin_pass()
        self._this_pass = LoopStage(self._context, self._parts, self.start.variables.at_a_pass())
        self.has_optimizer |= _has_optimizer(self._this_pass)
        return self._this_pass

    def models(self) -> dict[str, Any]:
        """The loop's variables that hold a model, by their keys."""
        values = self.start.variables.read()
        return {key: value for key, value in values.items() if is_torch_module(value)}

    def kinds(self) -> dict[str, str]:
        """The class of each variable's value when the loop began."""
        return {key: _class_name_of(part) for key, part in self.start.baseline.root.parts.items()}

    def record(self, is_in_a_pass: bool, has_ended: bool) -> dict[str, Any]:
        """What a save keeps of the variables: plain data, with the loop's own tensors in it."""
        objects = self.start.objects()
        pending = self.gradients.weights()
        first = self.start.encode(objects, self.start.variables.read_results(has_ended), pending)
        first.unsaved.extend(_unsaved_hook(mark) for mark in self._hooks.changed(is_in_a_pass))
        record: dict[str, Any] = {
            "changes": first.stored,
            "losses": [tuple(each) for each in first.unsaved],  # the values that a resume loses
            "kinds": self.kinds(),
        }
        stage = self._this_pass
        if is_in_a_pass and stage:
            in_pass = stage.objects()
            _include_earlier_changes(stage.baseline, in_pass, first, objects)
            second = stage.encode(in_pass, results={}, pending=pending)
            record["changes in the pass"] = second.stored
            record["losses"] += [
                tuple(each) for each in second.unsaved if each not in first.unsaved
            ]
            record["constants of the pass"] = self._constants_of(stage)
        return record

    def _constants_of(self, stage: LoopStage) -> dict[str, Any]:
        """The plain values that the epoch's first lines gave, and the pass has left alone."""
        root, earlier = stage.baseline.root, self.start.baseline.root.parts
        return {
            key: value
            for key, value in root.parts.items()
            if type(value) in (bool, int, float, str)
            and not (key in earlier or key in root.assigned or is_clock_reading(value))
        }


def changed_data(objects: Mapping[Mark, Any], changes: list[Change]) -> list[Any]:
    """The data sets and loaders in which the loop has changed something."""
    changed = {change.holder for change in changes if _is_state(change, objects)}
    changed |= {mark for mark in objects if mark.was_refilled}
    sources = ((mark, value) for mark, value in objects.items() if fields.is_data_source(value))
    return [value for mark, value in sources if changed & mark.descendants()]


def _has_optimizer(stage: LoopStage) -> bool:
    marks = stage.baseline.marks
    return any(
        issubclass(each.kind, torch.optim.Optimizer) or _wraps_an_optimizer(each) for each in marks
    )


def _wraps_an_optimizer(mark: Mark) -> bool:
    """Whether a mark is of a listed wrapper that does not inherit from `Optimizer`."""
    return bool(mark.is_in_a_part and mark.reference and hasattr(mark.reference(), "param_groups"))


def _class_name_of(part: object) -> str:
    return (part.kind if type(part) is Mark else type(part)).__name__


def _encode(change: Change, encoder: Encoder) -> Any:
    if change.action != "refill":
        return encoder.encode(change.value)
    return encoder.encode_contents(contents.contents_of(change.value))


def _is_state(change: Change, objects: Mapping[Mark, Any]) -> bool:
    """Whether a change is worth saving.

    A clock's reading is not, and neither is what a data set opens or loads on first use.
    """
    if change.action != "assign":
        return True
    before = change.holder.parts.get(change.label)
    if is_clock_reading(change.value) and not _is_a_plain_number(before):
        return False
    is_new_in_data = before is None and fields.is_data_source(objects[change.holder])
    is_first_use = is_new_in_data and is_assigned_by_loading(change.holder.kind, change.label)
    return not is_first_use or is_constant(change.value) or _is_small_array(change.value)


def _is_a_plain_number(value: object) -> bool:
    return type(value) in (int, float) and not is_clock_reading(value)


def _is_small_array(value: Any) -> bool:
    return is_kind(value, fields.ARRAYS) and size_of(value) <= _MOST_BYTES_OF_A_PASS


def _variable_of(path: FieldPath) -> str:
    """The name of the variable or the listed part at which a path begins."""
    return str(path[0]).removesuffix(PART_SUFFIX)


def _unsaved_change(
    change: Change, part: object, objects: Mapping[Mark, Any], is_result: bool
) -> UnsavedValue | None:
    """Describe a change that `part` keeps from being saved. None if no resume needs it."""
    holder = objects[change.holder]
    if change.action == "assign" and fields.is_library_object(holder) and not is_torch_module(part):
        return None  # the library keeps its own records there
    if is_result and not is_torch_module(change.value):
        return None  # the loop makes it before it uses it
    kind = f"{'optimizer' if is_optimizer(part) else 'object'} of the class `{type(part).__name__}`"
    if part is change.value:
        why = f"the loop has replaced it with a new {kind}, which only code can make"
    else:
        why = f"it holds an {kind}, which only code can make"
    matters = not is_result and (_bears_on_updates(part) or is_training_state(change.value))
    return UnsavedValue(_variable_of(change.path), change.text, why, bears_on_updates=matters)


def _unsaved_hook(mark: Mark) -> UnsavedValue:
    why = "the loop has added or removed one of its hooks. Register each hook before the loop"
    return UnsavedValue(_variable_of(mark.path), mark.text, why)


def _unsaved_iterators(objects: Mapping[Mark, Any]) -> Iterator[UnsavedValue]:
    """The iterators that the loop uses. Nothing can read how far one has got."""
    for mark, value in objects.items():
        is_opaque = is_kind(value, Iterator) and fields.is_library_object(value)
        if is_opaque and mark.is_followed and mark.stamp is None and _bears_on_updates(value):
            generators = (each for each in held_by([value]) if type(each) is GeneratorType)
            if not any(each.gi_running for each in generators):  # else it is the loop's own
                why = f"it is a `{mark.kind.__name__}`, whose place in its items cannot be saved"
                yield UnsavedValue(_variable_of(mark.path), mark.text, why)


def _bears_on_updates(value: object) -> bool:
    """Whether a value may affect the training, as a bar, a logger or a file does not."""
    if is_kind(value, io.IOBase):
        return False
    is_active = callable(value) or is_kind(value, (Iterator, *GENERATORS, *fields.ARRAYS))
    is_for_training = is_training_state(value) or fields.is_data_source(value)
    return is_active or is_for_training or not fields.is_library_object(value)


def _include_earlier_changes(
    baseline: Baseline, objects: Mapping[Mark, Any], first: _Encoded, earlier: Mapping[Mark, Any]
) -> None:
    """Mark as changed in a pass all that the epoch's first lines may change on a resume.

    `baseline` and `objects` are the pass's. `first` and `earlier` are the changes and the objects
    since the loop's start.
    """
    marks = {id(value): mark for mark, value in objects.items()}
    for change in first.changes:
        mark = marks.get(id(earlier[change.holder])) if change.holder.path else baseline.root
        if mark and change.action == "refill":
            mark.was_refilled = True
        elif mark:
            mark.assigned.add(change.label)
    given = {id(value) for value in earlier.values()}
    for mark, value in objects.items():
        if mark.is_in_a_part or id(value) in given or not (mark.path and mark.is_followed):
            continue
        if id(value) in first.new_ids:
            is_a_list = fields.is_sequence(value) and not is_kind(value, tuple)
            mark.was_refilled |= is_a_list or mark.stamp is not None
            mark.assigned.update(mark.parts)
        elif _is_small_array(value) or is_kind(value, torch.nn.Parameter):
            mark.was_refilled |= mark.stamp is not None  # it may be computed from the weights
