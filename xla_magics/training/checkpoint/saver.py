"""Saves and restores a checkpoint's parts, together with the other ranks."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from xla_magics.base.figures import join_names, plural
from xla_magics.errors import XlaMagicsError
from xla_magics.sharing.changes.heap import held_by
from xla_magics.sharing.values.arrays import is_on_device
from xla_magics.training.checkpoint import states, store
from xla_magics.training.context import LoopContext

UNTOUCHED = "Nothing was changed. For a new run, name another folder"
_RANK_FOLDERS = "rank*/"


class _RankReport(NamedTuple):
    """What one rank tells the others before any of them writes."""

    with_nan_weights: list[str]  # the names of such models
    tensor_keys: list[str]  # of the tensors that it will write; only rank 0 lists them
    problem: str | None  # why it could not make room on the disk


class Saver:
    """Writes and reads the saves of one checkpoint, for one run of a cell.

    Making one checks that the parts can be saved and fit the latest save. It changes no file.
    """

    def __init__(
        self, context: LoopContext, folder: Path, resume_from: Path | None, parts: dict[str, Any]
    ):
        self._context = context
        self._parts = parts
        self.has_loop = False  # the latest save has the loop's variables, as from version 2
        if not context.has_xla and any(map(is_on_device, held_by(parts.values()))):
            raise XlaMagicsError(
                "Checkpoint needs the cores to be ours: put `%%tpu_step` on this cell's first "
                "line, or start the script with `python -m xla_magics run`."
            )
        for name, part in parts.items():  # so that a part that cannot be saved fails now
            states.dumps(name, part, keep=lambda tensor: ("", None))
        self._layouts = {name: states.layout_of(part) for name, part in parts.items()}
        self.folder = self._own_part_of(folder)
        real_path = os.path.realpath(self.folder)
        if real_path in context.folders:
            raise XlaMagicsError(
                f"This cell has already used {folder} for a Checkpoint's loop, and a second fold "
                'would pass for the first. Make one for each: Checkpoint(f"ckpt/fold{fold}", ...).'
            )
        self.latest = store.latest(self.folder, context.note)
        if resume_from and not self.latest:
            self.latest = self._latest_to_resume_from(resume_from)
        if self.latest:
            self._check_parts_match(self.latest)
        self._make_folder(shown_as=folder)
        context.folders.add(real_path)

    def _latest_to_resume_from(self, resume_from: Path) -> store.Save:
        folder = self._own_part_of(resume_from)
        save = store.latest(folder, self._context.note)
        if not save:
            raise XlaMagicsError(
                f"resume_from: there is no checkpoint in {folder}. Name the folder that holds "
                "`save-000001` or the like, or pass None to start anew."
            )
        return save

    def _make_folder(self, shown_as: Path) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise XlaMagicsError(f"Checkpoint cannot make {shown_as}: {error.strerror}.") from None
        if not os.access(self.folder, os.W_OK):
            raise XlaMagicsError(
                f"{shown_as} is read-only: pass it as resume_from, beside another."
            )

    def restore(self, only_models: bool = False) -> dict[str, Any]:
        """Give the parts their saved states, and return the position that was saved."""
        assert self.latest
        record, tensors = self.latest.read(self._rank)
        for name, part in self._parts.items():
            if isinstance(part, torch.nn.Module) or not only_models:
                stream = record["states"][name].numpy().tobytes()
                states.load_into(part, stream, tensors, self._context.place)
        self._context.settle()
        position: dict[str, Any] = record["position"]
        return position

    def read_loop(self) -> dict[str, Any]:
        """What was saved of the loop beside its parts. Version 1 has none of it."""
        if not (self.latest and self.has_loop):
            return {}
        record, tensors = self.latest.read(self._rank)
        stream = record["loop"].numpy().tobytes()
        loop: dict[str, Any] = states.loads(stream, lambda key, place: (tensors[key], place))
        return loop

    def save(
        self, position: dict[str, Any], read_loop: Callable[[], Any], models: dict[str, Any]
    ) -> str | None:
        """Write a new save together with the other ranks. Returns why it failed, or None.

        A rank writes only the tensors that rank 0 does not have as well. `models` are those that
        the loop uses, listed or not: a NaN in one's weights keeps the earlier save.
        """
        context, is_first = self._context, self._rank == 0
        draft = store.draft_of(self.folder, self.latest.number + 1 if self.latest else 1)
        context.settle()
        with context.writing(str(self.folder)):
            record, tensors = self._read_parts(position, read_loop())
            with_nan_weights = self._names_with_nan_weights(models)
        own_report = _RankReport(
            with_nan_weights,
            tensor_keys=list(tensors) if is_first else [],
            problem=self._attempt(self._make_room, with_nan_weights),
        )
        reports = [_RankReport(*each) for each in self._exchange(tuple(own_report))]
        for report in reports:
            if report.with_nan_weights:
                return f"{join_names(report.with_nan_weights)} has weights that are NaN"
        if not is_first:
            for key in reports[0].tensor_keys:
                tensors.pop(key, None)
        digests: list[str] = []

        def write() -> None:
            on_host = {key: states.on_host(tensor) for key, tensor in tensors.items()}
            digests.append(store.write(draft, self._rank, record, on_host))

        return self._commit(draft, reports[0].problem or self._attempt(write), digests)

    def _names_with_nan_weights(self, models: dict[str, Any]) -> list[str]:
        """The models and parts with a NaN weight. One that is both has the part's name."""
        names = {id(each): name for name, each in (*models.items(), *self._parts.items())}
        checked = {names[id(each)]: each for each in (*models.values(), *self._parts.values())}
        return [name for name, each in checked.items() if states.has_nan_weights(each)]

    def _commit(self, draft: Path, own_problem: str | None, own_digests: list[str]) -> str | None:
        """Have rank 0 make the draft a save, or delete it. Returns any rank's problem, to all."""
        outcomes = self._exchange((own_problem, own_digests))
        problem: str | None = next((each for each, _ in outcomes if each), None)
        if self._rank == 0:
            if not problem:
                problem = self._attempt(store.commit, draft, [digest for _, [digest] in outcomes])
            if problem:
                shutil.rmtree(draft, ignore_errors=True)
        verdict: str | None = self._exchange(problem)[0]  # rank 0's
        if not verdict:
            self.latest = store.Save(draft.with_suffix(""), self._ranks)
        return verdict

    @property
    def _rank(self) -> int:
        return 0 if self._context.is_independent else self._context.rank

    @property
    def _ranks(self) -> int:
        return 1 if self._context.is_independent else self._context.ranks

    def _exchange(self, value: Any) -> list[Any]:
        """The value of each rank that shares this save."""
        if self._context.is_independent:
            return [value]
        return self._context.exchange("Checkpoint", value)

    def _own_part_of(self, folder: Path) -> Path:
        """The folder of this rank's saves: a subfolder under `--independent`.

        Raises if the saves in it were made in the other way.
        """
        is_alone = self._context.is_independent
        if store.has_saves(folder, "" if is_alone else _RANK_FOLDERS):
            how = "without" if is_alone else "with"
            raise XlaMagicsError(f"{folder} was saved {how} --independent. {UNTOUCHED}.")
        return folder / f"rank{self._context.rank}" if is_alone else folder

    def _check_parts_match(self, save: store.Save) -> None:
        """Raise unless the save has as many ranks, and the same parts in the same shapes."""
        folder = save.path.parent
        if save.ranks != self._ranks:
            raise XlaMagicsError(
                f"{folder} was saved on {plural(save.ranks, 'core')}, and cannot go on exactly on "
                f"{self._ranks}. {UNTOUCHED}. For its weights alone: "
                f'xla_magics.Checkpoint.read("{folder}")'
            )
        record = save.read(self._rank)[0]
        saved = record["layouts"]
        self.has_loop = "loop" in record
        if saved.keys() != self._parts.keys():
            raise XlaMagicsError(
                f"{folder} holds {join_names(saved)}, and this Checkpoint has "
                f"{join_names(self._parts)}. {UNTOUCHED}."
            )
        for name, part in self._parts.items():
            then, now = saved[name], states.layout_of(part)
            for key in then | now:
                if then.get(key) != now.get(key):
                    raise XlaMagicsError(
                        f"{folder} holds another `{name}`: {key} was {then.get(key, 'absent')}, "
                        f"and is now {now.get(key, 'absent')}. {UNTOUCHED}."
                    )

    def _read_parts(
        self, position: dict[str, Any], loop: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """This rank's record for a save, and the tensors that it names, by their keys."""
        tensors: dict[str, Any] = {}
        keys = WeakIdKeyDictionary()  # a tensor that is named twice is read once

        def keep(tensor: torch.Tensor) -> states.Reference:
            if tensor not in keys:
                on_host = states.on_host(tensor)
                keys[tensor] = key = states.key_of(on_host)
                tensors[key] = tensor if self._rank else on_host  # the host's RAM holds one copy
            return keys[tensor], None if tensor.is_cpu else self._context.placement_of(tensor)

        def as_tensor(name: str, part: Any) -> torch.Tensor:
            return torch.frombuffer(bytearray(states.dumps(name, part, keep)), dtype=torch.uint8)

        record: dict[str, Any] = {"position": position, "states": {}, "layouts": {}}
        record["loop"] = as_tensor("the loop", loop)
        for name, part in self._parts.items():
            record["states"][name] = as_tensor(name, part)
            record["layouts"][name] = layout = states.layout_of(part)
            if self._layouts.get(name, layout) != layout:
                del self._layouts[name]  # so that the note is given only once
                self._context.note(
                    f"`{name}` has gained, lost or reshaped tensors since the Checkpoint was made. "
                    "A resume will be refused, unless the cell makes that change before it."
                )
        return record, tensors

    def _make_room(self, with_nan_weights: list[str]) -> None:
        if self._rank == 0 and not with_nan_weights:
            store.make_room(self.folder, self.latest.path if self.latest else None)

    def _attempt(self, work: Callable[..., None], *args: Any) -> str | None:
        """Do some work on the disk, and return why it failed, or None.

        To raise on one rank would leave the others waiting.
        """
        try:
            with self._context.writing(str(self.folder)):
                work(*args)
        except OSError as error:
            return error.strerror or str(error)
        return None
