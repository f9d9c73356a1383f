"""A traced cell's view of the files: it reads back what it wrote, and the real ones stay."""

import contextlib
import errno
import functools
import importlib
import importlib.util
import io
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from typing import Any

from xla_magics.base.patching import Wrapper, replace, wrap_everywhere
from xla_magics.integrations.registry import INTEGRATIONS

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND

_FileIO = io.FileIO


class _Directly(threading.local):
    """Inside it, the wrapped functions see the real files."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: Any) -> None:
        self.depth -= 1


_directly = _Directly()


def locate(path: Any, dir_fd: int | None = None, follow: bool = True) -> str | None:
    """The real path. None for what has none, such as a stream."""
    if isinstance(path, int):
        path, follow = f"/proc/self/fd/{path}", True
    if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
        return None
    base = "" if dir_fd is None or dir_fd < 0 else f"/proc/self/fd/{dir_fd}"
    name = os.path.join(base, os.fsdecode(path))
    folder, last = os.path.split(name.rstrip("/"))
    with _directly:
        if follow or last in ("", ".", ".."):
            return os.path.realpath(name)
        return os.path.join(os.path.realpath(folder), last)


class Overlay:
    def __init__(self, root: str, is_free: Callable[[str], bool]) -> None:
        self._root, self._is_free = root, is_free
        self._removed: set[str] = set()
        self._last_parts: set[str] = set()  # of all that was touched, to pass the rest on quickly
        self._has_moved_folders = False

    def install(self) -> None:
        import torch

        def on(position: int, keyword: str, choose: Any, follow: bool = True) -> Wrapper:
            return functools.partial(self._redirect, position, keyword, choose, follow)

        read, edit, write = self._to_read, self._to_edit, self._to_write
        opening = on(0, "file", self._to_open)
        wrappers: list[tuple[Any, str, Wrapper]] = [
            (io, "open", opening),
            (os, "open", on(0, "path", self._to_open_by_flags)),
            *((os, name, on(0, "path", read)) for name in ("stat", "access", "chdir")),
            *((os, name, on(0, "path", read, False)) for name in ("lstat", "readlink")),
            *((os, name, on(0, "path", edit)) for name in ("truncate", "chmod", "utime")),
            (os, "mkdir", on(0, "path", self._to_create, False)),
            (os, "symlink", on(1, "dst", self._to_create, False)),
            *((os, name, self._remove) for name in ("remove", "unlink", "rmdir")),
            *((os, name, self._move) for name in ("rename", "replace")),
            (os, "link", lambda _, src, dst, **__: shutil.copyfile(src, dst)),
            (os, "listdir", self._list),
            (os, "scandir", self._scan),
            # These reach files from native code.
            (torch, "save", on(1, "f", write)),
            (torch, "load", on(0, "f", read)),
        ]
        for library in INTEGRATIONS:
            for call in library.native_file_calls():
                redirect = on(call.position, call.keyword, write if call.writes else read)
                wrappers.append((call.owner, call.name, redirect))
        wrap_everywhere(wrappers)

        class LikeTheOriginal(type):
            def __instancecheck__(cls, value: Any) -> bool:
                return isinstance(value, _FileIO)

        class FileIO(_FileIO, metaclass=LikeTheOriginal):  # type: ignore[metaclass]
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                opening(super().__init__, *args, **kwargs)

        for module in (io, importlib.import_module("_io")):
            replace(module, FileIO=FileIO)

    def _redirect(
        self, position: int, keyword: str, choose: Any, follow: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        function, *given = args
        path = given[position] if len(given) > position else kwargs.get(keyword)
        if _directly.depth or not isinstance(path, str | bytes | os.PathLike):
            return function(*given, **kwargs)
        if choose == self._to_read and not self._may_differ(path):
            return function(*given, **kwargs)
        with _directly:
            follow &= kwargs.get("follow_symlinks", True)
            name = self._name(path, kwargs.get("dir_fd"), follow)
            chosen = name and choose(name, *given[position + 1 :], **kwargs)
        if chosen != name or self._root in os.path.abspath(os.fsdecode(path)):
            if len(given) > position:
                given[position] = chosen or path
            else:
                kwargs[keyword] = chosen or path
        return function(*given, **kwargs)

    def _may_differ(self, path: Any) -> bool:
        last = os.path.basename(os.fsdecode(path))
        return self._has_moved_folders or last in self._last_parts or last in ("", ".", "..")

    def _name(self, path: Any, dir_fd: int | None = None, follow: bool = False) -> str | None:
        """The path as the cell means it. None where it is no concern of ours."""
        name = locate(path, dir_fd, follow)
        if name and name.startswith(f"{self._root}/"):
            return name.removeprefix(self._root)
        return None if name is None or self._is_free(name) else name

    def _is_real(self, name: str) -> bool:
        parts = name.split("/")
        above = ("/".join(parts[:end]) for end in range(2, len(parts) + 1))
        return self._removed.isdisjoint(above) and os.path.lexists(name)

    def _to_read(self, name: str, *_: Any, **__: Any) -> str:
        shadow = self._root + name
        if self._is_real(name):
            return name if os.path.isdir(name) or not os.path.lexists(shadow) else shadow
        return shadow if os.path.lexists(shadow) or os.path.lexists(name) else name

    def _to_write(self, name: str, *_: Any, **__: Any) -> str:
        shadow, folder = self._root + name, os.path.dirname(name)
        if not os.path.isdir(self._to_read(folder)):
            raise _error(errno.ENOENT, name)
        os.makedirs(self._root + folder, exist_ok=True)
        self._last_parts.update(name.split("/"))
        if os.path.islink(shadow) and not self._is_free(os.path.realpath(shadow)):
            os.remove(shadow)  # it stands for a real file that was moved here
        return shadow

    def _to_edit(self, name: str, *_: Any, **__: Any) -> str:
        present = os.path.realpath(self._to_read(name))
        shadow = self._to_write(name)
        if os.path.isdir(present):
            os.makedirs(shadow, exist_ok=True)
        elif os.path.isfile(present) and not os.path.lexists(shadow):
            shutil.copyfile(present, shadow)
        return shadow

    def _to_create(self, name: str, *_: Any, **__: Any) -> str:
        if os.path.lexists(self._to_read(name)):
            raise _error(errno.EEXIST, name)
        return self._to_write(name)

    def _to_open(self, name: str, mode: str = "r", *_: Any, **options: Any) -> str:
        if options.get("opener"):  # as tempfile's, it may make another path of this one
            return self._to_edit(name) if {*"wxa+"} & {*mode} else self._to_read(name)
        if "x" in mode:
            return self._to_create(name)
        if "w" in mode:
            return self._to_write(name)
        return self._to_edit(name) if {"a", "+"} & {*mode} else self._to_read(name)

    def _to_open_by_flags(self, name: str, flags: int, *_: Any, **__: Any) -> str:
        if flags & os.O_EXCL and flags & os.O_CREAT:
            return self._to_create(name)
        return self._to_edit(name) if flags & WRITE_FLAGS else self._to_read(name)

    def _remove(self, function: Any, path: Any, *, dir_fd: int | None = None) -> None:
        if _directly.depth or (name := self._name(path, dir_fd)) is None:
            return function(path, dir_fd=dir_fd)  # type: ignore[no-any-return]
        with _directly:
            present = self._to_read(name)
            if not os.path.lexists(present):
                raise _error(errno.ENOENT, name)
            is_folder = os.path.isdir(present) and not os.path.islink(present)
            if is_folder != (function.__name__ == "rmdir"):
                raise _error(errno.EISDIR if is_folder else errno.ENOTDIR, name)
            if is_folder and self._entries(name):
                raise _error(errno.ENOTEMPTY, name)
            if os.path.lexists(self._root + name):
                function(self._root + name)
            self._hide(name)

    def _hide(self, name: str) -> None:
        self._removed.add(name)
        self._last_parts.update(name.split("/"))

    def _move(self, function: Any, src: Any, dst: Any, **folders: Any) -> None:
        source = self._name(src, folders.get("src_dir_fd"))
        target = self._name(dst, folders.get("dst_dir_fd"))
        if _directly.depth or not (source or target):
            return function(src, dst, **folders)  # type: ignore[no-any-return]
        with _directly:
            present = self._to_read(source) if source else src
            if not os.path.lexists(present):
                raise _error(errno.ENOENT, present)
            self._has_moved_folders |= os.path.isdir(present)
            new = self._to_write(target) if target else dst
            if present == source:  # a link stands in for what is real
                os.symlink(present, present := f"{self._root}.link")
            function(present, new)
            for name in filter(None, (source, target)):
                self._hide(name)

    def _entries(self, name: str) -> dict[str, Any]:
        entries = {}
        if self._is_real(name):
            with os.scandir(name) as real:
                entries = {each.name: each for each in real if each.path not in self._removed}
        if not self._is_real(name) or os.path.isdir(self._root + name):
            with os.scandir(self._root + name) as own:
                for each in own:
                    if not (each.is_dir() and each.name in entries):
                        entries[each.name] = each
        return entries

    def _merged(self, path: Any) -> dict[str, Any] | None:
        """None for a folder that the cell has left alone."""
        name = None if _directly.depth else self._name("." if path is None else path, follow=True)
        if name is None or not self._may_differ(name):
            return None
        with _directly:
            is_touched = os.path.lexists(self._root + name) or any(
                name in (each, os.path.dirname(each)) for each in self._removed
            )
            return self._entries(name) if is_touched else None

    def _list(self, function: Any, path: Any = None) -> Any:
        entries = self._merged(path)
        return function(path) if entries is None else list(entries)

    def _scan(self, function: Any, path: Any = None) -> Any:
        entries = self._merged(path)
        return function(path) if entries is None else _Scan(iter(entries.values()))


class _Scan(contextlib.AbstractContextManager["_Scan"], Iterator[Any]):
    def __init__(self, entries: Iterator[Any]) -> None:
        self._entries = entries

    def __next__(self) -> Any:
        return next(self._entries)

    def __exit__(self, *_: Any) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def _error(number: int, name: str) -> OSError:
    return OSError(number, os.strerror(number), name)
