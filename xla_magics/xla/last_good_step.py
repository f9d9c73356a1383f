"""What a failed step leaves of the training: the last good step's state, and who holds it."""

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
    """Second handles on the device's buffers, for one graph that may not compile. No copy."""

    def __init__(self, device: XlaDevice, meter: MemoryMeter, steps: int) -> None:
        self._device, self._meter, self.steps = device, meter, steps
        self._handles = WeakIdKeyDictionary()  # what the step lets go of is not kept alive
        self._dicts: dict[int, tuple[dict[Any, Any], dict[Any, Any]]] = {}
        self._counters: list[tuple[Any, Any]] = []
        self._keep(live_tensors(with_gradients=False))

    def before_update(self, optimizer: Any) -> None:
        """Its counters are on the host, and so are those of its schedulers."""
        if id(optimizer.state) in self._dicts:
            return
        self._keep([*optimizer_weights(optimizer), *optimizer_state(optimizer)])
        holders = (getattr(each, "__dict__", each) for each in gc.get_referrers(optimizer))
        schedulers = [own for own in holders if isinstance(own, dict) and "last_epoch" in own]
        states = [state for state in optimizer.state.values() if isinstance(state, dict)]
        for each in (optimizer.state, *states, *optimizer.param_groups, *schedulers):
            self._dicts[id(each)] = each, copy.copy(each)
        on_host = (v for state in states for v in state.values() if torch.is_tensor(v) and v.is_cpu)
        self._counters += [(counter, counter.clone()) for counter in on_host]

    def restore(self) -> None:
        for tensor, handle in list(self._handles.items()):
            swap(tensor, handle)
        for own, before in self._dicts.values():
            own.clear()
            own.update(before)
        for counter, before in self._counters:
            counter.data = before

    def _keep(self, tensors: list[Any]) -> None:
        self._meter.wait_for_device()
        device = self._device
        tensors = [t for t in tensors if t.device == device.own and t not in self._handles]
        # Once a weight has been written in this graph, the last good step is past keeping.
        if all(device.is_readable(t) for t in tensors if isinstance(t, torch.nn.Parameter)):
            for tensor in (t for t in tensors if is_leaf(t) and device.is_readable(t)):
                for handle in _XLAC._get_tensors_xla_device_data_node([tensor], [])[1]:
                    self._handles[tensor] = handle


def training_state(names: dict[str, Any], errors: Iterable[BaseException]) -> dict[str, Any]:
    """Among these names, and the variables of the notebook's functions that were running."""
    for error in errors:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__") == "__main__" and frame.f_code.co_name != "<module>":
                local = {n: v for n, v in function_locals(frame) if n not in frame.f_globals}
                known = {id(part) for part in held_by([*names.values(), *frame.f_globals.values()])}
                names = {n: v for n, v in local.items() if id(v) not in known} | names
    return {name: value for name, value in names.items() if is_worth_keeping(value)}
