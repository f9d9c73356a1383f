"""What is checked around every ordinary cell."""

import ast
import re
import sys
from types import FunctionType
from typing import Any

from xla_magics import runtime
from xla_magics.base import hardware
from xla_magics.base.figures import join_names
from xla_magics.base.hardware import KERNEL_HOLDS_TPU
from xla_magics.notebook.session import Session
from xla_magics.transfer.names import Names, analyse, globals_read

_PULL = re.compile(r"(?m)^\s*%tpu_pull ([^#\n]*)")


class CellHooks:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._names = Names()
        self._has_tpu = hardware.attached_tpu() is not None
        self._said_device_taken = False

    def before_cell(self, info: Any) -> None:
        session = self._session
        session.monitor.mark("cell")
        self._names = Names()
        if not session.ledger.holdings and not session.ledger.assigning_cells():
            return
        try:
            self._names = analyse(ast.parse(session.shell.transform_cell(info.raw_cell)))
        except (SyntaxError, ValueError, RecursionError):  # IPython reports it
            return
        pulled = re.findall(r"\w+", " ".join(_PULL.findall(info.raw_cell)))
        if stale := [n for n in self._reads() if n not in pulled and session.ledger.is_stale(n)]:
            _warn(
                f"This cell reads the notebook's stale copy of {join_names(stale)}: the trained "
                f"weights are on the cores. Bring them here with: %tpu_pull {' '.join(stale)}"
            )

    def after_cell(self, result: Any) -> None:
        ledger = self._session.ledger
        succeeded = result is not None and result.success
        ledger.notice_rebinding(self._names.certain_stores if succeeded else ())
        error = result.error_in_exec if result else None
        if isinstance(error, NameError) and error.name in ledger.holdings:
            _warn(f"`{error.name}` is on the cores. Bring it here with: %tpu_pull {error.name}")
        if not self._said_device_taken:
            self._warn_if_device_taken()

    def _reads(self) -> list[str]:
        """Also through the notebook's functions."""
        namespace, reads = self._session.shell.user_ns, list(self._names.reads)
        for name in reads:
            value = namespace.get(name)
            if type(value) is FunctionType and value.__globals__ is namespace:
                reads += sorted(globals_read(value.__code__).difference(reads))
        return reads

    def _warn_if_device_taken(self) -> None:
        if self._has_tpu and hardware.kernel_holds_tpu():
            _warn(f"This cell took the TPU, so %%tpu_step cannot start. {KERNEL_HOLDS_TPU}")
        elif not self._has_tpu and runtime.is_started():
            _warn(
                "This cell started XLA in the notebook's own process. A rehearsal still runs, but "
                "on a TPU this takes the chip and %%tpu_step is refused until the kernel restarts. "
                "Use the device only inside %%tpu_step."
            )
        else:
            return
        self._said_device_taken = True


def _warn(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
