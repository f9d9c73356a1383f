"""The kernel's side of the scratch process: a setting in, the cell's graphs out."""

import multiprocessing
import os
import pickle
import tempfile
from pathlib import Path

from xla_magics.base.environment import core_environment
from xla_magics.base.figures import format_bytes
from xla_magics.base.hardware import Layout
from xla_magics.base.processes import describe_exit, end_child, start_child
from xla_magics.errors import XlaMagicsError
from xla_magics.fit.budget import Budget, OutOfRam
from xla_magics.protocol.graphs import Capture
from xla_magics.protocol.jobs import Setting, Subject


class Tracer:
    """Create it on a thread that outlives it. It traces one setting at a time."""

    def __init__(self, subject: Subject, budget: Budget) -> None:
        self._budget, self._subject = budget, pickle.dumps(subject)
        self._temporary = tempfile.TemporaryDirectory(prefix="tpu_fit-")
        self._folder = Path(self._temporary.name)
        self._connection, theirs = multiprocessing.Pipe()
        with theirs, open(self._folder / "log", "wb") as log:
            end, environment = theirs.fileno(), _environment(subject)
            self._process = start_child("scratch", end, environment, pass_fds=[end], stderr=log)

    def trace(self, setting: Setting) -> Capture:
        try:
            self._connection.send((self._folder, self._subject, pickle.dumps(setting)))
            self._budget.watch(self._process.pid, self._connection.poll)
            code = self._connection.recv()
        except (EOFError, OSError):
            code = self._process.wait() or 1
        except OutOfRam as error:
            end_child(self._process)
            raise XlaMagicsError(
                f"Tracing the cell was stopped at {format_bytes(error.used_bytes)} of host "
                "RAM, before the machine ran out. The step is not executed, but the weights "
                "and one batch are still built in RAM."
            ) from None
        if code != 0:
            last_words = (self._folder / "log").read_text(errors="replace").splitlines()[-8:]
            death = f"The process that traces the cell {describe_exit(code)}."
            raise XlaMagicsError("\n".join([death, *last_words]))
        outcome: Capture | str = pickle.loads((self._folder / "answer").read_bytes())
        if isinstance(outcome, str):
            raise XlaMagicsError(outcome)
        return outcome

    def close(self) -> None:
        end_child(self._process)
        self._connection.close()
        self._temporary.cleanup()


def _environment(subject: Subject) -> dict[str, str]:
    return core_environment(Layout(1, 1), os.environ) | {
        "CPU_NUM_DEVICES": str(subject.cores if subject.spmd else 1),
        "XLA_IR_DEBUG": "1",  # source lines
        "XLA_HLO_DEBUG": "1",
        "MPLBACKEND": "agg",
    }
