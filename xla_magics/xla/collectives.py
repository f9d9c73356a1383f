"""Sends every collective through the core's gate, on a TPU and in a rehearsal alike.

torch_xla 2.8 has no hook for a collective, so each is wrapped. What can wait on the host does so: a
rendezvous here, and elsewhere `gather` and batch norm's statistics. A core that waits in a device
collective cannot be interrupted, and ending it ends them all.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr

from xla_magics.base.frames import name_line
from xla_magics.base.patching import wrap
from xla_magics.xla.collective_checks import CollectiveCall
from xla_magics.xla.safeguards import SIGNATURES, Safeguards, bind


class CollectiveCore(Protocol):
    """What the collectives need of a core."""

    is_independent: bool

    def line(self) -> int | None:
        """Return the line at which the cell stands."""

    def note(self, text: str) -> None:
        """Show the user a note."""

    def exchange(self, name: str, value: Any) -> list[Any]:
        """Return every core's value, by rank, through the host."""

    def trace_collective(self, bind: Callable[[], CollectiveCall], trace: Callable[[], Any]) -> Any:
        """Count the call that `bind` describes, and return `trace()` unless a stop comes first."""


FindCore = Callable[[], CollectiveCore | None]


def install(core_here: FindCore, nearest_core: FindCore) -> None:
    """Patch the collectives. `nearest_core` must also answer on autograd's thread."""
    _install_gate(nearest_core)
    _install_safeguards(nearest_core)
    _allow_independence(nearest_core)
    _meet_on_the_host(core_here)
    _allow_init_again()


def _install_gate(nearest_core: FindCore) -> None:
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def through_gate(name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        core = nearest_core()
        if core is None:
            return original(*args, **kwargs)
        return core.trace_collective(
            functools.partial(bind, name, *args, **kwargs),
            functools.partial(original, *args, **kwargs),
        )

    for name in SIGNATURES:
        wrap(xm, name)(functools.partial(through_gate, name))


def _install_safeguards(nearest_core: FindCore) -> None:
    def here() -> str:
        core = nearest_core()
        line = None if core is None else core.line()
        return name_line(line) if line else "a line outside the cell"

    def note(text: str) -> None:
        if core := nearest_core():
            core.note(text)

    Safeguards(here, note).install()


def _allow_independence(nearest_core: FindCore) -> None:
    """Under `--independent`, make each core a master that shares nothing with the others."""

    def is_independent() -> bool:
        core = nearest_core()
        return core is not None and core.is_independent

    @wrap(xm, "reduce_gradients", "broadcast_master_param")
    def unless_independent(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return None if is_independent() else original(*args, **kwargs)

    @wrap(xm, "is_master_ordinal")
    def is_master(original: Callable[..., Any], *args: Any, **kwargs: Any) -> bool:
        return is_independent() or bool(original(*args, **kwargs))


def _meet_on_the_host(core_here: FindCore) -> None:
    @wrap(xm, "xla_rendezvous")
    def rendezvous(
        original: Callable[..., Any],
        payload: object = b"",
        ordinals: Sequence[int] | None = None,
        tag: str | None = None,
    ) -> Any:
        """Meet through the host. torch_xla 2.8 meets on the device, where no stop can reach."""
        core = core_here()
        is_global = not ordinals or len(ordinals) == xr.global_device_count()
        if core is None or not (isinstance(payload, bytes) and is_global):
            return original(payload, ordinals, tag)  # which raises for those arguments
        return core.exchange("rendezvous", payload)

    @wrap(xm, "mesh_reduce")
    def mesh_reduce(
        original: Callable[..., Any], tag: str, data: object, reduce_fn: Callable[..., Any]
    ) -> Any:
        """Reduce any values. torch_xla 2.8 loads with `weights_only`, which refuses NumPy's."""
        if core := core_here():
            return reduce_fn(core.exchange("rendezvous", data))
        return original(tag, data, reduce_fn)


def _allow_init_again() -> None:
    """Let a cell be run again on the same cores. torch 2.8 refuses a second default group."""

    @wrap(dist, "init_process_group")
    def init_once(
        original: Callable[..., Any], backend: str | None = None, *args: Any, **kwargs: Any
    ) -> None:
        if not (dist.is_initialized() and backend in (None, dist.get_backend())):
            original(backend, *args, **kwargs)
