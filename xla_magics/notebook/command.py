"""`python -m xla_magics run`: one `%%tpu_step` around a script, in a shell of its own."""

import os
import shlex
import sys

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from xla_magics.errors import XlaMagicsError
from xla_magics.notebook.step.result import StepError
from xla_magics.source.scripts import RUNNER

_FAILED = 1
_BAD_INPUT = 2
_STOPPED = 130


def run_script(words: list[str]) -> int:
    """Runs a script on the cores, and returns the exit status. The words before it are flags."""
    place = next((place for place, word in enumerate(words) if word.endswith(".py")), None)
    if place is None:
        return _complain("Name a script, as in: run train.py", _BAD_INPUT)
    if not os.path.isfile(words[place]):
        return _complain(f"There is no {words[place]}.", _BAD_INPUT)
    # Advice is sized by the notebook's variables, and here there are none.
    config = Config({"HistoryManager": {"enabled": False}, "StepMagics": {"sizing_seconds": 0}})
    shell = InteractiveShell.instance(config=config)
    shell.run_line_magic("load_ext", "xla_magics")
    cell = f"{RUNNER}({shlex.join(words[place:])!r})"
    try:
        shell.run_cell_magic("tpu_step", shlex.join(words[:place]), cell)
    except UsageError as error:
        return _complain(error, _BAD_INPUT)
    except XlaMagicsError as error:
        if error.interrupted:
            return _complain(error, _STOPPED)
        script_status = error.exit_code if isinstance(error, StepError) else None
        return _complain(error, script_status or _FAILED)
    return 0


def _complain(problem: object, status: int) -> int:
    """Prints the problem, and returns the exit status that it was given."""
    print(f"error: {problem}", file=sys.stderr)
    return status
