"""Why a run cannot go on as the unbroken one would, and the way on."""

import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from xla_magics.errors import XlaMagicsError
from xla_magics.training.checkpoint.carried.state import UnsavedValue
from xla_magics.training.checkpoint.resuming.settings import Edit, show

_MOST_SHOWN = 3
_FOR_A_NEW_RUN = (
    "No file was changed. For a new run, name another folder, and build the model and its "
    "optimizer again, since the saved state is in them now."
)


class Refusal(NamedTuple):
    """One cause, which the user can accept by its name."""

    subject: str  # "data", or a variable or a part of one
    cause: str  # with its cure, and without a last full stop
    if_accepted: str  # completes "To ..."

    @property
    def name(self) -> str:
        return re.split(r"[.\[]", self.subject)[0]


def refuse(folder: str, refusals: Iterable[Refusal], accepted: Collection[str]) -> None:
    """Raises for the causes that the user has not accepted."""
    by_name: dict[str, Refusal] = {}
    for refusal in refusals:
        if refusal.name not in accepted and refusal.subject not in accepted:
            by_name.setdefault(refusal.name, refusal)
    if not by_name:
        return
    lines = [f"The run in {folder} cannot go on, because it would not be the same run."]
    for each in [*by_name.values()][:_MOST_SHOWN]:
        names = [*accepted, each.name]
        lines.append(
            f"- {each.cause}. To {each.if_accepted}, add to the Checkpoint: accept={names!r}"
        )
    raise XlaMagicsError("\n".join([*lines, _FOR_A_NEW_RUN]))


def for_a_loss(loss: UnsavedValue) -> Refusal:
    cause = f"`{loss.text}` cannot be put back: {loss.why}"
    return Refusal(loss.name, cause, "go on with the one that the cell gives")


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
