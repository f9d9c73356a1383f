"""After a failure, a model, its optimizer and its scheduler leave as of one step, or not at all."""

from typing import Any

from xla_magics.transfer.arrays import is_a, is_on_device, is_weight
from xla_magics.transfer.heap import Node
from xla_magics.transfer.look import Look
from xla_magics.transfer.offers import Role
from xla_magics.transfer.replica import Replica
from xla_magics.transfer.sorting import INSTANCE, TENSOR, is_code


def is_training_state(value: Any) -> bool:
    """A model, an optimizer or a scheduler, whoever wrote it."""
    if is_a(value, "torch.nn", "Module") or is_a(value, "torch.optim", "Optimizer"):
        return True
    is_scheduler = hasattr(type(value), "step") and hasattr(type(value), "load_state_dict")
    return is_scheduler and "optimizer" in getattr(value, "__dict__", ())


def study_training_state(replica: Replica, look: Look, roles: dict[int, Role]) -> set[Node]:
    """Gives each part its role, by id. Returns the parts of all that shares a lost weight."""
    instances = (node for node in replica.nodes.values() if node.kind is INSTANCE)
    wholes = {node: look.reach([node]) for node in instances if is_training_state(node.value)}
    lost = set[Node]()
    for node, parts in wholes.items():
        value, tensors = node.value, [part.value for part in parts if part.kind is TENSOR]
        if is_module := is_a(value, "torch.nn", "Module"):
            tensors = [*value.parameters(), *value.buffers()]  # a kept loss does not count
        if not all(map(replica.device.is_readable, filter(is_on_device, tensors))):
            lost.update(part for part in parts if is_weight(part.value))
        for key in map(id, (part.value for part in parts)):
            if is_module or roles.get(key) is not Role.BUFFER:
                roles[key] = Role.BUFFER if is_module else Role.TRAINING
    broken = (parts for parts in wholes.values() if not lost.isdisjoint(parts))
    # Not its classes and functions, which other models may need.
    return {part for parts in broken for part in parts if not is_code(part.value)}
