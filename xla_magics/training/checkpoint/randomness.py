"""Random numbers that follow from the place in the run alone.

The generators are seeded anew for each epoch, pass and batch, so their states need not be saved.
"""

import random
from collections.abc import Iterable
from types import FunctionType
from typing import Any, NamedTuple

import numpy
import torch

from xla_magics.base.frames import is_users_file
from xla_magics.sharing.changes.heap import held_by
from xla_magics.sharing.values.identity import global_generator
from xla_magics.sharing.values.random_state import mix
from xla_magics.source.names import globals_read

GENERATORS = (random.Random, numpy.random.RandomState, numpy.random.Generator, torch.Generator)


class RootSeeds(NamedTuple):
    """The seeds that all of a run's random numbers follow from.

    One is drawn from each library, so that a seed which the user gave to only one of them holds.
    """

    python: int
    numpy: int
    torch: int

    @classmethod
    def draw(cls) -> "RootSeeds":
        from_torch = torch.randint(2**31, (), device="cpu")
        return cls(random.getrandbits(31), int(numpy.random.randint(2**31)), int(from_torch))

    def seed(self, *place: object) -> None:
        """Seed the global generators of Python, NumPy and torch for a place in the run."""
        random.seed(mix(self.python, place))
        numpy.random.seed(mix(self.numpy, place))
        torch.default_generator.manual_seed(mix(self.torch, place))


def generators_in(values: Iterable[object]) -> list[Any]:
    """The generators that these values hold, except the global ones, always in the same order.

    They include those that the user's functions name, as an augmentation may.
    """
    found: dict[int, Any] = {}
    seen_functions: set[FunctionType] = set()
    waiting = list(values)
    while waiting:
        parts = list(held_by(waiting))
        waiting = []
        for part in parts:
            if issubclass(type(part), GENERATORS) and not global_generator(part):
                found[id(part)] = part
            elif type(part) is FunctionType and part not in seen_functions:
                seen_functions.add(part)
                if is_users_file(part.__code__.co_filename):
                    names = sorted(globals_read(part.__code__))
                    waiting += [part.__globals__.get(name) for name in names]
    return list(found.values())


def reseed(generator: Any, seed: int) -> None:
    """Seed one of the `GENERATORS` in place."""
    if isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)
