"""All that the cores need from the notebook's objects before a run."""

from dataclasses import dataclass, field

from xla_magics.transfer.library_edits import Spot
from xla_magics.transfer.offers import Place
from xla_magics.transfer.shipment import Shipment

IMPORTS = "(imports)"  # among the names, for the user's modules that the cell itself imports


@dataclass
class Parcel:
    salt: int = 0
    shipment: Shipment = field(default_factory=Shipment)
    names: dict[str, int] = field(default_factory=dict)  # each with the key of its box
    edits: dict[str, Spot] = field(default_factory=dict)  # the names that are spots in libraries
    dropped: tuple[str, ...] = ()  # outdated, and not needed
    forgotten: tuple[int, ...] = ()  # the notebook no longer has them
    submodules: tuple[str, ...] = ()
    # As in `Changes`, for what goes back to new cores.
    on_device: dict[int, str] = field(default_factory=dict)
    devices: set[Place] = field(default_factory=set)
    rewinds: int | None = None  # a box of objects, each with the fields that the notebook gave it
