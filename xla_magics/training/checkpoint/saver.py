"""Saves and restores a checkpoint's parts, together with the other ranks."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from xla_magics.base.figures import join_names, plural
from xla_magics.errors import XlaMagicsError
from xla_magics.sharing.changes.heap import held_by
from xla_magics.sharing.values.arrays import is_on_device
from xla_magics.training.checkpoint import states, store
from xla_magics.training.context import LoopContext

UNTOUCHED = "Nothing was changed. For a new run, name another folder"
_BY_RANK = "rank*/"


class Saver:
    """For one run of a cell. Making one changes no file."""

    def __init__(
        self, context: LoopContext, folder: Path, earlier: Path | None, parts: dict[str, Any]
    ):
        self._context, self._parts = context, parts
        self.has_loop = False  # the latest save has the loop's variables, as from version 2
        if not context.has_xla and any(map(is_on_device, held_by(parts.values()))):
            raise XlaMagicsError(
                "Checkpoint needs the cores to be ours: put `%%tpu_step` on this cell's first "
                "line, or start the script with `python -m xla_magics run`."
            )
        for name, part in parts.items():
            states.dumps(name, part, keep=lambda tensor: ("", None))
        self._layouts = {name: states.layout_of(part) for name, part in parts.items()}
        self.folder = self._own_part_of(folder)
        if (place := os.path.realpath(self.folder)) in context.folders:
            raise XlaMagicsError(
                f"This cell has already used {folder} for a Checkpoint's loop, and a second fold "
                'would pass for the first. Make one for each: Checkpoint(f"ckpt/fold{fold}", ...).'
            )
        self.latest = store.latest(self.folder, context.note)
        if earlier and not self.latest:
            self.latest = store.latest(earlier := self._own_part_of(earlier), context.note)
            if not self.latest:
                raise XlaMagicsError(
                    f"resume_from: there is no checkpoint in {earlier}. Name the folder that holds "
                    "`save-000001` or the like, or pass None to start anew."
                )
        if self.latest:
            self._check_fit(self.latest)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise XlaMagicsError(f"Checkpoint cannot make {folder}: {error.strerror}.") from None
        if not os.access(self.folder, os.W_OK):
            raise XlaMagicsError(f"{folder} is read-only: pass it as resume_from, beside another.")
        context.folders.add(place)

    def restore(self, only_models: bool = False) -> dict[str, Any]:
        """Gives the parts their saved states, and returns the position that was saved."""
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
        """Returns why not. A rank writes only the tensors that rank 0 does not have as well.

        `models` are those that the loop uses, listed or not.
        """
        context, is_first, latest = self._context, self._rank == 0, self.latest
        draft = store.draft_of(self.folder, latest.number + 1 if latest else 1)
        context.settle()
        with context.writing(str(self.folder)):
            record, tensors = self._read_parts(position, read_loop())
            names = {id(each): name for name, each in (*models.items(), *self._parts.items())}
            checked = {names[id(each)]: each for each in (*models.values(), *self._parts.values())}
            spoiled = [name for name, each in checked.items() if states.has_nan_weights(each)]
        report = spoiled, [*tensors] if is_first else [], self._attempt(self._make_room, spoiled)
        reports = self._exchange(report)
        if spoiled := next((names for names, _, _ in reports if names), []):
            return f"{join_names(spoiled)} has weights that are NaN"
        for key in () if is_first else reports[0][1]:
            tensors.pop(key, None)
        digests: list[str] = []

        def write() -> None:
            on_host = {key: states.on_host(tensor) for key, tensor in tensors.items()}
            digests.append(store.write(draft, self._rank, record, on_host))

        problem = reports[0][2] or self._attempt(write)
        reports = self._exchange((problem, digests))
        problem = next((each for each, _ in reports if each), None)
        if is_first and not problem:
            problem = self._attempt(store.commit, draft, [own for _, [own] in reports])
        if is_first and problem:
            shutil.rmtree(draft, ignore_errors=True)
        if not (problem := self._exchange(problem)[0]):
            self.latest = store.Save(draft.with_suffix(""), self._ranks)
        return problem

    @property
    def _rank(self) -> int:
        return 0 if self._context.is_independent else self._context.rank

    @property
    def _ranks(self) -> int:
        return 1 if self._context.is_independent else self._context.ranks

    def _exchange(self, value: Any) -> list[Any]:
        return (
            [value] if self._context.is_independent else self._context.exchange("Checkpoint", value)
        )

    def _own_part_of(self, folder: Path) -> Path:
        is_alone = self._context.is_independent
        if store.has_saves(folder, "" if is_alone else _BY_RANK):
            how = "without" if is_alone else "with"
            raise XlaMagicsError(f"{folder} was saved {how} --independent. {UNTOUCHED}.")
        return folder / f"rank{self._context.rank}" if is_alone else folder

    def _check_fit(self, save: store.Save) -> None:
        folder = save.path.parent
        if save.ranks != self._ranks:
            raise XlaMagicsError(
                f"{folder} was saved on {plural(save.ranks, 'core')}, and cannot go on exactly on "
                f"{self._ranks}. {UNTOUCHED}. For its weights alone: "
                f'xla_magics.Checkpoint.read("{folder}")'
            )
        record = save.read(self._rank)[0]
        saved, self.has_loop = record["layouts"], "loop" in record
        if saved.keys() != self._parts.keys():
            raise XlaMagicsError(
                f"{folder} holds {join_names(saved)}, and this Checkpoint has "
                f"{join_names(self._parts)}. {UNTOUCHED}."
            )
        for name, part in self._parts.items():
            then, now = saved[name], states.layout_of(part)
            for key in (key for key in {**then, **now} if then.get(key) != now.get(key)):
                raise XlaMagicsError(
                    f"{folder} holds another `{name}`: {key} was {then.get(key, 'absent')}, and is "
                    f"now {now.get(key, 'absent')}. {UNTOUCHED}."
                )

    def _read_parts(
        self, position: dict[str, Any], loop: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        tensors: dict[str, Any] = {}
        keys = WeakIdKeyDictionary()  # a tensor that is named twice is read once

        def keep(tensor: Any) -> states.Reference:
            if tensor not in keys:
                on_host = states.on_host(tensor)
                keys[tensor] = key = states.key_of(on_host)
                tensors[key] = tensor if self._rank else on_host  # the host's RAM holds one copy
            return keys[tensor], None if tensor.is_cpu else self._context.placement_of(tensor)

        def as_tensor(name: str, part: Any) -> Any:
            return torch.frombuffer(bytearray(states.dumps(name, part, keep)), dtype=torch.uint8)

        record: dict[str, Any] = {"position": position, "states": {}, "layouts": {}}
        record["loop"] = as_tensor("the loop", loop)
        for name, part in self._parts.items():
            record["states"][name] = as_tensor(name, part)
            record["layouts"][name] = layout = states.layout_of(part)
            if self._layouts.get(name, layout) != layout:
                del self._layouts[name]  # it is said once
                self._context.note(
                    f"`{name}` has gained, lost or reshaped tensors since the Checkpoint was made. "
                    "A resume will be refused, unless the cell makes that change before it."
                )
        return record, tensors

    def _make_room(self, spoiled: list[str]) -> None:
        if self._rank == 0 and not spoiled:
            store.make_room(self.folder, self.latest.path if self.latest else None)

    def _attempt(self, work: Callable[..., None], *args: Any) -> str | None:
        """An error on one rank must not leave the others waiting."""
        try:
            with self._context.writing(str(self.folder)):
                work(*args)
        except OSError as error:
            return error.strerror or str(error)
        return None
