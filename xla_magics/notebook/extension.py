"""Loads and unloads the extension. Every magic and hook is listed here, once."""

import atexit
import contextlib
import sys
from collections.abc import Callable
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import ExecutionResult, InteractiveShell

from xla_magics.base.installation import unsupported_image
from xla_magics.cluster.kernel.interrupts import counting_presses
from xla_magics.errors import XlaMagicsError
from xla_magics.notebook.hooks import CellHooks
from xla_magics.notebook.magics.doctor import DoctorMagics
from xla_magics.notebook.magics.explain import ExplainMagics
from xla_magics.notebook.magics.fit import FitMagics
from xla_magics.notebook.magics.setup import SetupMagics
from xla_magics.notebook.magics.step import StepMagics
from xla_magics.notebook.magics.watch import WatchMagics
from xla_magics.notebook.session import Session
from xla_magics.sharing.kernel import assignments


class Extension:
    """All that `%load_ext xla_magics` adds to a shell, so that it can be taken out again."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell: Any = shell  # IPython annotates its `configurables` as a list of shells
        self.session = session = Session(shell)
        hooks = CellHooks(session)
        explain = ExplainMagics(shell, session.monitor.mark)
        self._transformer = hooks
        self._watch = WatchMagics(shell, session)
        self._magics = [
            StepMagics(shell, session),
            SetupMagics(shell, session),
            self._watch,
            explain,
            FitMagics(shell, session, explain),
            DoctorMagics(shell, session),
        ]
        self._hooks: list[tuple[str, Callable[[Any], None]]] = [
            ("pre_run_cell", hooks.before_cell),
            ("post_run_cell", _undisturbed(hooks.after_cell)),
            ("post_run_cell", _undisturbed(explain.after_cell)),
            ("post_run_cell", _undisturbed(self._watch.after_cell)),
        ]

    def load(self) -> None:
        self._shell.register_magics(*self._magics)
        for event, hook in self._hooks:
            self._shell.events.register(event, hook)
        self._shell.ast_transformers.append(self._transformer)
        assignments.listen(self.session.shared_state)
        atexit.register(self.session.close)
        self._shell.meta.xla_magics = self
        if problem := unsupported_image():
            print(problem, file=sys.stderr)

    def unload(self) -> None:
        del self._shell.meta["xla_magics"]
        with contextlib.suppress(ValueError):
            self._shell.ast_transformers.remove(self._transformer)
        assignments.listen(None)
        atexit.unregister(self.session.close)
        for event, hook in self._hooks:
            self._shell.events.unregister(event, hook)
        manager = self._shell.magics_manager
        for magics in self._magics:
            del manager.registry[type(magics).__name__]
            self._shell.configurables.remove(magics)
            for kind, names in magics.magics.items():
                for name in names:
                    manager.magics[kind].pop(name, None)
        self._watch.stop()
        if lost := self.session.pool.close():
            print(f"The cores are stopped. Lost with them: {', '.join(lost)}.")


def _undisturbed(hook: Callable[[ExecutionResult], None]) -> Callable[[ExecutionResult], None]:
    """Returns the hook, made deaf to the stop button.

    The second press of a double click comes after the cell, where IPython would print our
    traceback.
    """

    def call(result: ExecutionResult) -> None:
        with counting_presses():
            hook(result)

    return call


def current_session() -> Session:
    """Returns the session of the running shell. Raises if the extension is not loaded."""
    shell = get_ipython()
    if shell is None or "xla_magics" not in shell.meta:
        raise XlaMagicsError("The extension is not loaded here: run %load_ext xla_magics.")
    extension: Extension = shell.meta["xla_magics"]
    return extension.session
