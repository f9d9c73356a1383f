"""Which of a core's hooks stay behind: in the notebook they would run without what they need."""

from collections.abc import Iterable
from typing import Any

from xla_magics.integrations.registry import INTEGRATIONS
from xla_magics.sharing.changes.heap import Node
from xla_magics.sharing.values.arrays import TENSOR_HOOKS, is_optimizer, is_torch_module
from xla_magics.sharing.values.identity import TENSOR

_FIELDS = {"_is_full_backward_hook", "forward"}.union(
    *(each.process_fields for each in INTEGRATIONS)
)
_MARKS = {mark for each in INTEGRATIONS for mark in each.process_marks}
# Theirs go with attributes that do come home, as for `weight_norm` or hidden states.
_PART_OF_THE_MODEL = (
    "torch.nn.utils",
    *(
        f"{package}."
        for each in INTEGRATIONS
        if each.are_hooks_part_of_the_model
        for package in each.packages
    ),
)


class Hooks:
    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.tables: set[int] = set()  # by id
        self.left_by_the_user: set[int] = set()  # the keys of their holders
        for node in nodes:
            value = node.value
            if node.kind is TENSOR:
                self.tables.update(id(getattr(value, name)) for name in TENSOR_HOOKS)
            elif is_torch_module(value) or is_optimizer(value):
                self.tables.update(id(part) for n, part in vars(value).items() if "_hooks" in n)

    def stays(self, node: Node, label: Any, value: Any) -> bool:
        """Of a field that has this value."""
        name = label if isinstance(label, str) else ""
        if name in _MARKS:
            return is_torch_module(node.value)
        if not node.is_shared:
            return False
        is_tensor_s = name in TENSOR_HOOKS and node.kind is TENSOR
        if not (is_tensor_s or id(node.value) in self.tables):
            return name in _FIELDS and not _is_users(value)
        if any(map(_is_users, value.values() if is_tensor_s else [value])):
            self.left_by_the_user.add(node.key)
        return not str(getattr(value, "__module__", "")).startswith(_PART_OF_THE_MODEL)


def _is_users(value: Any) -> bool:
    function = getattr(value, "__func__", value)
    return bool(getattr(function, "__globals__", {}).get("__name__") == "__main__")
