"""Which of a core's hooks stay behind: in the notebook they would run without what they need."""

from collections.abc import Hashable, Iterable
from typing import Any

from xla_magics.integrations.registry import INTEGRATIONS
from xla_magics.sharing.changes.heap import Node
from xla_magics.sharing.values.arrays import TENSOR_HOOKS, is_optimizer, is_torch_module
from xla_magics.sharing.values.identity import TENSOR

# The attributes that torch or a library sets on a model for this process only.
_PROCESS_FIELDS = {"_is_full_backward_hook", "forward"}.union(
    *(each.process_fields for each in INTEGRATIONS)
)
# Those that stay even on a model that was made on the core.
_PROCESS_MARKS = {mark for each in INTEGRATIONS for mark in each.process_marks}
# The hooks of these packages do come home: they go with attributes that do, as for `weight_norm`.
_PART_OF_THE_MODEL = (
    "torch.nn.utils",
    *(
        f"{package}."
        for each in INTEGRATIONS
        if each.are_hooks_part_of_the_model
        for package in each.packages
    ),
)


class HookFilter:
    """Knows the tables of hooks in these objects, and decides which fields stay on the core."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.tables: set[int] = set()  # the ids of the dicts that hold hooks
        self.left_by_the_user: set[int] = set()  # the keys of objects with the user's hooks
        for node in nodes:
            value = node.value
            if node.kind is TENSOR:
                self.tables.update(id(getattr(value, name)) for name in TENSOR_HOOKS)
            elif is_torch_module(value) or is_optimizer(value):
                self.tables.update(id(part) for n, part in vars(value).items() if "_hooks" in n)

    def stays(self, node: Node, label: Hashable, value: Any) -> bool:
        """Whether a field with this value stays on the core. It also notes the user's hooks."""
        name = label if isinstance(label, str) else ""
        if name in _PROCESS_MARKS:
            return is_torch_module(node.value)
        if not node.is_shared:
            return False
        is_a_tensors_table = name in TENSOR_HOOKS and node.kind is TENSOR
        if not (is_a_tensors_table or id(node.value) in self.tables):
            return name in _PROCESS_FIELDS and not _is_users(value)
        hooks = value.values() if is_a_tensors_table else [value]
        if any(map(_is_users, hooks)):
            self.left_by_the_user.add(node.key)
        return not str(getattr(value, "__module__", "")).startswith(_PART_OF_THE_MODEL)


def _is_users(value: object) -> bool:
    """Whether a value is a function or a method that the notebook defined."""
    function = getattr(value, "__func__", value)
    return bool(getattr(function, "__globals__", {}).get("__name__") == "__main__")
