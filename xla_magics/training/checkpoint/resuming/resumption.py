"""One running loop's state beyond the listed parts: what a save records, and a resume checks."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from xla_magics.base.figures import join_names, join_words, plural
from xla_magics.base.frames import is_users_code
from xla_magics.sharing.values.arrays import is_optimizer, is_torch_module
from xla_magics.training.checkpoint.carried import fields
from xla_magics.training.checkpoint.carried.baseline import PART, Change, Mark
from xla_magics.training.checkpoint.carried.fields import Path
from xla_magics.training.checkpoint.carried.state import (
    CarriedState,
    LoopStage,
    UnsavedValue,
    changed_data,
)
from xla_magics.training.checkpoint.optimizers import have_the_same_groups
from xla_magics.training.checkpoint.resuming import loop_lines, refusals, tuning
from xla_magics.training.checkpoint.resuming.data_check import DataCheck
from xla_magics.training.checkpoint.resuming.refusals import Refusal
from xla_magics.training.checkpoint.resuming.settings import (
    Edit,
    History,
    Settings,
    is_number,
    plain_among,
    settings_in,
    settings_of,
    show,
)
from xla_magics.training.checkpoint.resuming.tuning import Tunable
from xla_magics.training.context import LoopContext

_MOST_EDITS_SHOWN = 5
# What each folder's last loop in this process had changed: in its variables, and in its states.
_left_behind: dict[str, tuple[Settings, Settings]] = {}
_changed_data = WeakIdKeyDictionary()  # the data sets and loaders that such a loop has changed


@dataclass(frozen=True)
class Folder:
    """The folder of a run, and what the user has accepted for it."""

    key: str
    name: str
    accepted: Collection[str]

    def refuse(self, found: Iterable[Refusal]) -> None:
        refusals.refuse(self.name, found, self.accepted)


class Resumption:
    """Make it when the loop takes its first item, once the listed parts have their saved states."""

    def __init__(
        self,
        context: LoopContext,
        folder: Folder,
        carried: CarriedState,
        given_to_parts: Mapping[str, Settings],
        saved: Mapping[str, Any],
    ) -> None:
        """`saved` is what `record` gave. It is empty in a new run, and in one of version 1."""
        self._context, self.folder, self.carried, self._saved = context, folder, carried, saved
        self._start = carried.start
        objects = self._start.objects()
        left_in_variables, left_in_states = _left_behind.get(folder.key, ({}, {}))
        in_states = self._settings_of_states(objects)
        for name, given in given_to_parts.items():
            in_states = {path: each for path, each in in_states.items() if path[0] != name + PART}
            in_states |= {(name + PART, (), key): value for key, value in given.items()}
        in_variables = settings_in(self._start.baseline)
        self._variables = History(in_variables, saved.get("variables", {}), left_in_variables)
        self._states = History(in_states, saved.get("states", {}), left_in_states)
        self._data = DataCheck(context, objects, saved.get("data", {}))
        self._changed = {path for _, path, *_ in saved.get("changes", ())}
        self._other_arrays = self._data.other_arrays(self._changed)
        self._edits = [*self._edits_of_variables()]
        self._edits += [edit for each in self._tunables(objects) for edit in each.edits()]
        self._named: set[str] = set()  # of what cannot be put back

    def record(self, is_in_a_pass: bool, has_ended: bool) -> dict[str, Any]:
        record = self.carried.record(is_in_a_pass, has_ended)
        objects = self._start.objects()
        rates = {mark.path: tuning.rates_by_formula(each) for mark, each in objects.items()}
        self._name_losses(map(UnsavedValue._make, record["losses"]))
        changes = self._start.baseline.changed_fields(objects)
        return record | {
            "variables": self._variables.record(_settings_among(changes)),
            "states": self._states.record(self._settings_of_states(objects)),
            "rates": {path: each for path, each in rates.items() if each},
            "data": self._data.record(),
        }

    def close(self) -> None:
        """Call it however the loop ends. It reads nothing from the device."""
        with contextlib.suppress(Exception):  # the error that has ended the loop matters more
            objects = self._start.objects()
            in_states = self._settings_of_states(objects, may_read_the_device=False)
            changes = self._start.baseline.changed_fields(objects)
            _left_behind[self.folder.key] = (
                self._variables.changed_in(_settings_among(changes)),
                self._states.changed_in(in_states),
            )
            for each in changed_data(objects, changes):
                _changed_data[each] = True

    def stays_ended(self, epochs: int) -> bool:
        """Whether a `break` has finished the run, with no more epochs and no other `if` now."""
        ending = self._saved.get("ending")
        if not ending or epochs > ending["epochs"]:
            return False
        is_edited = any(_is_under(path, ending["settings"]) for path in self._variables.edited)
        if not is_edited and self._conditions().issuperset(ending["conditions"]):
            return True
        if not ending["is exact"]:
            self.folder.refuse([refusals.for_an_edited_break(ending["conditions"][-1])])
        return False

    def resume(self, is_finished: bool) -> None:
        """Puts the variables back and applies the edits, or refuses to."""
        saved = self._saved
        losses = [UnsavedValue._make(each) for each in saved["losses"]]
        self.folder.refuse(self._other_data(is_finished))
        found = [*self._other_weights(), *self._renamed(), *self._edits_of_what_changes()]
        if not is_finished:
            found += [refusals.for_a_loss(loss) for loss in losses if loss.bears_on_updates]
        self.folder.refuse(found)
        leftovers = self._variables.leftovers.keys() - self._changed
        rewound = [
            ("assign", path, "", "", old)
            for path in leftovers
            if type(old := self._variables.old[path]) not in (list, tuple)
        ]
        self._put_back(self._start, [*rewound, *saved["changes"]])
        self._name_losses(losses)
        self._name_edits(is_finished)

    def begin_pass(self, loader: Any, epoch: int, number: int) -> None:
        """Refuses other data than the saved run had in this pass."""
        is_built = self._data.is_built_by_the_loop(loader)
        inputs, text = loop_lines.recipe_of_the_batches(self._start) if is_built else ([], "")
        recipe = {"inputs": [path for path in inputs if self._is_an_input(path)], "text": text}
        is_as_before = not self._edited_inputs(self._data.inputs(only_if_varying=False))
        if difference := self._data.begin_pass(loader, epoch, number, recipe, is_as_before):
            self.folder.refuse([refusals.for_other_data(f"the loader's data set {difference}")])

    def resume_pass(self) -> None:
        """Goes on from the epoch's first lines to the place in the pass that was saved."""
        stage = self.carried.begin_pass()
        if not self._saved:
            return
        self._put_back(stage, self._saved.get("changes in the pass", []))
        for key, old in self._saved.get("constants of the pass", {}).items():
            new = stage.baseline.root.parts.get(key, old)
            if new != old and not any(_follows_from(old, new, edit) for edit in self._edits):
                stage.variables.by_key[key].write(old)
                self._context.note(
                    f"`{key}` stays {show(old)} until this epoch ends, as it was when the epoch "
                    f"began. The epoch's first lines now gave {show(new)}."
                )

    def _conditions(self) -> set[str]:
        """Those of the loop's file, and of the files of the functions that it uses."""
        functions = (each for each in self._start.objects().values() if type(each) is FunctionType)
        codes = filter(is_users_code, (each.__code__ for each in functions))
        loop = self._start.variables.loop.code
        return loop_lines.conditions_in({code.co_filename for code in (loop, *codes)})

    def _put_back(self, stage: LoopStage, changes: list[Any]) -> None:
        found = [*map(refusals.for_a_loss, stage.put_back(changes))]
        objects = self._start.objects()
        rates = {mark.path: tuning.rates_by_formula(each) for mark, each in objects.items()}
        found += tuning.apply_edits(self._tunables(objects))
        for path, saved in self._saved["rates"].items():
            if rates.get(path) not in (None, saved):
                scheduler = objects[mark := self._start.baseline.find(path)]
                tuning.set_rates(scheduler, tuning.rates_by_formula(scheduler) or [])
                self._edits.append(Edit(f"{mark.text}.get_last_lr()", saved, rates[path]))
        self._context.settle()
        self.folder.refuse(found)

    def _states_among(self, objects: Mapping[Mark, Any]) -> Iterator[tuple[Mark, Any]]:
        """Optimizers that share their groups count once, so that an edit is applied once."""
        found: list[Any] = []
        for mark, value in objects.items():
            is_listed = len(mark.path) == 1 and mark.path[0].endswith(PART)
            is_a_state = fields.has_state_dict(value) or (is_listed and not is_torch_module(value))
            if is_a_state and not any(have_the_same_groups(value, each) for each in found):
                found.append(value)
                yield mark, value

    def _settings_of_states(
        self, objects: Mapping[Mark, Any], may_read_the_device: bool = True
    ) -> Settings:
        """Each is under its variable, the path from there to its object, and its own key."""
        return {
            (mark.path[0], mark.path[1:], key): setting
            for mark, value in self._states_among(objects)
            for key, setting in settings_of(value, may_read_the_device).items()
        }

    def _tunables(self, objects: Mapping[Mark, Any]) -> list[Tunable]:
        def own(settings: Settings, mark: Mark) -> Settings:
            place = mark.path[0], mark.path[1:]
            return {path[2]: value for path, value in settings.items() if path[:2] == place}

        old, new = self._states.old, self._states.given
        states = self._states_among(objects)
        return [Tunable(value, m.text, own(old, m), own(new, m)) for m, value in states]

    def _edit_at(self, path: Path) -> Edit:
        text = self._start.baseline.find(path[:-1]).spell(path[-1])
        return Edit(text, self._variables.old[path], self._variables.given[path])

    def _edits_of_variables(self) -> Iterator[Edit]:
        for path in self._variables.edited:
            if path not in self._changed and not str(path[-1]).startswith("_"):
                yield self._edit_at(path)

    def _edits_of_what_changes(self) -> Iterator[Refusal]:
        """The unbroken run's value of such a setting cannot be known."""
        history = self._variables
        for path in history.changed.keys() & history.edited:
            if is_number(history.old[path]) and is_number(history.given[path]):
                yield refusals.for_a_changed_setting(self._edit_at(path), history.changed[path])

    def _is_an_input(self, path: Path) -> bool:
        mark = self._start.baseline.find(path[:1])
        return not (type(mark) is Mark and issubclass(mark.kind, torch.nn.Module))

    def _edited_inputs(self, inputs: Collection[Path]) -> list[str]:
        settings = (self._edit_at(p).text for p in self._variables.edited if _is_under(p, inputs))
        return [*self._other_arrays_under(inputs), *settings]

    def _other_arrays_under(self, paths: Collection[Path]) -> list[str]:
        return [mark.text for mark in self._other_arrays if _is_under(mark.path, paths)]

    def _other_data(self, is_finished: bool) -> Iterator[Refusal]:
        """A pass compares its own data too, unless none will run or each has other data."""
        if self._has_data_that_a_loop_has_changed():
            self._data.forget_samples()
        yield from map(refusals.for_other_data, self._data.other_sources())
        inputs = self._data.inputs(only_if_varying=not is_finished)
        names = self._edited_inputs(inputs) if is_finished else self._other_arrays_under(inputs)
        if not self._data.has_passes:  # the loop takes its batches itself, from any of them
            names = [mark.text for mark in self._other_arrays if not _is_a_weight(mark)]
        if names:
            yield refusals.for_other_data(f"`{names[0]}` is not what it was")

    def _has_data_that_a_loop_has_changed(self) -> bool:
        """Whether a data set is as an earlier loop has left it, and not edited besides."""
        find = self._start.baseline.find
        left = {find(path[:-1]) for path in self._variables.leftovers}
        edited = {find(path[:-1]) for path in self._variables.edited if path not in self._changed}
        edited.update(self._other_arrays)
        has_changed = False
        for mark, value in self._start.objects().items():
            if fields.is_data_source(value):
                inside = mark.descendants()
                if edited & inside:
                    return False
                has_changed |= value in _changed_data or bool(left & inside)
        return has_changed

    def _other_weights(self) -> Iterator[Refusal]:
        """A weight that could have trained, in a model where others did, is merely unused."""
        trained = {path[0] for path in self._changed}
        for mark in self._other_arrays:
            is_unused = mark.parts.get("requires_grad") and mark.path[0] in trained
            if _is_a_weight(mark) and not is_unused:
                cause = (
                    f"`{mark.text}` has other values than when the run began, and was not saved "
                    "since the loop does not change it. Seed the lines that make it, and if it is "
                    "a copy of the model, make it before the Checkpoint"
                )
                yield Refusal(mark.path[0], cause, "go on with these weights")

    def _renamed(self) -> Iterator[Refusal]:
        """A saved variable that is gone, beside a new one of its kind, may have a new name."""
        then, now = self._saved["kinds"], self.carried.kinds()
        saved = {path[0] for path in self._changed} & then.keys()
        for key in sorted(saved - self._start.variables.by_key.keys() - now.keys()):
            if new := [each for each in now if each not in then and now[each] == then[key]]:
                cause = (
                    f"The save has `{key}`, which the loop no longer uses, and nothing for "
                    f"{join_names(new)}. If you have renamed it, give it its earlier name"
                )
                yield Refusal(key, cause, "go on without it")

    def _name_losses(self, losses: Iterable[UnsavedValue]) -> None:
        for loss in losses:
            if loss.name not in self._named:
                self._named.add(loss.name)
                is_refused = loss.bears_on_updates and loss.name not in self.folder.accepted
                outcome = (
                    f"A resume will be refused, unless the Checkpoint has accept=[{loss.name!r}]."
                    if is_refused
                    else "A resumed run goes on without it."
                )
                self._context.note(
                    f"{self.folder.name} cannot keep `{loss.text}`: {loss.why}. {outcome}"
                )

    def _name_edits(self, is_finished: bool) -> None:
        arrays = (mark for mark in self._other_arrays if not _is_a_weight(mark))
        texts = [*map(str, self._edits), *(f"`{mark.text}` has other values" for mark in arrays)]
        texts = [*dict.fromkeys(texts)]
        if not texts:
            return
        shown, more = texts[:_MOST_EDITS_SHOWN], len(texts) - _MOST_EDITS_SHOWN
        shown += [plural(more, "more setting")] if more > 0 else []
        if is_finished:
            self._context.note(
                f"These edits come too late for the finished run: {'; '.join(shown)}."
            )
            return
        self._context.note(f"Your edits take effect from here: {'; '.join(shown)}.{self._rates()}")

    def _rates(self) -> str:
        """A sentence with the learning rates, which a schedule may have moved from those given."""
        objects = self._start.objects().values() if self._states.edited else ()
        optimizers = [*filter(is_optimizer, objects)]
        settings = (item for each in optimizers for item in settings_of(each).items())
        rates = [*dict.fromkeys(show(value) for key, value in settings if key[-1] == "lr")]
        shown = join_words(rates[:_MOST_EDITS_SHOWN]) if rates else ""
        return f" The learning rate goes on at {shown}." if shown else ""


def _settings_among(changes: Iterable[Change]) -> Settings:
    return plain_among({change.path: change.value for change in changes})


def _is_a_weight(mark: Mark) -> bool:
    return issubclass(mark.kind, torch.nn.Parameter)


def _is_under(path: Path, prefixes: Collection[Path]) -> bool:
    return any(path[: len(prefix)] == prefix for prefix in prefixes)


def _follows_from(old: Any, new: Any, edit: Edit) -> bool:
    """Whether a value has changed just as an edited setting has, or in proportion to it."""
    if all(map(is_number, (old, new, edit.old, edit.new))) and old and edit.old:
        return bool(abs(new / old - edit.new / edit.old) <= 1e-9 * abs(new / old))
    return bool((old, new) == (edit.old, edit.new))
