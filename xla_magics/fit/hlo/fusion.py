"""Decides which of a graph's values are stored in HBM.

Every other value is fused: it is computed inside whatever reads it, and takes no memory. The rules
are those of XLA's instruction_fusion.cc, and of output fusion on the matrix unit.
"""

from collections import defaultdict

from xla_magics.fit.hlo.merging import FlatGraph, GraphNode
from xla_magics.fit.hlo.operations import FUSIBLE, FUSING, MATRIX_PRODUCTS, RANDOM, VIEWS

_MOST_OPERANDS = 96  # of one fusion, as in XLA's gpu_fusible.h


class Fusion:
    """The choice, for each node of a flat graph, between storing it and fusing it.

    `stored` gives the result. `readers` has the nodes that read each node, looking through views.
    `epilogues` has the matrix products and random draws, with the arithmetic that is fused after
    them. Those are computed only once, where other fused values are computed again by each reader.
    """

    def __init__(self, flat: FlatGraph) -> None:
        self._operands = {node: _operands(node) for node in flat.nodes if node.opcode not in VIEWS}
        self._position = {node: number for number, node in enumerate(self._operands)}
        self._stored: set[GraphNode] = set()
        # The stored values that each node is computed from, as a set that keeps its order.
        self._sources: dict[GraphNode, dict[GraphNode, None]] = {}
        self._needed_in_memory = set(flat.results)
        self.readers: dict[GraphNode, list[GraphNode]] = defaultdict(list)
        self.epilogues: set[GraphNode] = set()
        for node, operands in self._operands.items():
            for each in operands:
                self.readers[each].append(node)
            if node.opcode not in FUSIBLE and node.opcode not in FUSING:
                self._needed_in_memory.update([node, *operands])
        for node in self._operands:
            self._decide(node)

    @property
    def stored(self) -> dict[GraphNode, list[GraphNode]]:
        """The stored nodes, operands first, each with the stored nodes that it is computed from."""
        return {node: [*self._sources[node]] for node in self._operands if node in self._stored}

    def _decide(self, node: GraphNode) -> None:
        """Decide whether a node is stored. This may store some of its operands too."""
        operands = self._operands[node]
        open_epilogues = sorted(
            (each for each in operands if each in self.epilogues and each not in self._stored),
            key=self._position.__getitem__,
        )
        self._stored.update(open_epilogues[:-1])  # a node can continue only one: the latest
        if open_epilogues or node.opcode in MATRIX_PRODUCTS or node.opcode in RANDOM:
            self.epilogues.add(node)
        sources = (source for each in operands for source in self._loads_for(each))
        self._sources[node] = dict.fromkeys(sources)
        if node in self._needed_in_memory or len(self._sources[node]) > _MOST_OPERANDS:
            self._stored.add(node)
        elif not self._ends_a_fusion(node):
            return
        elif self._is_widened_by_readers(node):
            # Store the narrow operand in place of the wide result.
            self._stored.update(operands)
            self._sources[node] = dict.fromkeys(operands)
            self.epilogues.discard(node)
        else:
            self._stored.add(node)

    def _loads_for(self, node: GraphNode) -> list[GraphNode]:
        """Return the stored values that a reader of this node has to load."""
        return [node] if node in self._stored else [*self._sources[node]]

    def _ends_a_fusion(self, node: GraphNode) -> bool:
        """Whether this node cannot be fused into its readers, or should not be."""
        readers = self.readers[node]
        if node not in self.epilogues:
            return node.opcode not in FUSIBLE or (len(readers) > 1 and self._costs_to_repeat(node))
        if len(readers) > 1 or node.array.dtype == "pred":
            return True
        return readers[0].opcode not in FUSIBLE or readers[0].array.elements != node.array.elements

    def _costs_to_repeat(self, node: GraphNode) -> bool:
        """Whether computing this node again in each reader would cost more than storing it.

        XLA repeats a value that is "effectively at most unary": it loads at most one array that is
        as large as itself.
        """

        def large_sources(each: GraphNode) -> int:
            return sum(one.array.elements >= node.array.elements for one in self._loads_for(each))

        if _change_of_width(node) < 0 and node.inputs[0].base.opcode == "parameter":
            return True  # a weight is rounded once
        large_operands = sum(large_sources(each) > 0 for each in self._operands[node])
        return large_operands > 1 or large_sources(node) > 1

    def _is_widened_by_readers(self, node: GraphNode) -> bool:
        """Whether this node converts to a wider type, which each reader can do for itself.

        The exception is a batched product that goes into a softmax, which keeps the float32 of its
        sums.
        """
        if _change_of_width(node) <= 0:
            return False
        operand = node.inputs[0].base
        is_batched_product = operand.opcode == "dot" and len(operand.array.dims) > 2
        if not is_batched_product:
            return True
        return not any(reader.opcode == "reduce" for reader in self.readers[node])


def _operands(node: GraphNode) -> list[GraphNode]:
    """Return the distinct nodes that a node reads, looking through views.

    A view from behind a barrier leads both to its value and to the barrier.
    """
    found: dict[GraphNode, None] = {}
    waiting = list(reversed(node.inputs))
    while waiting:
        each = waiting.pop()
        if each.opcode in VIEWS:
            waiting += reversed(each.inputs)
        else:
            found[each] = None
    return list(found)


def _change_of_width(node: GraphNode) -> int:
    """Return the bytes that a conversion adds to each element, or 0 for any other node."""
    return node.array.width - node.inputs[0].array.width if node.opcode == "convert" else 0
