"""Saves the models that a budget has stopped, since nobody may be there to pull them."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from xla_magics.base.figures import format_bytes, join_words
from xla_magics.training.budget.stopped_state import Kept, KeptModel

# Takes a rank, a model's name, a file, and whether to write only the weights that trained.
# Returns the problem, if there was one.
Write = Callable[[int, str, Path, bool], str | None]


@dataclass(frozen=True)
class SavedModel:
    """What became of one model's weights."""

    model: KeptModel
    stem: str = ""
    files: tuple[str, ...] = ()
    only_trained: bool = False
    problem: str | None = None

    def __str__(self) -> str:
        name = self.model.name
        if not self.files:
            return f"The weights of `{name}` could not be written to a file: {self.problem}."
        text = f"The weights of `{name}` are in {join_words(self.files)}."
        if self.only_trained:
            text += (
                " The disk is short of room, so only the weights that trained were written. Load "
                "them over the model that you started from, with `strict=False`."
            )
        if self.model.is_sharded:
            text += " Each file has one core's shard."
        if self.model.can_be_joined:
            text += (
                " Join them with:\n"
                "from torch_xla.distributed.fsdp import consolidate_sharded_model_checkpoints\n"
                f'state, _ = consolidate_sharded_model_checkpoints("{self.stem}", ".rank*.pt")'
            )
        return text


def save_models(kept: Mapping[int, Kept], write: Write, independent: bool) -> Iterator[SavedModel]:
    """Writes each model from the first rank that has it, or from all where each has its own."""
    holders: dict[str, dict[int, KeptModel]] = {}
    for rank in sorted(kept):
        for model in kept[rank].models:
            holders.setdefault(model.name, {})[rank] = model
    for by_rank in holders.values():
        rank = min(by_rank)
        model = by_rank[rank]
        stem = _free_stem(model.file_stem)
        if independent or model.is_sharded:
            files = {each: Path(f"{stem}.rank{each}.pt") for each in by_rank}
        else:
            files = {rank: Path(f"{stem}.pt")}
        yield _save(model, stem, files, write)


def _save(model: KeptModel, stem: str, files: Mapping[int, Path], write: Write) -> SavedModel:
    """Writes all of a model's weights, or if that fails, only those that trained."""
    problem = _write_all(model, files, write, only_trained=False)
    only_trained = problem is not None and 0 < model.trained_size < model.size
    if only_trained:
        problem = _write_all(model, files, write, only_trained=True)
    if problem:
        return SavedModel(model, problem=problem)
    paths = tuple(str(path) for path in files.values())
    return SavedModel(model, stem, paths, only_trained)


def _write_all(
    model: KeptModel, files: Mapping[int, Path], write: Write, only_trained: bool
) -> str | None:
    """Writes all of these files or none of them. Returns the problem, if there was one."""
    needed = len(files) * (model.trained_size if only_trained else model.size)
    try:
        free = shutil.disk_usage(".").free
    except OSError as error:
        return error.strerror
    if 0 < free < needed:  # some network drives always report 0
        return f"they need {format_bytes(needed)}, and the disk has {format_bytes(free)} free"
    written: list[Path] = []
    for rank, path in files.items():
        if problem := write(rank, model.name, path.absolute(), only_trained):
            for each in written:
                each.unlink()
            return problem
        written.append(path)
    return None


def _free_stem(stem: str) -> str:
    """Returns the stem, with a number added if a file of weights already has that name."""
    free, number = stem, 1
    while _is_taken(free):
        number += 1
        free = f"{stem}_{number}"
    return free


def _is_taken(stem: str) -> bool:
    path = Path(f"{stem}.pt")
    return path.exists() or path.is_symlink() or any(Path().glob(f"{stem}.rank*.pt"))
