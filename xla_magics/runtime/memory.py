"""Memory readings from inside the process that holds a device."""

import contextlib
import gc
import math
import re
import signal
import threading
from collections.abc import Iterable
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm

from xla_magics.protocol.events import DeviceMemory

_COUNT_NOW = signal.SIGURG
_TILING = re.compile(r"devices=\[([\d,]+)\]")


def tensor_bytes(tensors: Iterable[Any]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def live_tensors() -> list[Any]:
    """Every XLA tensor that Python can reach, with its gradient.

    Only for the thread that uses them: torch changes tensors without the GIL, and looking at one
    meanwhile corrupts the heap.
    """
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

    def __init__(self, device: Any, on_tpu: bool) -> None:
        self.device, self._on_tpu = device, on_tpu
        self._last: DeviceMemory | None = None
        self.run_peak = 0
        self._counts_on_signal = (
            not on_tpu and threading.current_thread() is threading.main_thread()
        )
        if self._counts_on_signal:
            signal.signal(_COUNT_NOW, self._on_signal)
            signal.siginterrupt(_COUNT_NOW, False)

    def begin_run(self) -> int | None:
        """Returns the peak so far."""
        self.run_peak = 0
        return self._last.peak if self._last else None

    def peek(self, is_busy: bool) -> DeviceMemory | None:
        """From another thread. A rehearsal gives its last count, and asks the core for the next."""
        if self._on_tpu:
            return self.read()
        if is_busy and self._counts_on_signal:
            signal.pthread_kill(threading.main_thread().ident or 0, _COUNT_NOW)
        return self._last

    def read(self) -> DeviceMemory | None:
        if self._on_tpu:
            self._last = measure_tpu(self.device)
        else:
            used = _count(self.device)
            peak = max(used, self._last.peak or 0) if self._last else used
            self._last = DeviceMemory(used, peak, None, "rehearsal")
        if self._last:
            self.run_peak = max(self.run_peak, self._last.used)
        return self._last

    def _on_signal(self, *_: Any) -> None:
        with contextlib.suppress(RuntimeError):  # it would surface in the user's code
            self.read()


def _count(device: Any) -> int:
    return sum(bytes_per_core(t) for t in live_tensors() if t.device == device and t._base is None)


def bytes_per_core(tensor: Any) -> int:
    """Under SPMD, the size of one shard."""
    if not tensor.is_xla:
        return 0
    spec, shards = torch_xla._XLAC._get_xla_sharding_spec(tensor), 1
    if tiling := _TILING.search(spec):
        tiles = [int(count) for count in tiling[1].split(",")]
        shards = math.prod(tiles[:-1] if "last_tile_dim_replicate" in spec else tiles)
    return tensor_bytes([tensor]) // shards


def read_own_devices(is_idle: bool) -> dict[int, DeviceMemory] | None:
    devices = map(torch.device, xm.get_xla_supported_devices())
    if torch_xla.runtime.device_type() == "TPU":
        return {index: found for index, found in enumerate(map(measure_tpu, devices)) if found}
    if not is_idle:
        return None
    return {
        device.index: DeviceMemory(_count(device), None, None, "rehearsal") for device in devices
    }
