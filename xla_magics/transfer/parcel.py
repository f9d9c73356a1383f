"""Values packed in the notebook for the cores."""

import contextlib
import importlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from xla_magics.errors import XlaMagicsError
from xla_magics.transfer import buffers
from xla_magics.transfer.buffers import Extent, Segment
from xla_magics.transfer.pickling import NotebookPickler, Side


@dataclass(frozen=True)
class Parcel:
    """One pickle for all its names, so that they keep sharing objects."""

    names: tuple[str, ...] = ()
    stream: bytes = b""
    extents: tuple[Extent, ...] = ()
    submodules: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()  # deleted in the notebook

    def unpack(self, side: Side) -> "Arrival":
        """Changes no name unless every value loads."""
        for module in self.submodules:
            with contextlib.suppress(ImportError):  # the cell will say so, if it matters
                importlib.import_module(module)
        arrival, values = Arrival(), {}
        if self.stream:
            loaded = side.load(self.stream, buffers.open_extents(self.extents))
            for name in self.names:
                try:
                    values[name] = next(loaded)
                except Exception as error:
                    raise XlaMagicsError(
                        f"`{name}` could not be rebuilt on the cores ({type(error).__name__}: "
                        f"{error}). Create it inside this cell."
                    ) from None
            _, arrival.trainables, arrival.pipelines = next(loaded), next(loaded), next(loaded)
        for name in self.dropped:
            side.namespace.pop(name, None)
        side.namespace.update(values)
        side.objects.update(arrival.trainables)
        return arrival


@dataclass
class Arrival:
    trainables: dict[str, Any] = field(default_factory=dict)  # by token
    pipelines: list[Any] = field(default_factory=list)


def pack(
    pickler: NotebookPickler,
    values: dict[str, Any],
    classes: Collection[type],
    token_of: Callable[[Any], str],
    segments: Collection[Segment],
) -> tuple[Parcel, set[Segment]]:
    """The parcel, and the shared memory that must outlive its unpacking."""
    if not values and not classes:
        return Parcel(), set()
    for value in values.values():
        pickler.dump(value)
    pickler.dump(list(classes))
    pickler.dump({token_of(trainable): trainable for trainable in pickler.trainables})
    pickler.dump(list(pickler.pipelines))
    extents, used = buffers.share(pickler.buffers, list(segments))
    return Parcel(tuple(values), pickler.file.getvalue(), extents), used
