"""Data loaders on a core: errors surface, waits are timed, and nothing outlives its loop."""

from collections.abc import Callable

from xla_magics.training.gathering import pass_recorder
from xla_magics.xla.loaders import data_loaders, device_loaders
from xla_magics.xla.loaders.device_loaders import close_all, place_in_pass, queued_bytes
from xla_magics.xla.loaders.feeding import FedCore, Feeding

__all__ = ["close_all", "install", "place_in_pass", "queued_bytes"]


def install(core_here: Callable[[], FedCore | None]) -> None:
    """Patch the loaders. `core_here` answers only on a core's own thread."""
    feeding = Feeding(core_here)
    device_loaders.install(feeding)
    data_loaders.install(feeding)
    pass_recorder.install(feeding.passes)
