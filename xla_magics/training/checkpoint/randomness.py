"""Random numbers that depend on the place in the run alone, so no generator's state is saved."""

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
    """One from each library, so that a seed which the user gave to only one of them holds."""

    python: int
    numpy: int
    torch: int

    @classmethod
    def draw(cls) -> "RootSeeds":
        own = torch.randint(2**31, (), device="cpu")
        return cls(random.getrandbits(31), int(numpy.random.randint(2**31)), int(own))

    def seed(self, *place: object) -> None:
        random.seed(mix(self.python, place))
        numpy.random.seed(mix(self.numpy, place))
        torch.default_generator.manual_seed(mix(self.torch, place))


def generators_in(values: Iterable[Any]) -> list[Any]:
    """Also those that the user's functions name, as an augmentation's. Always in the same order."""
    found, waiting, seen = {}, [*values], set[FunctionType]()
    while waiting:
        parts, waiting = [*held_by(waiting)], []
        for part in parts:
            if issubclass(type(part), GENERATORS) and not global_generator(part):
                found[id(part)] = part
            elif type(part) is FunctionType and part not in seen:
                seen.add(part)
                if is_users_file(part.__code__.co_filename):
                    waiting += map(part.__globals__.get, sorted(globals_read(part.__code__)))
    return [*found.values()]


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)
