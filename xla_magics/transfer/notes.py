"""What the user is told before a run, where it will not see what an ordinary cell would."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from xla_magics.base.figures import join_names
from xla_magics.transfer.arrays import is_weight
from xla_magics.transfer.following import Followed
from xla_magics.transfer.heap import Node
from xla_magics.transfer.home import Home
from xla_magics.transfer.library_edits import Spot
from xla_magics.transfer.names import Names
from xla_magics.transfer.owned import UNBOUND, Owned, digest_of
from xla_magics.transfer.parcel import IMPORTS
from xla_magics.transfer.sending import Sending


def on_unsent_edits(problems: Mapping[Spot, str]) -> Iterator[str]:
    for spot, problem in problems.items():
        yield (
            f"The notebook's `{spot}` cannot be sent to the cores: {problem}. They use the "
            "library's own, unless you assign it inside this cell."
        )


def on_names(
    names: Names, found: Followed, own: Mapping[str, Owned], rebound: Collection[str]
) -> Iterator[str]:
    """`rebound` are trained on the cores, and have a new value in the notebook."""
    if replaced := [name for name in found.boxes if name in rebound]:
        yield f"The notebook's new {join_names(replaced)} replaces the cores' trained copy."
    if rescued := [name for name, owned in own.items() if owned.is_lost and owned.spare]:
        yield f"This run continues from {join_names(rescued)}, as last kept from the earlier cores."
    for name, owned in own.items():
        if not owned.is_lost:
            if owned.digest and owned.digest != (digest := digest_of(owned.binding)):
                owned.digest = digest  # say it once for each edit
                yield _conflict([name])
        elif not (owned.spare or found.uses[name].is_guess):
            yield from _loss(name, owned, is_made_again=name in names.stores)


def on_objects(
    sending: Sending, home: Home, boxes: Mapping[str, Node], read: Collection[str]
) -> Iterator[str]:
    def holding(nodes: Collection[Node], among: Iterable[str]) -> list[str]:
        names = [name for name in among if name != IMPORTS] if nodes else []
        return [n for n in names if not sending.look.reach([boxes[n]]).keys().isdisjoint(nodes)]

    if sending.conflicts:
        yield _conflict(holding(sending.conflicts, boxes))
    if names := holding(sending.overwritten, boxes):
        yield f"The notebook's edit of {join_names(names)} replaces what each core had put there."
    if names := holding(sending.rewound, read):
        yield (
            f"This run starts from the values that the notebook gave {join_names(names)}, without "
            "that training or the cores' other changes. To go on from those instead, give them as "
            f"the notebook's own: {names[0]} = copy.deepcopy({names[0]})"
        )
    if names := holding([node for node in sending.restored if is_weight(node.value)], read):
        yield (
            f"This run continues from the trained weights in {join_names(names)}, as they last "
            "came home."
        )
    if names := holding([node for node in home.find(home.hooked) if not node.is_shared], read):
        yield (
            f"The hooks that a `%%tpu_step` registered on {join_names(names)} went with the "
            "earlier cores. Register them again."
        )
    if names := holding(home.find(home.lost), read):
        yield (
            f"The cores' changes to {join_names(names)} did not come home, and were lost: this run "
            "gets the notebook's copy, without that training or those changes."
        )


def _loss(name: str, owned: Owned, is_made_again: bool) -> Iterator[str]:
    lost = f"The cores' {'trained ' * owned.is_trained}`{name}` was lost when they restarted"
    if owned.binding is UNBOUND:
        if not is_made_again:
            yield f"{lost}. Run the cell that makes it again."
    elif owned.is_copy:
        yield f"{lost}: this run gets the copy that was brought back earlier."
    elif owned.is_trained:
        yield f"{lost}: this run gets the notebook's copy, without that training."


def _conflict(names: Sequence[str]) -> str:
    return (
        f"Conflict: {join_names(names) if names else 'an object'} was edited in place in the "
        "notebook, and the cores have their own. They keep theirs, without the edit. Make the edit "
        "inside this cell, or assign a new value in the notebook to replace theirs."
    )
