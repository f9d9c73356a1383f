"""The kernel's side of the scratch process: a setting in, the cell's graphs out."""

import contextlib
import multiprocessing
import os
import pickle
import shutil
import tempfile
from pathlib import Path

from xla_magics.base.environment import core_environment
from xla_magics.base.figures import format_bytes
from xla_magics.base.hardware import Layout
from xla_magics.base.processes import describe_exit, end_child, end_forks, start_child
from xla_magics.errors import XlaMagicsError
from xla_magics.fit.hlo import traced_module
from xla_magics.fit.partitioner import Partitioner
from xla_magics.fit.process_limits import NoAnswer, OutOfRam, ProcessLimits
from xla_magics.fit.trace_jobs import ShardingQuestion, TraceSetting, TraceSubject
from xla_magics.fit.trace_records import Capture


class Tracer:
    """Create it on a thread that outlives it. It traces one setting at a time."""

    def __init__(self, cores: int, budget: ProcessLimits, partitioner: Partitioner | None) -> None:
        """`partitioner` is for a trace under SPMD."""
        self._budget, self._partitioner = budget, partitioner
        self._temporary = tempfile.TemporaryDirectory(prefix="tpu_fit-")
        self._folder = Path(self._temporary.name)
        self._connection, theirs = multiprocessing.Pipe()
        with theirs, open(self._folder / "log", "wb") as log:
            end, environment = theirs.fileno(), _environment(cores if partitioner else 1)
            self._process = start_child(
                "xla_magics.fit.trace.scratch", end, environment, pass_fds=[end], stderr=log
            )

    def trace(self, subject: TraceSubject, setting: TraceSetting) -> Capture:
        files = self._folder / "files"  # all that the cell writes
        shutil.rmtree(files, ignore_errors=True)
        files.mkdir(exist_ok=True)
        pickles = pickle.dumps(subject), pickle.dumps(setting)
        try:
            self._connection.send((self._folder, sorted(subject.snapshot.modules), *pickles))
            code = self._serve()
        except (EOFError, OSError):
            code = self._process.wait() or 1
        except OutOfRam as error:
            end_forks(self._process, self._connection)  # a search goes on with a smaller batch
            raise XlaMagicsError(
                f"Tracing the cell was stopped at {format_bytes(error.used_bytes)} of host "
                "RAM, before the machine ran out. No step is executed and no weights are made, "
                "but the cell's data and a few batches are still built in RAM."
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

    def _serve(self) -> int:
        """Answer the run's questions. Returns its exit code."""
        while True:
            self._budget.watch(self._process.pid, self._connection.poll)
            message: ShardingQuestion | int = self._connection.recv()
            if not isinstance(message, ShardingQuestion):
                return message
            shardings: tuple[str, ...] = ()
            assert self._partitioner
            with contextlib.suppress(NoAnswer):  # the verdict will say so, if it matters
                shardings = traced_module.result_shardings(self._partitioner.one_core(message.hlo))
            self._connection.send(shardings)


def _environment(devices: int) -> dict[str, str]:
    return core_environment(Layout(1, 1), os.environ) | {
        "CPU_NUM_DEVICES": str(devices),
        "XLA_IR_DEBUG": "1",  # source lines
        "XLA_HLO_DEBUG": "1",
        "MPLBACKEND": "agg",
    }
