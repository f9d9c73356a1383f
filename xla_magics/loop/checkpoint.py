"""`xla_magics.Checkpoint`: the loop's position, and the places where it is saved."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from xla_magics.base.figures import plural, read_duration
from xla_magics.errors import XlaMagicsError
from xla_magics.loop import states, store
from xla_magics.loop.feed import Feed
from xla_magics.loop.host import Host, current
from xla_magics.loop.randomness import Roots
from xla_magics.loop.saver import UNTOUCHED, Saver
from xla_magics.protocol.cues import Reason
from xla_magics.protocol.events import Activity
from xla_magics.transfer.random_state import mix

_INEXACT = "A resumed run may not equal an unbroken one"
_unsupervised: dict[object, Host] = {}  # for the latest ordinary cell, or for a plain script


@dataclass
class _Position:
    roots: tuple[int, ...]
    epoch: int = 0
    passes: int = 0  # that this epoch has begun
    batch: int = 0
    step: int = 0
    loaders: dict[int, tuple[int | None, int, str]] = field(default_factory=dict)  # by pass
    shares_draws: bool = True  # as in version 1, which does not have this field


class Checkpoint:
    """Restores `parts` from `folder`, saves them there, and lets a loop go on where it stopped.

    Each part has a `state_dict`, or is a plain dict. It saves `every` so long, at each epoch's end,
    and at a stop. `resume_from` is only read, and only while `folder` is empty. Example::

        run = xla_magics.Checkpoint("ckpt", every="20m", model=model, optimizer=optimizer)
        for epoch in run.epochs(10):
            for x, y in run.batches(pl.MpDeviceLoader(loader, device)):
                ...
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        every: str | float = "20m",
        resume_from: str | os.PathLike[str] | None = None,
        **parts: Any,
    ) -> None:
        if not parts:
            raise XlaMagicsError("Checkpoint needs what to save, by name: model=model.")
        for name, part in parts.items():
            if not (hasattr(part, "load_state_dict") or isinstance(part, MutableMapping | None)):
                raise XlaMagicsError(
                    f"Checkpoint cannot restore `{name}`, a {type(part).__name__}. Give it what "
                    f"has a `state_dict`, or keep the value in a dict: values={{{name!r}: ...}}."
                )
        try:
            self._every = read_duration(str(every))
        except ValueError as error:
            raise XlaMagicsError(f"`every` {error}.") from None
        self._parts = {name: part for name, part in parts.items() if part is not None}
        self._folder = Path(folder).expanduser().absolute()
        self._earlier = Path(resume_from).expanduser().absolute() if resume_from else None
        self._name = os.fspath(folder)
        self.is_finished = False
        self._open()

    @property
    def step(self) -> int:
        """The updates before this batch, in all kernels together."""
        return self._at.step

    @property
    def batch(self) -> int:
        """This batch's number in its pass, from 0. `enumerate` would start anew at a resume."""
        return self._at.batch

    def epochs(self, count: int) -> "_Loop":
        """The numbers of the epochs that are left."""
        return _Loop(lambda: self._epochs(count), lambda: max(0, count - self._at.epoch))

    def batches(self, loader: Any) -> "_Loop":
        """The batches that are left of this pass."""
        skipped = self._resume.batch if self._is_resumed_by(self._at.passes + 1) else 0
        return _Loop(lambda: self._batches(loader), lambda: max(0, len(loader) - skipped))

    @staticmethod
    def read(folder: str | os.PathLike[str]) -> dict[str, Any]:
        """Each part's latest state, as rank 0 had it, on the CPU."""
        if not (save := store.latest(Path(folder).expanduser(), _host().note)):
            raise XlaMagicsError(f"There is no checkpoint in {os.fspath(folder)}.")
        record, tensors = save.read(0)
        return {
            name: states.loads(stream.numpy().tobytes(), lambda key, _: tensors[key].clone())
            for name, stream in record["states"].items()
        }

    def _open(self) -> None:
        self._host = host = _host()
        self._is_used = self._is_in_epoch = False
        self._at = self._resume = _Position(tuple(Roots.draw()), shares_draws=False)
        if not host.is_trace:
            self._saver = saver = Saver(host, self._folder, self._earlier, self._parts)
            if saver.latest:
                self._resume = at = _Position(**saver.restore())
                counts = " Count by `.batch` or `.step`: `enumerate` starts at 0." * bool(at.batch)
                folder = self._shown(saver.latest.path.parent)
                host.note(f"Resumed {folder} from {_describe(at)}.{counts}")
        self._at = dataclasses.replace(self._resume, passes=0, loaders={})
        self._saved_step = self._at.step
        self._is_resuming = True  # until the position that was saved is reached
        host.activity.resumed_steps += self._at.step

    def _epochs(self, count: int) -> Iterator[int]:
        if self._is_used or self._host is not _host():  # as when only the loop's cell is run again
            self._open()
        host, at, self._is_used = self._host, self._at, True
        self._introduce(count)
        is_counted = host.has_xla or host is current()
        with contextlib.ExitStack() as stack:
            stack.enter_context(host.cues.looping(self._every))
            stack.enter_context(contextlib.nullcontext() if is_counted else host.counting_steps())
            if at.shares_draws:
                stack.enter_context(host.sharing_draws())
            stack.callback(setattr, self, "_is_in_epoch", False)
            self._seen, self._is_in_epoch = host.activity.optimizer_steps, True
            self._is_overdue = self._was_stopped = False
            while at.epoch < count and not host.cues.is_up:
                self._open_group: int | None = None
                self._was_left = False
                self._seed("epoch")
                yield at.epoch
                if self._was_left and (host.cues.is_up or self._was_stopped):
                    break  # this epoch is not done
                self._count_steps()
                at.epoch, at.passes, at.batch = at.epoch + 1, 0, 0
                self._is_resuming, self._is_overdue = False, True
                self._turn(may_save=at.step != self._open_group or at.epoch == count)
        self._seed("end")
        self.is_finished = at.epoch >= count
        if not self.is_finished:
            host.note(f"The run in {self._name} is not finished: run the cell again to go on.")

    def _batches(self, loader: Any) -> Iterator[Any]:
        if not self._is_in_epoch:
            for _ in self._epochs(1):
                yield from self._batches(loader)
            return
        host, at = self._host, self._at
        at.passes, at.batch = at.passes + 1, 0
        if host.is_trace:
            for at.batch, batch in enumerate(loader):
                yield batch
            return
        self._seed("order")
        feed = Feed(loader, Roots(*at.roots), (at.epoch, at.passes), host.rank)
        self._begin_pass(feed)
        first_step, is_resumed, self._was_left = at.step, at.batch > 0, True
        try:
            for batch in feed.after(at.batch):
                with feed.generators:
                    has_updated = self._count_steps()
                    self._turn(may_save=has_updated or not self._saver.optimizers)
                    self._seed("step", on_host=feed.is_seeded)
                    host.note_batch(feed, batch)
                    yield batch
                at.batch += 1
            self._was_left = False
        except KeyboardInterrupt:
            self._was_stopped = True
            raise
        finally:
            feed.close()
            self._seed("after", on_host=feed.is_seeded)
            if is_resumed or at.step > first_step:  # it trains: gradients may await an update
                self._open_group = at.step

    def _is_resumed_by(self, passes: int) -> bool:
        return self._is_resuming and passes == self._resume.passes

    def _begin_pass(self, feed: Feed) -> None:
        at, resume, note = self._at, self._resume, self._host.note
        at.loaders[at.passes] = feed.batch_size, feed.length, feed.digest
        if feed.doubt and at.epoch == resume.epoch:
            note(f"{_INEXACT}, because of the loader: {feed.doubt}.")
        if not self._is_resuming:
            return
        is_here = self._is_resumed_by(at.passes)
        size, length, digest = resume.loaders.get(at.passes, at.loaders[at.passes])
        if size != feed.batch_size or (is_here and length != feed.length):
            then, now = (
                f"{count:,} batches of {each or 'any size'}"
                for count, each in ((length, size), (feed.length, feed.batch_size))
            )
            raise XlaMagicsError(
                f"{self._name} was saved with another batch size or data set: {then}, and now "
                f"{now}. {UNTOUCHED}."
            )
        if is_here:
            if digest != feed.digest:
                note(f"{_INEXACT}: the sampler gives another order than before. Seed it.")
            self._saver.restore()  # again, since the epoch's first lines have run a second time
            self._count_steps()
            at.batch, at.step = resume.batch, resume.step
        self._is_resuming = at.passes < resume.passes

    def _count_steps(self) -> bool:
        before, self._seen = self._seen, self._host.activity.optimizer_steps
        self._at.step += self._seen - before
        if self._seen > before and not self._host.is_trace and not self._saver.optimizers:
            self._warn_once("an optimizer steps, and the Checkpoint was not given it")
        return self._seen > before

    def _turn(self, may_save: bool) -> None:
        """`may_save`: after an update, when no gradients and no half validation are at stake."""
        host, at = self._host, self._at
        if host.is_trace:
            return
        reasons: set[Reason] = host.turn()
        if not (reasons or self._is_overdue):
            return
        if may_save and not self._is_resuming:
            self._save(is_last=bool(reasons - {"save"}))
        elif at.step != self._saved_step and not self._is_resuming:
            return
        elif reasons - {"save"} and self._saver.latest:
            host.note(f"No update has come since the save of step {self._saved_step:,}.")
        host.cues.after_save(reasons)
        if "stop" in reasons:
            host.stop()

    def _save(self, is_last: bool) -> None:
        self._is_overdue = False
        if problem := self._saver.save(dataclasses.asdict(self._at)):
            stands = f"The save of step {self._saved_step:,} stands."
            stands = stands if self._saver.latest else "It holds no save."
            self._host.note(f"{self._name} was not saved: {problem}. {stands}")
            return
        self._saved_step = self._at.step
        if is_last:
            self._host.note(f"Saved {self._shown(self._saver.folder)} at {_describe(self._at)}.")

    def _introduce(self, count: int) -> None:
        host, at = self._host, self._resume
        if host.is_trace:
            return
        if (save := self._saver.latest) and at.epoch >= count:
            host.note(
                f"The run in {self._shown(save.path.parent)} is already finished, after "
                f"{plural(at.epoch, 'epoch')} and {plural(at.step, 'step')}: its state is loaded, "
                "and nothing is trained. For a new run or another fold, name another folder."
            )
        if host.shares_generators:
            self._warn_once("two cores of this TPU share NumPy's and Python's generators")
        groups = [group for each in self._saver.optimizers for group in each.param_groups]
        others = [part for part in self._parts.values() if hasattr(part, "optimizer")]
        if any("initial_lr" in group for group in groups) and not others:
            self._warn_once("the optimizer has a scheduler, and the Checkpoint was not given it")

    def _warn_once(self, why: str) -> None:
        if why not in self._host.warnings:
            self._host.warnings.add(why)
            self._host.note(f"{_INEXACT}: {why}.")

    def _shown(self, folder: Path) -> str:
        return str(folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder)

    def _seed(self, moment: str, on_host: bool = True) -> None:
        at, roots = self._at, Roots(*self._at.roots)
        place = moment, at.epoch, at.passes, at.batch * (moment == "step")
        if not self._host.is_trace:
            self._host.seed(mix(roots.torch, place))
            if on_host:
                roots.seed(place)


class _Loop:
    """With a length, for a progress bar."""

    def __init__(self, start: Callable[[], Iterator[Any]], length: Callable[[], int]) -> None:
        self._start, self._length = start, length

    def __iter__(self) -> Iterator[Any]:
        return self._start()

    def __len__(self) -> int:
        return self._length()


def _describe(at: _Position) -> str:
    return f"step {at.step:,} (epoch {at.epoch}, batch {at.batch:,})"


def _host() -> Host:
    if host := current():
        return host
    shell = (ipython := sys.modules.get("IPython")) and ipython.get_ipython()
    if (cell := shell and shell.execution_count) not in _unsupervised:
        _unsupervised.clear()
        _unsupervised[cell] = Host(Activity())
    return _unsupervised[cell]
