"""The shapes of a loader's batches, read on the host."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from xla_magics.base.figures import plural
from xla_magics.fit.trace.steps import longest_side
from xla_magics.training.events import Shapes

_MOST_PARTS = 32


class BatchShapes:
    def __init__(self) -> None:
        self.count = 0
        self.is_whole = False
        self.shapes: set[Shapes] = set()
        self._largest: tuple[int, Shapes, Any] = (-1, (), None)
        self._longest: tuple[int, Shapes, Any] = self._largest

    def add(self, batch: Any) -> None:
        self.count += 1
        if (shapes := shapes_of(batch)) not in self.shapes:
            self.shapes.add(shapes)
            if (size := sum(map(math.prod, shapes))) > self._largest[0]:
                self._largest = size, shapes, batch
            if (length := longest_side(shapes)) > self._longest[0]:
                self._longest = length, shapes, batch

    @property
    def varies(self) -> bool:
        """Beyond a last batch that is not full."""
        return len(self.shapes) > 2 or len({longest_side(each) for each in self.shapes}) > 1

    @property
    def worst(self) -> list[Any]:
        """Attention can make fewer, longer samples need more than the batch with most elements."""
        is_longest = longest_side(self._largest[1]) >= self._longest[0]
        return [self._largest[2]] if is_longest else [self._largest[2], self._longest[2]]

    def describe(self, place: str, length: int) -> str:
        seen = f"all {self.count:,}" if self.is_whole else f"the first {self.count:,}"
        seen += f" of {length:,}" if length > self.count and not self.is_whole else ""
        text = f"Batches at {place}: {seen} were seen, in {plural(len(self.shapes), 'shape')}"
        if not self.varies:
            return f"{text}."
        largest = list(max(self._largest[1], key=math.prod))
        return f"{text}, and each shape compiles anew. The largest, {largest}, was judged."


def shapes_of(batch: Any) -> Shapes:
    return tuple(_shapes(batch))


def _shapes(value: Any) -> Iterator[tuple[int, ...]]:
    if isinstance(shape := getattr(value, "shape", None), tuple):
        yield tuple(shape)
    elif isinstance(value, Mapping):
        yield from _shapes(list(value.values()))
    elif isinstance(value, list | tuple):
        for part in value[:_MOST_PARTS]:
            yield from _shapes(part)
