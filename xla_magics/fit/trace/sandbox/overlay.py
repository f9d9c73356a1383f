"""A traced cell's view of the files: it reads back what it wrote, and the real ones stay.

What the cell writes to a path goes to that path's *shadow*, which is the same path under the
overlay's root. The patches here fix no fault: Python's audit hooks can refuse a path but cannot
change it, so each function that takes one is wrapped.
"""

import contextlib
import errno
import functools
import importlib
import io
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from typing import Any

from xla_magics.base.patching import Wrapper, replace, wrap_everywhere
from xla_magics.integrations.registry import INTEGRATIONS

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND

_RealFileIO = io.FileIO

# Takes a real path, and the call's arguments after it. Returns the path that the call should use.
_Chooser = Callable[..., str]
_Entries = dict[str, os.DirEntry[str]]  # of a folder, by name


class _Bypass(threading.local):
    """A context in which the wrapped functions see the real files, on this thread only."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


_bypass = _Bypass()


def real_path(path: object, dir_fd: int | None = None, follow: bool = True) -> str | None:
    """Return a file's absolute path with its links resolved, or None for a stream or the like.

    Without `follow`, a link in the last part of the path is kept.
    """
    if isinstance(path, int):
        path = f"/proc/self/fd/{path}"
        follow = True
    if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
        return None
    base = "" if dir_fd is None or dir_fd < 0 else f"/proc/self/fd/{dir_fd}"
    name = os.path.join(base, os.fsdecode(path))
    folder, last = os.path.split(name.rstrip("/"))
    with _bypass:
        if follow or last in ("", ".", ".."):
            return os.path.realpath(name)
        return os.path.join(os.path.realpath(folder), last)


class Overlay:
    """Diverts the cell's writes to shadows under `root`, and its reads to what it has written."""

    def __init__(self, root: str, may_write: Callable[[str], bool]) -> None:
        """`may_write` tells the real paths that need no diverting."""
        self._root = root
        self._may_write = may_write
        self._removed: set[str] = set()  # real paths that the cell must no longer see
        # Each part of each path that was touched. A read of any other name is passed on quickly.
        self._touched_parts: set[str] = set()
        self._has_moved_folders = False

    def install(self) -> None:
        wrap_everywhere([*self._python_wrappers(), *self._native_wrappers()])
        self._replace_file_io()

    def _python_wrappers(self) -> Iterator[tuple[object, str, Wrapper]]:
        """Yield each of Python's file functions, by its module and name, with its wrapper."""
        diverter = self._diverter
        yield io, "open", diverter(0, "file", self._to_open)
        yield os, "open", diverter(0, "path", self._to_open_by_flags)
        for name in ("stat", "access", "chdir"):
            yield os, name, diverter(0, "path", self._to_read)
        for name in ("lstat", "readlink"):
            yield os, name, diverter(0, "path", self._to_read, follow=False)
        for name in ("truncate", "chmod", "utime"):
            yield os, name, diverter(0, "path", self._to_edit)
        yield os, "mkdir", diverter(0, "path", self._to_create, follow=False)
        yield os, "symlink", diverter(1, "dst", self._to_create, follow=False)
        for name in ("remove", "unlink", "rmdir"):
            yield os, name, self._remove
        for name in ("rename", "replace"):
            yield os, name, self._move
        # A write through a hard link would reach the real file, so the cell gets a copy.
        yield os, "link", lambda _, src, dst, **__: shutil.copyfile(src, dst)
        yield os, "listdir", self._list
        yield os, "scandir", self._scan

    def _native_wrappers(self) -> Iterator[tuple[object, str, Wrapper]]:
        """Yield the libraries' functions that open a file from native code, with their wrappers."""
        import torch

        yield torch, "save", self._diverter(1, "f", self._to_write)
        yield torch, "load", self._diverter(0, "f", self._to_read)
        for library in INTEGRATIONS:
            for call in library.native_file_calls():
                choose = self._to_write if call.writes else self._to_read
                yield call.owner, call.name, self._diverter(call.position, call.keyword, choose)

    def _replace_file_io(self) -> None:
        """Divert `io.FileIO`. A built-in type cannot be changed, so a subclass takes its name."""
        open_diverted = self._diverter(0, "file", self._to_open)

        class LikeTheOriginal(type):
            """Makes `isinstance` accept the original's instances, which `open` still creates."""

            def __instancecheck__(cls, value: object) -> bool:
                return isinstance(value, _RealFileIO)

        class FileIO(_RealFileIO, metaclass=LikeTheOriginal):  # type: ignore[metaclass]
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                open_diverted(super().__init__, *args, **kwargs)

        for module in (io, importlib.import_module("_io")):
            replace(module, FileIO=FileIO)

    def _diverter(
        self, position: int, keyword: str, choose: _Chooser, follow: bool = True
    ) -> Wrapper:
        """Return a wrapper for a function that takes a path at `position`, or as `keyword`."""
        return functools.partial(self._divert, position, keyword, choose, follow)

    def _divert(
        self,
        position: int,
        keyword: str,
        choose: _Chooser,
        follow: bool,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Call the original, which is `args[0]`, with the path that `choose` gives for its own."""
        original, *given = args
        is_positional = len(given) > position
        path = given[position] if is_positional else kwargs.get(keyword)
        if _bypass.depth or not isinstance(path, str | bytes | os.PathLike):
            return original(*given, **kwargs)
        if choose == self._to_read and not self._may_differ(path):
            return original(*given, **kwargs)
        with _bypass:
            follow &= kwargs.get("follow_symlinks", True)
            name = self._intended_path(path, kwargs.get("dir_fd"), follow)
            chosen = choose(name, *given[position + 1 :], **kwargs) if name else name
        # The cell can hold a shadow's own path, as from `scandir`, and mean the real one by it.
        if chosen != name or self._root in os.path.abspath(os.fsdecode(path)):
            if is_positional:
                given[position] = chosen or path
            else:
                kwargs[keyword] = chosen or path
        return original(*given, **kwargs)

    def _may_differ(self, path: str | bytes | os.PathLike[Any]) -> bool:
        """Whether the cell may have changed this path. It is a quick test that reads no file."""
        last = os.path.basename(os.fsdecode(path))
        return self._has_moved_folders or last in self._touched_parts or last in ("", ".", "..")

    def _intended_path(
        self, path: object, dir_fd: int | None = None, follow: bool = False
    ) -> str | None:
        """Return the real path that the cell means, or None if it needs no diverting."""
        name = real_path(path, dir_fd, follow)
        if name and name.startswith(f"{self._root}/"):
            return name.removeprefix(self._root)
        return None if name is None or self._may_write(name) else name

    def _shadow(self, name: str) -> str:
        return self._root + name

    def _is_real(self, name: str) -> bool:
        """Whether the real path exists, and the cell has removed neither it nor a folder above."""
        parts = name.split("/")
        above = ("/".join(parts[:end]) for end in range(2, len(parts) + 1))
        return self._removed.isdisjoint(above) and os.path.lexists(name)

    def _to_read(self, name: str, *_: object, **__: object) -> str:
        """Return the path that has what the cell should find at `name`."""
        shadow = self._shadow(name)
        if self._is_real(name):
            return name if os.path.isdir(name) or not os.path.lexists(shadow) else shadow
        # A real file that the cell has removed is looked for at its shadow, and so is not found.
        return shadow if os.path.lexists(shadow) or os.path.lexists(name) else name

    def _to_write(self, name: str, *_: object, **__: object) -> str:
        """Return the shadow of `name`, with its folder made, ready to be written anew."""
        shadow = self._shadow(name)
        folder = os.path.dirname(name)
        if not os.path.isdir(self._to_read(folder)):
            raise _os_error(errno.ENOENT, name)
        os.makedirs(self._shadow(folder), exist_ok=True)
        self._touched_parts.update(name.split("/"))
        if os.path.islink(shadow) and not self._may_write(os.path.realpath(shadow)):
            os.remove(shadow)  # it stands for a real file that was moved here
        return shadow

    def _to_edit(self, name: str, *_: object, **__: object) -> str:
        """Return the shadow of `name`, after copying the present contents there."""
        present = os.path.realpath(self._to_read(name))
        shadow = self._to_write(name)
        if os.path.isdir(present):
            os.makedirs(shadow, exist_ok=True)
        elif os.path.isfile(present) and not os.path.lexists(shadow):
            shutil.copyfile(present, shadow)
        return shadow

    def _to_create(self, name: str, *_: object, **__: object) -> str:
        """Return the shadow of `name`, or raise if the cell can already see something there."""
        if os.path.lexists(self._to_read(name)):
            raise _os_error(errno.EEXIST, name)
        return self._to_write(name)

    def _to_open(self, name: str, mode: str = "r", *_: object, **options: object) -> str:
        """Return the path for `open` to use in this mode."""
        if options.get("opener"):  # one such as tempfile's may make another path of this one
            writes = any(letter in mode for letter in "wxa+")
            return self._to_edit(name) if writes else self._to_read(name)
        if "x" in mode:
            return self._to_create(name)
        if "w" in mode:
            return self._to_write(name)
        if "a" in mode or "+" in mode:
            return self._to_edit(name)
        return self._to_read(name)

    def _to_open_by_flags(self, name: str, flags: int, *_: object, **__: object) -> str:
        """Return the path for `os.open` to use with these flags."""
        if flags & os.O_EXCL and flags & os.O_CREAT:
            return self._to_create(name)
        return self._to_edit(name) if flags & WRITE_FLAGS else self._to_read(name)

    def _remove(
        self, original: Callable[..., None], path: object, *, dir_fd: int | None = None
    ) -> None:
        """Remove a path's shadow and hide the real one, with the errors of a real removal."""
        name = None if _bypass.depth else self._intended_path(path, dir_fd)
        if name is None:
            return original(path, dir_fd=dir_fd)
        with _bypass:
            present = self._to_read(name)
            if not os.path.lexists(present):
                raise _os_error(errno.ENOENT, name)
            is_folder = os.path.isdir(present) and not os.path.islink(present)
            if is_folder != (original.__name__ == "rmdir"):
                raise _os_error(errno.EISDIR if is_folder else errno.ENOTDIR, name)
            if is_folder and self._entries(name):
                raise _os_error(errno.ENOTEMPTY, name)
            if os.path.lexists(self._shadow(name)):
                original(self._shadow(name))
            self._hide(name)

    def _hide(self, name: str) -> None:
        """Keep the cell from seeing the real file at this path. It still sees a shadow."""
        self._removed.add(name)
        self._touched_parts.update(name.split("/"))

    def _move(self, original: Callable[..., None], src: Any, dst: Any, **dir_fds: int) -> None:
        """Move a path to the target's shadow, and hide the real files at both ends."""
        source = self._intended_path(src, dir_fds.get("src_dir_fd"))
        target = self._intended_path(dst, dir_fds.get("dst_dir_fd"))
        if _bypass.depth or not (source or target):
            return original(src, dst, **dir_fds)
        with _bypass:
            present = self._to_read(source) if source else src
            if not os.path.lexists(present):
                raise _os_error(errno.ENOENT, present)
            self._has_moved_folders |= os.path.isdir(present)
            new = self._to_write(target) if target else dst
            if present == source:  # a real file must stay, so a link to it is moved in its place
                link = f"{self._root}.link"
                os.symlink(present, link)
                present = link
            original(present, new)
            for name in (source, target):
                if name:
                    self._hide(name)

    def _entries(self, name: str) -> _Entries:
        """Return what the cell sees in a folder: its own entries, over the remaining real ones."""
        entries = {}
        if self._is_real(name):
            with os.scandir(name) as real:
                entries = {each.name: each for each in real if each.path not in self._removed}
        if not self._is_real(name) or os.path.isdir(self._shadow(name)):
            with os.scandir(self._shadow(name)) as own:
                for each in own:
                    if not (each.is_dir() and each.name in entries):
                        entries[each.name] = each
        return entries

    def _changed_entries(self, path: object) -> _Entries | None:
        """Return a folder's entries as the cell sees them, or None if it has left them alone."""
        if _bypass.depth:
            return None
        name = self._intended_path("." if path is None else path, follow=True)
        if name is None or not self._may_differ(name):
            return None
        with _bypass:
            is_touched = os.path.lexists(self._shadow(name)) or any(
                name in (each, os.path.dirname(each)) for each in self._removed
            )
            return self._entries(name) if is_touched else None

    def _list(self, original: Callable[..., list[str]], path: object = None) -> list[str]:
        entries = self._changed_entries(path)
        return original(path) if entries is None else list(entries)

    def _scan(
        self, original: Callable[..., Iterator[os.DirEntry[str]]], path: object = None
    ) -> Iterator[os.DirEntry[str]]:
        entries = self._changed_entries(path)
        return original(path) if entries is None else _Scan(iter(entries.values()))


class _Scan(contextlib.AbstractContextManager["_Scan"], Iterator[os.DirEntry[str]]):
    """Stands in for the iterator that `os.scandir` returns, which is also a context manager."""

    def __init__(self, entries: Iterator[os.DirEntry[str]]) -> None:
        self._entries = entries

    def __next__(self) -> os.DirEntry[str]:
        return next(self._entries)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def _os_error(number: int, name: str) -> OSError:
    return OSError(number, os.strerror(number), name)
