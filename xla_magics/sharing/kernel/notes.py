"""What the user is told before a run, where it will not see what an ordinary cell would."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from xla_magics.base.figures import join_names
from xla_magics.sharing.changes.following import UNNAMED
from xla_magics.sharing.changes.heap import Node
from xla_magics.sharing.kernel.sending import Sending
from xla_magics.sharing.values.arrays import is_weight


def on_objects(
    sending: Sending, bound: Mapping[str, Node], stale: Collection[Node]
) -> Iterator[str]:
    """Yields the notes about the objects that are being sent.

    `bound` has the boxes of the names that the cores have already.
    """

    def names_holding(nodes: Collection[Node], boxes: Mapping[str, Node]) -> list[str]:
        """Returns the names whose boxes hold any of these objects."""
        if not nodes:
            return []
        return [
            name
            for name, box in boxes.items()
            if name != UNNAMED and not sending.scan.reach([box]).keys().isdisjoint(nodes)
        ]

    read = sending.found.boxes
    new = [node for node in sending.chosen if not node.is_shared]
    if sending.conflicts:
        yield conflict(names_holding(sending.conflicts, {**bound, **read}))
    if names := names_holding(sending.overwritten, {**bound, **read}):
        yield f"The notebook's edit of {join_names(names)} replaces what each core had put there."
    if names := names_holding([node for node in new if node.rewinds], read):
        yield rewound(names)
    came_home = (node for node in new if (node.given or node.is_from_cores) and not node.rewinds)
    if names := names_holding([node for node in came_home if is_weight(node.value)], read):
        yield (
            f"This run continues from the trained weights in {join_names(names)}, as they last "
            "came home."
        )
    if names := names_holding([node for node in new if node.has_hooks], read):
        yield (
            f"The hooks that a `%%tpu_step` registered on {join_names(names)} went with the "
            "earlier cores. Register them again."
        )
    if names := names_holding([node for node in new if node in stale], read):
        yield (
            f"The cores' changes to {join_names(names)} did not come home, and were lost: this run "
            "gets the notebook's copy, without that training or those changes."
        )


def rewound(names: Sequence[str]) -> str:
    """Returns the note for names that start again from the notebook's own values."""
    return (
        f"This run starts from the values that the notebook gave {join_names(names)}, without "
        "that training or the cores' other changes. To go on from those instead, give them as "
        f"the notebook's own: {names[0]} = copy.deepcopy({names[0]})"
    )


def conflict(names: Sequence[str]) -> str:
    """Returns the note for names that both the notebook and the cores have changed in place."""
    return (
        f"Conflict: {join_names(names) if names else 'an object'} was edited in place in the "
        "notebook, and the cores have their own. They keep theirs, without the edit. Make the edit "
        "inside this cell, or assign a new value in the notebook to replace theirs."
    )
