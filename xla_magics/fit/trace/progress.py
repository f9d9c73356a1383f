"""What a trace has seen so far, and when a loop's further passes would only repeat it."""

import collections
import itertools
from dataclasses import dataclass, field, replace

from xla_magics.base.figures import KIB
from xla_magics.errors import XlaMagicsError
from xla_magics.fit.trace.steps import TracedStep

MOST_MICRO_BATCHES = 130
_MOST_UPDATES_UNSYNCED = 8
_MOST_SURPRISES = 4  # passes of a settled loop that still bring a new graph
_PLAIN_REPEATS = 24  # where nothing shows that a loop is over batches, and not over layers
_PILE_BYTES = 64 * KIB  # less growth a pass is a list of losses


@dataclass
class Counts:
    steps: int = 0  # graphs that a sync or a read would have launched
    novelties: int = 0  # graphs, and shapes of batches, that were met for the first time
    passes: int = 0  # backward
    updates: int = 0
    first_updates: int = 0  # they create the optimizer's state, so the later ones are the real ones
    calls: int = 0  # of a model
    batches: int = 0  # that loaders gave
    cuts: int = 0
    ticks: int = 0  # of the stopwatch, which ends their loop itself


@dataclass
class TraceProgress:
    now: Counts = field(default_factory=Counts)
    synced: Counts = field(default_factory=Counts)  # as of the last boundary
    called: list[int] = field(default_factory=list)  # a serial number of each call's model
    accumulation: int = 1  # passes before the first update
    optimizers: int = 0  # that were made
    latest: TracedStep | None = None
    is_skimming: bool = False  # loaders then only count their batches
    turn: object = None  # the pass that the user's innermost loop is in

    def note_backward(self) -> None:
        self.now.passes += 1
        self._refuse_endless_graph()

    def note_update(self, is_first: bool) -> None:
        if not self.now.updates:
            self.accumulation = max(self.now.passes, 1)
        elif is_first and self.now.updates == 1 and not self.now.cuts:
            self.accumulation = 1  # a GAN's two optimizers take turns
        self.now.updates += 1
        self.now.first_updates += is_first
        self._refuse_endless_graph()

    def note_boundary(self) -> None:
        self.synced = replace(self.now)

    def _refuse_endless_graph(self) -> None:
        passes, updates = (
            self.now.passes - self.synced.passes,
            self.now.updates - self.synced.updates,
        )
        if passes > MOST_MICRO_BATCHES or updates > _MOST_UPDATES_UNSYNCED:
            raise XlaMagicsError(
                f"The loop ran {passes} iterations with no step boundary, so on a TPU they would "
                "all grow into one graph. Call `torch_xla.sync()` after each, or iterate through "
                "`MpDeviceLoader`, which does."
            )


class LoopActivity:
    """Watches one run of one loop."""

    def __init__(self, progress: TraceProgress, is_familiar: bool = False) -> None:
        """A familiar loop was cut before, and no optimizer has been made since."""
        self._progress, self._is_familiar = progress, is_familiar
        self._start = self._last = replace(progress.now)
        self._models: set[int] = set()
        self._repeats = False
        self._plain_turns = self._surprises = 0
        self._turns_since_first_update = self._updates_since_first = 0
        self._idle: collections.deque[tuple[TracedStep, int]] = collections.deque(maxlen=3)
        self.is_restless = False  # each pass was still bringing a new graph
        self.lacks_update = False

    @property
    def has_worked(self) -> bool:
        return self._progress.now.steps > self._start.steps

    @property
    def has_updated(self) -> bool:
        return self._progress.now.updates > self._start.updates

    @property
    def is_outer(self) -> bool:
        return self._progress.now.cuts > self._start.cuts

    @property
    def has_met_novelty(self) -> bool:
        return self._progress.now.novelties > self._start.novelties

    @property
    def pile(self) -> int:
        """By how many bytes each pass adds to the tensors that are kept on the device."""
        growths = self._growths()
        return min(growths) if len(growths) == 2 and min(growths) >= _PILE_BYTES else 0

    def has_shown_enough(self) -> bool:
        """Call it after each pass."""
        progress, last = self._progress, self._last
        if progress.now.steps <= last.steps or progress.latest is None:
            return False
        if progress.now.ticks > self._start.ticks:
            return False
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
        if is_novel or (len(growths) == 1 and growths[0] >= _PILE_BYTES):
            self._surprises += 1
            self.is_restless = is_novel and self._surprises > _MOST_SURPRISES
            return self._surprises > _MOST_SURPRISES
        return True

    def _is_repeating(self, last: Counts, now: Counts, is_novel: bool) -> bool:
        """Cutting a loop over a model's layers, or over an ensemble, would change the answer."""
        models = set(self._progress.called[last.calls :])
        self._repeats |= self._is_familiar or now.passes > last.passes or now.cuts > last.cuts
        self._repeats |= bool(models & self._models) or now.batches > last.batches
        self._models |= models
        assert self._progress.latest
        is_plain = not (models or is_novel or self._progress.latest.adds_weights)
        self._plain_turns = self._plain_turns + 1 if is_plain else 0
        return self._repeats or self._plain_turns >= _PLAIN_REPEATS

    def _has_trained(self, last: Counts, now: Counts) -> bool:
        """Whether each optimizer's steady step has been seen."""
        start, passes = self._start, now.passes - self._start.passes
        if now.first_updates > last.first_updates and now.cuts == last.cuts:
            self._turns_since_first_update = self._updates_since_first = 0
            return False
        if now.updates > start.updates:
            self._turns_since_first_update += 1
            self._updates_since_first += now.updates - last.updates
            # A long accumulation is not gone through twice.
            is_long = self._progress.accumulation > 4 and self._turns_since_first_update >= 2
            return bool(self._updates_since_first) or is_long
        if not self._progress.optimizers:
            return True
        self.lacks_update = passes > MOST_MICRO_BATCHES
        if self.lacks_update and not now.updates:
            raise XlaMagicsError(
                f"The cell ran {MOST_MICRO_BATCHES} backward passes and no optimizer step, so "
                "the update cannot be judged. Accumulate over fewer batches while you ask: "
                "their number does not change the memory."
            )
        return self.lacks_update

    def _growths(self) -> list[int]:
        sizes = [size for step, size in self._idle if step is self._idle[-1][0]]
        return [after - before for before, after in itertools.pairwise(sizes)]
