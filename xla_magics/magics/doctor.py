"""`%tpu_doctor`."""

import contextlib
from typing import Any

from IPython.core.magic import Magics, line_magic, magics_class
from IPython.core.magic_arguments import magic_arguments, parse_argstring

from xla_magics.doctor import Doctor, preset_names
from xla_magics.errors import XlaMagicsError
from xla_magics.figures import join_names
from xla_magics.runtime import hardware
from xla_magics.session import Session
from xla_magics.transfer.random_state import RandomState
from xla_magics.views.status import describe_hardware, describe_versions


@magics_class
class DoctorMagics(Magics):
    def __init__(self, shell: Any, session: Session) -> None:
        super().__init__(shell)
        self._session = session

    @magic_arguments()
    @line_magic
    def tpu_doctor(self, line: str) -> None:
        """Check xla_magics on this machine, and print a report to paste into a bug report.

        Example::

            %tpu_doctor
        """
        parse_argstring(self.tpu_doctor, line)
        has_tpu = hardware.attached_tpu() is not None
        if has_tpu:
            if held := self._session.ledger.losable_names():
                raise XlaMagicsError(
                    f"The checks need the whole TPU, and the cores hold {join_names(held[:5])}. "
                    "Pull what you need, then run %tpu_reset and ask again."
                )
            self._session.pool.close()
        print(describe_versions(), describe_hardware(), sep="\n")
        print(f"Variables set: {', '.join(preset_names()) or 'none'}\n", flush=True)
        with contextlib.ExitStack() as stack:
            stack.callback(RandomState.capture().restore)
            for check in stack.enter_context(contextlib.closing(Doctor())).examine(has_tpu):
                took = f" ({check.seconds:.0f} s)" if check.seconds >= 1 else ""
                print(f"{check.verdict:<8} {check.name}: {check.detail}{took}", flush=True)
