"""Memory readings from inside the process that holds a device."""

import gc
import math
import re
import threading
from collections.abc import Iterable
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm

from xla_magics.events import DeviceMemory

_TILING = re.compile(r"devices=\[([\d,]+)\]")


def tensor_bytes(tensors: Iterable[Any]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def live_tensors() -> list[Any]:
    """Every XLA tensor that Python can reach, with its gradient."""
    # One C call: gc.get_objects would also hand over tuples that other threads are still building.
    kinds = (torch.Tensor, torch.nn.Parameter)
    found = [t for t in gc.get_referrers(*kinds) if type(t) in kinds and t.is_xla]
    found += [t.grad for t in found if t.is_leaf and t.grad is not None]
    return list({id(tensor): tensor for tensor in found}.values())


def any_destroyed() -> bool:
    """A failed compilation leaves the tensors of its step with neither data nor a graph."""
    try:
        for tensor in live_tensors():
            torch_xla._XLAC._get_xla_tensor_debug_info(tensor)
    except RuntimeError:
        return True
    return False


def measure_tpu(device: Any) -> DeviceMemory | None:
    try:
        info = xm.get_memory_info(device)
    except RuntimeError:  # the SPMD virtual device has no reading
        return None
    return DeviceMemory(
        info["bytes_used"], info.get("peak_bytes_used"), info["bytes_limit"], "measured"
    )


class Meter:
    """One core's memory: the TPU runtime's figures, or in a rehearsal its live tensors."""

    def __init__(self, device: Any, on_tpu: bool, spmd: bool) -> None:
        self.device, self._on_tpu, self._spmd = device, on_tpu, spmd
        self._last: DeviceMemory | None = None
        self.run_peak = 0
        # Counting keeps tensors alive for a moment, which must not add outputs to a graph.
        self.not_counting = threading.RLock()

    def begin_run(self) -> int | None:
        """Returns the peak so far."""
        self.run_peak = 0
        return self._last.peak if self._last else None

    def read(self) -> DeviceMemory | None:
        if self._on_tpu:
            self._last = measure_tpu(self.device)
        elif self.not_counting.acquire(blocking=False):
            try:
                used = self._count()
            finally:
                self.not_counting.release()
            peak = max(used, self._last.peak or 0) if self._last else used
            self._last = DeviceMemory(used, peak, None, "rehearsal")
        if self._last:
            self.run_peak = max(self.run_peak, self._last.used)
        return self._last

    def _count(self) -> int:
        own = [t for t in live_tensors() if t.device == self.device and t._base is None]
        if not self._spmd:
            return tensor_bytes(own)
        return sum(map(bytes_per_core, own))


def bytes_per_core(tensor: Any) -> int:
    """Under SPMD, the size of one shard."""
    if not tensor.is_xla:
        return 0
    spec, shards = torch_xla._XLAC._get_xla_sharding_spec(tensor), 1
    if tiling := _TILING.search(spec):
        tiles = [int(count) for count in tiling[1].split(",")]
        shards = math.prod(tiles[:-1] if "last_tile_dim_replicate" in spec else tiles)
    return tensor_bytes([tensor]) // shards


def measure_own_devices() -> dict[int, DeviceMemory]:
    """For a kernel that holds the TPU itself."""
    readings = enumerate(map(measure_tpu, xm.get_xla_supported_devices()))
    return {index: reading for index, reading in readings if reading}


def count_own_devices() -> dict[int, DeviceMemory]:
    """For a kernel that runs XLA on the CPU itself."""
    sizes = [0] * len(xm.get_xla_supported_devices())
    for tensor in live_tensors():
        if tensor._base is None:
            sizes[tensor.device.index] += tensor_bytes([tensor])
    return {index: DeviceMemory(size, None, None, "rehearsal") for index, size in enumerate(sizes)}
