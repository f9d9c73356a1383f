"""Which values are written to HBM. Each other one is computed inside whatever reads it.

The rules are those of XLA's instruction_fusion.cc, and output fusion on the matrix unit.
"""

from collections import defaultdict

from xla_magics.fit.hlo.merging import FlatGraph, GraphNode
from xla_magics.fit.hlo.operations import FUSIBLE, FUSING, MATRIX_PRODUCTS, RANDOM, VIEWS

_MOST_OPERANDS = 96  # of one fusion, as in XLA's gpu_fusible.h


class Fusion:
    def __init__(self, flat: FlatGraph) -> None:
        self._operands = {n: _operands(n) for n in flat.nodes if n.opcode not in VIEWS}
        self._position = {node: number for number, node in enumerate(self._operands)}
        self._stored: set[GraphNode] = set()
        self._sources: dict[
            GraphNode, dict[GraphNode, None]
        ] = {}  # the stored values that each one reads
        self._whole = set(flat.results)  # some operation needs them in memory
        self.readers: dict[GraphNode, list[GraphNode]] = defaultdict(list)
        # A matrix product or random bits, which are made once, and the arithmetic that follows.
        self.epilogues: set[GraphNode] = set()
        for node, operands in self._operands.items():
            for each in operands:
                self.readers[each].append(node)
            if node.opcode not in FUSIBLE and node.opcode not in FUSING:
                self._whole.update([node, *operands])
        for node in self._operands:
            self._decide(node)

    @property
    def stored(self) -> dict[GraphNode, list[GraphNode]]:
        """Operands first, each with the stored values that it is computed from."""
        return {node: [*self._sources[node]] for node in self._operands if node in self._stored}

    def _decide(self, node: GraphNode) -> None:
        operands = self._operands[node]
        unfinished = [each for each in operands if each in self.epilogues]
        unfinished = sorted(set(unfinished) - self._stored, key=self._position.__getitem__)
        self._stored.update(unfinished[:-1])  # a fusion has room for one
        if unfinished or node.opcode in MATRIX_PRODUCTS or node.opcode in RANDOM:
            self.epilogues.add(node)
        sources = (source for each in operands for source in self._read_for(each))
        self._sources[node] = dict.fromkeys(sources)
        if node in self._whole or len(self._sources[node]) > _MOST_OPERANDS:
            self._stored.add(node)
        elif not self._ends_a_fusion(node):
            return
        elif self._is_widened_by_readers(node):
            self._stored.update(operands)
            self._sources[node] = dict.fromkeys(operands)
            self.epilogues.discard(node)
        else:
            self._stored.add(node)

    def _read_for(self, node: GraphNode) -> list[GraphNode]:
        return [node] if node in self._stored else [*self._sources[node]]

    def _ends_a_fusion(self, node: GraphNode) -> bool:
        readers = self.readers[node]
        if node not in self.epilogues:
            return node.opcode not in FUSIBLE or (len(readers) > 1 and self._costs_to_repeat(node))
        if len(readers) > 1 or node.array.dtype == "pred":
            return True
        return readers[0].opcode not in FUSIBLE or readers[0].array.elements != node.array.elements

    def _costs_to_repeat(self, node: GraphNode) -> bool:
        """Each reader computes a value anew if it is "effectively at most unary"."""

        def large_sources(each: GraphNode) -> int:
            return sum(one.array.elements >= node.array.elements for one in self._read_for(each))

        if _change_of_width(node) < 0 and node.inputs[0].base.opcode == "parameter":
            return True  # a weight is rounded once
        large_operands = sum(large_sources(each) > 0 for each in self._operands[node])
        return large_operands > 1 or large_sources(node) > 1

    def _is_widened_by_readers(self, node: GraphNode) -> bool:
        """But a batched product that goes into a softmax keeps the float32 of its sums."""
        if _change_of_width(node) <= 0:
            return False
        product = node.inputs[0].base
        is_batched = product.opcode == "dot" and len(product.array.dims) > 2
        return not (is_batched and any(each.opcode == "reduce" for each in self.readers[node]))


def _operands(node: GraphNode) -> list[GraphNode]:
    """Through views, and with the barriers that those stand behind."""
    found, waiting = dict[GraphNode, None](), list(reversed(node.inputs))
    while waiting:
        each = waiting.pop()
        if each.opcode in VIEWS:
            waiting += reversed(each.inputs)
        else:
            found[each] = None
    return list(found)


def _change_of_width(node: GraphNode) -> int:
    return node.array.width - node.inputs[0].array.width if node.opcode == "convert" else 0
