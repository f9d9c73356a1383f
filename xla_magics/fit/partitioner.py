"""The kernel's side of the process that cuts an SPMD graph down to one core's."""

import multiprocessing
import os
import tempfile
import threading
from pathlib import Path

from xla_magics.base.environment import core_environment
from xla_magics.base.figures import GIB, format_bytes
from xla_magics.base.hardware import Layout
from xla_magics.base.processes import describe_exit, end_child, end_forks, start_child
from xla_magics.fit.process_limits import NoAnswer, OutOfRam, ProcessLimits

_DEFAULT_RAM_LIMIT = 4 * GIB  # a 9B model takes a quarter of it, so more is a runaway
_LOG_LINES_SHOWN = 3
_LONGEST_LOG_LINE = 400


class Partitioner:
    """Runs XLA's own SPMD partitioner on CPU devices, in a child process, and keeps its answers.

    Create it on a thread that outlives it, because the process dies with that thread.
    """

    def __init__(self, cores: int, limits: ProcessLimits) -> None:
        self._limits = limits
        self._lock = threading.Lock()
        self._answers: dict[bytes, bytes] = {}
        self._connection, child_end = multiprocessing.Pipe()
        environment = core_environment(Layout(1, 1), os.environ) | {"CPU_NUM_DEVICES": str(cores)}
        with child_end, open(os.devnull, "wb") as log:
            descriptor = child_end.fileno()
            self._process = start_child(
                "xla_magics.fit.trace.partitioner_process",
                descriptor,
                environment,
                pass_fds=[descriptor],
                stderr=log,
            )

    def one_core(self, graph: bytes) -> bytes:
        """Return the HLO module that one core runs of this one, or raise `NoAnswer`."""
        with self._lock:
            if graph not in self._answers:
                self._answers[graph] = self._partition(graph)
            return self._answers[graph]

    def close(self) -> None:
        end_child(self._process)
        self._connection.close()

    def _partition(self, graph: bytes) -> bytes:
        with tempfile.TemporaryDirectory(prefix="tpu_fit-") as name:
            folder = Path(name)
            (folder / "graph.pb").write_bytes(graph)
            try:
                self._connection.send(folder)
                self._limits.watch(self._process.pid, self._connection.poll, _DEFAULT_RAM_LIMIT)
                exit_code = self._connection.recv()
            except (EOFError, OSError):
                exit_code = self._process.wait()
            except OutOfRam as error:
                end_forks(self._process, self._connection)
                raise NoAnswer(
                    f"XLA's partitioner was stopped at {format_bytes(error.used_bytes)} of host "
                    "RAM. That says nothing about the TPU's memory. `--max-ram` allows more."
                ) from None
            answer = folder / "one_core.pb"
            if answer.exists():
                return answer.read_bytes()
            headline = f"XLA's partitioner {describe_exit(exit_code)}."
            raise NoAnswer("\n".join([headline, *_last_lines(folder / "log")]))


def _last_lines(log: Path) -> list[str]:
    if not log.exists():
        return []
    lines = log.read_text(errors="replace").splitlines()
    return [line[:_LONGEST_LOG_LINE] for line in lines[-_LOG_LINES_SHOWN:]]
