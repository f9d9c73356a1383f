"""Memory readings from inside the process that holds a device."""

import functools
import gc
import itertools
import operator
import weakref
from collections.abc import Iterable

import torch
import torch_xla
import torch_xla.core.xla_model as xm

from xla_magics.base.hardware import Layout
from xla_magics.sharing.values.arrays import is_leaf
from xla_magics.training.events import DeviceMemory
from xla_magics.xla.probes import counters
from xla_magics.xla.sharding import shard_count

# The collector cannot see a tensor that autograd holds, so weights are found through these.
modules = weakref.WeakValueDictionary[int, torch.nn.Module]()


def tensor_bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def gradients_of(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor.grad for tensor in tensors if is_leaf(tensor) and tensor.grad is not None]


def live_tensors(with_gradients: bool = True) -> list[torch.Tensor]:
    """Return every XLA tensor that Python can reach, with its gradient.

    Call it only on the thread that uses them, between two of the cell's calls into torch, because
    torch changes and frees them without the GIL. So never where two cores share a process.
    """
    # A loader's thread frees its tensors without the GIL, and torch cannot cope with a reference
    # that the collector has handed out meanwhile. So one C call finds all and drops those again.
    referrers = itertools.starmap(gc.get_referrers, [(torch.Tensor, torch.nn.Parameter)])
    is_tensor = functools.partial(type.__instancecheck__, torch.Tensor)
    tensors = filter(is_tensor, itertools.chain.from_iterable(referrers))
    with torch._C.DisableTorchFunction():  # a mode would run Python
        on_device = filter(operator.attrgetter("is_xla"), tensors)
        found = list(itertools.filterfalse(torch._C.TensorBase._fix_weakref, on_device))
    for reference in modules.valuerefs():
        module = reference()
        if module is not None:
            own = [*module._parameters.values(), *module._buffers.values()]
            found += [tensor for tensor in own if tensor is not None and tensor.is_xla]
    if with_gradients:
        found += gradients_of(found)
    return list({id(tensor): tensor for tensor in found}.values())


def any_destroyed() -> bool:
    """Whether a failed compilation has left any tensor with neither data nor a graph."""
    try:
        for tensor in live_tensors():
            torch_xla._XLAC._get_xla_tensor_debug_info(tensor)
    except RuntimeError:
        return True
    return False


def measure_tpu(device: torch.device) -> DeviceMemory | None:
    """Return the TPU runtime's own figures for a device."""
    try:
        info = xm.get_memory_info(device)
    except RuntimeError:  # the SPMD virtual device has no reading
        return None
    return DeviceMemory(
        used=info["bytes_used"],
        peak=info.get("peak_bytes_used"),
        limit=info["bytes_limit"],
        source="measured",
    )


class MemoryMeter:
    """Reads one core's memory: the TPU runtime's figures, or in a rehearsal its live tensors."""

    def __init__(self, device: torch.device, layout: Layout) -> None:
        self.device = device
        self._on_tpu = layout.tpu is not None
        self._is_spmd = layout.spmd
        # What to wait for, where empty means all. With two cores in a process, only our own:
        # the other thread's device may wait for a collective that this one has yet to launch.
        self._own_devices = xm.xla_real_devices([device]) if layout.is_threaded else []
        self._last: DeviceMemory | None = None
        self._is_wanted = False  # another thread has asked for a count
        self._changes_counted = 0
        self.run_peak = 0  # the highest reading in this run

    def wait_for_device(self) -> None:
        """Wait until the device has run every graph that was launched.

        Until then a graph's results have no buffer, and under SPMD, asking for one is a crash.
        """
        xm.wait_device_ops(self._own_devices)

    def begin_run(self) -> int | None:
        """Begin a new `run_peak`, and return the device's peak so far."""
        self.run_peak = 0
        return self._last.peak if self._last else None

    def peek(self) -> DeviceMemory | None:
        """Return a reading for another thread.

        A rehearsal gives its last count, and counts again at the next sync.
        """
        self._is_wanted = not self._on_tpu
        return self.read() if self._on_tpu else self._last

    def after_sync(self) -> None:
        if self._is_wanted:
            self._is_wanted = False
            self.read()

    def read(self) -> DeviceMemory | None:
        """Take a reading. In a rehearsal, only the core's own thread may."""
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
        """Return the bytes of the live tensors.

        A count walks through all of Python's objects, so it is repeated only after a change.
        """
        changes = counters.tensors_made_and_freed()
        if self._last and changes == self._changes_counted and not self._is_spmd:
            return self._last.used
        self._changes_counted = changes
        return _live_bytes(self.device)


def _live_bytes(device: torch.device) -> int:
    return sum(bytes_per_core(t) for t in live_tensors() if t.device == device and t._base is None)


def bytes_per_core(tensor: torch.Tensor) -> int:
    """Return a tensor's size on one core: under SPMD, that of one shard. 0 if it is on the host."""
    return tensor_bytes([tensor]) // shard_count(tensor) if tensor.is_xla else 0


def read_own_devices(is_idle: bool) -> dict[int, DeviceMemory] | None:
    """Return a reading for each device of this process. On the CPU, only if it `is_idle`."""
    devices = map(torch.device, xm.get_xla_supported_devices())
    if torch_xla.runtime.device_type() == "TPU":
        return {index: found for index, found in enumerate(map(measure_tpu, devices)) if found}
    if not is_idle:
        return None
    return {
        device.index: DeviceMemory(_live_bytes(device), None, None, "rehearsal")
        for device in devices
    }
