"""Starts child processes, ties them to their parent's life, and ends them.

Children die with their parent, even when that is killed by SIGKILL and can clean nothing up: each
asks the system for this in `die_with_parent`. They are only ever ended by process id, never by
name, so that no other process can be hit.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

import psutil

# Options of Linux's prctl call, from linux/prctl.h.
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def start_child(
    module: str, argument: object, environment: Mapping[str, str], **options: Any
) -> subprocess.Popen[bytes]:
    """Start a Python process that calls ``main(parent's id, argument)`` of one of our modules.

    The child gets this process's `sys.path`, and the argument as a string. `options` go to `Popen`.
    """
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
    """Kill a child from `start_child`, with its whole process group, and wait for it."""
    if process.returncode is None:  # not reaped, so the id is still ours
        kill_group(process.pid)
    process.wait()


def run_in_fork(job: Callable[[], None]) -> int:
    """Call `job` in a fork that dies with this process, and return the fork's exit code."""
    parent = os.getpid()
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        die_with_parent(parent)
        job()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def end_forks(server: subprocess.Popen[bytes], connection: Connection) -> None:
    """Kill the running job of a server, which is a child that forks for each job.

    The server sends a job's exit code last. We read up to that, so it is ready for another job. A
    server that has no fork is ended itself.
    """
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
    """Kill the process group that this process id leads, if it still exists."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def die_with_parent(parent: int) -> None:
    """Have the system kill this process when its parent ends, and exit if that has happened.

    The signal comes when the *thread* that started us ends, so that thread must wait for us.
    """
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies, so that we can reap it."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def describe_exit(code: int) -> str:
    """Return an exit code in words that follow a process's name. A negative code is a signal."""
    if code >= 0:
        return f"exited with code {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else "a signal"
    return f"was killed by {name} (signal {-code})"


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, int(value), 0, 0, 0)
