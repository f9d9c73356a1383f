"""The kernel's side of the scratch process: it sends a setting, and gets back the cell's graphs."""

import multiprocessing
import os
import pickle
import shutil
import tempfile
from pathlib import Path

from xla_magics.base.debug_log import Suppressed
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

_LOG_LINES_SHOWN = 8


class Tracer:
    """Starts the scratch process, and has it trace one setting of a cell at a time.

    Create it on a thread that outlives it, because the process dies with that thread.
    """

    def __init__(self, cores: int, limits: ProcessLimits, partitioner: Partitioner | None) -> None:
        """`partitioner` is given only under SPMD, where the one process needs all the devices."""
        self._limits = limits
        self._partitioner = partitioner
        self._temporary = tempfile.TemporaryDirectory(prefix="tpu_fit-")
        self._folder = Path(self._temporary.name)
        self._connection, child_end = multiprocessing.Pipe()
        environment = _environment(devices=cores if partitioner else 1)
        with child_end, open(self._folder / "log", "wb") as log:
            descriptor = child_end.fileno()
            self._process = start_child(
                "xla_magics.fit.trace.scratch",
                descriptor,
                environment,
                pass_fds=[descriptor],
                stderr=log,
            )

    def trace(self, trace_subject: TraceSubject, setting: TraceSetting) -> Capture:
        """Trace the cell with this setting. Its failure is raised as an `XlaMagicsError`."""
        files = self._folder / "files"  # all that the cell writes goes here
        shutil.rmtree(files, ignore_errors=True)
        files.mkdir(exist_ok=True)
        # Unpickling runs the user's code, so these two travel as bytes, which only a fork opens.
        pickles = pickle.dumps(trace_subject), pickle.dumps(setting)
        try:
            self._connection.send((self._folder, sorted(trace_subject.snapshot.modules), *pickles))
            exit_code = self._answer_questions()
        except (EOFError, OSError):
            exit_code = self._process.wait() or 1
        except OutOfRam as error:
            end_forks(self._process, self._connection)  # a search goes on with a smaller batch
            raise XlaMagicsError(
                f"Tracing the cell was stopped at {format_bytes(error.used_bytes)} of host "
                "RAM, before the machine ran out. No step is executed and no weights are made, "
                "but the cell's data and a few batches are still built in RAM."
            ) from None
        if exit_code != 0:
            log = (self._folder / "log").read_text(errors="replace").splitlines()
            headline = f"The process that traces the cell {describe_exit(exit_code)}."
            raise XlaMagicsError("\n".join([headline, *log[-_LOG_LINES_SHOWN:]]))
        outcome: Capture | str = pickle.loads((self._folder / "answer").read_bytes())
        if isinstance(outcome, str):  # the message of an error
            raise XlaMagicsError(outcome)
        return outcome

    def close(self) -> None:
        end_child(self._process)
        self._connection.close()
        self._temporary.cleanup()

    def _answer_questions(self) -> int:
        """Answer the trace's questions about sharding until it ends, and return its exit code."""
        while True:
            self._limits.watch(self._process.pid, self._connection.poll)
            message: ShardingQuestion | int = self._connection.recv()
            if not isinstance(message, ShardingQuestion):
                return message
            shardings: tuple[str, ...] = ()
            assert self._partitioner
            # If this graph matters, sizing it fails in the same way, and the verdict says so.
            with Suppressed(NoAnswer, doing="asking the partitioner for a step's shardings"):
                shardings = traced_module.result_shardings(self._partitioner.one_core(message.hlo))
            self._connection.send(shardings)


def _environment(devices: int) -> dict[str, str]:
    return core_environment(Layout(1, 1), os.environ) | {
        "CPU_NUM_DEVICES": str(devices),
        # These two give each instruction its operator and its source line.
        "XLA_IR_DEBUG": "1",
        "XLA_HLO_DEBUG": "1",
        "MPLBACKEND": "agg",
    }
