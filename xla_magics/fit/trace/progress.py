"""What a trace has seen so far, and when a loop's further passes would only repeat it."""

import collections
import itertools
from dataclasses import dataclass, field, replace

from xla_magics.base.figures import KIB
from xla_magics.errors import XlaMagicsError
from xla_magics.fit.trace.steps import TracedStep

MOST_MICRO_BATCHES = 130  # the most backward passes that are traced for one update
_MOST_UPDATES_UNSYNCED = 8
_SHORT_ACCUMULATION = 4  # a longer one is not gone through twice
_MOST_SURPRISES = 4  # passes of a settled loop that may still bring a new graph
# Where nothing shows that a loop is over batches and not over layers, it is cut after this many
# passes that call no model and bring nothing new.
_PLAIN_REPEATS = 24
_LEAST_PILE_BYTES = 64 * KIB  # a pass that keeps less than this is only adding to a list of losses


@dataclass
class Counts:
    """How many of each event a trace has seen. Two of these tell what happened in between."""

    steps: int = 0  # graphs that a sync or a read would have launched
    novelties: int = 0  # graphs, and shapes of batches, that were met for the first time
    passes: int = 0  # backward passes
    updates: int = 0
    first_updates: int = 0  # they create the optimizer's state, so the later ones are the real ones
    calls: int = 0  # of a model
    batches: int = 0  # that loaders gave
    cuts: int = 0  # loops that were cut short
    ticks: int = 0  # steps that the stopwatch counted, whose loop it ends by itself


@dataclass
class TraceProgress:
    """The state of one cell's trace, which the recorder, the loops and the loaders share."""

    now: Counts = field(default_factory=Counts)
    synced: Counts = field(default_factory=Counts)  # as of the last step boundary
    called: list[int] = field(default_factory=list)  # for each call, its model's serial number
    accumulation: int = 1  # the backward passes before the first update
    optimizers: int = 0  # how many were made
    latest: TracedStep | None = None
    is_skimming: bool = False  # a loop's items are being looked at, and its passes are not run
    current_pass: object = None  # a token, new for each pass of the user's innermost loop

    def note_backward(self) -> None:
        self.now.passes += 1
        self._refuse_endless_graph()

    def note_update(self, is_first: bool) -> None:
        """Count an optimizer's update. `is_first` says that this optimizer has made none before."""
        if not self.now.updates:
            self.accumulation = max(self.now.passes, 1)
        elif is_first and self.now.updates == 1 and not self.now.cuts:
            self.accumulation = 1  # a GAN's two optimizers take turns
        self.now.updates += 1
        if is_first:
            self.now.first_updates += 1
        self._refuse_endless_graph()

    def note_boundary(self) -> None:
        self.synced = replace(self.now)

    def _refuse_endless_graph(self) -> None:
        passes = self.now.passes - self.synced.passes
        updates = self.now.updates - self.synced.updates
        if passes > MOST_MICRO_BATCHES or updates > _MOST_UPDATES_UNSYNCED:
            raise XlaMagicsError(
                f"The loop ran {passes} iterations with no step boundary, so on a TPU they would "
                "all grow into one graph. Call `torch_xla.sync()` after each, or iterate through "
                "`MpDeviceLoader`, which does."
            )


class LoopActivity:
    """Follows what one run of one loop does, to tell when it can be cut short."""

    def __init__(self, progress: TraceProgress, is_familiar: bool = False) -> None:
        """A familiar loop was cut before, and no optimizer has been made since."""
        self._progress = progress
        self._is_familiar = is_familiar
        self._start = replace(progress.now)
        self._last = self._start  # as of the last pass that ran a step
        self._models: set[int] = set()  # the serial numbers of those that it has called
        self._repeats = False
        self._plain_passes = 0
        self._surprises = 0
        self._passes_since_first_update = 0
        self._updates_since_first = 0
        # The last step of each of the latest passes, with the bytes that it left untouched.
        self._idle: collections.deque[tuple[TracedStep, int]] = collections.deque(maxlen=3)
        self.never_settled = False  # it was cut while each pass still brought a new graph
        self.lacks_update = False  # it was cut while it still accumulated, before any update

    @property
    def has_worked(self) -> bool:
        """Whether the loop has run a step."""
        return self._progress.now.steps > self._start.steps

    @property
    def has_updated(self) -> bool:
        return self._progress.now.updates > self._start.updates

    @property
    def is_outer(self) -> bool:
        """Whether a loop inside this one was cut, as happens in a loop over epochs."""
        return self._progress.now.cuts > self._start.cuts

    @property
    def has_met_novelty(self) -> bool:
        """Whether the loop has brought a new graph, or a new shape of batch."""
        return self._progress.now.novelties > self._start.novelties

    @property
    def bytes_kept_per_pass(self) -> int:
        """What each pass adds to the tensors on the device, or 0 unless the last two added much."""
        growths = self._growths()
        if len(growths) == 2 and min(growths) >= _LEAST_PILE_BYTES:
            return min(growths)
        return 0

    def has_shown_enough(self) -> bool:
        """Whether further passes would only repeat those so far. Call it once after each pass."""
        progress, last = self._progress, self._last
        if progress.now.steps <= last.steps or progress.latest is None:
            return False  # this pass ran no step
        if progress.now.ticks > self._start.ticks:
            return False  # the stopwatch ends the loop that it times
        now = self._last = replace(progress.now)
        is_novel = now.novelties > last.novelties
        if not self._is_repeating(last, now, is_novel):
            return False
        self._idle.append((progress.latest, progress.latest.idle_bytes))
        if self._is_familiar and not self.has_met_novelty:
            return True
        if now.passes > self._start.passes and not self._has_trained(last, now):
            return False
        growths = self._growths()
        may_pile_up = len(growths) == 1 and growths[0] >= _LEAST_PILE_BYTES  # one more pass tells
        if is_novel or may_pile_up:
            self._surprises += 1
            gives_up = self._surprises > _MOST_SURPRISES
            self.never_settled = is_novel and gives_up
            return gives_up
        return True

    def _is_repeating(self, last: Counts, now: Counts, is_novel: bool) -> bool:
        """Whether the passes do the same work again, so that the loop may be cut at all.

        Cutting a loop over a model's layers, or over an ensemble, would change the answer.
        """
        models = set(self._progress.called[last.calls :])
        if (
            self._is_familiar
            or now.passes > last.passes
            or now.cuts > last.cuts
            or now.batches > last.batches
            or not models.isdisjoint(self._models)
        ):
            self._repeats = True
        self._models |= models
        assert self._progress.latest
        if models or is_novel or self._progress.latest.adds_weights:
            self._plain_passes = 0
        else:
            self._plain_passes += 1
        return self._repeats or self._plain_passes >= _PLAIN_REPEATS

    def _has_trained(self, last: Counts, now: Counts) -> bool:
        """Whether each optimizer's steady step has been seen, or waiting for it is of no use."""
        if now.first_updates > last.first_updates and now.cuts == last.cuts:
            self._passes_since_first_update = 0
            self._updates_since_first = 0
            return False
        if now.updates > self._start.updates:
            self._passes_since_first_update += 1
            self._updates_since_first += now.updates - last.updates
            if self._updates_since_first:
                return True
            is_long = self._progress.accumulation > _SHORT_ACCUMULATION
            return is_long and self._passes_since_first_update >= 2
        if not self._progress.optimizers:
            return True
        self.lacks_update = now.passes - self._start.passes > MOST_MICRO_BATCHES
        if self.lacks_update and not now.updates:
            raise XlaMagicsError(
                f"The cell ran {MOST_MICRO_BATCHES} backward passes and no optimizer step, so "
                "the update cannot be judged. Accumulate over fewer batches while you ask: "
                "their number does not change the memory."
            )
        return self.lacks_update

    def _growths(self) -> list[int]:
        """Return by how much the untouched bytes grew between recent runs of the latest graph."""
        sizes = [size for step, size in self._idle if step is self._idle[-1][0]]
        return [after - before for before, after in itertools.pairwise(sizes)]
