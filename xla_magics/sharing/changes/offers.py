"""What each core has changed, and which of it is the same on all, and so may come home."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xla_magics.sharing.changes.change_scan import StaleReason

Place = tuple[int, Hashable]  # an object's key, and one of its labels


class Offer(NamedTuple):
    """A core's summary of one changed field, for comparison with the other cores'.

    One digest covers the field and all the new objects in it, so it comes home whole or not at all.
    """

    digest: bytes | StaleReason  # or why it cannot travel
    common: bytes | None = None  # a digest without the buffers, in which replicas may differ
    has_weights: bool = False
    is_training: bool = False  # part of a model, an optimizer or a scheduler
    is_flag: bool = False  # an attribute that is True or False


class Links(NamedTuple):
    """What a cell can get at through one of the cores' own names."""

    keys: frozenset[int] = frozenset()  # of the shared objects that it holds
    reads: frozenset[str] = frozenset()  # the globals that its code reads


@dataclass
class Changes:
    """What one core has changed since the sides last agreed. A number is an object's key."""

    offers: dict[Place, Offer] = field(default_factory=dict)
    placements: dict[int, str | tuple[Any, ...]] = field(default_factory=dict)  # see `Node`
    hooked: set[int] = field(default_factory=set)  # with hooks of the user's, which stay behind
    unreachable: set[int] = field(default_factory=set)  # none of its names leads to these
    released: set[int] = field(default_factory=set)  # unreachable, and already forgotten
    boxes: dict[str, int] = field(default_factory=dict)  # of its own names that it offers
    links: dict[str, Links] = field(default_factory=dict)  # of all its own names
    changed_copies: set[str] = field(default_factory=set)  # see `CopyWatch`


def find_stale(
    changes: Sequence[Changes], independent: bool, is_everyone: bool
) -> dict[Place, StaleReason]:
    """Returns the changed fields that cannot come home, each with the reason.

    A field comes home if all cores offer the same change. Cores whose weights agree are replicas,
    and then a model's buffers may differ: the first core's come home. Unless every core has
    answered (`is_everyone`), only training's own state can come, which replicas have in common.
    """
    places = dict.fromkeys(place for core in changes for place in core.offers)
    unchanged = Offer(b"")
    by_place = {place: [core.offers.get(place, unchanged) for core in changes] for place in places}
    are_replicas = not independent and not any(map(_do_weights_differ, by_place.values()))
    stale = {}
    for place, offers in by_place.items():
        reasons = [offer.digest for offer in offers if type(offer.digest) is StaleReason]
        digests = {offer.common if are_replicas else offer.digest for offer in offers}
        is_vouched_for = is_everyone or (offers[0].is_training and not independent)
        if reasons:
            stale[place] = reasons[0]
        elif len(digests) > 1 or not is_vouched_for:
            is_flag = all(offer.is_flag for offer in offers if offer.digest)
            stale[place] = StaleReason.FLAG if is_flag else StaleReason.DIFFERS
    return stale


def _do_weights_differ(offers: list[Offer]) -> bool:
    """Whether the cores' offers for one field have weights in them, and do not agree."""
    return len({offer.common for offer in offers}) > 1 and any(o.has_weights for o in offers)
