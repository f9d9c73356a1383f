"""The global generators of torch, NumPy and Python, as plain data."""

import random
import sys
from dataclasses import dataclass
from typing import Any

import xxhash


def mix(*parts: object) -> int:
    """Returns a 32-bit seed that depends on all the parts, and is the same in every process."""
    return xxhash.xxh32_intdigest(repr(parts).encode())


@dataclass(frozen=True)
class RandomState:
    """The states of the global generators of Python, NumPy and torch.

    A state is None if the process has not imported that library.
    """

    python: Any
    numpy: Any
    torch: bytes | None

    @classmethod
    def capture(cls) -> "RandomState":
        numpy, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
        return cls(
            python=random.getstate(),
            numpy=numpy.get_state() if numpy else None,
            torch=torch.get_rng_state().numpy().tobytes() if torch else None,
        )

    def restore(self) -> None:
        numpy, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
        random.setstate(self.python)
        if numpy and self.numpy is not None:
            numpy.set_state(self.numpy)
        if torch and self.torch is not None:
            torch.set_rng_state(torch.frombuffer(bytearray(self.torch), dtype=torch.uint8))
