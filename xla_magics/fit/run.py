"""Answer a request: judge the cell as written, search and try values, then ask the compiler."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from xla_magics.base.installation import check_installation, has_libtpu
from xla_magics.errors import XlaMagicsError
from xla_magics.fit import search
from xla_magics.fit.conclusions import Conclusions
from xla_magics.fit.hlo.tpu_compiler.compiler import Compiler
from xla_magics.fit.judge import Judge
from xla_magics.fit.partitioner import Partitioner
from xla_magics.fit.process_limits import NoAnswer, ProcessLimits
from xla_magics.fit.request import OnCores, Request
from xla_magics.fit.result import Candidate, FitResult, Timing
from xla_magics.fit.trace_records import FLOAT32
from xla_magics.fit.trace_subject import make_trace_subject
from xla_magics.fit.tracer import Tracer
from xla_magics.fit.views.report import DisplayableFitResult
from xla_magics.sharing.kernel.shared_state import SharedState

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

_PROGRESS_SECONDS = 0.5


@dataclass(frozen=True)
class FitProgress:
    """How far a fit has come, for the display that is shown while it runs."""

    request: Request
    finished: tuple[Candidate, ...]
    running: tuple[tuple[str, str, float], ...]  # each label, its stage, and for how many seconds
    estimate: FitResult | None  # the result so far, while the compiler confirms it


class _Variant(NamedTuple):
    """A version of the cell that has its own search for a batch."""

    values: dict[str, Any]  # of the --try variables
    autocast: bool = False


@contextmanager
def open_judge(
    shell: "InteractiveShell",
    request: Request,
    limits: ProcessLimits,
    on_cores: OnCores | None = None,
) -> Iterator[Judge]:
    """Start the child processes, take a snapshot of the notebook, and give a `Judge` over both."""
    check_installation()
    with ExitStack() as stack:
        # The processes start first: their imports take longer than the snapshot.
        partitioner = None
        if request.flags.spmd:
            partitioner = stack.enter_context(closing(Partitioner(request.cores, limits)))
        tracer = stack.enter_context(closing(Tracer(request.cores, limits, partitioner)))
        on_cores = on_cores or OnCores(SharedState(shell.user_ns))
        trace_subject = make_trace_subject(shell, request, on_cores)
        stack.enter_context(closing(trace_subject.snapshot))
        yield Judge(request, trace_subject, tracer, partitioner)


def run(
    shell: "InteractiveShell",
    request: Request,
    limits: ProcessLimits,
    show: Callable[[FitProgress], None],
    on_cores: OnCores | None = None,
) -> FitResult:
    """Do all that the request asks, and return the result.

    The work is done on other threads. This one only waits and calls `show`, because it is the one
    that the stop button reaches.
    """
    started = time.monotonic()
    with open_judge(shell, request, limits, on_cores) as judge, ExitStack() as stack:
        pool = ThreadPoolExecutor(limits.jobs + 1, "tpu_fit")
        stack.callback(pool.shutdown, cancel_futures=True)
        stack.callback(limits.cancelled.set)  # runs first, so that the shutdown is quick
        fit = _Fit(request, judge, pool, show, started)
        fit.estimate()
        if request.times:
            fit.time_a_step()
        if not (request.compiles and has_libtpu()):
            return fit.result()
        fit.confirm(limits)
    return fit.result()  # no thread can still change a candidate


class _Fit:
    """The stages of one fit, and what they have found so far."""

    def __init__(
        self,
        request: Request,
        judge: Judge,
        pool: ThreadPoolExecutor,
        show: Callable[[FitProgress], None],
        started: float,
    ) -> None:
        self._request = request
        self._judge = judge
        self._pool = pool
        self._show = show
        self._started = started
        self._variants: list[_Variant] = []
        self._tried: list[list[Candidate]] = []  # for each variant
        self._timing: Timing | None = None
        self._notes: list[str] = []
        self._compiler: Compiler | None = None

    def estimate(self) -> None:
        """Judge every variant of the cell by our own estimate."""
        submit = self._pool.submit
        self._wait_for([submit(self._judge.start)])
        self._variants = self._list_variants()
        written, *others = self._variants
        # The pool works in this order, so a variable that changes nothing fails the fit early.
        searches = [submit(self._judge_variant, written)]
        check = submit(self._judge.check_variables_matter)
        searches += [submit(self._judge_variant, variant) for variant in others]
        self._wait_for([check, *searches])
        self._tried = [each.result() for each in searches]

    def time_a_step(self) -> None:
        timing = self._pool.submit(self._judge.time)
        try:
            self._wait_for([timing])
            self._timing = timing.result()
        except XlaMagicsError as error:
            self._notes.append(f"There is no time for a step. {error}")

    def confirm(self, limits: ProcessLimits) -> None:
        """Have libtpu check the estimates. Those that it does not reach stay as they are."""
        request = self._request
        estimate = self.result()
        try:
            self._compiler = Compiler(request.target, request.cores, request.flags.spmd, limits)
            compiles = [
                self._pool.submit(self._confirm_variant, self._compiler, variant, tried)
                for variant, tried in zip(self._variants, self._tried, strict=True)
            ]
            self._wait_for(compiles, estimate)
        except (KeyboardInterrupt, NoAnswer) as error:
            why = str(error) or "It was stopped."
            self._notes.append(f"The compiler has not confirmed the estimate. {why}")

    def result(self) -> FitResult:
        request, judge = self._request, self._judge
        candidates = tuple(itertools.chain.from_iterable(self._tried))
        conclusions = Conclusions(request, judge.written, candidates, judge.batch_step)
        result: FitResult = DisplayableFitResult(
            target=request.target.name,
            cores=request.cores,
            capacity_bytes=request.target.capacity_bytes,
            margin=request.margin,
            candidates=candidates,
            spmd=request.flags.spmd,
            batch_name=request.batch.spelling if request.batch else None,
            best_batch=conclusions.best_batch,
            is_best_at_cap=conclusions.is_best_at_cap,
            recommendations=tuple(conclusions.recommendations()),
            caveats=tuple(conclusions.caveats()),
            notes=(*self._notes, *conclusions.notes()),
            diagnosis=conclusions.diagnosis(),
            seconds=time.monotonic() - self._started,
            independent=request.flags.independent,
            not_reached=judge.not_reached(candidates),
            timing=self._timing,
        )
        if self._compiler is None:
            return result
        has_compiled = any(each.source == "compiler" for each in candidates)
        return replace(
            result,
            libtpu=self._compiler.version if has_compiled else None,
            compile_count=len(self._compiler.seconds),
            compile_seconds=sum(self._compiler.seconds),
        )

    def _wait_for(self, futures: Sequence[Future[Any]], estimate: FitResult | None = None) -> None:
        """Show the progress until all are done, or raise the error of the first that fails."""
        while True:
            now = time.monotonic()
            running = self._judge.running.copy()  # other threads change it
            stages = tuple((label, stage, now - since) for label, (stage, since) in running.items())
            self._show(FitProgress(self._request, tuple(self._judge.finished), stages, estimate))
            done, waiting = wait(futures, _PROGRESS_SECONDS, FIRST_EXCEPTION)
            for future in done:
                future.result()
            if not waiting:
                return

    def _list_variants(self) -> list[_Variant]:
        """Return the cell as written, each other combination of `--try` values, and autocast."""
        request, capture = self._request, self._judge.written
        names = [trial.variable.spelling for trial in request.trials]
        written = {name: capture.values[name] for name in names}
        variants = [_Variant(written)]
        for combination in itertools.product(*(trial.values for trial in request.trials)):
            values = dict(zip(names, combination, strict=True))
            if values != written:
                variants.append(_Variant(values))
        if request.batch and request.other_precision and capture.precision == FLOAT32:
            variants.append(_Variant(written, autocast=True))
        return variants

    def _judge_variant(self, variant: _Variant) -> list[Candidate]:
        """Judge a variant at the cell's own batch, and with `--batch` search on from there."""
        judge = self._judge
        first = judge.judge(judge.batch, variant.values, variant.autocast)
        tried = [first]
        # A `--try` value that cannot be judged would do no better with another batch.
        is_worth_searching = first.fits is not None or first.as_written or variant.autocast
        if judge.batch is not None and is_worth_searching:
            self._search(variant, tried)
        return tried

    def _confirm_variant(
        self, compiler: Compiler, variant: _Variant, tried: list[Candidate]
    ) -> None:
        """Replace the estimates that matter in `tried` with the compiler's verdicts.

        Those are the cell as written, a variant with no search, and the winner of a search. If the
        compiler refuses a winner, the search goes on below it.
        """
        judge = self._judge
        if tried[0].fits is not None and (tried[0].as_written or judge.batch is None):
            tried[0] = judge.confirm(tried[0], compiler)
        while judge.batch is not None and any(each.fits is not None for each in tried):
            self._search(variant, tried)
            best = search.best_of(tried, judge.batch_step)
            if best is None:
                break
            index = [each.batch for each in tried].index(best)
            if tried[index].source == "compiler":
                break
            tried[index] = judge.confirm(tried[index], compiler)

    def _search(self, variant: _Variant, tried: list[Candidate]) -> None:
        """Judge batches, and add them to `tried`, until the largest that fits is among them."""
        judge = self._judge
        assert judge.batch
        step = judge.batch_step
        while batch := search.next_batch(tried, self._request.limit, step):
            tried.append(judge.judge(batch, variant.values, variant.autocast))
        # A slightly smaller batch that divides the cell's own keeps the global batch exactly.
        best = search.best_of(tried, step) or 0
        if best < judge.batch:
            per_update = judge.batch * judge.written.accumulation
            divisors = (size for size in range(best, best // 2, -step) if per_update % size == 0)
            divisor = next(divisors, None)
            if divisor and divisor not in {each.batch for each in tried}:
                tried.append(judge.judge(divisor, variant.values, variant.autocast))
