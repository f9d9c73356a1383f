"""The shapes of a loader's batches, as they are read on the host."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from xla_magics.base.figures import plural
from xla_magics.fit.trace.steps import largest_sample, total_elements
from xla_magics.training.events import Shapes

_MOST_PARTS = 32  # of a list or a tuple in a batch, only this many are looked at


class _Extreme(NamedTuple):
    """The batch that is the largest so far, by some measure."""

    size: int = -1
    shapes: Shapes = ()
    batch: Any = None


class BatchShapes:
    """Collects the shapes of a loader's batches, and keeps the batches that may need most."""

    def __init__(self) -> None:
        self.count = 0
        self.is_whole = False  # every batch of the loader was seen
        self.shapes: set[Shapes] = set()
        self._largest = _Extreme()  # by its elements
        self._longest = _Extreme()  # by the elements of one sample

    def add(self, batch: object) -> None:
        self.count += 1
        shapes = shapes_of(batch)
        if shapes in self.shapes:
            return
        self.shapes.add(shapes)
        size = total_elements(shapes)
        if size > self._largest.size:
            self._largest = _Extreme(size, shapes, batch)
        length = largest_sample(shapes)
        if length > self._longest.size:
            self._longest = _Extreme(length, shapes, batch)

    @property
    def varies(self) -> bool:
        """Whether the shapes differ by more than a last batch that is not full."""
        return len(self.shapes) > 2 or len({largest_sample(each) for each in self.shapes}) > 1

    @property
    def worst(self) -> list[Any]:
        """The batch with most elements, and then the one with the longest samples if it differs.

        Attention can make fewer, longer samples need more memory.
        """
        if largest_sample(self._largest.shapes) >= self._longest.size:
            return [self._largest.batch]
        return [self._largest.batch, self._longest.batch]

    def describe(self, place: str, length: int) -> str:
        """Word what was seen of the loader at `place`. `length` is 0 if it is not known."""
        if self.is_whole:
            seen = f"all {self.count:,}"
        elif length > self.count:
            seen = f"the first {self.count:,} of {length:,}"
        else:
            seen = f"the first {self.count:,}"
        text = f"Batches at {place}: {seen} were seen, in {plural(len(self.shapes), 'shape')}"
        if not self.varies:
            return f"{text}."
        largest = list(max(self._largest.shapes, key=math.prod))
        return f"{text}, and each shape compiles anew. The largest, {largest}, was judged."


def shapes_of(batch: object) -> Shapes:
    """Return the shape of each tensor or array in a batch, however deeply it is nested."""
    return tuple(_walk_shapes(batch))


def _walk_shapes(value: object) -> Iterator[tuple[int, ...]]:
    shape = getattr(value, "shape", None)
    if isinstance(shape, tuple):
        yield tuple(shape)
    elif isinstance(value, Mapping):
        yield from _walk_shapes(list(value.values()))
    elif isinstance(value, list | tuple):
        for part in value[:_MOST_PARTS]:
            yield from _walk_shapes(part)
