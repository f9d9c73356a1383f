"""One `%%tpu_step` on the cores, from the cell's text to its closing line."""

import contextlib
import time
from collections.abc import Mapping
from typing import Any

from xla_magics.base.host_memory import oom_kills
from xla_magics.cluster.kernel.interrupts import counting_presses
from xla_magics.notebook.session import Options, Session
from xla_magics.notebook.step.collecting import collect
from xla_magics.notebook.step.context import StepContext
from xla_magics.notebook.step.delivering import deliver
from xla_magics.notebook.step.observing import RunObserver
from xla_magics.notebook.step.preparing import prepare
from xla_magics.notebook.step.reporting import report
from xla_magics.notebook.step.running import cleaning_up, run_on_cores


class Step:
    """A cell that is to run on the cores. Making one checks all that can be without a core."""

    def __init__(
        self,
        session: Session,
        source: str,
        options: Options,
        local: Mapping[str, Any] | None = None,
    ) -> None:
        """`local` has the variables of the function that runs the cell."""
        self._context = StepContext(session, source, options, local or {})

    def show_watch(self) -> None:
        """Shows `%hbm_watch` under the cell, if `--watch` asks for it."""
        self._context.show_watch()

    def run(self) -> None:
        """Takes the cell through its five phases. Raises `StepError` if it fails or is stopped."""
        step, session = self._context, self._context.session
        started, oom_kills_before = time.perf_counter(), oom_kills()
        session.last_cell = step.cell.source, step.options
        with contextlib.closing(RunObserver(step)) as observer, contextlib.ExitStack() as to_end:
            with session.pool.lock:
                prepared = prepare(step)
                # Presses are counted to the very end, since a double click's second one comes late.
                presses = to_end.enter_context(counting_presses())
                with cleaning_up(session, prepared.plan.sending):
                    outcome = run_on_cores(step, prepared, observer, presses, started)
                    collected = collect(step, prepared, outcome, presses)
                del prepared  # it holds what was sent, which may be large
            deliver(step, collected)
            report(step, collected, observer, presses, started, oom_kills_before)
