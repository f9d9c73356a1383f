"""What `%tpu_fit` found. Sizes are bytes on one core."""

from dataclasses import dataclass, field
from typing import Any, Literal

from xla_magics.base.figures import Source
from xla_magics.diagnose.model import Diagnosis, Report
from xla_magics.fit.picture import MemoryPicture
from xla_magics.fit.trace_records import TRAINING


@dataclass(frozen=True)
class Split:
    """The parts that a need is made of. All but the temporaries are counted from shapes."""

    weights: int
    optimizer: int
    inputs: int  # with the prefetched batches
    temporaries: int | None  # None where the compiler gave up before it knew
    other: int  # gradients and other results that outlive the step, padding, the program itself
    prefetched: int = 0
    prefetched_batches: int = 0


@dataclass(frozen=True)
class Phase:
    """A part of the cell, such as its training or its validation."""

    name: str
    fits: bool | None  # None when there was no answer: see `problem`
    needed_bytes: int | None
    problem: str = ""

    @property
    def trains(self) -> bool:
        return self.name.startswith(TRAINING)


@dataclass(frozen=True)
class Candidate:
    """One setting of the cell (a precision, a batch, other values), and the verdict on it.

    `fits` is None when it could not be judged, and `problem` then says why.
    """

    precision: str
    batch: int | None = None
    values: dict[str, Any] = field(default_factory=dict)  # of the --try variables
    as_written: bool = False  # this is the cell with nothing changed
    fits: bool | None = None
    within_margin: bool = False  # it fits, and leaves the margin free
    needed_bytes: int | None = None
    compiles: bool = False  # its arguments and temporaries fit, which is all that libtpu checks
    split: Split | None = None
    accumulation: int | None = None  # micro-batches that come nearest to the cell's global batch
    global_batch: int | None = None  # the samples in an update, on all the cores together
    message: str = field(default="", repr=False)  # the compiler's, when it ran out of memory
    problem: str = ""
    report: Report | None = field(default=None, repr=False)  # of a step that does not fit
    phases: tuple[Phase, ...] = ()  # the other fields are for the one that needs most
    is_lower_bound: bool = False  # the compiler gave up before it knew the whole need
    is_final: bool = False  # the compile was finished, so on-chip memory was checked too
    is_too_close: bool = False  # the need is nearer to the capacity than the figure is exact
    source: Source = "estimate"  # or "compiler"
    at_worst_bytes: int | None = None  # the need, if the estimate is as far under as any has been
    unknown_operations: tuple[str, ...] = ()  # those that the estimate had no rule for
    picture: MemoryPicture | None = field(default=None, repr=False)

    @property
    def worst_phase(self) -> Phase | None:
        """The phase that needs most. One that does not fit comes before any other."""
        return max(self.phases, key=lambda p: (p.fits is False, p.needed_bytes or 0), default=None)

    @property
    def label(self) -> str:
        """The setting in words, such as "SIZE=384, float32, batch 32"."""
        parts = [f"{name}={value!r}" for name, value in self.values.items()]
        parts.append(self.precision)
        if self.batch:
            parts.append(f"batch {self.batch}")
        return ", ".join(parts)


@dataclass(frozen=True)
class Recommendation:
    """A batch that a search found to fit: what it needs, and the lines to paste for it."""

    text: str
    code: str
    loop: str = ""  # what the flags in `code` do, as plain code for a script


@dataclass(frozen=True)
class Timing:
    """The forecast of how long one step takes, in seconds.

    A step is an update with all its batches, or a call of the model if the cell has no optimizer.
    """

    chip_seconds: float  # an estimate
    by_module: dict[str, float]  # parts of the chip's time, the largest first; "" for no module
    update_seconds: float  # the optimizer's part of the chip's time
    collective_seconds: float  # the part that goes on exchanges between chips
    tracing_seconds: float | None  # measured on this machine, unless the loop was too short
    loading_seconds: float | None  # measured on this machine, and divided among the workers
    workers: int
    read_seconds: float  # what the loop's reads from the device add
    seconds: float  # all of these together, as far as they overlap
    samples: int | None  # in a step, on all the cores that train together
    steps_in_a_pass: float | None  # over the loader
    uncounted: tuple[str, ...]  # work in the graph that the estimate has no rate for

    @property
    def limit(self) -> Literal["chip", "tracing", "loading"]:
        """Which of the three sets the speed of the loop."""
        tracing = self.tracing_seconds or 0
        loading = self.loading_seconds or 0
        # Workers load beside the loop. Without them, the loop's own process does both.
        host = max(tracing, loading) if self.workers else tracing + loading
        if self.chip_seconds >= host:
            return "chip"
        return "tracing" if tracing > loading else "loading"

    @property
    def samples_per_second(self) -> float | None:
        return self.samples / self.seconds if self.samples else None

    @property
    def pass_seconds(self) -> float | None:
        """The time for one pass over the loader, if it has a length."""
        return self.steps_in_a_pass * self.seconds if self.steps_in_a_pass else None


@dataclass(frozen=True, repr=False)
class FitResult:
    """The answer of `%%tpu_fit`: whether the cell fits a core, and each setting that was tried.

    `fits`, `needed_bytes` and `split` are for the cell as written, which is `candidates[0]`.
    """

    target: str
    cores: int
    capacity_bytes: int
    margin: float
    candidates: tuple[Candidate, ...]
    libtpu: str | None = None  # its version, if it was asked
    spmd: bool = False
    batch_name: str | None = None
    best_batch: int | None = None  # in the cell's own precision, within the margin
    is_best_at_cap: bool = False  # no batch failed: the search ended at the largest it tries
    recommendations: tuple[Recommendation, ...] = ()
    caveats: tuple[str, ...] = ()  # where a real run may differ from what was judged
    notes: tuple[str, ...] = ()
    diagnosis: Diagnosis | None = None
    compile_count: int = 0  # the compiles that ran, without the answers from the cache
    compile_seconds: float = 0.0
    seconds: float = 0.0
    independent: bool = False
    not_reached: tuple[str, ...] = ()  # the verdict says nothing about these
    timing: Timing | None = None  # with --time

    @property
    def fits(self) -> bool:
        return bool(self.candidates[0].fits)

    @property
    def needed_bytes(self) -> int | None:
        return self.candidates[0].needed_bytes

    @property
    def seconds_per_step(self) -> float | None:
        """The chip's estimated time for a step. It is None without `--time`."""
        return self.timing.chip_seconds if self.timing else None

    @property
    def source(self) -> Source:
        return self.candidates[0].source

    @property
    def split(self) -> Split | None:
        return self.candidates[0].split

    @property
    def picture(self) -> MemoryPicture | None:
        return self.candidates[0].picture

    @property
    def phases(self) -> tuple[Phase, ...]:
        return self.candidates[0].phases
