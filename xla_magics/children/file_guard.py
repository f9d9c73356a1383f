"""Keep a traced cell from damaging the user's files: its weights and predictions are not real.

No existing file is changed, moved or removed. A new file is written where the cell asks only
while every value is still real, so that a download is kept. Everything else goes to a folder
that is thrown away, and the cell reads it back from there.
"""

import builtins
import functools
import importlib.util
import io
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from xla_magics.base.patching import wrap

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_NOT_STORAGE = ("/dev/", "/proc/", "/sys/")


class FileGuard:
    def __init__(self, folder: Path, has_placeholders: Callable[[], bool]) -> None:
        self._folder = folder
        self._has_placeholders = has_placeholders
        self._diverted: dict[str, str] = {}
        self._created: set[str] = set()
        self._open = builtins.open

    def install(self) -> None:
        import torch

        for module in (builtins, io):
            wrap(module, "open")(functools.partial(self._access, "file", _mode_writes))
        wrap(os, "open")(functools.partial(self._access, "path", _flags_write))
        wrap(os, "stat", "chmod")(functools.partial(self._access, "path", lambda *_, **__: False))
        wrap(os, "remove", "unlink", "rmdir")(self._remove)
        wrap(shutil, "rmtree")(self._remove)
        wrap(os, "rename", "replace")(self._move)
        # These two write from native code.
        for module in (torch, torch.serialization):
            wrap(module, "save")(functools.partial(self._save, "f"))
        if importlib.util.find_spec("safetensors"):
            safetensors = importlib.import_module("safetensors.torch")
            wrap(safetensors, "serialize_file")(functools.partial(self._save, "filename"))

    def _access(
        self, keyword: str, writes: Callable[..., bool], function: Any, *args: Any, **kwargs: Any
    ) -> Any:
        path, *rest = args or (kwargs.pop(keyword),)
        if kwargs.get("dir_fd") is None:
            path = self._for_writing(path) if writes(*rest, **kwargs) else self._current(path)
        return function(path, *rest, **kwargs)

    def _save(self, keyword: str, function: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        path, *rest = args or (kwargs.pop(keyword),)
        name = _absolute(path)
        return function(data, self._divert(name) if name else path, *rest, **kwargs)

    def _remove(self, function: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        name = _absolute(path, kwargs.get("dir_fd"))
        if name is None or self._is_ours(name):
            function(path, *args, **kwargs)

    def _move(self, function: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        source, target = _absolute(src), _absolute(dst)
        if source is None or target is None:
            return
        is_real = source not in self._diverted
        if is_real and self._is_ours(source) and self._for_writing(target) == target:
            function(src, dst, **kwargs)
        elif os.path.isfile(source):
            self._diverted[target] = self._diverted.get(source) or self._divert(source, True)

    def _current(self, path: Any) -> Any:
        return self._diverted.get(_absolute(path) or "", path) if self._diverted else path

    def _for_writing(self, path: Any) -> Any:
        name = _absolute(path)
        if name is None or name.startswith(str(self._folder)) or os.path.isdir(name):
            return path
        may_write = name in self._created or not os.path.lexists(name)
        if name in self._diverted or not may_write or self._has_placeholders():
            return self._divert(name, copy=True)
        self._created.add(name)
        return path

    def _divert(self, name: str, copy: bool = False) -> str:
        if name not in self._diverted:
            substitute = str(self._folder / f"{len(self._diverted)}-{os.path.basename(name)}")
            if copy and os.path.isfile(name):  # it may be opened to be read as well
                with self._open(name, "rb") as source, self._open(substitute, "wb") as target:
                    shutil.copyfileobj(source, target)
            self._diverted[name] = substitute
        return self._diverted[name]

    def _is_ours(self, name: str) -> bool:
        return name in self._created or name.startswith(str(self._folder))


def _absolute(path: Any, dir_fd: int | None = None) -> str | None:
    """None for what is not a stored file: a descriptor, a stream, a device."""
    if not isinstance(path, str | bytes | os.PathLike):
        return None
    folder = "" if dir_fd is None else os.readlink(f"/proc/self/fd/{dir_fd}")
    name = os.path.abspath(os.path.join(folder, os.fsdecode(path)))
    return None if name.startswith(_NOT_STORAGE) else name


def _mode_writes(mode: str = "r", *args: Any, **kwargs: Any) -> bool:
    return any(letter in mode for letter in "wax+")


def _flags_write(flags: int, *args: Any, **kwargs: Any) -> bool:
    return bool(flags & _WRITES)
