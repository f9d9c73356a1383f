"""`%%tpu_setup`."""

import ast
import sys
from typing import Any

from IPython.core.magic import Magics, cell_magic, magics_class, no_var_expand
from IPython.core.magic_arguments import magic_arguments

from xla_magics import xla
from xla_magics.base.figures import join_names
from xla_magics.errors import XlaMagicsError
from xla_magics.notebook.magics.arguments import parse_line
from xla_magics.notebook.session import Session
from xla_magics.sharing.changes.following import GIVEN
from xla_magics.sharing.kernel.setup import Setup
from xla_magics.sharing.values.settings import Settings
from xla_magics.source.cell import Cell, gather_sources


@magics_class
class SetupMagics(Magics):
    def __init__(self, shell: Any, session: Session) -> None:
        super().__init__(shell)
        self._session = session

    @no_var_expand
    @magic_arguments()
    @cell_magic
    def tpu_setup(self, line: str, cell: str) -> None:
        """Set, patch or register something in a library, here and on every core.

        The cell runs now, then on the cores before the next step and after each restart, and in
        every fit. A notebook has one. Example::

            %%tpu_setup
            from PIL import ImageFile
            ImageFile.LOAD_TRUNCATED_IMAGES = True
        """
        __tracebackhide__ = True
        parse_line(self.tpu_setup, line)
        shared_state, namespace = self._session.shared_state, self._session.shell.user_ns
        parsed, names = Cell.parse(cell, "tpu_setup")
        self._session.bring_home(ast.parse(parsed.text))
        earlier, before, settings = shared_state.setup, namespace.copy(), Settings.capture()
        self._run(parsed)
        made = {n: v for n, v in namespace.items() if n in names.stores or before.get(n) is not v}
        if earlier:  # new cores will not have what its last run left
            left = {n for n, value in earlier.made.items() if n in made and before.get(n) is value}
            before = earlier.inputs | {n: value for n, value in before.items() if n not in left}
        inputs = {name: before[name] for name in names.reads if name in before}
        shared_state.setup = Setup(parsed, names, inputs, settings, made)
        for name in made:
            shared_state.notice_assignment(name)
        if earlier and not earlier.is_like(shared_state.setup):
            print(self._on_replacing(), file=sys.stderr)

    def _run(self, cell: Cell) -> None:
        __tracebackhide__ = True
        gather_sources(self.shell, cell, ())[0].install()
        try:
            line = xla.run_without_device(cell.compile(), self._session.shell.user_ns, GIVEN)
        except BaseException:
            print("This `%%tpu_setup` did not finish, so the cores do not get it.", file=sys.stderr)
            raise
        if line:
            raise XlaMagicsError(
                f"cell line {line}: `{cell.text.splitlines()[line - 1].strip()}` needs the device. "
                "`%%tpu_setup` also runs in the notebook's own process, where that would take the "
                "TPU from the cores. Move the line to a `%%tpu_step`, and run this cell again."
            )

    def _on_replacing(self) -> str:
        shared_state = self._session.shared_state
        text = (
            "A notebook has one `%%tpu_setup`, so this replaces the earlier one. The kernel keeps "
            "the old patches and options until it restarts."
        )
        if shared_state.setup_on_cores:
            text += " The cores restart at the next step, keeping what came home."
            if lost := shared_state.losable_names():
                text += f" Pull these first if you need them: {join_names(lost)}."
        return text
