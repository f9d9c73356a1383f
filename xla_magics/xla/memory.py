"""Memory readings from inside the process that holds a device."""

import functools
import gc
import itertools
import operator
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm

from xla_magics.base.hardware import Layout
from xla_magics.sharing.values.arrays import is_leaf
from xla_magics.training.events import DeviceMemory
from xla_magics.xla.probes import counters
from xla_magics.xla.sharding import shard_count

# The collector cannot see a tensor that autograd holds, so weights are found through these.
modules = weakref.WeakValueDictionary[int, Any]()


def tensor_bytes(tensors: Iterable[Any]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def gradients_of(tensors: Iterable[Any]) -> list[Any]:
    return [tensor.grad for tensor in tensors if is_leaf(tensor) and tensor.grad is not None]


def live_tensors(with_gradients: bool = True) -> list[Any]:
    """Every XLA tensor that Python can reach, with its gradient.

    Only for the thread that uses them, between two of the cell's calls into torch, and so
    never where two cores share a process.
    """
    # A loader's thread frees its tensors without the GIL, and torch cannot cope with a reference
    # that the collector has handed out meanwhile. So one C call finds all and drops those again.
    referrers = itertools.starmap(gc.get_referrers, [(torch.Tensor, torch.nn.Parameter)])
    is_tensor = functools.partial(type.__instancecheck__, torch.Tensor)
    tensors = filter(is_tensor, itertools.chain.from_iterable(referrers))
    with torch._C.DisableTorchFunction():  # a mode would run Python
        on_device = filter(operator.attrgetter("is_xla"), tensors)
        found = list(itertools.filterfalse(torch._C.TensorBase._fix_weakref, on_device))
    for module in (reference() for reference in modules.valuerefs()):
        own = [] if module is None else [*module._parameters.values(), *module._buffers.values()]
        found += [tensor for tensor in own if tensor is not None and tensor.is_xla]
    if with_gradients:
        found += gradients_of(found)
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


class MemoryMeter:
    """One core's memory: the TPU runtime's figures, or in a rehearsal its live tensors."""

    def __init__(self, device: Any, layout: Layout) -> None:
        self.device, self._on_tpu = device, layout.tpu is not None
        # The other thread's device may wait for a collective that this one has yet to launch.
        self._own_devices = xm.xla_real_devices([device]) if layout.is_threaded else []
        self._last: DeviceMemory | None = None
        self._is_wanted, self._is_spmd = False, layout.spmd
        self.run_peak = self._changes_counted = 0

    def wait_for_device(self) -> None:
        """Until then a graph's results have no buffer: under SPMD, asking for one is a crash."""
        xm.wait_device_ops(self._own_devices)

    def begin_run(self) -> int | None:
        """Returns the peak so far."""
        self.run_peak = 0
        return self._last.peak if self._last else None

    def peek(self) -> DeviceMemory | None:
        """From another thread. A rehearsal gives its last count, and counts at the next sync."""
        self._is_wanted = not self._on_tpu
        return self.read() if self._on_tpu else self._last

    def after_sync(self) -> None:
        if self._is_wanted:
            self._is_wanted = False
            self.read()

    def read(self) -> DeviceMemory | None:
        if self._on_tpu:
            self._last = measure_tpu(self.device)
        elif not self._own_devices:  # a count would touch the tensors of another running thread
            used = self._count()
            peak = max(used, self._last.peak or 0) if self._last else used
            self._last = DeviceMemory(used, peak, None, "rehearsal")
        if self._last:
            self.run_peak = max(self.run_peak, self._last.used)
        return self._last

    def _count(self) -> int:
        """A count walks through all of Python's objects, so it is repeated only after a change."""
        changes = counters.tensors_made_and_freed()
        if self._last and changes == self._changes_counted and not self._is_spmd:
            return self._last.used
        self._changes_counted = changes
        return _count(self.device)


def _count(device: Any) -> int:
    return sum(bytes_per_core(t) for t in live_tensors() if t.device == device and t._base is None)


def bytes_per_core(tensor: Any) -> int:
    """Under SPMD, the size of one shard."""
    return tensor_bytes([tensor]) // shard_count(tensor) if tensor.is_xla else 0


def read_own_devices(is_idle: bool) -> dict[int, DeviceMemory] | None:
    devices = map(torch.device, xm.get_xla_supported_devices())
    if torch_xla.runtime.device_type() == "TPU":
        return {index: found for index, found in enumerate(map(measure_tpu, devices)) if found}
    if not is_idle:
        return None
    return {
        device.index: DeviceMemory(_count(device), None, None, "rehearsal") for device in devices
    }
