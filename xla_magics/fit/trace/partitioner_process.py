"""The partitioner's process: it imports torch_xla once, then forks a compile of each graph.

The partitioner is one stage of the CPU's compiler, and cannot be called alone. So a compile is
started, the files that XLA dumps are watched, and the fork exits as soon as that stage's is there.
The kernel asks for this to size a graph, and a trace under SPMD waits for it to learn which
shardings XLA chooses.
"""

import functools
import importlib
import os
from concurrent.futures import ThreadPoolExecutor, wait
from multiprocessing.connection import Connection
from pathlib import Path

from xla_magics.base.processes import die_with_parent, importing_for_forks, run_in_fork
from xla_magics.fit.hlo import traced_module

# The folder is relative, since a flag cannot hold a path with a space.
_FLAGS = "--xla_dump_to=dumps --xla_dump_hlo_as_proto --xla_dump_hlo_pass_re=spmd-partitioning"
_POLL_SECONDS = 0.02


def main(parent: int, descriptor: str) -> None:
    """Partition the graph in each folder that the kernel names, and answer with an exit code."""
    die_with_parent(parent)
    os.environ["XLA_FLAGS"] = _FLAGS
    with importing_for_forks():
        importlib.import_module("xla_magics.fit.trace.recorder")  # torch_xla reads the flags here
    connection = Connection(int(descriptor))
    while True:
        folder = connection.recv()
        connection.send(run_in_fork(functools.partial(_partition, folder)))


def _partition(folder: Path) -> None:
    """Read the folder's graph.pb, and write one_core.pb beside it. Errors go to its log."""
    from xla_magics.fit.trace.partition import compile_sharded

    os.chdir(folder)
    os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT), 2)
    graph = Path("graph.pb").read_bytes()
    compiling = ThreadPoolExecutor(1).submit(compile_sharded, graph)
    module = None
    while module is None:
        has_ended = wait([compiling], _POLL_SECONDS).done
        module = _partitioned_module()
        if module is None and has_ended:
            compiling.result()
            module = graph  # XLA dumps nothing where it had nothing to partition
    Path("one_core.pb").write_bytes(module)


def _partitioned_module() -> bytes | None:
    """Return the module that XLA has dumped after partitioning, once all of it is written."""
    for path in Path("dumps").glob("*.after_spmd-partitioning.*.hlo.pb"):
        if module := traced_module.dumped_module(path.read_bytes()):
            return module
    return None
