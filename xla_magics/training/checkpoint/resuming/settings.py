"""The plain values that a cell gives its loop, and which of them the user has edited since."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy
import torch

from xla_magics.base.type_checks import is_kind
from xla_magics.sharing.values.arrays import is_optimizer
from xla_magics.sharing.values.identity import MOST_ITEMS
from xla_magics.training.checkpoint import states
from xla_magics.training.checkpoint.carried.baseline import Baseline, Mark
from xla_magics.training.checkpoint.carried.fields import FieldPath, is_clock_reading

Settings = dict[FieldPath, Any]
_MOST_CHARACTERS_SHOWN = 40  # characters of a value


class Edit(NamedTuple):
    """A setting that the cell gives differently than when the run began."""

    text: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"`{self.text}` is now {show(self.new)}, and was {show(self.old)}"


class SettingHistory:
    """One run's settings, compared with those in the save that it goes on from.

    An object of an earlier cell still has what the last run's loop left in it. That is no edit.
    """

    def __init__(
        self, found: Settings, saved: Mapping[str, Settings], left_behind: Settings
    ) -> None:
        """`left_behind` has what an earlier loop in this process had changed when it ended."""
        self.old = saved.get("given", {})  # what the cell gave the saved run
        self.changed = saved.get("changed", {})  # what that run's loop had made of it
        self.given = dict(found)  # what the cell gives this run
        self.leftovers = Settings()  # what was found, but came from an earlier loop
        self.edited: list[FieldPath] = []
        from_earlier_loops = self.changed, saved.get("leftovers", {}), left_behind
        for path, new in found.items():
            old = self.old.get(path, new)
            if are_equal(new, old) or is_clock_reading(new):
                continue
            if any(path in each and are_equal(new, each[path]) for each in from_earlier_loops):
                self.given[path] = old
                self.leftovers[path] = new
            else:
                self.edited.append(path)

    def changed_in(self, now: Settings) -> Settings:
        """The settings among `now` that differ from what the cell gave."""
        given = self.given
        return {
            path: new
            for path, new in now.items()
            if path in given and not are_equal(new, given[path])
        }

    def record(self, now: Settings) -> dict[str, Settings]:
        """What a save keeps: the given settings, and those that a loop has changed."""
        return {"given": self.given, "changed": self.changed_in(now), "leftovers": self.leftovers}


def settings_in(baseline: Baseline) -> Settings:
    """The constants, and the short lists of them, in a loop's variables."""
    found = Settings()
    for mark in (baseline.root, *baseline.marks):
        if issubclass(mark.kind, (list, tuple)):
            is_plain = mark.is_followed and Mark not in map(type, mark.parts.values())
            parts = {mark.path: [*mark.parts.values()]} if is_plain else {}
        else:
            parts = {(*mark.path, label): part for label, part in mark.parts.items()}
            if issubclass(mark.kind, torch.nn.Module):
                parts.pop((*mark.path, "training"), None)  # `eval()` is no setting
        if not (mark.is_in_a_part and issubclass(mark.kind, (dict, list, tuple))):
            found |= plain_among(parts)
    return found


def settings_of(part: Any, may_read_the_device: bool = True) -> Settings:
    """The plain values in the state of an optimizer, a scheduler or a listed part."""
    if not is_optimizer(part):
        state = states.state_of(part)
        items = state.items() if is_kind(state, dict) else ()
        return plain_among({(key,): value for key, value in items if type(key) in (str, int)})
    found = {}
    for number, group in enumerate(part.param_groups):
        for key, value in group.items():
            is_a_number = torch.is_tensor(value) and value.numel() == 1
            if is_a_number and (may_read_the_device or value.is_cpu):
                value = value.item()
            if key not in ("params", "param_names"):
                found["param_groups", number, key] = value
    return plain_among(found)


def write_settings(part: Any, settings: Settings) -> None:
    """Put settings into a part, under the keys that `settings_of` gives."""
    copies = plain_among(settings)  # a scheduler goes on changing the lists that it is given
    if is_optimizer(part):
        for (_, number, key), value in copies.items():
            old = part.param_groups[number].get(key)
            if torch.is_tensor(old):
                old.fill_(value)
            else:
                part.param_groups[number][key] = value
    elif copies:
        state = {**states.state_of(part), **{key: value for (key,), value in copies.items()}}
        states.load_state(part, state)


def plain_among(values: Mapping[FieldPath, Any]) -> Settings:
    """Copies of the values that are only numbers and text, in lists and dicts."""
    found = Settings()
    for path, value in values.items():
        try:
            found[_plain_copy(path)] = _plain_copy(value)
        except TypeError:
            continue
    return found


def _plain_copy(value: Any) -> Any:
    """A deep copy of a plain value. Raises TypeError for any other."""
    if type(value) in (bool, int, float, str, type(None)):
        return value
    if is_kind(value, (numpy.number, numpy.bool_)):
        return _plain_copy(value.item())
    if type(value) in (list, tuple) and len(value) <= MOST_ITEMS:
        return type(value)(map(_plain_copy, value))
    module = type(value).__module__
    is_a_dict = is_kind(value, dict) and module in ("builtins", "collections")
    if is_a_dict and len(value) <= MOST_ITEMS and not hasattr(value, "default_factory"):
        return type(value)({_plain_copy(key): _plain_copy(part) for key, part in value.items()})
    raise TypeError


def are_equal(one: Any, other: Any) -> bool:
    """Whether two plain values are equal, with NaN equal to itself."""
    return bool(one == other) or repr(one) == repr(other)  # also for NaN


def is_number(value: object) -> bool:
    return type(value) in (int, float)


def have_one_shape(*values: Any) -> bool:
    """Whether they are all lists of one length, or all plain dicts with the same keys."""
    if all(type(each) is dict for each in values):
        return all(each.keys() == values[0].keys() for each in values)
    return all(type(each) is list and len(each) == len(values[0]) for each in values)


def differences(text: str, old: Any, new: Any) -> Iterator[Edit]:
    """The innermost parts in which two plain values differ."""
    if are_equal(old, new):
        return
    if not have_one_shape(old, new) or (type(old) is list and dict not in map(type, old)):
        yield Edit(text, old, new)
        return
    keys = old if type(old) is dict else range(len(old))
    for key in keys:
        yield from differences(f"{text}[{key!r}]", old[key], new[key])


def show(value: object) -> str:
    """A value as a note shows it, cut short if it is long."""
    text = f"{value:g}" if type(value) is float else repr(value)
    return text if len(text) <= _MOST_CHARACTERS_SHOWN else f"{text[:_MOST_CHARACTERS_SHOWN]}…"
