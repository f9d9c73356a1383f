"""What a `Checkpoint` tells the user about its run."""

from pathlib import Path

from xla_magics.base.figures import plural
from xla_magics.training.checkpoint.position import Position
from xla_magics.training.context import LoopContext

_INEXACT = "A resumed run may not equal an unbroken one"


class CheckpointNotes:
    """Words the notes about one run, and shows them through the loop's context."""

    def __init__(self, context: LoopContext, folder_name: str) -> None:
        """`folder_name` is the checkpoint's folder as the user wrote it."""
        self._context = context
        self._folder_name = folder_name

    def resumed(self, folder: Path, position: Position) -> None:
        place = position.describe(self._context.activity.step_number)
        self._context.note(f"Resumed {_shown(folder)} from {place}.")

    def already_finished(self, folder: Path, position: Position) -> None:
        self._context.note(
            f"The run in {_shown(folder)} is already finished, after "
            f"{plural(position.epoch, 'epoch')} and {plural(position.step, 'step')}: its state is "
            "loaded, and nothing is trained. For a new run or another fold, name another folder."
        )

    def not_finished(self) -> None:
        self._context.note(
            f"The run in {self._folder_name} is not finished: run the cell again to go on."
        )

    def saved_by_version_1(self) -> None:
        self._context.note(
            f"An earlier release saved {self._folder_name}, with only the parts that were listed. "
            "The loop's other variables start anew, and edits to the parts' settings are not seen."
        )

    def break_will_not_save(self, variable: str) -> None:
        self._context.note(
            f"A `break` out of this loop will not save {self._folder_name}, because `{variable}` "
            f"keeps the loop open. Write the value of `{variable}` in the `for` line itself."
        )

    def saved(self, folder: Path, place: str, is_ended_by_a_break: bool) -> None:
        text = f"Saved {_shown(folder)} at {place}."
        if is_ended_by_a_break:
            text += " The loop was left there, which finishes the run."
        self._context.note(text)

    def not_saved(self, problem: str, saved_step: int | None) -> None:
        """Say why a save failed. `saved_step` is that of the save before it, if there is one."""
        if saved_step is None:
            what_stands = "It holds no save."
        else:
            what_stands = f"The save of step {saved_step:,} stands."
        self._context.note(f"{self._folder_name} was not saved: {problem}. {what_stands}")

    def nothing_to_save(self, saved_step: int) -> None:
        self._context.note(f"No update has come since the save of step {saved_step:,}.")

    def inexact_loader(self, why: str) -> None:
        self._context.note(f"{_INEXACT}, because of the loader: {why}.")

    def other_order(self) -> None:
        self._context.note(f"{_INEXACT}: the sampler gives another order than before. Seed it.")

    def inexact_once(self, why: str) -> None:
        """Say why a resume may not be exact, unless this run of the cell has said so already."""
        if why not in self._context.warnings:
            self._context.warnings.add(why)
            self._context.note(f"{_INEXACT}: {why}.")


def _shown(folder: Path) -> str:
    """The folder's path, relative to the working directory if it lies inside that."""
    if folder.is_relative_to(Path.cwd()):
        return str(folder.relative_to(Path.cwd()))
    return str(folder)
