"""The temporaries of each step that was judged, kept for the watch to draw over its runs."""

from typing import NamedTuple

import xxhash

from xla_magics.fit.cache import Cache
from xla_magics.protocol.events import FirstCall


class StepFlags(NamedTuple):
    single_core: bool = False
    spmd: bool = False
    independent: bool = False
    accumulate: int = 1
    bf16: bool = False


def step_key(source: str, flags: StepFlags, call: FirstCall) -> str:
    """Equal for a trace and for a run of the same step."""
    return "step-" + xxhash.xxh3_128_hexdigest(repr((source.strip(), *flags, *call)).encode())


def remember(key: str, size: int, target: str) -> None:
    Cache().put(key, {"size": size, "target": target})


def recall(key: str, attached: str | None) -> tuple[int, str] | None:
    """The size, and the TPU that it is for. A rehearsal, with none attached, takes any."""
    found = Cache().get(key)
    if found is None or attached not in (None, found["target"]):
        return None
    return found["size"], found["target"]
