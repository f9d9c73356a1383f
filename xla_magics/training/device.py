"""The one interface through which the loop's features reach a device.

Accumulating, seeds and checkpoints ask only this, so they import no torch_xla and serve a core, a
trace and `--cores 0` alike. `xla.device.XlaDevice` implements it for XLA.
"""

import sys
from collections.abc import Hashable
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import torch


class LoopDevice(Protocol):
    """The device that a loop trains on.

    `own` and `mark` mean the same as in the `Device` that the shared objects use.
    """

    @property
    def own(self) -> "torch.device":
        """The device as torch names it."""

    def mark(self, tensor: "torch.Tensor") -> Hashable:
        """Return a value that differs after any write to this tensor on the device."""

    def placement_of(self, tensor: "torch.Tensor") -> str:
        """Return how a tensor is split over the cores, as text that `place` takes."""

    def place(self, tensor: "torch.Tensor", placement: str) -> "torch.Tensor":
        """Return the tensor on the device, split as `placement` says."""

    def sync(self) -> None:
        """End the step: launch whatever has been traced and not yet run."""

    def seed(self, seed: int) -> None:
        """Seed the device's own random generator."""


class EagerDevice:
    """The `LoopDevice` of a process without XLA: a GPU if there is one, and else the CPU."""

    @property
    def own(self) -> "torch.device":
        import torch

        return torch.device("cuda" if torch.cuda.is_available() else "cpu")

    def mark(self, tensor: "torch.Tensor") -> Hashable:
        return int(tensor._version)

    def placement_of(self, tensor: "torch.Tensor") -> str:
        return ""

    def place(self, tensor: "torch.Tensor", placement: str) -> "torch.Tensor":
        return tensor.to(self.own)

    def sync(self) -> None:
        pass

    def seed(self, seed: int) -> None:
        cuda = sys.modules["torch"].cuda
        if cuda.is_initialized():
            cuda.manual_seed_all(seed)
