"""Keep a traced cell from changing anything: its weights and predictions are not real.

The guard only refuses, below all of Python's functions. `Overlay` diverts the usual ones, so that
a cell seldom meets it.
"""

import _posixsubprocess
import contextlib
import errno
import os
import socket
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from xla_magics.base.debug_log import Suppressed
from xla_magics.base.frames import frames
from xla_magics.base.patching import wrap
from xla_magics.fit.trace.sandbox import landlock
from xla_magics.fit.trace.sandbox.overlay import WRITE_FLAGS, Overlay, real_path
from xla_magics.integrations.registry import INTEGRATIONS

# For each audit event that changes a file, the positions of its paths and of their `dir_fd`.
_FILE_EVENTS: dict[str, tuple[tuple[int, int | None], ...]] = {
    "open": ((0, None),),
    "os.chmod": ((0, 2),),
    "os.chown": ((0, 3),),
    "os.link": ((0, 2), (1, 3)),
    "os.mkdir": ((0, 2),),
    "os.remove": ((0, 1),),
    "os.removexattr": ((0, None),),
    "os.rename": ((0, 2), (1, 3)),
    "os.rmdir": ((0, 1),),
    "os.setxattr": ((0, None),),
    "os.symlink": ((1, 2),),
    "os.truncate": ((0, None),),
    "os.utime": ((0, 3),),
}
# These act on a symbolic link itself, and not on what it points to.
_ON_THE_LINK = {"os.remove", "os.rename", "os.symlink"}
_PROGRAM_EVENTS = (
    "subprocess.Popen",
    "os.system",
    "os.exec",
    "os.posix_spawn",
    "os.spawn",
    "os.fork",
    "os.forkpty",
)
_NETWORK_EVENTS = ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname")
# The audit events by which something could leave the process, each with its wording.
_OUTWARD_EVENTS = {
    **dict.fromkeys(_PROGRAM_EVENTS, "starts a program"),
    **dict.fromkeys(_NETWORK_EVENTS, "opens a connection"),
}
_LOADER_MODULES = {"torch.utils.data.dataloader", "torch.utils.data._utils.pin_memory"}


class Guard:
    """Refuses a traced cell's writes outside `folder`, and later its programs and connections.

    At first the cell may still download, into the libraries' caches. `close_off` ends that.
    """

    def __init__(self, folder: str) -> None:
        self._folder = os.path.realpath(folder)
        self._caches = _make_cache_folders()
        self._halt: Callable[[str], NoReturn] | None = None

    def install(self) -> None:
        """Start guarding files, for good.

        Call it before any thread starts: Landlock binds only this thread, and those it starts.
        """
        sys.dont_write_bytecode = True
        landlock.allow_writes_only_in([self._folder, "/dev", *self._caches])
        sys.addaudithook(self._audit)
        Overlay(os.path.join(self._folder, "overlay"), self._may_write).install()

        @wrap(_posixsubprocess, "fork_exec")
        def start(original: Callable[..., int], *args: Any) -> int:
            """Audit a program that multiprocessing starts, for which Python 3.12 has no event."""
            self._audit("subprocess.Popen", args)
            return original(*args)

    def close_off(self, halt: Callable[[str], NoReturn]) -> None:
        """Let nothing more leave the process, since the cell may hold stand-in values from here on.

        `halt` is called to end the trace if the cell starts a program or opens a connection.
        """
        self._caches = []
        landlock.allow_writes_only_in([self._folder, "/dev"])
        _shut_connections()
        for library in INTEGRATIONS:
            library.go_offline()
        self._halt = halt

    def _may_write(self, name: str) -> bool:
        """Whether a write to this real path may happen."""
        if name.startswith(("/dev/", "/proc/", "/memfd:")):
            return not name.startswith("/dev/shm/")
        return any(f"{name}/".startswith(f"{each}/") for each in (self._folder, *self._caches))

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event in _FILE_EVENTS:
            self._check_file_event(event, args)
        elif self._halt and event in _OUTWARD_EVENTS and not _is_loading_data():
            self._halt(f"the cell {_OUTWARD_EVENTS[event]} there")

    def _check_file_event(self, event: str, args: tuple[Any, ...]) -> None:
        """Raise `PermissionError` if this event would change a real file."""
        if event == "open":
            file, flags = args[0], args[2]
            if isinstance(file, int) or not flags & WRITE_FLAGS:
                return  # it is open already, or will only be read
        for path_position, dir_fd_position in _FILE_EVENTS[event]:
            dir_fd = None if dir_fd_position is None else args[dir_fd_position]
            name = real_path(args[path_position], dir_fd, follow=event not in _ON_THE_LINK)
            if name and not self._may_write(name):
                raise PermissionError(errno.EACCES, "%%tpu_fit changes no file", name)


def _make_cache_folders() -> list[str]:
    """Return the folders where libraries keep downloads, and create those that are missing.

    These are not diverted, since a library's native code must find a download at its real path.
    """
    folders = [os.environ.get("XDG_CACHE_HOME") or "~/.cache"]
    if torch_home := os.environ.get("TORCH_HOME"):
        folders.append(os.path.join(torch_home, "hub"))
    for library in INTEGRATIONS:
        folders += library.cache_folders()
    real = [os.path.realpath(os.path.expanduser(folder)) for folder in folders]
    # One that holds the working folder would expose the user's own files.
    real = [folder for folder in real if not f"{os.getcwd()}/".startswith(f"{folder}/")]
    for folder in real:
        with Suppressed(OSError, doing=f"creating the cache folder {folder}"):
            os.makedirs(folder, exist_ok=True)  # Landlock can name only what exists
    return real


def _is_loading_data() -> bool:
    """Whether the caller is inside a DataLoader, which may start workers and fetch its data."""
    return any(frame.f_globals.get("__name__") in _LOADER_MODULES for frame in frames())


def _shut_connections() -> None:
    """Shut each network connection, or a client could send through one that a download left."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # it is closed by now, or was never connected
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                with socket.socket(fileno=os.dup(descriptor)) as connection:
                    if connection.family != socket.AF_UNIX:
                        connection.shutdown(socket.SHUT_RDWR)
