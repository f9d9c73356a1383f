"""The checks that run before and after every cell of the notebook."""

import ast
import sys
from typing import Any

from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult
from IPython.display import display

from xla_magics import xla
from xla_magics.base import hardware
from xla_magics.base.hardware import KERNEL_HOLDS_TPU
from xla_magics.notebook.session import Session
from xla_magics.notebook.step.result import StepError
from xla_magics.notebook.step.view import render_variables
from xla_magics.sharing.kernel.assignments import AssignmentMarker, PartAssignmentMarker


class CellHooks(ast.NodeTransformer):
    """IPython's callbacks around a cell, and the transformer that sees the cell's code."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._has_tpu = hardware.attached_tpu() is not None
        self._said_device_taken = False

    def before_cell(self, info: ExecutionInfo) -> None:
        self._session.monitor.mark("cell")

    def visit(self, node: ast.AST) -> Any:
        """Brings home what this code reads, and marks its assignments to names and stale parts.

        IPython shows its transformers all code that it is about to run, under `%%time` too. The
        marks are needed because `best = 0`, run again, changes nothing that could be seen
        afterwards.
        """
        if isinstance(node, ast.Module):
            self._session.begin_code(node)
        shared_state = self._session.shared_state
        if stale := {label for labels in shared_state.heap.stale.values() for label in labels}:
            node = PartAssignmentMarker(stale).visit(node)
        return AssignmentMarker(shared_state.assigning_cells()).visit(node)

    def after_cell(self, result: ExecutionResult | None) -> None:
        """Explains an error that has to do with the cores, and warns if the cell took the TPU."""
        self._session.shared_state.notice_rebinding()
        error = result.error_in_exec if result else None
        if isinstance(error, StepError) and error.variables:  # here, to be under the traceback
            display(render_variables(error.variables))
        if isinstance(error, NameError) and error.name:
            self._explain_missing_name(error.name)
        if isinstance(error, AttributeError):
            self._explain_list_by_rank(error.obj)
        if not self._said_device_taken:
            self._warn_if_device_taken()

    def _explain_missing_name(self, name: str) -> None:
        shared_state = self._session.shared_state
        if name in shared_state.unset:
            _warn(shared_state.unset.explain(name))
        elif name in shared_state.holdings or shared_state.spare_of(name):
            _warn(f"`{name}` is on the cores. Bring it here with: %tpu_pull {name}")
        elif shared_state.was_lost(name):
            _warn(f"`{name}` was lost when the cores restarted. Run the step that makes it again.")

    def _explain_list_by_rank(self, value: object) -> None:
        """Says so if the object that lacked an attribute is a list that `--out` made."""
        session = self._session
        for name in session.shared_state.copies() & session.passes.keys():
            if type(value) is list and session.shell.user_ns.get(name) is value:
                _warn(
                    f"`--out` made `{name}` a list, with a value for each rank. Use `{name}[0]`, "
                    f"or bring rank 0's alone with: %tpu_pull {name}"
                )

    def _warn_if_device_taken(self) -> None:
        if self._has_tpu and hardware.kernel_holds_tpu():
            _warn(f"This cell took the TPU, so %%tpu_step cannot start. {KERNEL_HOLDS_TPU}")
        elif not self._has_tpu and xla.is_started():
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
