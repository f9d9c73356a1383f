"""The `%%tpu_setup` magic."""

import ast
import sys
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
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
    """The magic that runs a cell in the kernel, and records it for the cores to run too."""

    def __init__(self, shell: InteractiveShell, session: Session) -> None:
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
        shared_state = self._session.shared_state
        namespace = self._session.shell.user_ns
        parsed, names = Cell.parse(cell, "tpu_setup")
        self._session.bring_home(ast.parse(parsed.text))
        earlier = shared_state.setup
        before = namespace.copy()
        settings = Settings.capture()
        self._run(parsed)
        made = {
            name: value
            for name, value in namespace.items()
            if name in names.stores or before.get(name) is not value
        }
        if earlier:
            before = _without_leftovers(before, earlier, made)
        inputs = {name: before[name] for name in names.reads if name in before}
        shared_state.setup = Setup(parsed, names, inputs=inputs, settings=settings, made=made)
        for name in made:
            shared_state.notice_assignment(name)
        if earlier and not earlier.is_like(shared_state.setup):
            print(self._replacement_warning(), file=sys.stderr)

    def _run(self, cell: Cell) -> None:
        """Run the cell in the kernel, and raise if one of its lines needs the device."""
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

    def _replacement_warning(self) -> str:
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


def _without_leftovers(
    namespace: dict[str, Any], earlier: Setup, made: dict[str, Any]
) -> dict[str, Any]:
    """Return the namespace without what the earlier setup left in the names that this one makes.

    New cores will not have those values, so the earlier setup's own inputs stand in for them.
    """
    leftovers = {
        name
        for name, value in earlier.made.items()
        if name in made and namespace.get(name) is value
    }
    rest = {name: value for name, value in namespace.items() if name not in leftovers}
    return earlier.inputs | rest
