"""Capture a cell's step without running it, compile it for a TPU, and search for what fits."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from xla_magics.fit.result import FitResult


def fit_cell(
    shell: Any,
    session: Any,
    source: str,
    target: str | None = None,
    *,
    cores: int | None = None,
    spmd: bool = False,
) -> "FitResult":
    """What `%%tpu_fit` finds for a cell, with nothing shown. Raises XlaMagicsError as it does."""
    # The compiler process imports this package too, and should start at once.
    from xla_magics.fit.host import Host
    from xla_magics.fit.request import Request, choose_target
    from xla_magics.fit.run import run

    request = Request(source, choose_target(target), single_core=cores == 1, spmd=spmd)
    return run(shell, request, session.core_only_names(), Host(), lambda progress: None)
