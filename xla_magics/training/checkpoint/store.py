"""A checkpoint's folder. Each save is a folder in it, which gets its name only once it is whole."""

import collections
import json
import os
import pickle
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash

from xla_magics.base.figures import MIB
from xla_magics.errors import XlaMagicsError

FORMAT, VERSION = "xla_magics.checkpoint", 2
_SAVES, _INDEX = "save-" + "[0-9]" * 6, "checkpoint.json"


@dataclass(frozen=True)
class Save:
    path: Path
    ranks: int

    @property
    def number(self) -> int:
        return int(self.path.name[-6:])

    def read(self, rank: int) -> tuple[dict[str, Any], Mapping[str, Any]]:
        """That rank's record, and the tensors that it names: its own, or else rank 0's."""
        files = (_file(self.path, each) for each in (rank, 0))
        try:
            own, first = (torch.load(file, "cpu", weights_only=True, mmap=True) for file in files)
        except pickle.UnpicklingError:
            raise XlaMagicsError(f"{self.path} holds what only code could load.") from None
        return own["record"], collections.ChainMap(own["tensors"], first["tensors"])


def has_saves(folder: Path, under: str = "") -> bool:
    return any(folder.glob(under + _SAVES))


def latest(folder: Path, note: Callable[[str], None]) -> Save | None:
    """The newest that is undamaged."""
    paths = sorted(folder.glob(_SAVES), reverse=True)
    for path in paths:
        if save := _verified(path):
            if path != paths[0]:
                note(f"{paths[0]} is damaged, so the save before it is used.")
            return save
    if paths:
        raise XlaMagicsError(
            f"Every save in {folder} is damaged. Nothing was changed: to start anew, name another "
            "folder, or delete this one."
        )
    return None


def draft_of(folder: Path, number: int) -> Path:
    return folder / f"save-{number:06}.partial"


def make_room(folder: Path, kept: Path | None) -> None:
    """Before a save, so that the disk never holds more than two."""
    for path in (*folder.glob(_SAVES), *folder.glob(f"{_SAVES}.partial")):
        if path != kept:  # renamed first, so that a kill leaves no part of a save under its name
            shutil.rmtree(path.rename(path.with_suffix(".partial")))


def write(draft: Path, rank: int, record: dict[str, Any], tensors: dict[str, Any]) -> str:
    """Returns the file's digest."""
    draft.mkdir(parents=True, exist_ok=True)
    with open(_file(draft, rank), "xb") as file:
        try:
            torch.serialization.save({"record": record, "tensors": tensors}, file)
        except RuntimeError as error:  # torch's writer fails again while it closes
            raise error.__context__ or error from None
        _flush(file)
    return _digest(_file(draft, rank))


def commit(draft: Path, digests: Sequence[str]) -> None:
    with open(draft / _INDEX, "x", encoding="utf-8") as file:
        json.dump({"format": FORMAT, "version": VERSION, "digests": digests}, file)
        _flush(file)
    draft.rename(draft.with_suffix(""))


def _verified(path: Path) -> Save | None:
    try:
        index = json.loads((path / _INDEX).read_bytes())
        if index["format"] == FORMAT and index["version"] > VERSION:
            raise XlaMagicsError(
                f"{path} is a checkpoint of version {index['version']}, and this release reads "
                f"up to version {VERSION}. Upgrade xla_magics."
            )
        digests = index["digests"]
        is_whole = digests and digests == [_digest(_file(path, r)) for r in range(len(digests))]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    return Save(path, len(digests)) if is_whole else None


def _file(save: Path, rank: int) -> Path:
    return save / f"rank{rank}.pt"


def _flush(file: Any) -> None:
    file.flush()
    os.fsync(file.fileno())


def _digest(path: Path) -> str:
    total = xxhash.xxh3_128()
    with open(path, "rb") as file:
        while block := file.read(4 * MIB):
            total.update(block)
    return total.hexdigest()
