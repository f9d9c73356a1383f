"""Stops one run of a cell between two iterations, and keeps what the stop would have lost.

Cores park before they stop. Nobody can know whether a loop has another collective to come, so each
core waits at the end of an iteration until all stand level. One that parks before a sync which
another has entered is sent on past it. `cluster.kernel.stopping` has the kernel's side, from there
to killing. Python drops an error that is raised in a finalizer, so `core_process` puts such a stop
back, through `sys.unraisablehook`.
"""

import itertools
import os
import sys
import threading
import weakref
from types import FrameType
from typing import Any

from xla_magics.base.frames import MACHINERY, cell_line, frames, is_in_a_for_line, package_of
from xla_magics.cluster.worker.gate import Gate
from xla_magics.cluster.worker.iterations import LoopWatch, is_handled_within_iteration
from xla_magics.training.budget.stopped_state import training_locals


class Stops:
    """One run's gate, with what is known of where and how a stop caught the cell."""

    def __init__(self, filename: str, thread: int) -> None:
        self.gate = Gate(on_stop=self._on_stop)
        self.line: int | None = None  # of the step or the statement that was the last
        self.statement = 0  # the line of the cell's own code that had led there
        self.kept: dict[str, Any] = {}  # the training state in the functions that were running
        self.open_files: weakref.WeakSet[Any] = weakref.WeakSet()  # for writing
        self.cut_files: set[str] = set()  # those that were still open at a stop
        self._filename = filename
        self._thread = thread
        self._loops = LoopWatch(self._on_turn)
        self._is_at_a_turn = False

    def after_boundary(self) -> None:
        """Count the end of a step. If the core is to park, watch for the end of its iteration."""
        self.gate.after_boundary()
        if not self.gate.is_parking:
            return
        stack = self._stack()
        self._note_place(stack)
        self._loops.watch(stack)
        # A loader syncs as it gives the next batch, which is between two iterations already.
        is_by_a_loader = bool(stack) and is_in_a_for_line(stack[0])
        if is_by_a_loader or is_handled_within_iteration(stack):
            self._on_turn()

    def close(self) -> None:
        self._loops.close()

    def _on_turn(self) -> None:
        """Park or stop, now that the loop is between two iterations."""
        if self.gate.phase != "running":
            return
        self._is_at_a_turn = True
        try:
            if self.gate.stops:  # the cell has caught the stop, and its loop goes on
                self.gate.stop()
            self.gate.between_iterations()
        finally:
            self._is_at_a_turn = False

    def _on_stop(self) -> None:
        """Note what the cell is doing, just before `Stopped` is raised in it."""
        stack = self._stack()
        self.cut_files |= {os.path.abspath(f.name) for f in self.open_files if not f.closed}
        if self.gate.stops > 1:
            return
        self.kept = training_locals(reversed(stack))
        if not self._is_at_a_turn:
            self._note_place(stack)
            if threading.get_ident() == self._thread:
                self._loops.watch(stack)

    def _note_place(self, stack: list[FrameType]) -> None:
        if stack:
            self.line = cell_line(self._filename, stack[0])
            self.statement = stack[-1].f_lineno

    def _stack(self) -> list[FrameType]:
        """Return the cell's frames, innermost first, without torch's, Python's and ours."""
        outermost_first = reversed([*frames(sys._current_frames()[self._thread])])
        inside = itertools.dropwhile(
            lambda f: f.f_code.co_filename != self._filename, outermost_first
        )
        return [frame for frame in inside if package_of(frame) not in MACHINERY][::-1]
