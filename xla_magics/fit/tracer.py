"""The kernel's side of the scratch process: a setting in, the cell's graphs out."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from xla_magics.errors import XlaMagicsError
from xla_magics.figures import format_bytes
from xla_magics.fit.graphs import Capture
from xla_magics.fit.host import Host, OutOfRam, end
from xla_magics.fit.jobs import Setting, Subject
from xla_magics.processes import describe_exit
from xla_magics.runtime.hardware import QUIET_IMPORT


class Tracer:
    """Create it on a thread that outlives it. Runs take turns: each holds the model in RAM."""

    def __init__(self, subject: Subject, host: Host) -> None:
        self._host = host
        self._lock = threading.Lock()
        self._temporary = tempfile.TemporaryDirectory(prefix="tpu_fit-")
        self._folder = Path(self._temporary.name)
        self._connection, theirs = multiprocessing.Pipe()
        arguments = [os.getpid(), theirs.fileno(), self._folder]
        with theirs, open(self._folder / "log", "wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "xla_magics.fit.scratch", *map(str, arguments)],
                env=os.environ | _environment(subject),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._unsent = [subject]

    def trace(self, setting: Setting) -> Capture:
        with self._lock:
            try:
                while self._unsent:
                    self._connection.send(self._unsent.pop())
                self._connection.send(setting)
                self._host.watch(self._process.pid, self._connection.poll)
                code = self._connection.recv()
            except (EOFError, OSError):
                code = self._process.wait() or 1
            except OutOfRam as error:
                end(self._process)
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
        end(self._process)
        self._connection.close()
        self._temporary.cleanup()


def _environment(subject: Subject) -> dict[str, str]:
    return QUIET_IMPORT | {
        "PJRT_DEVICE": "CPU",
        "CPU_NUM_DEVICES": str(subject.cores if subject.spmd else 1),
        "TPU_SKIP_MDS_QUERY": "1",
        "XLA_IR_DEBUG": "1",  # source lines
        "XLA_HLO_DEBUG": "1",
        "MPLBACKEND": "agg",
    }
