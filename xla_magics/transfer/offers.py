"""What each core has changed, and which of it is the same on all, and so may come home."""

import enum
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from xla_magics.transfer.look import held_back

Place = tuple[int, Hashable]  # an object's key, and one of its labels


class Why(enum.Enum):
    """That something stays on the cores."""

    DIFFERS = "differs from core to core"
    OWN = "was written on the cores, where a write to an array stays each core's own"
    LARGE = "has changed on the cores, and is too large to come home by itself"
    SHARDED = "is inside a sharding wrapper on the cores"
    CANNOT = "holds something on the cores that cannot travel"
    REWOUND = "has started again on the cores, from the values that the notebook gave"


class Role(enum.Enum):
    PLAIN = enum.auto()
    WEIGHT = enum.auto()
    BUFFER = enum.auto()  # one rank's serves for all
    TRAINING = enum.auto()  # in a rescue: the rest of an optimizer or a scheduler


class Offer(NamedTuple):
    digest: bytes | Why
    needs: tuple[int, ...] = ()  # the new objects that it holds
    role: Role = Role.PLAIN
    is_optional: bool = False  # its object is whole without it
    is_rewound: bool = False  # still as `--fresh` set it


@dataclass
class Changes:
    """One core's, since the sides last agreed."""

    offers: dict[Place, Offer] = field(default_factory=dict)
    on_device: dict[int, str] = field(default_factory=dict)  # tensors, each with its sharding
    devices: set[Place] = field(default_factory=set)  # the fields that hold `device`
    hooked: set[int] = field(default_factory=set)  # with hooks of the user's, which stay behind
    unreachable: set[int] = field(default_factory=set)
    released: set[int] = field(default_factory=set)  # and already forgotten
    rescued: dict[str, int] = field(default_factory=dict)  # the core's own names, with their boxes


@dataclass
class Verdict:
    accepted: list[Place] = field(default_factory=list)  # as the first of the cores offers them
    stale: dict[Place, Why] = field(default_factory=dict)
    rescued: dict[str, int] = field(default_factory=dict)
    forgotten: list[int] = field(default_factory=list)  # no core needs them any more


def judge(
    changes: Sequence[Changes],
    shared: Collection[int],
    refused: dict[Place, Why],
    independent: bool = False,
    is_everyone: bool = True,
) -> Verdict:
    """Short of everyone, only what replicas have in common can come: training's own state."""
    first, offers = changes[0].offers, {p: o for c in changes[::-1] for p, o in c.offers.items()}
    blocked = dict(refused)
    for place, offer in offers.items():
        digests = [each.offers[place].digest if place in each.offers else None for each in changes]
        if why := next((digest for digest in digests if isinstance(digest, Why)), None):
            blocked[place] = why
        elif len(set(digests)) > 1 or not (
            is_everyone or (offer.role is not Role.PLAIN and not independent)
        ):
            blocked[place] = Why.DIFFERS
    are_replicas = not independent and not any(
        why is Why.DIFFERS and offers[place].role is Role.WEIGHT for place, why in blocked.items()
    )
    for place, why in list(blocked.items()) if are_replicas else ():
        if why is Why.DIFFERS and offers[place].role is Role.BUFFER:
            del blocked[place]

    vital = {p for p, offer in offers.items() if p[0] not in shared and not offer.is_optional}
    causes = held_back(blocked, {place: offer.needs for place, offer in offers.items()}, vital)
    stale = {
        place: blocked[cause]
        for place, cause in causes.items()
        if place[0] in shared and not offers[place].is_optional
    }
    broken = {place[0] for place in vital if place in causes}
    by_object: dict[int, list[Place]] = {}
    for place in first:
        if place not in causes and place[0] not in broken:
            by_object.setdefault(place[0], []).append(place)
    accepted, rescued = [], changes[0].rescued
    wanted = [key for key in by_object if key in shared or key in rescued.values()]
    for key in wanted:
        for place in by_object.pop(key, ()):
            accepted.append(place)
            wanted += first[place].needs
    return Verdict(accepted, stale, {n: k for n, k in rescued.items() if k not in broken})
