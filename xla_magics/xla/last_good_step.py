"""What a failed step leaves of the training: the last good step's state, and who holds it.

An XLA failure leaves the step's tensors, weights included, with neither data nor a graph. So before
a graph that may be new, we take second handles on their buffers, which outlive a failed compile.
"""

import copy
import gc
import traceback
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary
from torch_xla import _XLAC

from xla_magics.base.frames import function_locals
from xla_magics.sharing.changes.heap import held_by
from xla_magics.sharing.values.arrays import is_leaf, optimizer_weights, swap
from xla_magics.training.budget.stopped_state import is_worth_keeping
from xla_magics.xla.device import XlaDevice
from xla_magics.xla.memory import MemoryMeter, live_tensors
from xla_magics.xla.weight_history import optimizer_state


class LastGoodStep:
    """The state before one graph that may not compile. It holds handles, and copies no buffer."""

    def __init__(self, device: XlaDevice, meter: MemoryMeter, steps: int) -> None:
        self._device = device
        self._meter = meter
        self.steps = steps  # how many good ones there have been
        self._handles = WeakIdKeyDictionary()  # what the step lets go of is not kept alive
        # What an update changes on the host, each with a copy from before it.
        self._dicts: dict[int, tuple[dict[Any, Any], dict[Any, Any]]] = {}
        self._counters: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._keep(live_tensors(with_gradients=False))

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        """Keep an optimizer's state, and the counters that it and its schedulers have."""
        if id(optimizer.state) in self._dicts:
            return
        self._keep([*optimizer_weights(optimizer), *optimizer_state(optimizer)])
        holders = (getattr(each, "__dict__", each) for each in gc.get_referrers(optimizer))
        schedulers = [own for own in holders if isinstance(own, dict) and "last_epoch" in own]
        states = [state for state in optimizer.state.values() if isinstance(state, dict)]
        for each in (optimizer.state, *states, *optimizer.param_groups, *schedulers):
            self._dicts[id(each)] = each, copy.copy(each)
        on_host = (tensor for tensor in optimizer_state(optimizer) if tensor.is_cpu)
        self._counters += [(counter, counter.clone()) for counter in on_host]

    def restore(self) -> None:
        """Put everything back as it was before the step that failed."""
        for tensor, handle in list(self._handles.items()):
            swap(tensor, handle)
        for own, before in self._dicts.values():
            own.clear()
            own.update(before)
        for counter, before in self._counters:
            counter.data = before

    def _keep(self, tensors: list[torch.Tensor]) -> None:
        """Take a second handle on the buffer of each of these tensors that has one."""
        self._meter.wait_for_device()
        device = self._device
        tensors = [t for t in tensors if t.device == device.own and t not in self._handles]
        # Once a weight has been written in this graph, the last good step is past keeping.
        if all(device.is_readable(t) for t in tensors if isinstance(t, torch.nn.Parameter)):
            for tensor in (t for t in tensors if is_leaf(t) and device.is_readable(t)):
                for handle in _XLAC._get_tensors_xla_device_data_node([tensor], [])[1]:
                    self._handles[tensor] = handle


def training_state(names: dict[str, Any], errors: Iterable[BaseException]) -> dict[str, Any]:
    """Return what is worth keeping of these names, and of the variables of the failed functions."""
    for error in errors:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__") == "__main__" and frame.f_code.co_name != "<module>":
                known = {id(part) for part in held_by([*names.values(), *frame.f_globals.values()])}
                only_here = {
                    name: value
                    for name, value in function_locals(frame)
                    if name not in frame.f_globals and id(value) not in known
                }
                names = only_here | names
    return {name: value for name, value in names.items() if is_worth_keeping(value)}
