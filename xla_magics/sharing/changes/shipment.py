"""Changes to shared objects, as they travel from one side to the other."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xla_magics.sharing.values.arrays import ElementLayout, Elements
from xla_magics.sharing.values.buffers import Extent, Segments
from xla_magics.sharing.values.overlaps import View

Pickled = tuple[bytes, tuple[Extent, ...]]  # a pickle, and the buffers left out of it
# A reference to a member of a data set: the data set's key; the member's place, or None for the
# list of them all; and whether that is in the data set's version in this shipment.
Member = tuple[int, int | None, bool]


class Record(NamedTuple):
    """One object in a shipment: how to make it if it is new, and the fields to write to it."""

    kind: int  # an index into `KINDS`
    shell: Pickled | Elements | type | None  # None for an object that the other side has
    fields: Pickled


@dataclass
class Shipment:
    """New objects and changed fields on their way to the other side, each by its object's key."""

    records: dict[int, Record] = field(default_factory=dict)
    patches: dict[int, Elements] = field(default_factory=dict)  # new elements for known arrays
    segments: Segments = field(default_factory=Segments)  # the memory that holds its buffers
    # The rest tells where the other side has a new object already. An import or the setup cell
    # has left it a copy, a data set holds it, or it lies inside another array.
    addresses: dict[int, tuple[str, str]] = field(default_factory=dict)
    members: dict[int, tuple[Member, bool]] = field(default_factory=dict)  # and whether to write
    views: dict[int, tuple[View, ElementLayout]] = field(default_factory=dict)


@dataclass
class Parcel:
    """All that the cores need from the notebook's objects before a run."""

    salt: int = 0  # for the keys of new objects: see `ChangeScan`
    shipment: Shipment = field(default_factory=Shipment)
    names: dict[str, int] = field(default_factory=dict)  # each with the key of its box
    is_for_setup: bool = False  # then the names hold only while that cell runs
    dropped: tuple[str, ...] = ()  # the names to delete: outdated, and not needed
    forgotten: tuple[int, ...] = ()  # the objects that the notebook no longer has
    submodules: tuple[str, ...] = ()  # to import first
    placements: dict[int, str | tuple[Any, ...]] = field(default_factory=dict)  # of new objects
    reached: tuple[int, ...] = ()  # the objects to scan for changes afterwards
    used: tuple[str, ...] = ()  # the names that the cell may read or assign
    copies: tuple[str, ...] = ()  # the names of which the notebook has a detached copy
