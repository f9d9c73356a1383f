"""Child processes: starting them, tying them to their parent's life, and ending them."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def start_child(
    module: str, argument: object, environment: Mapping[str, str], **options: Any
) -> subprocess.Popen[bytes]:
    """Run ``main(parent's id, argument)`` of one of our modules, on the notebook's path."""
    code = (
        "import sys; argument, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]\n"
        f"from {module} import main; main({os.getpid()}, argument)"
    )
    return subprocess.Popen(
        [sys.executable, "-u", "-c", code, str(argument), *map(str, sys.path)],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        start_new_session=True,  # the stop button signals the kernel's whole group
        **options,
    )


def end_child(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is None:  # not reaped, so the id is still ours
        kill_group(process.pid)
    process.wait()


def end_forks(server: subprocess.Popen[bytes], connection: Connection) -> None:
    """Of a child that forks for each job, and then sends the exit code. It can take another."""
    forks = psutil.Process(server.pid).children(recursive=True)
    for fork in forks:
        with contextlib.suppress(psutil.Error):
            fork.kill()
    if not forks:
        end_child(server)
    with contextlib.suppress(EOFError, OSError):
        while not isinstance(connection.recv(), int):
            pass


def kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def die_with_parent(parent: int) -> None:
    """The signal comes when the parent's *thread* ends, so that thread must wait for us."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else "a signal"
    return f"was killed by {name} (signal {-code})"


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, int(value), 0, 0, 0)
