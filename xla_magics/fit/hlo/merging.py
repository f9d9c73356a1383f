"""One computation as a flat graph of arrays, simplified as XLA does before it fuses.

The passes are its call inliner, tuple simplifier, batch norm expander, the algebraic simplifier's
rules for no-ops, SimplifyFPConversions, CSE and DCE.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from xla_magics.fit.hlo.module import HloArray, Instruction, Module, Shape
from xla_magics.fit.hlo.operations import VIEWS

NOTHING = HloArray("token", ())
_FLOATS = {"f16", "bf16", "f32", "f64"}
_NO_OPS = {"reshape", "broadcast", "convert", "copy", "slice", "Sharding"}  # if the shape stays


@dataclass(eq=False, repr=False, slots=True)
class GraphNode:
    """An operation with several results makes `NOTHING`, and each result is a "part" of it."""

    opcode: str
    array: HloArray
    inputs: tuple["GraphNode", ...]
    instruction: Instruction

    @property
    def base(self) -> "GraphNode":
        node = self
        while node.opcode in VIEWS:
            node = node.inputs[0]
        return node


Value = GraphNode | list["Value"]


@dataclass
class FlatGraph:
    nodes: list[GraphNode]  # operands first
    results: list[GraphNode]  # each a buffer of its own, and no view
    parameters: list[GraphNode]


def flatten(module: Module, computation: int) -> FlatGraph:
    builder = _Builder(module)
    results: dict[GraphNode, None] = {}
    for node in list(leaves(builder.inline(computation, None))):
        base = node.base
        if base in results or base.opcode == "parameter":  # XLA's copy insertion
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
    if isinstance(value, GraphNode):
        yield value
    else:
        for each in value:
            yield from leaves(each)


class _Builder:
    def __init__(self, module: Module) -> None:
        self._module = module
        self.nodes: dict[Hashable, GraphNode] = {}

    def add(
        self,
        opcode: str,
        array: HloArray,
        inputs: tuple[GraphNode, ...],
        source: Instruction,
        key: Any = 0,
    ) -> GraphNode:
        """Equal operations on equal operands are one."""
        identity = opcode, array, inputs, key
        if identity not in self.nodes:
            self.nodes[identity] = GraphNode(opcode, array, inputs, source)
        return self.nodes[identity]

    def inline(self, number: int, arguments: Sequence[Value] | None) -> Value:
        computation, values = self._module.computations[number], dict[int, Any]()
        for each in computation.instructions:
            operands = [values[operand] for operand in each.operands]
            if each.opcode == "parameter" and arguments is not None:
                values[each.id] = arguments[each.number]
            else:
                values[each.id] = self._lower(each, operands)
        result: Value = values[computation.root]
        return result

    def _lower(self, source: Instruction, operands: list[Any]) -> Value:
        opcode, shape = source.opcode, source.shape
        if opcode == "tuple":
            return operands
        if opcode == "get-tuple-element":
            element: Value = operands[0][source.number]
            return element
        if opcode == "call":
            return self.inline(source.called[0], operands)
        if opcode == "parameter":
            return self._each_array(opcode, shape, (), source, (source.id,))
        inputs = tuple(leaves(operands))
        if opcode.startswith("batch-norm"):
            return self._batch_norm(source, inputs)
        if opcode == "opt-barrier":
            return self._after(self.add(opcode, NOTHING, inputs, source), operands[0])
        key = source.id if opcode == "rng" else source.settings, self._bodies(source)
        if opcode == "rng-bit-generator":  # its next state is as good as the last one
            assert not isinstance(shape, HloArray) and isinstance(shape[1], HloArray)
            return [inputs[0], self.add(opcode, shape[1], inputs, source)]
        if not isinstance(shape, HloArray):
            whole = self.add(opcode, NOTHING, inputs, source, key)
            return self._each_array("part", shape, (whole,), source, ())
        if inputs and inputs[0].opcode == opcode and _undoes(shape, inputs[0]):
            inputs = inputs[0].inputs
        if opcode == "reduce-window" and inputs[0].opcode == "pad":  # the window pads for itself
            inputs = inputs[0].inputs[0], *inputs[1:]
        if opcode in _NO_OPS and inputs[0].array == shape:
            return inputs[0]
        return self.add(opcode, shape, inputs, source, key)

    def _bodies(self, source: Instruction) -> Hashable:
        """Each reduction has its own copy of its function."""
        bodies = (self._module.computations[number].instructions for number in source.called)
        return tuple(each.settings for body in bodies for each in body)

    def _each_array(
        self,
        opcode: str,
        shape: Shape,
        inputs: tuple[GraphNode, ...],
        source: Instruction,
        path: Any,
    ) -> Value:
        if isinstance(shape, HloArray):
            return self.add(opcode, shape, inputs, source, path)
        parts = enumerate(shape)
        return [self._each_array(opcode, each, inputs, source, (*path, n)) for n, each in parts]

    def _after(self, barrier: GraphNode, value: Value) -> Value:
        """The same bytes, which no reader gets before the barrier, and CSE does not see through."""
        if isinstance(value, GraphNode):
            return self.add("after-barrier", value.array, (value, barrier), barrier.instruction)
        return [self._after(barrier, each) for each in value]

    def _batch_norm(self, source: Instruction, inputs: tuple[GraphNode, ...]) -> Value:
        """Sums over the batch, then arithmetic on each element."""
        if source.opcode == "batch-norm-inference":
            return self.add("normalize", inputs[0].array, inputs, source, source.settings)
        sums = self.add("reduce", inputs[1].array, inputs, source, source.settings)
        result = self.add("normalize", inputs[0].array, (*inputs, sums), source)
        return [result, sums, sums]


def _undoes(shape: HloArray, first: GraphNode) -> bool:
    """Whether a second operation of its kind makes `first` needless. XLA keeps excess precision."""
    if first.opcode == "convert":
        return {shape.dtype, first.array.dtype, first.inputs[0].array.dtype} <= _FLOATS
    return first.opcode == "reshape"
