"""The flags that decide how a cell runs. A step, a fit and a trace all hold this one record."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RunFlags:
    """The flags that `%%tpu_step` and `%%tpu_fit` have in common."""

    cores: int | None = None  # None is all of them, and 0 is the kernel
    spmd: bool = False
    independent: bool = False
    accumulate: int = 1
    bf16: bool = False
