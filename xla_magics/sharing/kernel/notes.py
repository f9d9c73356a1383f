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
    """`bound` has the boxes of the names that the cores have already."""

    def holding(nodes: Collection[Node], boxes: Mapping[str, Node]) -> list[str]:
        names = [name for name in boxes if name != UNNAMED] if nodes else []
        return [n for n in names if not sending.scan.reach([boxes[n]]).keys().isdisjoint(nodes)]

    read, new = sending.found.boxes, [node for node in sending.cargo if not node.is_shared]
    if sending.conflicts:
        yield conflict(holding(sending.conflicts, {**bound, **read}))
    if names := holding(sending.overwritten, {**bound, **read}):
        yield f"The notebook's edit of {join_names(names)} replaces what each core had put there."
    if names := holding([node for node in new if node.rewinds], read):
        yield rewound(names)
    came_home = (node for node in new if (node.given or node.is_from_cores) and not node.rewinds)
    if names := holding([node for node in came_home if is_weight(node.value)], read):
        yield (
            f"This run continues from the trained weights in {join_names(names)}, as they last "
            "came home."
        )
    if names := holding([node for node in new if node.has_hooks], read):
        yield (
            f"The hooks that a `%%tpu_step` registered on {join_names(names)} went with the "
            "earlier cores. Register them again."
        )
    if names := holding([node for node in new if node in stale], read):
        yield (
            f"The cores' changes to {join_names(names)} did not come home, and were lost: this run "
            "gets the notebook's copy, without that training or those changes."
        )


def rewound(names: Sequence[str]) -> str:
    return (
        f"This run starts from the values that the notebook gave {join_names(names)}, without "
        "that training or the cores' other changes. To go on from those instead, give them as "
        f"the notebook's own: {names[0]} = copy.deepcopy({names[0]})"
    )


def conflict(names: Sequence[str]) -> str:
    return (
        f"Conflict: {join_names(names) if names else 'an object'} was edited in place in the "
        "notebook, and the cores have their own. They keep theirs, without the edit. Make the edit "
        "inside this cell, or assign a new value in the notebook to replace theirs."
    )
