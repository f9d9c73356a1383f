"""The global generators of torch, NumPy and Python, as plain data."""

import random
import sys
from dataclasses import dataclass
from typing import Any

import xxhash


def mix(*parts: object) -> int:
    """A seed."""
    return xxhash.xxh32_intdigest(repr(parts).encode())


@dataclass(frozen=True)
class RandomState:
    """None for a library that the process has not imported."""

    python: Any
    numpy: Any
    torch: bytes | None

    @classmethod
    def capture(cls) -> "RandomState":
        numpy, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
        return cls(
            random.getstate(),
            numpy.get_state() if numpy else None,
            torch.get_rng_state().numpy().tobytes() if torch else None,
        )

    def restore(self) -> None:
        numpy, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
        random.setstate(self.python)
        if numpy and self.numpy is not None:
            numpy.set_state(self.numpy)
        if torch and self.torch is not None:
            torch.set_rng_state(torch.frombuffer(bytearray(self.torch), dtype=torch.uint8))
