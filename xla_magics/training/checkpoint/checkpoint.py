"""The `Checkpoint` class, which keeps the loop's position and decides where it is saved.

A save is taken where one of our generators is resumed, between two batches or two epochs. While
gradients may be pending, it waits for the next update, so that they need not be saved. When a
generator is closed instead, leaving.py tells a `break`, which saves, from an error, which does not.
"""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Collection, Generator, Iterator, MutableMapping
from pathlib import Path
from typing import Any, Literal

from xla_magics.base.figures import read_duration
from xla_magics.errors import XlaMagicsError
from xla_magics.sharing.values.random_state import mix
from xla_magics.training.checkpoint import states, store
from xla_magics.training.checkpoint.carried.state import CarriedState
from xla_magics.training.checkpoint.carried.variables import RunningFrame, loop_frames
from xla_magics.training.checkpoint.leaving import Break, EpochSoFar
from xla_magics.training.checkpoint.notes import CheckpointNotes
from xla_magics.training.checkpoint.position import Position
from xla_magics.training.checkpoint.randomness import RootSeeds
from xla_magics.training.checkpoint.resumable_pass import ResumablePass
from xla_magics.training.checkpoint.resuming import loop_lines, wrappers
from xla_magics.training.checkpoint.resuming.given import GivenSettings
from xla_magics.training.checkpoint.resuming.refusals import RunFolder
from xla_magics.training.checkpoint.resuming.resumption import Resumption
from xla_magics.training.checkpoint.saver import UNTOUCHED, Saver
from xla_magics.training.context import LoopContext, current
from xla_magics.training.cue_records import Reason
from xla_magics.training.events import Activity

# The places at which the generators are seeded: before an epoch, before a pass draws its order,
# before a batch, after a pass and after the loop. Each name is part of the seed.
_Moment = Literal["epoch", "order", "step", "after", "end"]

# The context of a loop outside our magics: for the latest ordinary cell, or for a plain script.
_unsupervised: dict[object, LoopContext] = {}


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
        _check_parts(parts)
        self._accepted = _accepted_names(accept)
        try:
            self._every = read_duration(str(every))
        except ValueError as error:
            raise XlaMagicsError(f"`every` {error}.") from None
        self._parts = {name: part for name, part in parts.items() if part is not None}
        self._folder = Path(folder).expanduser().absolute()
        self._resume_from = Path(resume_from).expanduser().absolute() if resume_from else None
        self._folder_name = os.fspath(folder)
        self.is_finished = False
        self._has_looped = False
        self._given = GivenSettings(self._parts)
        self._resumption: Resumption | None = None  # set while a loop runs, except in a trace
        self._open()

    @property
    def step(self) -> int:
        """The number of updates before this batch, in all kernels together."""
        self._was_position_read = True
        return self._position.step

    @property
    def batch(self) -> int:
        """This batch's number in its pass, from 0. It goes on where a resumed pass does."""
        self._was_position_read = True
        return self._position.batch

    def epochs(self, count: int) -> "_SizedIterable":
        """The numbers of the epochs that are left, out of `count`."""
        return _SizedIterable(
            start=lambda: self._epochs(count), length=lambda: max(0, count - self._position.epoch)
        )

    def batches(self, loader: Any) -> "_SizedIterable":
        """The batches that are left of this pass over `loader`."""
        self._was_position_read = False
        is_resumed = self._is_the_saved_pass(self._position.passes + 1)
        skipped = self._resume_at.batch if is_resumed else 0
        return _SizedIterable(
            start=lambda: self._batches(loader), length=lambda: max(0, len(loader) - skipped)
        )

    @staticmethod
    def read(folder: str | os.PathLike[str]) -> dict[str, Any]:
        """Each part's latest state, as rank 0 had it, on the CPU."""
        save = store.latest(Path(folder).expanduser(), _current_context().note)
        if not save:
            raise XlaMagicsError(f"There is no checkpoint in {os.fspath(folder)}.")
        record, tensors = save.read(0)
        return {
            name: states.loads(stream.numpy().tobytes(), lambda key, _: tensors[key].clone())
            for name, stream in record["states"].items()
        }

    def _open(self) -> None:
        """Join this run of the cell, and restore the parts and the position if there is a save."""
        self._context = context = _current_context()
        self._notes = CheckpointNotes(context, self._folder_name)
        if self._has_looped:
            self._given = GivenSettings(self._parts)
        self._has_looped = False
        self._is_in_epoch = False
        self._was_position_read = False
        self._position = self._resume_at = Position(tuple(RootSeeds.draw()), shares_draws=False)
        if not context.is_trace:
            self._saver = saver = Saver(context, self._folder, self._resume_from, self._parts)
            if saver.latest:
                self._given.before_restoring()
                self._resume_at = Position(**saver.restore())
                self._given.after_restoring(keeps_rates=saver.has_loop)
                self._notes.resumed(saver.latest.path.parent, self._resume_at)
        self._position = dataclasses.replace(self._resume_at, passes=0, loaders={})
        self._saved_step = self._position.step
        self._is_resuming = True  # until the position that was saved is reached
        context.activity.resumed_steps += self._position.step

    def _epochs(self, count: int, is_over_batches: bool = False) -> Generator[int, None, None]:
        """The outermost loop. With `is_over_batches`, it is one epoch around a lone `batches`."""
        # As when the loop's cell is run again, without the cell that made this object.
        if self._has_looped or self._context is not _current_context():
            self._open()
        self._has_looped = True
        context = self._context
        with contextlib.ExitStack() as stack:
            self._enter_contexts(stack)
            self._epoch_count = count
            self._is_over_batches = is_over_batches
            self.is_finished = False if context.is_trace else self._begin_loop(stack)
            self._counted_updates = context.activity.optimizer_steps
            self._is_in_epoch = True
            self._is_save_overdue = False
            while self._position.epoch < count and not (self.is_finished or context.cues.is_up):
                epoch = self._begin_epoch()
                try:
                    yield self._position.epoch
                except GeneratorExit:
                    self._leave_early()
                    raise
                if epoch.was_stopped or (epoch.was_left and context.cues.is_up):
                    break  # this epoch is not done
                self._end_epoch(epoch)
        self.is_finished |= self._position.epoch >= count
        self._end_loop()

    def _enter_contexts(self, stack: contextlib.ExitStack) -> None:
        """Turn on what any loop needs, a trace's too, until `stack` is closed."""
        context = self._context
        are_steps_counted = context.has_xla or context is current()
        stack.enter_context(context.cues.looping(self._every))
        if not are_steps_counted:
            stack.enter_context(context.counting_steps())
        if self._position.shares_draws:
            stack.enter_context(context.sharing_draws())
        stack.callback(setattr, self, "_is_in_epoch", False)

    def _begin_loop(self, stack: contextlib.ExitStack) -> bool:
        """Restore the loop's variables, or refuse to. Returns whether the run is finished."""
        context, saver, position = self._context, self._saver, self._position
        saved = saver.read_loop()
        given = self._given.at_the_loop(saved.get("parts", {}))
        if saver.latest:  # again, since the cell may have loaded other weights meanwhile
            saver.restore(only_models=not saved)
        else:
            context.settle()

        carried = CarriedState(context, self._parts, self._is_over_batches)
        folder = RunFolder(
            key=os.path.realpath(saver.folder), name=self._folder_name, accepted=self._accepted
        )
        self._resumption = resumption = Resumption(context, folder, carried, given, saved)
        stack.callback(setattr, self, "_resumption", None)
        count = self._epoch_count
        is_finished = position.epoch >= count or resumption.stays_ended(count)
        loop = carried.start.variables.loop
        if position.epoch and not (is_finished or self._is_over_batches):
            around = wrappers.find_wrappers(loop.find())
            folder.refuse(wrappers.count_skipped(around, position.epoch, may_have_a_start=False))
        if saved:
            resumption.resume(is_finished)
        stack.callback(resumption.close)
        stack.enter_context(carried.gradients.watching())

        self._keep_logged_values(stack, saved.get("logged", {}))
        self._give_first_notes(is_finished, loop, is_version_1=bool(saver.latest and not saved))
        return is_finished

    def _keep_logged_values(self, stack: contextlib.ExitStack, saved: dict[str, Any]) -> None:
        """Log the saved values again, and keep those that follow for the next save."""
        context = self._context
        first_step = context.activity.step_number - self._position.step
        with context.uncounted():
            keeping = context.logged_values.keeping(first_step, saved)
            self._logged_history = stack.enter_context(keeping)
        # In mid-epoch, the epoch's first lines run again, and the save has what they log.
        self._logged_history.is_muted = self._resume_at.passes > 0

    def _give_first_notes(self, is_finished: bool, loop: RunningFrame, is_version_1: bool) -> None:
        """Say what the user should know before the first step."""
        save = self._saver.latest
        if save and is_finished:
            self._notes.already_finished(save.path.parent, self._resume_at)
        elif is_version_1:
            self._notes.saved_by_version_1()
        if self._context.shares_generators:
            self._notes.inexact_once("two cores of this TPU share NumPy's and Python's generators")
        for name in loop_lines.names_of_the_iterable(loop):
            if wrappers.holds_the_iterator(loop.variable(name).read(), loop.find()):
                self._notes.break_will_not_save(name)

    def _begin_epoch(self) -> EpochSoFar:
        self._epoch = EpochSoFar(first_step=self._position.step)
        self._seed("epoch")
        if self._resumption:
            self._resumption.carried.begin_epoch()
        return self._epoch

    def _end_epoch(self, epoch: EpochSoFar) -> None:
        """Move on to the next epoch, and save now or else after the next update."""
        self._count_steps()
        self._position = position = self._position.at_the_next_epoch()
        self._is_resuming = False
        self._is_save_overdue = True
        if self._resumption:
            self._logged_history.is_muted = False
        may_have_gradients = position.step == epoch.step_with_gradients
        self._save_if_due(may_save=not may_have_gradients or position.epoch == self._epoch_count)

    def _end_loop(self) -> None:
        self._seed("end")
        if not self.is_finished:
            self._notes.not_finished()

    def _leave_early(self) -> None:
        """Save if a `break` or a `return` is leaving the outermost loop. An error saves nothing."""
        context, epoch, resumption = self._context, self._epoch, self._resumption
        is_before_the_saved_pass = self._is_resuming and self._resume_at.passes > 0
        if not resumption or epoch.has_failed or is_before_the_saved_pass:
            return
        start = resumption.carried.start
        loop = start.variables.loop
        outer_exit = epoch.exit if self._is_over_batches else loop_lines.find_exit(loop, start)
        if outer_exit is None:
            return
        self._count_steps()
        the_break = Break.at(self._position, epoch, outer_exit)
        self.is_finished = not (context.cues.is_up or the_break.reads_a_clock)
        is_step_saved = self._position.step == self._saved_step
        has_just_saved = context.cues.is_up and is_step_saved and epoch.was_left
        if self.is_finished or (the_break.is_exact and not has_just_saved):
            self._position = the_break.position
            ending = the_break.record(self._epoch_count) if self.is_finished else None
            self._save(is_last=True, ending=ending)
        self._end_loop()

    def _batches(self, loader: Any) -> Iterator[Any]:
        """One pass over the loader, with a chance to save before each batch."""
        if not self._is_in_epoch:
            with contextlib.closing(self._epochs(1, is_over_batches=True)) as epochs:
                for _ in epochs:
                    yield from self._batches(loader)
            return
        context, position, epoch = self._context, self._position, self._epoch
        position.passes += 1
        position.batch = 0
        resumption = self._resumption
        if not resumption:  # a trace
            for number, batch in enumerate(loader):
                position.batch = number
                yield batch
            return

        carried, pass_number = resumption.carried, position.passes
        resumption.inputs.begin_pass(loader, position.epoch, pass_number)
        self._seed("order")
        roots = RootSeeds(*position.roots)
        this_pass = ResumablePass(loader, roots, (position.epoch, pass_number), context.rank)
        loop = loop_frames()[0]
        self._begin_pass(this_pass, resumption, loop)
        has_a_limit = self._is_over_batches and wrappers.sets_a_limit(
            wrappers.find_wrappers(loop.find())
        )
        first_step, first_batch = position.step, position.batch
        epoch.begin_pass()
        try:
            for batch in this_pass.batches_after(position.batch):
                with this_pass.generators_lock:
                    has_updated = self._count_steps()
                    self._save_if_due(may_save=has_updated or not carried.has_optimizer)
                    epoch.is_after_an_update = has_updated or position.batch == first_batch
                    self._seed("step", on_host=this_pass.is_seeded)
                    context.note_batch(this_pass, batch)
                    carried.gradients.begin_batch()
                    yield batch
                position.batch += 1
            epoch.was_left = False
        except GeneratorExit:
            if self._is_in_pass(position, pass_number):
                has_updated = self._context.activity.optimizer_steps > self._counted_updates
                self._epoch.note_early_exit(loop, carried, has_updated, has_a_limit)
            raise
        except BaseException as error:
            epoch.has_failed = True
            epoch.was_stopped = isinstance(error, KeyboardInterrupt)
            raise
        finally:
            this_pass.close()
            if self._is_in_pass(position, pass_number):
                self._seed("after", on_host=this_pass.is_seeded)
            is_training = first_batch > 0 or position.step > first_step
            if is_training and epoch.may_have_gradients:
                epoch.step_with_gradients = position.step

    def _is_in_pass(self, position: Position, pass_number: int) -> bool:
        """Whether the run is still in this pass. A variable may keep its generator much longer."""
        is_same_epoch = self._resumption is not None and position is self._position
        return is_same_epoch and position.passes == pass_number

    def _is_the_saved_pass(self, pass_number: int) -> bool:
        """Whether the run has yet to resume, and was saved in this pass of the epoch."""
        return self._is_resuming and pass_number == self._resume_at.passes

    def _begin_pass(
        self, this_pass: ResumablePass, resumption: Resumption, loop: RunningFrame
    ) -> None:
        position = self._position
        position.loaders[position.passes] = this_pass.batch_size, this_pass.length, this_pass.digest
        if this_pass.why_inexact and position.epoch == self._resume_at.epoch:
            self._notes.inexact_loader(this_pass.why_inexact)
        self._compare_with_the_saved_loader(this_pass)
        if self._is_the_saved_pass(position.passes):
            self._resume_pass(resumption, loop)
        else:
            resumption.carried.begin_pass()
        if position.passes >= self._resume_at.passes:
            self._is_resuming = False

    def _compare_with_the_saved_loader(self, this_pass: ResumablePass) -> None:
        """Refuse another batch size or length than the save has, and warn of another order."""
        number = self._position.passes
        is_saved_pass = self._is_the_saved_pass(number)
        size, length, digest = self._resume_at.loaders.get(number, self._position.loaders[number])
        has_other_size = self._is_resuming and size != this_pass.batch_size
        has_other_length = is_saved_pass and length != this_pass.length
        if has_other_size or (has_other_length and "data" not in self._accepted):
            then = _describe_batches(length, size)
            now = _describe_batches(this_pass.length, this_pass.batch_size)
            raise XlaMagicsError(
                f"{self._folder_name} was saved with another batch size or data set: {then}, and "
                f"now {now}. {UNTOUCHED}."
            )
        if is_saved_pass and digest != this_pass.digest:
            self._notes.other_order()

    def _resume_pass(self, resumption: Resumption, loop: RunningFrame) -> None:
        """Go from the start of the pass to the batch at which it was saved."""
        position, saved = self._position, self._resume_at
        if saved.batch:
            around = wrappers.find_wrappers(loop.find())
            refusals = wrappers.count_skipped(around, saved.batch, self._was_position_read)
            resumption.folder.refuse(refusals)
        self._saver.restore()  # again, since the epoch's first lines have run a second time
        resumption.resume_pass()
        self._count_steps()
        repeated_steps = position.step - saved.step  # in the epoch's earlier passes
        self._context.activity.resumed_steps -= repeated_steps
        position.batch = saved.batch
        position.step = saved.step
        self._logged_history.is_muted = False

    def _count_steps(self) -> bool:
        """Add the updates since the last call to the position. Returns whether there were any."""
        total = self._context.activity.optimizer_steps
        updates = total - self._counted_updates
        self._counted_updates = total
        self._position.step += updates
        if updates > 0 and self._resumption and not self._resumption.carried.has_optimizer:
            self._notes.inexact_once(
                "an optimizer steps that the loop does not name. Give it to Checkpoint"
            )
        return updates > 0

    def _save_if_due(self, may_save: bool) -> None:
        """Save if there is a reason to, and then let a stop come that was waiting for it.

        `may_save` holds after an update, when no gradients and no half of a validation would be
        lost.
        """
        context = self._context
        if context.is_trace:
            return
        reasons: set[Reason] = context.turn()
        if not (reasons or self._is_save_overdue):
            return
        is_last = bool(reasons - {"save"})  # time is up, or a stop has come
        if may_save and not self._is_resuming:
            self._save(is_last)
        elif self._position.step != self._saved_step and not self._is_resuming:
            return  # the reasons stand until the next update
        elif is_last and self._saver.latest:
            self._notes.nothing_to_save(self._saved_step)
        context.cues.after_save(reasons)
        if "stop" in reasons:
            context.stop()

    def _save(self, is_last: bool, ending: dict[str, Any] | None = None) -> None:
        """Save the run at its position. `ending` describes the `break` that has finished it."""
        position, resumption = self._position, self._resumption
        assert resumption
        self._is_save_overdue = False

        def read_loop() -> dict[str, Any]:
            self._context.logged_values.read_all()
            has_ended = bool(ending) or position.epoch >= self._epoch_count
            return resumption.record(is_in_a_pass=position.passes > 0, has_ended=has_ended) | {
                "parts": self._given.record(),
                "logged": self._logged_history.record(),
                "ending": ending,
            }

        models = resumption.carried.models()
        problem = self._saver.save(dataclasses.asdict(position), read_loop, models)
        if problem:
            self._notes.not_saved(problem, self._saved_step if self._saver.latest else None)
            return
        self._saved_step = position.step
        if is_last:
            place = position.describe(self._logged_history.first_step)
            self._notes.saved(self._saver.folder, place, is_ended_by_a_break=bool(ending))

    def _seed(self, moment: _Moment, on_host: bool = True) -> None:
        """Seed the device for this moment of the run, and with `on_host` the host's generators."""
        if self._context.is_trace:
            return
        position = self._position
        passes = 0 if moment == "end" else position.passes
        batch = position.batch if moment == "step" else 0
        place = moment, position.epoch, passes, batch
        roots = RootSeeds(*position.roots)
        self._context.seed(mix(roots.torch, place))
        if on_host:
            roots.seed(place)


class _SizedIterable:
    """An iterable that also has a length, so that a progress bar can show its total."""

    def __init__(self, start: Callable[[], Iterator[Any]], length: Callable[[], int]) -> None:
        self._start = start
        self._length = length

    def __iter__(self) -> Iterator[Any]:
        return self._start()

    def __len__(self) -> int:
        return self._length()


def _check_parts(parts: dict[str, object]) -> None:
    """Raise unless there are parts, and each can be restored in place or is None."""
    if not parts:
        raise XlaMagicsError("Checkpoint needs what to save, by name: model=model.")
    for name, part in parts.items():
        if not (hasattr(part, "load_state_dict") or isinstance(part, MutableMapping | None)):
            raise XlaMagicsError(
                f"Checkpoint cannot restore `{name}`, a {type(part).__name__}. Give it what "
                f"has a `state_dict`, or keep the value in a dict: values={{{name!r}: ...}}."
            )


def _accepted_names(accept: str | Collection[str]) -> list[str]:
    """The `accept` argument as a list. Raises if it is neither a name nor several."""
    names = [accept] if isinstance(accept, str) else accept
    if not (isinstance(names, list | tuple | set) and all(type(name) is str for name in names)):
        raise XlaMagicsError('`accept` takes the names that a refusal gave: accept=["data"].')
    return list(names)


def _describe_batches(count: int, size: int | None) -> str:
    return f"{count:,} batches of {size or 'any size'}"


def _current_context() -> LoopContext:
    """The context of the running step or trace, or else one for this ordinary cell or script."""
    if context := current():
        return context
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    cell_number = shell.execution_count if shell else None
    if cell_number not in _unsupervised:
        _unsupervised.clear()
        _unsupervised[cell_number] = LoopContext(Activity())
    return _unsupervised[cell_number]
