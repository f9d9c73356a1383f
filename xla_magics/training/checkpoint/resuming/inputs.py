"""Decides whether a resumed run has other data or other frozen weights than the saved one had."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from xla_magics.training.checkpoint.carried import fields
from xla_magics.training.checkpoint.carried.baseline import Change, Mark
from xla_magics.training.checkpoint.carried.fields import FieldPath
from xla_magics.training.checkpoint.carried.state import LoopStage, changed_data
from xla_magics.training.checkpoint.resuming import loop_lines, refusals
from xla_magics.training.checkpoint.resuming.data_check import DataCheck
from xla_magics.training.checkpoint.resuming.edits import LoopEdits
from xla_magics.training.checkpoint.resuming.refusals import Refusal, RunFolder

# The data sets and loaders that an earlier loop in this process has changed.
_changed_data = WeakIdKeyDictionary()


class LoopInputs:
    """What a loop reads and a save does not hold: its data, and the weights that it leaves alone.

    `DataCheck` finds the differences. This class decides which of them make it another run.
    """

    def __init__(
        self, start: LoopStage, folder: RunFolder, data: DataCheck, edits: LoopEdits
    ) -> None:
        self._start = start
        self._folder = folder
        self._data = data
        self._edits = edits
        self._other_arrays = data.other_arrays(edits.saved_paths)

    def record(self) -> dict[str, Any]:
        return self._data.record()

    def begin_pass(self, loader: object, epoch: int, number: int) -> None:
        """Refuse other data than the saved run had in this pass."""
        recipe: dict[str, Any] = {"inputs": [], "text": ""}
        if self._data.is_built_by_the_loop(loader):
            paths, recipe["text"] = loop_lines.recipe_of_the_batches(self._start)
            recipe["inputs"] = [path for path in paths if not self._is_in_a_model(path)]
        is_as_before = not self._edited_among(self._data.inputs(only_if_varying=False))
        if difference := self._data.begin_pass(loader, epoch, number, recipe, is_as_before):
            self._folder.refuse([refusals.for_other_data(f"the loader's data set {difference}")])

    def other_data(self, is_finished: bool) -> Iterator[Refusal]:
        """The refusals for data that is seen to differ before the loop begins.

        Each pass compares its own data later. So the values that it is made from are compared
        here only if no pass will run, or if each epoch has other data.
        """
        if self._has_data_that_a_loop_has_changed():
            self._data.forget_samples()
        for difference in self._data.other_sources():
            yield refusals.for_other_data(difference)
        inputs = self._data.inputs(only_if_varying=not is_finished)
        names = self._edited_among(inputs) if is_finished else self._other_arrays_under(inputs)
        if not self._data.has_passes:  # the loop takes its batches itself, from any of the arrays
            names = [mark.text for mark in self.other_arrays_but_weights()]
        if names:
            yield refusals.for_other_data(f"`{names[0]}` is not what it was")

    def other_weights(self) -> Iterator[Refusal]:
        """A refusal for each weight that differs and that the save does not replace.

        A weight that could have trained, in a model where others did, is merely unused.
        """
        trained = {path[0] for path in self._edits.saved_paths}
        for mark in self._other_arrays:
            is_unused = mark.parts.get("requires_grad") and mark.path[0] in trained
            if _is_a_weight(mark) and not is_unused:
                yield refusals.for_other_weights(mark.path[0], mark.text)

    def other_arrays_but_weights(self) -> list[Mark]:
        """The tensors, arrays and tables that differ and are no model's weights."""
        return [mark for mark in self._other_arrays if not _is_a_weight(mark)]

    def _is_in_a_model(self, path: FieldPath) -> bool:
        mark = self._start.baseline.find(path[:1])
        return type(mark) is Mark and issubclass(mark.kind, torch.nn.Module)

    def _edited_among(self, inputs: Collection[FieldPath]) -> list[str]:
        """The names of the arrays and settings under these paths that differ."""
        return self._other_arrays_under(inputs) + self._edits.edited_under(inputs)

    def _other_arrays_under(self, paths: Collection[FieldPath]) -> list[str]:
        return [mark.text for mark in self._other_arrays if fields.is_under(mark.path, paths)]

    def _has_data_that_a_loop_has_changed(self) -> bool:
        """Whether a data set is as an earlier loop has left it, and not edited besides."""
        find = self._start.baseline.find
        history, saved_paths = self._edits.variables, self._edits.saved_paths
        with_leftovers = {find(path[:-1]) for path in history.leftovers}
        edited = {find(path[:-1]) for path in history.edited if path not in saved_paths}
        edited.update(self._other_arrays)
        has_changed = False
        for mark, value in self._start.objects().items():
            if fields.is_data_source(value):
                inside = mark.descendants()
                if edited & inside:
                    return False
                if value in _changed_data or with_leftovers & inside:
                    has_changed = True
        return has_changed


def remember_changed_data(objects: Mapping[Mark, Any], changes: list[Change]) -> None:
    """Note which data sets a loop has changed, so that the next run takes that for no edit."""
    for each in changed_data(objects, changes):
        _changed_data[each] = True


def _is_a_weight(mark: Mark) -> bool:
    return issubclass(mark.kind, torch.nn.Parameter)
