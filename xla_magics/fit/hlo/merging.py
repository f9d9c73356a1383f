"""Turns one computation into a flat graph of arrays, simplified as XLA does before it fuses.

The passes of XLA that this follows are its call inliner, tuple simplifier, batch norm expander, the
algebraic simplifier's rules for no-ops, SimplifyFPConversions, the merging of common subexpressions
(CSE) and the removal of dead code.

A flat graph has three opcodes of our own:

- "part" is one result of an operation that has several.
- "normalize" is arithmetic on each element: the last step of batch norm, or a plain copy.
- "after-barrier" is a value as it is seen from behind an optimization barrier.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from xla_magics.fit.hlo.module import HloArray, Instruction, Module, Shape
from xla_magics.fit.hlo.operations import VIEWS

NOTHING = HloArray("token", ())  # an array that takes no memory
_FLOATS = {"f16", "bf16", "f32", "f64"}
# These do nothing when their result has the type and the dimensions of their operand.
_NO_OPS = {"reshape", "broadcast", "convert", "copy", "slice", "Sharding"}


@dataclass(eq=False, repr=False, slots=True)
class GraphNode:
    """One operation, and the array that it makes.

    An operation with several results makes `NOTHING`, and each result is a "part" node that reads
    it.
    """

    opcode: str
    array: HloArray
    inputs: tuple["GraphNode", ...]
    instruction: Instruction

    @property
    def base(self) -> "GraphNode":
        """The node whose bytes this one is a view of, or itself if it is no view."""
        node = self
        while node.opcode in VIEWS:
            node = node.inputs[0]
        return node


Value = GraphNode | list["Value"]  # a list stands for a tuple


@dataclass
class FlatGraph:
    """A computation with no calls and no tuples, and without the nodes that no result needs."""

    nodes: list[GraphNode]  # each comes after its inputs
    results: list[GraphNode]  # each a buffer of its own, and no view
    parameters: list[GraphNode]


def flatten(module: Module, computation: int) -> FlatGraph:
    """Return the flat graph of the computation with this id."""
    builder = _GraphBuilder(module)
    results: dict[GraphNode, None] = {}
    for node in list(leaves(builder.inline(computation, None))):
        base = node.base
        # A result needs a buffer of its own, so XLA inserts a copy of a parameter or a repeat.
        if base in results or base.opcode == "parameter":
            base = builder.add("normalize", node.array, (node,), node.instruction, len(results))
        results[base] = None
    needed = set(results)
    for node in reversed(builder.nodes.values()):
        if node in needed:
            needed.update(node.inputs)
    nodes = builder.nodes.values()
    parameters = [node for node in nodes if node.opcode == "parameter"]
    return FlatGraph([node for node in nodes if node in needed], list(results), parameters)


def leaves(value: Value) -> Iterator[GraphNode]:
    """Yield the nodes in a value, however deeply its tuples are nested."""
    if isinstance(value, GraphNode):
        yield value
    else:
        for each in value:
            yield from leaves(each)


class _GraphBuilder:
    """Makes the nodes of a flat graph, and simplifies each instruction as it comes."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self.nodes: dict[Hashable, GraphNode] = {}

    def add(
        self,
        opcode: str,
        array: HloArray,
        inputs: tuple[GraphNode, ...],
        source: Instruction,
        key: Hashable = 0,
    ) -> GraphNode:
        """Return the node for an operation. Equal operations on equal inputs share one node.

        `key` holds whatever else must be equal for that.
        """
        identity = opcode, array, inputs, key
        if identity not in self.nodes:
            self.nodes[identity] = GraphNode(opcode, array, inputs, source)
        return self.nodes[identity]

    def inline(self, computation_id: int, arguments: Sequence[Value] | None) -> Value:
        """Add a computation's instructions, and return its result.

        Its parameters stand for the `arguments`. With None, they become nodes themselves.
        """
        computation = self._module.computations[computation_id]
        values: dict[int, Value] = {}
        for instruction in computation.instructions:
            operands = [values[operand] for operand in instruction.operands]
            if instruction.opcode == "parameter" and arguments is not None:
                values[instruction.id] = arguments[instruction.number]
            else:
                values[instruction.id] = self._lower(instruction, operands)
        return values[computation.root]

    def _lower(self, source: Instruction, operands: list[Any]) -> Value:
        """Return the value of one instruction, adding whatever nodes it needs."""
        opcode, shape = source.opcode, source.shape
        if opcode == "tuple":
            return operands
        if opcode == "get-tuple-element":
            element: Value = operands[0][source.number]
            return element
        if opcode == "call":
            return self.inline(source.called[0], operands)
        if opcode == "parameter":
            return self._add_each_array(opcode, shape, (), source, (source.id,))
        inputs = tuple(leaves(operands))
        if opcode.startswith("batch-norm"):
            return self._batch_norm(source, inputs)
        if opcode == "opt-barrier":
            return self._behind_barrier(self.add(opcode, NOTHING, inputs, source), operands[0])
        # Two draws of random numbers differ, even with equal settings.
        identity = source.id if opcode == "rng" else source.settings
        key = identity, self._called_settings(source)
        if opcode == "rng-bit-generator":
            # It gives a new state and the bits. For sizes, the old state serves as the new one.
            assert not isinstance(shape, HloArray) and isinstance(shape[1], HloArray)
            return [inputs[0], self.add(opcode, shape[1], inputs, source)]
        if not isinstance(shape, HloArray):
            whole = self.add(opcode, NOTHING, inputs, source, key)
            return self._add_each_array("part", shape, (whole,), source, ())
        if inputs and inputs[0].opcode == opcode and _supersedes(shape, inputs[0]):
            inputs = inputs[0].inputs
        if opcode == "reduce-window" and inputs[0].opcode == "pad":  # the window pads for itself
            inputs = inputs[0].inputs[0], *inputs[1:]
        if opcode in _NO_OPS and inputs[0].array == shape:
            return inputs[0]
        return self.add(opcode, shape, inputs, source, key)

    def _called_settings(self, source: Instruction) -> Hashable:
        """Return what the computations that an instruction calls do, as a key for comparing.

        Their ids would not serve, because each reduction has its own copy of its function.
        """
        bodies = (self._module.computations[number].instructions for number in source.called)
        return tuple(each.settings for body in bodies for each in body)

    def _add_each_array(
        self,
        opcode: str,
        shape: Shape,
        inputs: tuple[GraphNode, ...],
        source: Instruction,
        path: tuple[int, ...],
    ) -> Value:
        """Add a node for each array in a shape, told apart by their `path` in its tuples."""
        if isinstance(shape, HloArray):
            return self.add(opcode, shape, inputs, source, path)
        return [
            self._add_each_array(opcode, part, inputs, source, (*path, index))
            for index, part in enumerate(shape)
        ]

    def _behind_barrier(self, barrier: GraphNode, value: Value) -> Value:
        """Return views of a value that nothing can read before the barrier has run.

        They are the same bytes, but work on them is not merged with equal work on the value itself.
        """
        if isinstance(value, GraphNode):
            return self.add("after-barrier", value.array, (value, barrier), barrier.instruction)
        return [self._behind_barrier(barrier, each) for each in value]

    def _batch_norm(self, source: Instruction, inputs: tuple[GraphNode, ...]) -> Value:
        """Expand a batch norm into sums over the batch, and then arithmetic on each element."""
        if source.opcode == "batch-norm-inference":
            return self.add("normalize", inputs[0].array, inputs, source, source.settings)
        sums = self.add("reduce", inputs[1].array, inputs, source, source.settings)
        result = self.add("normalize", inputs[0].array, (*inputs, sums), source)
        return [result, sums, sums]


def _supersedes(shape: HloArray, first: GraphNode) -> bool:
    """Whether a second operation of `first`'s kind, which gives this shape, makes it needless.

    That holds for reshapes, and for conversions among floats, since XLA may keep excess precision.
    """
    if first.opcode == "convert":
        return {shape.dtype, first.array.dtype, first.inputs[0].array.dtype} <= _FLOATS
    return first.opcode == "reshape"
