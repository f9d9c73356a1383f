"""What each core has changed, and which of it is the same on all, and so may come home."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xla_magics.sharing.changes.change_scan import StaleReason

Place = tuple[int, Hashable]  # an object's key, and one of its labels


class Offer(NamedTuple):
    """A changed field, with the new objects in it."""

    digest: bytes | StaleReason
    common: bytes | None = None  # of all but buffers, in which replicas may differ
    has_weights: bool = False
    is_training: bool = False  # part of a model, an optimizer or a scheduler
    is_flag: bool = False  # an attribute that is True or False


class Links(NamedTuple):
    """What a cell can get at through one of the cores' own names."""

    keys: frozenset[int] = frozenset()  # of the shared objects that it holds
    reads: frozenset[str] = frozenset()  # the globals that its code reads


@dataclass
class Changes:
    """One core's, since the sides last agreed."""

    offers: dict[Place, Offer] = field(default_factory=dict)
    placements: dict[int, str | tuple[Any, ...]] = field(default_factory=dict)
    hooked: set[int] = field(default_factory=set)  # with hooks of the user's, which stay behind
    unreachable: set[int] = field(default_factory=set)
    released: set[int] = field(default_factory=set)  # and already forgotten
    boxes: dict[str, int] = field(default_factory=dict)  # of its own names that it offers
    links: dict[str, Links] = field(default_factory=dict)  # of all its own names
    changed_copies: set[str] = field(default_factory=set)  # see `CopyWatch`


def find_stale(
    changes: Sequence[Changes], independent: bool, is_everyone: bool
) -> dict[Place, StaleReason]:
    """Short of everyone, only what replicas have in common can come: training's own state."""
    places = dict.fromkeys(place for each in changes for place in each.offers)
    offers = {place: [each.offers.get(place, Offer(b"")) for each in changes] for place in places}
    are_replicas = not independent and not any(
        len({offer.common for offer in each}) > 1 and any(offer.has_weights for offer in each)
        for each in offers.values()
    )
    stale = {}
    for place, each in offers.items():
        digests = {offer.common if are_replicas else offer.digest for offer in each}
        is_vouched_for = is_everyone or (each[0].is_training and not independent)
        if why := next((offer.digest for offer in each if type(offer.digest) is StaleReason), None):
            stale[place] = why
        elif len(digests) > 1 or not is_vouched_for:
            is_flag = all(offer.is_flag for offer in each if offer.digest)
            stale[place] = StaleReason.FLAG if is_flag else StaleReason.DIFFERS
    return stale
