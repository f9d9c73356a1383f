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

_MOST_BYTES = 4 * GIB  # a 9B model takes a quarter of it, so more is a runaway


class Partitioner:
    """XLA's own, on CPU devices. Create it on a thread that outlives it."""

    def __init__(self, cores: int, budget: ProcessLimits) -> None:
        self._budget, self._lock = budget, threading.Lock()
        self._answers: dict[bytes, bytes] = {}
        self._connection, theirs = multiprocessing.Pipe()
        environment = core_environment(Layout(1, 1), os.environ) | {"CPU_NUM_DEVICES": str(cores)}
        with theirs, open(os.devnull, "wb") as log:
            end = theirs.fileno()
            self._process = start_child(
                "xla_magics.fit.trace.partitioner_process",
                end,
                environment,
                pass_fds=[end],
                stderr=log,
            )

    def one_core(self, graph: bytes) -> bytes:
        with self._lock:
            if graph not in self._answers:
                self._answers[graph] = self._run(graph)
            return self._answers[graph]

    def close(self) -> None:
        end_child(self._process)
        self._connection.close()

    def _run(self, graph: bytes) -> bytes:
        with tempfile.TemporaryDirectory(prefix="tpu_fit-") as name:
            folder = Path(name)
            (folder / "graph.pb").write_bytes(graph)
            try:
                self._connection.send(folder)
                self._budget.watch(self._process.pid, self._connection.poll, _MOST_BYTES)
                code = self._connection.recv()
            except (EOFError, OSError):
                code = self._process.wait()
            except OutOfRam as error:
                end_forks(self._process, self._connection)
                raise NoAnswer(
                    f"XLA's partitioner was stopped at {format_bytes(error.used_bytes)} of host "
                    "RAM. That says nothing about the TPU's memory. `--max-ram` allows more."
                ) from None
            if (answer := folder / "one_core.pb").exists():
                return answer.read_bytes()
            log = (folder / "log").read_text(errors="replace") if (folder / "log").exists() else ""
            last_words = (line[:400] for line in log.splitlines()[-3:])
            raise NoAnswer("\n".join([f"XLA's partitioner {describe_exit(code)}.", *last_words]))
