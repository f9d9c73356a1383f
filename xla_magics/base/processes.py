"""Starts child processes, ties them to their parent's life, and ends them.

Children die with their parent, even when that is killed by SIGKILL and can clean nothing up: each
asks the system for this in `die_with_parent`. They are only ever ended by process id, never by
name, so that no other process can be hit.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any

import psutil

# Options of Linux's prctl call, from linux/prctl.h.
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# Python rounds a chunk of its stack up to a power of two, so about as many again stay free.
_RESERVED_STACK_SLOTS = 2**15


def start_child(
    module: str, argument: object, environment: Mapping[str, str], **options: Any
) -> subprocess.Popen[bytes]:
    """Start a Python process that calls ``main(parent's id, argument)`` of one of our modules.

    The child gets this process's `sys.path`, and the argument as a string. `options` go to `Popen`.
    """
    code = (
        "import sys; argument, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]\n"
        f"from {__name__} import call_main; call_main({module!r}, {os.getpid()}, argument)"
    )
    return subprocess.Popen(
        [sys.executable, "-u", "-c", code, str(argument), *map(str, sys.path)],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        start_new_session=True,  # the stop button signals the kernel's whole group
        **options,
    )


def call_main(module: str, parent: int, argument: str) -> None:
    """Call a module's `main`, in a child from `start_child`, with room for deep calls.

    Python keeps its frames in chunks of 16 KiB, and 3.12 maps and unmaps one for each call that
    crosses a chunk's end (CPython issue 142183). That happens about 10,000 times in an import of
    torch_xla, and slows it by 4%. A frame that claims to be large gets one chunk for all above it.
    """

    def call() -> None:
        importlib.import_module(module).main(parent, argument)

    call.__code__ = call.__code__.replace(co_stacksize=_RESERVED_STACK_SLOTS)
    call()


@contextlib.contextmanager
def importing_for_forks() -> Iterator[None]:
    """Keep the garbage collector from this block's imports, now and in all later forks.

    It would slow the imports by a tenth. In a fork it would write to, and so copy, every shared
    page, and each search of its objects would go through the million that the imports make.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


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
