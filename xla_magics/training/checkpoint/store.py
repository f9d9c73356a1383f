"""The files in a checkpoint's folder.

Each save is a folder in it, with a file for each rank and an index of their digests. It is written
as a draft, and gets its name only once it is whole.

`torch.distributed.checkpoint` is not used: it unpickles its metadata without a limit, so a file
could run code.
"""

import collections
import json
import os
import pickle
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch
import xxhash

from xla_magics.base.figures import MIB
from xla_magics.errors import XlaMagicsError

FORMAT = "xla_magics.checkpoint"
VERSION = 2
_DIGITS = 6  # in a save's number
_SAVE_PATTERN = "save-" + "[0-9]" * _DIGITS
_INDEX_FILE = "checkpoint.json"


@dataclass(frozen=True)
class Save:
    """One complete save: its folder, and the number of ranks that wrote it."""

    path: Path
    ranks: int

    @property
    def number(self) -> int:
        return int(self.path.name[-_DIGITS:])

    def read(self, rank: int) -> tuple[dict[str, Any], Mapping[str, Any]]:
        """That rank's record, and the tensors that it names: its own, or else rank 0's."""
        files = (_rank_file(self.path, each) for each in (rank, 0))
        try:
            own, first = (torch.load(file, "cpu", weights_only=True, mmap=True) for file in files)
        except pickle.UnpicklingError:
            raise XlaMagicsError(f"{self.path} holds what only code could load.") from None
        return own["record"], collections.ChainMap(own["tensors"], first["tensors"])


def has_saves(folder: Path, under: str = "") -> bool:
    """Whether the folder holds a save, directly or in subfolders that match `under`."""
    return any(folder.glob(under + _SAVE_PATTERN))


def latest(folder: Path, note: Callable[[str], None]) -> Save | None:
    """The newest undamaged save, or None if there is no save. Raises if all are damaged."""
    paths = sorted(folder.glob(_SAVE_PATTERN), reverse=True)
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
    """The folder in which the save with this number is written until it is whole."""
    return folder / f"save-{number:0{_DIGITS}}.partial"


def make_room(folder: Path, kept: Path | None) -> None:
    """Delete all drafts and all saves but `kept`, so that the disk never holds more than two."""
    for path in (*folder.glob(_SAVE_PATTERN), *folder.glob(f"{_SAVE_PATTERN}.partial")):
        if path != kept:  # renamed first, so that a kill leaves no part of a save under its name
            shutil.rmtree(path.rename(path.with_suffix(".partial")))


def write(draft: Path, rank: int, record: dict[str, Any], tensors: dict[str, Any]) -> str:
    """Write one rank's file into a draft, and return the file's digest."""
    draft.mkdir(parents=True, exist_ok=True)
    with open(_rank_file(draft, rank), "xb") as file:
        try:
            torch.serialization.save({"record": record, "tensors": tensors}, file)
        except RuntimeError as error:  # torch's writer fails again while it closes
            raise error.__context__ or error from None
        _flush(file)
    return _digest(_rank_file(draft, rank))


def commit(draft: Path, digests: Sequence[str]) -> None:
    """Write the draft's index, and give it the name of a save."""
    with open(draft / _INDEX_FILE, "x", encoding="utf-8") as file:
        json.dump({"format": FORMAT, "version": VERSION, "digests": digests}, file)
        _flush(file)
    draft.rename(draft.with_suffix(""))


def _verified(path: Path) -> Save | None:
    """The save at this path, or None if it is damaged. Raises if its version is too new."""
    try:
        index = json.loads((path / _INDEX_FILE).read_bytes())
        if index["format"] == FORMAT and index["version"] > VERSION:
            raise XlaMagicsError(
                f"{path} is a checkpoint of version {index['version']}, and this release reads "
                f"up to version {VERSION}. Upgrade xla_magics."
            )
        digests = index["digests"]
        is_whole = digests and digests == [
            _digest(_rank_file(path, r)) for r in range(len(digests))
        ]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    return Save(path, len(digests)) if is_whole else None


def _rank_file(save: Path, rank: int) -> Path:
    return save / f"rank{rank}.pt"


def _flush(file: IO[Any]) -> None:
    file.flush()
    os.fsync(file.fileno())


def _digest(path: Path) -> str:
    total = xxhash.xxh3_128()
    with open(path, "rb") as file:
        while block := file.read(4 * MIB):
            total.update(block)
    return total.hexdigest()
