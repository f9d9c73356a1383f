"""One running loop's state beyond the listed parts: what a save records, and a resume checks."""

from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType
from typing import Any

from xla_magics.base.debug_log import Suppressed
from xla_magics.base.frames import is_users_code
from xla_magics.training.checkpoint.carried import fields
from xla_magics.training.checkpoint.carried.baseline import Mark
from xla_magics.training.checkpoint.carried.fields import FieldPath
from xla_magics.training.checkpoint.carried.state import CarriedState, LoopStage, UnsavedValue
from xla_magics.training.checkpoint.resuming import loop_lines, refusals, tuning
from xla_magics.training.checkpoint.resuming.data_check import DataCheck
from xla_magics.training.checkpoint.resuming.edits import LeftBehind, LoopEdits
from xla_magics.training.checkpoint.resuming.inputs import LoopInputs, remember_changed_data
from xla_magics.training.checkpoint.resuming.refusals import Refusal, RunFolder
from xla_magics.training.checkpoint.resuming.settings import Edit, Settings, show
from xla_magics.training.context import LoopContext

_left_behind: dict[str, LeftBehind] = {}  # by each folder's last loop in this process


class Resumption:
    """Records a running loop's variables for a save, and puts them back with the user's edits.

    Make it when the loop takes its first item, once the listed parts have their saved states.
    """

    def __init__(
        self,
        context: LoopContext,
        folder: RunFolder,
        carried: CarriedState,
        given_to_parts: Mapping[str, Settings],
        saved: Mapping[str, Any],
    ) -> None:
        """`saved` is what `record` gave. It is empty in a new run, and in one of version 1."""
        self._context = context
        self.folder = folder
        self.carried = carried
        self._saved = saved
        self._start = start = carried.start
        objects = start.objects()
        left_behind = _left_behind.get(folder.key, LeftBehind({}, {}))
        self._edits = LoopEdits(start, objects, given_to_parts, saved, left_behind)
        data = DataCheck(context, objects, saved.get("data", {}))
        self.inputs = LoopInputs(start, folder, data, self._edits)
        self._noted_unsaved: set[str] = set()  # the variables that a note has named

    def record(self, is_in_a_pass: bool, has_ended: bool) -> dict[str, Any]:
        """All that a save keeps of the loop's variables, settings and data."""
        record = self.carried.record(is_in_a_pass, has_ended)
        objects = self._start.objects()
        rates = _rates_by_formula(objects)
        self._note_unsaved(UnsavedValue(*each) for each in record["losses"])
        record |= self._edits.record(objects, self._start.baseline.changed_fields(objects))
        record["rates"] = {path: each for path, each in rates.items() if each}
        record["data"] = self.inputs.record()
        return record

    def close(self) -> None:
        """Remember what the loop leaves in its objects, for the next run in this process.

        Call it however the loop ends. It reads nothing from the device.
        """
        # An error that has ended the loop matters more than one of ours.
        with Suppressed(Exception, doing="noting what a Checkpoint's loop has changed"):
            objects = self._start.objects()
            changes = self._start.baseline.changed_fields(objects)
            _left_behind[self.folder.key] = self._edits.left_behind(objects, changes)
            remember_changed_data(objects, changes)

    def stays_ended(self, epochs: int) -> bool:
        """Whether a `break` has finished the run, and no edit or further epoch undoes that."""
        ending = self._saved.get("ending")
        if not ending or epochs > ending["epochs"]:
            return False
        edited = self._edits.variables.edited
        is_edited = any(fields.is_under(path, ending["settings"]) for path in edited)
        if not is_edited and self._conditions().issuperset(ending["conditions"]):
            return True
        if not ending["is exact"]:
            self.folder.refuse([refusals.for_an_edited_break(ending["conditions"][-1])])
        return False

    def resume(self, is_finished: bool) -> None:
        """Put the variables back and apply the edits, or refuse to."""
        unsaved = [UnsavedValue(*each) for each in self._saved["losses"]]
        self.folder.refuse(self.inputs.other_data(is_finished))
        found = [*self.inputs.other_weights(), *self._renamed(), *self._edits.conflicts()]
        if not is_finished:
            found += [refusals.for_unsaved(each) for each in unsaved if each.bears_on_updates]
        self.folder.refuse(found)
        self._put_back(self._start, [*self._edits.rewinds(), *self._saved["changes"]])
        self._note_unsaved(unsaved)
        if note := self._edits.describe(self.inputs.other_arrays_but_weights(), is_finished):
            self._context.note(note)

    def resume_pass(self) -> None:
        """Go on from the epoch's first lines to the place in the pass that was saved."""
        stage = self.carried.begin_pass()
        if not self._saved:
            return
        self._put_back(stage, self._saved.get("changes in the pass", []))
        for key, old in self._saved.get("constants of the pass", {}).items():
            new = stage.baseline.root.parts.get(key, old)
            if new != old and not self._edits.account_for(old, new):
                stage.variables.by_key[key].write(old)
                self._context.note(
                    f"`{key}` stays {show(old)} until this epoch ends, as it was when the epoch "
                    f"began. The epoch's first lines now gave {show(new)}."
                )

    def _conditions(self) -> set[str]:
        """The conditions in the loop's file, and in the files of the user's functions in it."""
        files = {self._start.variables.loop.code.co_filename}
        for value in self._start.objects().values():
            if type(value) is FunctionType and is_users_code(value.__code__):
                files.add(value.__code__.co_filename)
        return loop_lines.conditions_in(files)

    def _put_back(self, stage: LoopStage, changes: list[Any]) -> None:
        """Apply saved changes, and then the user's edits. Refuses where either cannot be done."""
        found = [refusals.for_unsaved(each) for each in stage.put_back(changes)]
        objects = self._start.objects()
        rates = _rates_by_formula(objects)
        found += tuning.apply_edits(self._edits.tunables(objects))
        for path, saved_rates in self._saved["rates"].items():
            if rates.get(path) not in (None, saved_rates):  # a `LambdaLR`'s function was edited
                mark = self._start.baseline.find(path)
                scheduler = objects[mark]
                tuning.set_rates(scheduler, tuning.rates_by_formula(scheduler) or [])
                self._edits.add(Edit(f"{mark.text}.get_last_lr()", saved_rates, rates[path]))
        self._context.settle()
        self.folder.refuse(found)

    def _renamed(self) -> Iterator[Refusal]:
        """A refusal for each saved variable that is gone, where a new one of its class has come."""
        then, now = self._saved["kinds"], self.carried.kinds()
        saved_keys = {path[0] for path in self._edits.saved_paths} & then.keys()
        for key in sorted(saved_keys - self._start.variables.by_key.keys() - now.keys()):
            new_keys = [each for each in now if each not in then and now[each] == then[key]]
            if new_keys:
                yield refusals.for_a_renamed_variable(key, new_keys)

    def _note_unsaved(self, values: Iterable[UnsavedValue]) -> None:
        """Tell the user of each variable that cannot be saved, once."""
        for value in values:
            if value.name in self._noted_unsaved:
                continue
            self._noted_unsaved.add(value.name)
            if value.bears_on_updates and value.name not in self.folder.accepted:
                outcome = (
                    f"A resume will be refused, unless the Checkpoint has accept=[{value.name!r}]."
                )
            else:
                outcome = "A resumed run goes on without it."
            self._context.note(
                f"{self.folder.name} cannot keep `{value.text}`: {value.why}. {outcome}"
            )


def _rates_by_formula(objects: Mapping[Mark, Any]) -> dict[FieldPath, list[float] | None]:
    return {mark.path: tuning.rates_by_formula(value) for mark, value in objects.items()}
