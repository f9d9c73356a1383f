"""The settings that the user has edited since a run was saved."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from xla_magics.base.figures import join_words, plural
from xla_magics.sharing.values.arrays import is_optimizer, is_torch_module
from xla_magics.training.checkpoint.carried import fields
from xla_magics.training.checkpoint.carried.baseline import PART_SUFFIX, Change, Mark
from xla_magics.training.checkpoint.carried.fields import FieldPath
from xla_magics.training.checkpoint.carried.state import LoopStage
from xla_magics.training.checkpoint.optimizers import have_the_same_groups
from xla_magics.training.checkpoint.resuming import refusals
from xla_magics.training.checkpoint.resuming.refusals import Refusal
from xla_magics.training.checkpoint.resuming.settings import (
    Edit,
    SettingHistory,
    Settings,
    is_number,
    plain_among,
    settings_in,
    settings_of,
    show,
)
from xla_magics.training.checkpoint.resuming.tuning import Tunable

_MOST_SHOWN = 5  # of the edits or the rates in one note
_RATIO_TOLERANCE = 1e-9


class LeftBehind(NamedTuple):
    """The settings that a loop had changed when it ended, which its objects still hold."""

    in_variables: Settings
    in_states: Settings


class LoopEdits:
    """Compares the settings of a loop that is starting with those in its save.

    They are of two sorts: plain values in the loop's variables, and those in the state of an
    optimizer, a scheduler or a listed part.
    """

    def __init__(
        self,
        start: LoopStage,
        objects: Mapping[Mark, Any],
        given_to_parts: Mapping[str, Settings],
        saved: Mapping[str, Any],
        left_behind: LeftBehind,
    ) -> None:
        self._start = start
        in_states = _settings_of_states(objects)
        for name, given in given_to_parts.items():  # the parts hold their restored values by now
            in_states = {
                path: each for path, each in in_states.items() if path[0] != name + PART_SUFFIX
            }
            in_states |= {(name + PART_SUFFIX, (), key): value for key, value in given.items()}
        in_variables = settings_in(start.baseline)
        self.variables = SettingHistory(
            in_variables, saved.get("variables", {}), left_behind.in_variables
        )
        self._states = SettingHistory(in_states, saved.get("states", {}), left_behind.in_states)
        self.saved_paths: set[FieldPath] = {path for _, path, *_ in saved.get("changes", ())}
        self._edits = [
            self._edit_at(path)
            for path in self.variables.edited
            if path not in self.saved_paths and not str(path[-1]).startswith("_")
        ]
        for tunable in self.tunables(objects):
            self._edits += tunable.edits()

    def add(self, edit: Edit) -> None:
        self._edits.append(edit)

    def record(self, objects: Mapping[Mark, Any], changes: Iterable[Change]) -> dict[str, Any]:
        """What a save keeps of the settings, given the loop's changes so far."""
        return {
            "variables": self.variables.record(_settings_among(changes)),
            "states": self._states.record(_settings_of_states(objects)),
        }

    def left_behind(self, objects: Mapping[Mark, Any], changes: Iterable[Change]) -> LeftBehind:
        """The settings that the loop has changed. It reads nothing from the device."""
        in_states = _settings_of_states(objects, may_read_the_device=False)
        return LeftBehind(
            in_variables=self.variables.changed_in(_settings_among(changes)),
            in_states=self._states.changed_in(in_states),
        )

    def tunables(self, objects: Mapping[Mark, Any]) -> list[Tunable]:
        """Each object with a state, and the settings that it was given then and now."""

        def settings_at(mark: Mark, settings: Settings) -> Settings:
            place = mark.path[0], mark.path[1:]
            return {path[2]: value for path, value in settings.items() if path[:2] == place}

        old, new = self._states.old, self._states.given
        return [
            Tunable(value, mark.text, old=settings_at(mark, old), new=settings_at(mark, new))
            for mark, value in _states_among(objects)
        ]

    def edited_under(self, prefixes: Collection[FieldPath]) -> list[str]:
        """The edited variables at or under these paths, as the user would write them."""
        paths = (path for path in self.variables.edited if fields.is_under(path, prefixes))
        return [self._edit_at(path).text for path in paths]

    def conflicts(self) -> Iterator[Refusal]:
        """A refusal for each number that both the user and the loop have changed.

        The value that an unbroken run would have by now cannot be known.
        """
        history = self.variables
        for path in history.changed.keys() & history.edited:
            if is_number(history.old[path]) and is_number(history.given[path]):
                yield refusals.for_a_changed_setting(self._edit_at(path), history.changed[path])

    def rewinds(self) -> list[tuple[Any, ...]]:
        """Changes in a save's form, which undo what an earlier loop set after its last save."""
        changes = []
        for path in self.variables.leftovers.keys() - self.saved_paths:
            old = self.variables.old[path]
            if type(old) not in (list, tuple):
                changes.append(("assign", path, "", "", old))
        return changes

    def account_for(self, old: object, new: object) -> bool:
        """Whether an edit explains that a value has gone from `old` to `new`."""
        return any(_follows_from(old, new, edit) for edit in self._edits)

    def describe(self, other_arrays: Iterable[Mark], is_finished: bool) -> str | None:
        """The note that lists the edits and these changed arrays, or None if there are none."""
        texts = [str(edit) for edit in self._edits]
        texts += [f"`{mark.text}` has other values" for mark in other_arrays]
        texts = list(dict.fromkeys(texts))
        if not texts:
            return None
        shown = texts[:_MOST_SHOWN]
        if len(texts) > _MOST_SHOWN:
            shown.append(plural(len(texts) - _MOST_SHOWN, "more setting"))
        if is_finished:
            return f"These edits come too late for the finished run: {'; '.join(shown)}."
        return f"Your edits take effect from here: {'; '.join(shown)}.{self._describe_rates()}"

    def _describe_rates(self) -> str:
        """A sentence with the learning rates, which a schedule may have moved from those given."""
        if not self._states.edited:
            return ""
        rates = []
        for each in self._start.objects().values():
            if is_optimizer(each):
                rates += [show(rate) for key, rate in settings_of(each).items() if key[-1] == "lr"]
        if not rates:
            return ""
        shown = list(dict.fromkeys(rates))[:_MOST_SHOWN]
        return f" The learning rate goes on at {join_words(shown)}."

    def _edit_at(self, path: FieldPath) -> Edit:
        text = self._start.baseline.find(path[:-1]).spell(path[-1])
        return Edit(text, self.variables.old[path], self.variables.given[path])


def _states_among(objects: Mapping[Mark, Any]) -> Iterator[tuple[Mark, Any]]:
    """The objects whose settings are in a state: optimizers, schedulers and listed parts.

    Optimizers that share their groups count once, so that an edit is applied once.
    """
    found: list[Any] = []
    for mark, value in objects.items():
        is_listed = len(mark.path) == 1 and mark.path[0].endswith(PART_SUFFIX)
        is_a_state = fields.has_state_dict(value) or (is_listed and not is_torch_module(value))
        if is_a_state and not any(have_the_same_groups(value, each) for each in found):
            found.append(value)
            yield mark, value


def _settings_of_states(objects: Mapping[Mark, Any], may_read_the_device: bool = True) -> Settings:
    """The settings in all states, each under (variable, path to its object, its own key)."""
    return {
        (mark.path[0], mark.path[1:], key): setting
        for mark, value in _states_among(objects)
        for key, setting in settings_of(value, may_read_the_device).items()
    }


def _settings_among(changes: Iterable[Change]) -> Settings:
    return plain_among({change.path: change.value for change in changes})


def _follows_from(old: Any, new: Any, edit: Edit) -> bool:
    """Whether a value has changed just as an edited setting has, or in proportion to it."""
    if all(map(is_number, (old, new, edit.old, edit.new))) and old and edit.old:
        ratio = new / old
        return bool(abs(ratio - edit.new / edit.old) <= _RATIO_TOLERANCE * abs(ratio))
    return bool((old, new) == (edit.old, edit.new))
