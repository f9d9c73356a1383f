"""Imports torch_xla once, then forks a compile of each graph, which ends once it is partitioned."""

import importlib
import os
import traceback
from concurrent.futures import ThreadPoolExecutor, wait
from multiprocessing.connection import Connection
from pathlib import Path

from xla_magics.base.processes import die_with_parent
from xla_magics.fit.hlo import traced_module

# Relative, since a flag cannot hold a space.
_FLAGS = "--xla_dump_to=dumps --xla_dump_hlo_as_proto --xla_dump_hlo_pass_re=spmd-partitioning"
_POLL_SECONDS = 0.02


def main(parent: int, descriptor: str) -> None:
    die_with_parent(parent)
    os.environ["XLA_FLAGS"] = _FLAGS
    importlib.import_module("xla_magics.fit.trace.recorder")  # torch_xla reads the flags now
    connection, server = Connection(int(descriptor)), os.getpid()
    while True:
        folder = connection.recv()
        if (child := os.fork()) == 0:
            try:
                die_with_parent(server)
                _partition(folder)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        connection.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def _partition(folder: Path) -> None:
    from xla_magics.fit.trace.partition import compile_sharded

    os.chdir(folder)
    os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT), 2)
    graph = Path("graph.pb").read_bytes()
    compiling = ThreadPoolExecutor(1).submit(compile_sharded, graph)
    module = None
    while module is None:
        has_ended = wait([compiling], _POLL_SECONDS).done
        dumps = Path("dumps").glob("*.after_spmd-partitioning.*.hlo.pb")
        module = next(
            filter(None, (traced_module.dumped_module(path.read_bytes()) for path in dumps)), None
        )
        if module is None and has_ended:
            compiling.result()
            module = graph  # XLA dumps nothing where it had nothing to partition
    Path("one_core.pb").write_bytes(module)
