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

from xla_magics.base.frames import frames
from xla_magics.base.patching import wrap
from xla_magics.fit.trace.sandbox import landlock
from xla_magics.fit.trace.sandbox.overlay import WRITE_FLAGS, Overlay, locate

# For each audit event that changes a file, the positions of its paths and of their `dir_fd`.
_CHANGES: dict[str, tuple[tuple[int, int | None], ...]] = {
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
_ON_THE_LINK = {"os.remove", "os.rename", "os.symlink"}
_PROGRAMS = "subprocess.Popen os.system os.exec os.posix_spawn os.spawn os.fork os.forkpty"
_CONNECTIONS = "connect sendto getaddrinfo gethostbyname"
_OUTWARD = dict.fromkeys(_PROGRAMS.split(), "starts a program") | {
    f"socket.{name}": "opens a connection" for name in _CONNECTIONS.split()
}


class Guard:
    def __init__(self, folder: str) -> None:
        self._folder, self._caches = os.path.realpath(folder), _caches()
        self._halt: Callable[[str], NoReturn] | None = None

    def install(self) -> None:
        """Before any thread starts: Landlock binds only this one and its later ones."""
        sys.dont_write_bytecode = True
        landlock.allow_writes_only_in([self._folder, "/dev", *self._caches])
        sys.addaudithook(self._audit)
        Overlay(os.path.join(self._folder, "overlay"), self._is_free).install()

        @wrap(_posixsubprocess, "fork_exec")
        def start(original: Any, *args: Any) -> Any:  # multiprocessing calls it with no event
            self._audit("subprocess.Popen", args)
            return original(*args)

    def close_off(self, halt: Callable[[str], NoReturn]) -> None:
        """From the first stand-in on, nothing may leave the process."""
        self._caches = []
        landlock.allow_writes_only_in([self._folder, "/dev"])
        _hang_up()
        # A model that is built again then finds its config without a connection.
        os.environ["HF_HUB_OFFLINE"] = "1"
        vars(sys.modules.get("huggingface_hub.constants", self)).update(HF_HUB_OFFLINE=True)
        self._halt = halt

    def _is_free(self, name: str) -> bool:
        """Whether a write to this real path may happen."""
        if name.startswith(("/dev/", "/proc/", "/memfd:")):
            return not name.startswith("/dev/shm/")
        return any(f"{name}/".startswith(f"{each}/") for each in (self._folder, *self._caches))

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event in _CHANGES:
            if event == "open" and (isinstance(args[0], int) or not args[2] & WRITE_FLAGS):
                return
            for path, folder in _CHANGES[event]:
                dir_fd = None if folder is None else args[folder]
                name = locate(args[path], dir_fd, follow=event not in _ON_THE_LINK)
                if name and not self._is_free(name):
                    raise PermissionError(errno.EACCES, "%%tpu_fit changes no file", name)
        elif self._halt and event in _OUTWARD and not _is_loading_data():
            self._halt(f"the cell {_OUTWARD[event]} there")


def _caches() -> list[str]:
    """Where libraries keep downloads. Their native code must find those at the real path."""
    general = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folders = [general, *map(os.environ.get, ["HF_HUB_CACHE", "HF_DATASETS_CACHE"])]
    for name, parts in {"HF_HOME": "hub datasets modules xet", "TORCH_HOME": "hub"}.items():
        if home := os.environ.get(name):
            folders += [os.path.join(home, part) for part in parts.split()]
    real = [os.path.realpath(os.path.expanduser(folder)) for folder in folders if folder]
    real = [folder for folder in real if not f"{os.getcwd()}/".startswith(f"{folder}/")]
    for folder in real:
        with contextlib.suppress(OSError):
            os.makedirs(folder, exist_ok=True)  # Landlock can name only what exists
    return real


def _is_loading_data() -> bool:
    modules = (frame.f_globals.get("__name__") for frame in frames())
    return not {"torch.utils.data.dataloader", "torch.utils.data._utils.pin_memory"}.isdisjoint(
        modules
    )


def _hang_up() -> None:
    """A client would send through the connection that a download has left open."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                with socket.socket(fileno=os.dup(descriptor)) as connection:
                    if connection.family != socket.AF_UNIX:
                        connection.shutdown(socket.SHUT_RDWR)
