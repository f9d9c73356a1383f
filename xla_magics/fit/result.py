"""What `%tpu_fit` found. Sizes are bytes on one core."""

from dataclasses import dataclass, field
from typing import Any, Literal

from xla_magics.base.figures import Source
from xla_magics.diagnose.model import Diagnosis, Report
from xla_magics.fit.picture import MemoryPicture
from xla_magics.fit.trace_records import TRAINING


@dataclass(frozen=True)
class Split:
    """The parts of the need. All but the temporaries are counted from shapes."""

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
    """One setting of the cell. `fits` is None when it could not be judged: see `problem`."""

    precision: str
    batch: int | None = None
    values: dict[str, Any] = field(default_factory=dict)  # of the --try variables
    as_written: bool = False
    fits: bool | None = None
    within_margin: bool = False
    needed_bytes: int | None = None
    compiles: bool = False  # its arguments and temporaries fit, which is all that libtpu checks
    split: Split | None = None
    accumulation: int | None = None  # micro-batches that come nearest to the cell's global batch
    global_batch: int | None = None
    message: str = field(default="", repr=False)  # the compiler's, when it ran out of memory
    problem: str = ""
    report: Report | None = field(default=None, repr=False)  # of a step that does not fit
    phases: tuple[Phase, ...] = ()  # the other fields are for the one that needs most
    is_lower_bound: bool = False  # the compiler gave up before it knew the whole need
    is_final: bool = False  # the compile was finished, so on-chip memory was checked too
    is_too_close: bool = False  # to the capacity, for how far this figure may be off
    source: Source = "estimate"  # or "compiler"
    at_worst_bytes: int | None = None  # an estimate, if it is as far under as any has been
    unknown_operations: tuple[str, ...] = ()  # that the estimate had no rule for
    picture: MemoryPicture | None = field(default=None, repr=False)

    @property
    def worst_phase(self) -> Phase | None:
        return max(self.phases, key=lambda p: (p.fits is False, p.needed_bytes or 0), default=None)

    @property
    def label(self) -> str:
        values = [f"{name}={value!r}" for name, value in self.values.items()]
        return ", ".join(
            [*values, self.precision, *([f"batch {self.batch}"] if self.batch else [])]
        )


@dataclass(frozen=True)
class Recommendation:
    text: str
    code: str
    loop: str = ""  # what the flags in `code` do, as plain code for a script


@dataclass(frozen=True)
class Timing:
    """Seconds for one step: an update with all its batches, or with no optimizer a model's call."""

    chip_seconds: float  # an estimate
    by_module: dict[str, float]  # of the chip's time, the largest first; "" for what is in none
    update_seconds: float  # likewise the optimizer's
    collective_seconds: float  # and the exchanges between chips
    tracing_seconds: float | None  # measured on this machine, unless the loop was too short
    loading_seconds: float | None  # likewise, and divided among the workers
    workers: int
    read_seconds: float  # what the loop's reads from the device add
    seconds: float  # all of these together, as far as they overlap
    samples: int | None  # in a step, on all the cores that train together
    steps_in_a_pass: float | None  # over the loader
    uncounted: tuple[str, ...]  # work in the graph that the estimate has no rate for

    @property
    def limit(self) -> Literal["chip", "tracing", "loading"]:
        tracing, loading = self.tracing_seconds or 0, self.loading_seconds or 0
        host = max(tracing, loading) if self.workers else tracing + loading
        return (
            "chip" if self.chip_seconds >= host else "tracing" if tracing > loading else "loading"
        )

    @property
    def samples_per_second(self) -> float | None:
        return self.samples / self.seconds if self.samples else None

    @property
    def pass_seconds(self) -> float | None:
        return self.steps_in_a_pass * self.seconds if self.steps_in_a_pass else None


@dataclass(frozen=True, repr=False)
class FitResult:
    """`fits`, `needed_bytes` and `split` are for the cell as written, which is `candidates[0]`."""

    target: str
    cores: int
    capacity_bytes: int
    margin: float
    candidates: tuple[Candidate, ...]
    libtpu: str | None = None  # its version, if it was asked
    spmd: bool = False
    batch_name: str | None = None
    best_batch: int | None = None  # in the cell's own precision, within the margin
    is_best_at_cap: bool = False  # no larger batch is ever tried
    recommendations: tuple[Recommendation, ...] = ()
    caveats: tuple[str, ...] = ()  # where a real run may differ from what was judged
    notes: tuple[str, ...] = ()
    diagnosis: Diagnosis | None = None
    compile_count: int = 0  # the rest came from the cache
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
        """On the chip, by estimate."""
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

    # The views import this module, so they are imported late.
    def __repr__(self) -> str:
        from xla_magics.fit.views.report import fit_text

        return fit_text(self)

    def _repr_html_(self) -> str:
        from xla_magics.fit.views.report import fit_html

        return fit_html(self)
