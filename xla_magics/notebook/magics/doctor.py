"""The `%tpu_doctor` magic."""

import contextlib

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, line_magic, magics_class, no_var_expand
from IPython.core.magic_arguments import magic_arguments

from xla_magics.base import hardware
from xla_magics.base.figures import join_names
from xla_magics.errors import XlaMagicsError
from xla_magics.notebook.doctor import Doctor, preset_names
from xla_magics.notebook.magics.arguments import parse_line
from xla_magics.notebook.session import Session
from xla_magics.notebook.status import describe_hardware, describe_versions
from xla_magics.sharing.values.random_state import RandomState


@magics_class
class DoctorMagics(Magics):
    """The magic that runs the doctor's checks, and prints each verdict as it comes."""

    def __init__(self, shell: InteractiveShell, session: Session) -> None:
        super().__init__(shell)
        self._session = session

    @no_var_expand
    @magic_arguments()
    @line_magic
    def tpu_doctor(self, line: str) -> None:
        """Check xla_magics on this machine, and print a report to paste into a bug report.

        Example::

            %tpu_doctor
        """
        parse_line(self.tpu_doctor, line)
        has_tpu = hardware.attached_tpu() is not None
        if has_tpu:
            self._free_the_tpu()
        print(describe_versions(), describe_hardware(), sep="\n")
        print(f"Variables set: {', '.join(preset_names()) or 'none'}\n", flush=True)
        with contextlib.ExitStack() as stack:
            stack.callback(RandomState.capture().restore)
            doctor = stack.enter_context(contextlib.closing(Doctor()))
            for check in doctor.examine(has_tpu):
                took = f" ({check.seconds:.0f} s)" if check.seconds >= 1 else ""
                print(f"{check.verdict:<8} {check.name}: {check.detail}{took}", flush=True)

    def _free_the_tpu(self) -> None:
        """Stop the notebook's cores, or raise if that would lose something that only they hold."""
        if held := self._session.shared_state.losable_names():
            raise XlaMagicsError(
                f"The checks need the whole TPU, and the cores hold {join_names(held[:5])}. "
                "Pull what you need, then run %tpu_reset and ask again."
            )
        self._session.pool.close()
