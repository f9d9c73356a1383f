"""`xla_magics.Checkpoint`: the loop's position, and the places where it is saved."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Collection, Generator, Iterator, MutableMapping
from pathlib import Path
from typing import Any

from xla_magics.base.figures import plural, read_duration
from xla_magics.errors import XlaMagicsError
from xla_magics.sharing.values.random_state import mix
from xla_magics.training.checkpoint import states, store
from xla_magics.training.checkpoint.carried.state import CarriedState
from xla_magics.training.checkpoint.carried.variables import RunningFrame, loop_frames
from xla_magics.training.checkpoint.feed import ResumablePass
from xla_magics.training.checkpoint.position import Break, EpochSoFar, Position
from xla_magics.training.checkpoint.randomness import RootSeeds
from xla_magics.training.checkpoint.resuming import loop_lines, wrappers
from xla_magics.training.checkpoint.resuming.given import GivenSettings
from xla_magics.training.checkpoint.resuming.resumption import Folder, Resumption
from xla_magics.training.checkpoint.saver import UNTOUCHED, Saver
from xla_magics.training.context import LoopContext, current
from xla_magics.training.cue_records import Reason
from xla_magics.training.events import Activity

_INEXACT = "A resumed run may not equal an unbroken one"
_unsupervised: dict[object, LoopContext] = {}  # for the latest ordinary cell, or for a plain script


class Checkpoint:
    """Restores `parts` from `folder`, saves them there, and lets a loop go on where it stopped.

    Each part has a `state_dict`, or is a plain dict. Whatever else the loop carries from pass to
    pass is saved too. It saves `every` so long, at each epoch's end, at a `break` and at a stop.
    `resume_from` is only read, and only while `folder` is empty. A resume that would be another
    run is refused, unless `accept` has the name that the refusal gives. Example::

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
        accept: str | Collection[str] = (),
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
        accepted = [accept] if isinstance(accept, str) else accept
        if not (isinstance(accepted, list | tuple | set) and {*map(type, accepted)} <= {str}):
            raise XlaMagicsError('`accept` takes the names that a refusal gave: accept=["data"].')
        try:
            self._every = read_duration(str(every))
        except ValueError as error:
            raise XlaMagicsError(f"`every` {error}.") from None
        self._parts = {name: part for name, part in parts.items() if part is not None}
        self._folder = Path(folder).expanduser().absolute()
        self._earlier = Path(resume_from).expanduser().absolute() if resume_from else None
        self._name, self._accepted = os.fspath(folder), [*accepted]
        self.is_finished = self._is_used = False
        self._given = GivenSettings(self._parts)
        self._resumption: Resumption | None = None  # while a loop runs, but for a trace's
        self._open()

    @property
    def step(self) -> int:
        """The updates before this batch, in all kernels together."""
        self._was_asked = True
        return self._at.step

    @property
    def batch(self) -> int:
        """This batch's number in its pass, from 0. It goes on where a resumed pass does."""
        self._was_asked = True
        return self._at.batch

    def epochs(self, count: int) -> "_Loop":
        """The numbers of the epochs that are left."""
        return _Loop(lambda: self._epochs(count), lambda: max(0, count - self._at.epoch))

    def batches(self, loader: Any) -> "_Loop":
        """The batches that are left of this pass."""
        self._was_asked = False
        skipped = self._resume.batch if self._is_resumed_by(self._at.passes + 1) else 0
        return _Loop(lambda: self._batches(loader), lambda: max(0, len(loader) - skipped))

    @staticmethod
    def read(folder: str | os.PathLike[str]) -> dict[str, Any]:
        """Each part's latest state, as rank 0 had it, on the CPU."""
        if not (save := store.latest(Path(folder).expanduser(), _context().note)):
            raise XlaMagicsError(f"There is no checkpoint in {os.fspath(folder)}.")
        record, tensors = save.read(0)
        return {
            name: states.loads(stream.numpy().tobytes(), lambda key, _: tensors[key].clone())
            for name, stream in record["states"].items()
        }

    def _open(self) -> None:
        self._context = context = _context()
        if self._is_used:
            self._given = GivenSettings(self._parts)
        self._is_used = self._is_in_epoch = self._was_asked = False
        self._at = self._resume = Position(tuple(RootSeeds.draw()), shares_draws=False)
        if not context.is_trace:
            self._saver = saver = Saver(context, self._folder, self._earlier, self._parts)
            if saver.latest:
                self._given.before_restoring()
                self._resume = Position(**saver.restore())
                self._given.after_restoring(keeps_rates=saver.has_loop)
                place = self._resume.describe(context.activity.step_number)
                context.note(f"Resumed {self._shown(saver.latest.path.parent)} from {place}.")
        self._at = dataclasses.replace(self._resume, passes=0, loaders={})
        self._saved_step = self._at.step
        self._is_resuming = True  # until the position that was saved is reached
        context.activity.resumed_steps += self._at.step

    def _epochs(self, count: int, is_over_batches: bool = False) -> Generator[int, None, None]:
        if (
            self._is_used or self._context is not _context()
        ):  # as when only the loop's cell is run again
            self._open()
        context, self._is_used = self._context, True
        is_counted = context.has_xla or context is current()
        with contextlib.ExitStack() as stack:
            stack.enter_context(context.cues.looping(self._every))
            stack.enter_context(
                contextlib.nullcontext() if is_counted else context.counting_steps()
            )
            if self._at.shares_draws:
                stack.enter_context(context.sharing_draws())
            stack.callback(setattr, self, "_is_in_epoch", False)
            self._count, self._is_over_batches = count, is_over_batches
            self.is_finished = not context.is_trace and self._begin_loop(stack)
            self._seen, self._is_in_epoch = context.activity.optimizer_steps, True
            self._is_overdue = False
            while self._at.epoch < count and not (self.is_finished or context.cues.is_up):
                self._epoch = epoch = EpochSoFar(self._at.step)
                self._seed("epoch")
                if self._resumption:
                    self._resumption.carried.begin_epoch()
                try:
                    yield self._at.epoch
                except GeneratorExit:
                    self._leave()
                    raise
                if epoch.was_stopped or (epoch.was_left and context.cues.is_up):
                    break  # this epoch is not done
                self._count_steps()
                self._at = at = self._at.at_the_next_epoch()
                self._is_resuming, self._is_overdue = False, True
                if self._resumption:
                    self._logged_history.is_muted = False
                self._turn(may_save=at.step != epoch.open_group or at.epoch == count)
        self.is_finished |= self._at.epoch >= count
        self._end()

    def _begin_loop(self, stack: contextlib.ExitStack) -> bool:
        """Restores the loop's variables, or refuses to. Returns whether the run is finished."""
        context, saver = self._context, self._saver
        saved = saver.read_loop()
        given = self._given.at_the_loop(saved.get("parts", {}))
        if saver.latest:  # again, since the cell may have loaded other weights meanwhile
            saver.restore(only_models=not saved)
        else:
            context.settle()
        carried = CarriedState(context, self._parts, self._is_over_batches)
        folder = Folder(os.path.realpath(saver.folder), self._name, self._accepted)
        self._resumption = resumption = Resumption(context, folder, carried, given, saved)
        stack.callback(setattr, self, "_resumption", None)
        is_finished = self._at.epoch >= self._count or resumption.stays_ended(self._count)
        loop = carried.start.variables.loop
        if self._at.epoch and not (is_finished or self._is_over_batches):
            around = wrappers.find_wrappers(loop.find())
            folder.refuse(wrappers.count_on(around, self._at.epoch, may_have_a_start=False))
        if saved:
            resumption.resume(is_finished)
        stack.callback(resumption.close)
        stack.enter_context(carried.gradients.watching())
        first_step = context.activity.step_number - self._at.step
        with context.uncounted():
            logged = context.logged_values.keeping(first_step, saved.get("logged", {}))
            self._logged_history = stack.enter_context(logged)
        self._logged_history.is_muted = self._resume.passes > 0
        self._introduce(is_finished, loop, has_only_parts=bool(saver.latest and not saved))
        return is_finished

    def _end(self) -> None:
        self._seed("end")
        if not self.is_finished:
            self._context.note(
                f"The run in {self._name} is not finished: run the cell again to go on."
            )

    def _leave(self) -> None:
        """The outermost loop is left early. Only a `break` or a `return` saves."""
        context, epoch, resumption = self._context, self._epoch, self._resumption
        if not resumption or epoch.has_failed or (self._is_resuming and self._resume.passes):
            return
        start = resumption.carried.start
        loop = start.variables.loop
        outer = epoch.exit if self._is_over_batches else loop_lines.find_exit(loop, start)
        if outer is None:
            return
        self._count_steps()
        found = Break.at(self._at, epoch, outer)
        self.is_finished = not (context.cues.is_up or found.reads_a_clock)
        has_just_saved = context.cues.is_up and self._at.step == self._saved_step and epoch.was_left
        if self.is_finished or (found.is_exact and not has_just_saved):
            self._at = found.position
            self._save(is_last=True, ending=found.record(self._count) if self.is_finished else None)
        self._end()

    def _batches(self, loader: Any) -> Iterator[Any]:
        if not self._is_in_epoch:
            with contextlib.closing(self._epochs(1, is_over_batches=True)) as epochs:
                for _ in epochs:
                    yield from self._batches(loader)
            return
        context, at, epoch = self._context, self._at, self._epoch
        at.passes, at.batch = at.passes + 1, 0
        if not (resumption := self._resumption):
            for at.batch, batch in enumerate(loader):
                yield batch
            return
        resumption.begin_pass(loader, at.epoch, at.passes)
        self._seed("order")
        feed = ResumablePass(loader, RootSeeds(*at.roots), (at.epoch, at.passes), context.rank)
        loop = loop_frames()[0]
        self._begin_pass(feed, resumption, loop)
        has_a_limit = self._is_over_batches and wrappers.sets_a_limit(
            wrappers.find_wrappers(loop.find())
        )
        first_step, first_batch, passes = at.step, at.batch, at.passes
        epoch.was_left, epoch.has_failed, epoch.exit = True, False, None
        epoch.may_have_gradients = True
        try:
            for batch in feed.after(at.batch):
                with feed.generators:
                    has_updated = self._count_steps()
                    self._turn(may_save=has_updated or not resumption.carried.has_optimizer)
                    epoch.is_after_an_update = has_updated or at.batch == first_batch
                    self._seed("step", on_host=feed.is_seeded)
                    context.note_batch(feed, batch)
                    resumption.carried.gradients.begin_batch()
                    yield batch
                at.batch += 1
            epoch.was_left = False
        except GeneratorExit:
            if self._resumption and at is self._at and at.passes == passes:  # else it was kept
                self._note_exit(loop, resumption, has_a_limit)
            raise
        except BaseException as error:
            epoch.has_failed, epoch.was_stopped = True, isinstance(error, KeyboardInterrupt)
            raise
        finally:
            feed.close()
            self._seed("after", on_host=feed.is_seeded)
            if (first_batch > 0 or at.step > first_step) and epoch.may_have_gradients:  # it trains
                epoch.open_group = at.step

    def _note_exit(self, loop: RunningFrame, resumption: Resumption, has_a_limit: bool) -> None:
        """A pass is left early: by a `break`, by an error, or at a limit in its `for` line."""
        epoch, start = self._epoch, resumption.carried.start
        epoch.has_done_the_batch = self._context.activity.optimizer_steps > self._seen
        epoch.exit = loop_lines.find_exit(loop, start)
        if epoch.exit:
            is_clean = (
                epoch.is_after_an_update
                if epoch.exit.place == "first"
                else epoch.has_done_the_batch
            )
            epoch.may_have_gradients = resumption.carried.has_optimizer and not is_clean
        if epoch.exit and (frame := start.variables.loop.find()) and frame is loop.find():
            epoch.exit_line = frame.f_lineno
        elif not epoch.exit and loop.is_in_its_for_line():
            epoch.has_done_the_batch = True
            epoch.exit = loop_lines.exit_at_a_limit(loop, start) if has_a_limit else None
        else:
            epoch.has_failed = not epoch.exit and loop.find() is not None

    def _is_resumed_by(self, passes: int) -> bool:
        return self._is_resuming and passes == self._resume.passes

    def _begin_pass(self, feed: ResumablePass, resumption: Resumption, loop: RunningFrame) -> None:
        at, resume, note = self._at, self._resume, self._context.note
        at.loaders[at.passes] = feed.batch_size, feed.length, feed.digest
        if feed.doubt and at.epoch == resume.epoch:
            note(f"{_INEXACT}, because of the loader: {feed.doubt}.")
        is_here = self._is_resumed_by(at.passes)
        size, length, digest = resume.loaders.get(at.passes, at.loaders[at.passes])
        has_other_length = is_here and length != feed.length and "data" not in self._accepted
        if (self._is_resuming and size != feed.batch_size) or has_other_length:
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
            if resume.batch:
                around = wrappers.find_wrappers(loop.find())
                resumption.folder.refuse(wrappers.count_on(around, resume.batch, self._was_asked))
            self._saver.restore()  # again, since the epoch's first lines have run a second time
            resumption.resume_pass()
            self._count_steps()
            self._context.activity.resumed_steps -= at.step - resume.step  # of an earlier pass
            at.batch, at.step, self._logged_history.is_muted = resume.batch, resume.step, False
        else:
            resumption.carried.begin_pass()
        self._is_resuming &= at.passes < resume.passes

    def _count_steps(self) -> bool:
        before, self._seen = self._seen, self._context.activity.optimizer_steps
        self._at.step += self._seen - before
        if self._seen > before and self._resumption and not self._resumption.carried.has_optimizer:
            self._warn_once("an optimizer steps that the loop does not name. Give it to Checkpoint")
        return self._seen > before

    def _turn(self, may_save: bool) -> None:
        """`may_save`: after an update, when no gradients and no half validation are at stake."""
        context, at = self._context, self._at
        if context.is_trace:
            return
        reasons: set[Reason] = context.turn()
        if not (reasons or self._is_overdue):
            return
        if may_save and not self._is_resuming:
            self._save(is_last=bool(reasons - {"save"}))
        elif at.step != self._saved_step and not self._is_resuming:
            return
        elif reasons - {"save"} and self._saver.latest:
            context.note(f"No update has come since the save of step {self._saved_step:,}.")
        context.cues.after_save(reasons)
        if "stop" in reasons:
            context.stop()

    def _save(self, is_last: bool, ending: dict[str, Any] | None = None) -> None:
        """`ending` describes the `break` that has finished the run."""
        at, resumption, self._is_overdue = self._at, self._resumption, False
        assert resumption

        def read_loop() -> dict[str, Any]:
            self._context.logged_values.read_all()
            record = resumption.record(at.passes > 0, bool(ending) or at.epoch >= self._count)
            record |= {"parts": self._given.record(), "logged": self._logged_history.record()}
            return record | {"ending": ending}

        models = resumption.carried.models()
        if problem := self._saver.save(dataclasses.asdict(at), read_loop, models):
            stands = f"The save of step {self._saved_step:,} stands."
            stands = stands if self._saver.latest else "It holds no save."
            self._context.note(f"{self._name} was not saved: {problem}. {stands}")
            return
        self._saved_step = at.step
        if is_last:
            place = at.describe(self._logged_history.first_step)
            ended = " The loop was left there, which finishes the run." if ending else ""
            self._context.note(f"Saved {self._shown(self._saver.folder)} at {place}.{ended}")

    def _introduce(self, is_finished: bool, loop: RunningFrame, has_only_parts: bool) -> None:
        """Says what the user should know before the first step."""
        context, at = self._context, self._resume
        if (save := self._saver.latest) and is_finished:
            context.note(
                f"The run in {self._shown(save.path.parent)} is already finished, after "
                f"{plural(at.epoch, 'epoch')} and {plural(at.step, 'step')}: its state is loaded, "
                "and nothing is trained. For a new run or another fold, name another folder."
            )
        elif has_only_parts:
            context.note(
                f"An earlier release saved {self._name}, with only the parts that were listed. The "
                "loop's other variables start anew, and edits to the parts' settings are not seen."
            )
        if context.shares_generators:
            self._warn_once("two cores of this TPU share NumPy's and Python's generators")
        for name in loop_lines.names_of_the_iterable(loop):
            if wrappers.holds_the_iterator(loop.variable(name).read(), loop.find()):
                context.note(
                    f"A `break` out of this loop will not save {self._name}, because `{name}` "
                    f"keeps the loop open. Write the value of `{name}` in the `for` line itself."
                )

    def _warn_once(self, why: str) -> None:
        if why not in self._context.warnings:
            self._context.warnings.add(why)
            self._context.note(f"{_INEXACT}: {why}.")

    def _shown(self, folder: Path) -> str:
        return str(folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder)

    def _seed(self, moment: str, on_host: bool = True) -> None:
        at, roots = self._at, RootSeeds(*self._at.roots)
        passes, batch = 0 if moment == "end" else at.passes, at.batch if moment == "step" else 0
        place = moment, at.epoch, passes, batch
        if not self._context.is_trace:
            self._context.seed(mix(roots.torch, place))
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


def _context() -> LoopContext:
    if context := current():
        return context
    shell = (ipython := sys.modules.get("IPython")) and ipython.get_ipython()
    if (cell := shell and shell.execution_count) not in _unsupervised:
        _unsupervised.clear()
        _unsupervised[cell] = LoopContext(Activity())
    return _unsupervised[cell]
