"""The reasons why a run cannot go on as the unbroken one would, each with the way on."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from xla_magics.base.figures import join_names
from xla_magics.errors import XlaMagicsError
from xla_magics.training.checkpoint.carried.state import UnsavedValue
from xla_magics.training.checkpoint.resuming.settings import Edit, show

_MOST_SHOWN = 3
_FOR_A_NEW_RUN = (
    "No file was changed. For a new run, name another folder, and build the model and its "
    "optimizer again, since the saved state is in them now."
)


class Refusal(NamedTuple):
    """One reason not to resume, which the user can accept by its name."""

    subject: str  # "data", or a variable or a part of one
    cause: str  # with its cure, and without a last full stop
    if_accepted: str  # completes "To ..."

    @property
    def name(self) -> str:
        """The name to put in `accept`: the subject without its attributes and keys."""
        return re.split(r"[.\[]", self.subject)[0]


@dataclass(frozen=True)
class RunFolder:
    """The folder of a run, and the refusals that the user has accepted for it."""

    key: str  # its real path
    name: str  # as the user wrote it
    accepted: Collection[str]

    def refuse(self, refusals: Iterable[Refusal]) -> None:
        """Raise one error for the causes that the user has not accepted, if there are any."""
        by_name: dict[str, Refusal] = {}
        for refusal in refusals:
            if refusal.name not in self.accepted and refusal.subject not in self.accepted:
                by_name.setdefault(refusal.name, refusal)
        if not by_name:
            return
        lines = [f"The run in {self.name} cannot go on, because it would not be the same run."]
        for each in list(by_name.values())[:_MOST_SHOWN]:
            names = [*self.accepted, each.name]
            lines.append(
                f"- {each.cause}. To {each.if_accepted}, add to the Checkpoint: accept={names!r}"
            )
        raise XlaMagicsError("\n".join([*lines, _FOR_A_NEW_RUN]))


def for_other_weights(variable: str, weight: str) -> Refusal:
    cause = (
        f"`{weight}` has other values than when the run began, and was not saved "
        "since the loop does not change it. Seed the lines that make it, and if it is "
        "a copy of the model, make it before the Checkpoint"
    )
    return Refusal(variable, cause, "go on with these weights")


def for_a_renamed_variable(saved_name: str, new_names: list[str]) -> Refusal:
    cause = (
        f"The save has `{saved_name}`, which the loop no longer uses, and nothing for "
        f"{join_names(new_names)}. If you have renamed it, give it its earlier name"
    )
    return Refusal(saved_name, cause, "go on without it")


def for_unsaved(unsaved: UnsavedValue) -> Refusal:
    cause = f"`{unsaved.text}` cannot be put back: {unsaved.why}"
    return Refusal(unsaved.name, cause, "go on with the one that the cell gives")


def for_a_changed_setting(edit: Edit, saved: Any) -> Refusal:
    cause = f"{edit}, but the loop had changed it to {show(saved)}. Give it the earlier value"
    return Refusal(edit.text, cause, f"go on from {show(saved)}")


def for_an_edited_break(condition: str) -> Refusal:
    cause = (
        f"You have edited what ended it, `{condition}`, but that `break` had left some of the "
        "loop's lines undone, or had set a variable. Undo the edit"
    )
    return Refusal("break", cause, "go on from that `break` all the same")


def for_other_data(difference: str) -> Refusal:
    cause = (
        f"It trained on other data: {difference}. Give each fold a folder of its own, and seed "
        "whatever makes or splits the data"
    )
    return Refusal("data", cause, "go on with this data")
