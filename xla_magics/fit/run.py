"""Answer a request: the cell as written, its searches and trials, and then the compiler's word."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from xla_magics.base.installation import check_installation, has_libtpu
from xla_magics.errors import XlaMagicsError
from xla_magics.fit import search
from xla_magics.fit.conclusions import Conclusions
from xla_magics.fit.hlo.libtpu.compiler import Compiler
from xla_magics.fit.judge import Judge
from xla_magics.fit.partitioner import Partitioner
from xla_magics.fit.process_limits import NoAnswer, ProcessLimits
from xla_magics.fit.request import OnCores, Request, make_subject
from xla_magics.fit.result import Candidate, FitResult, Timing
from xla_magics.fit.trace_records import FLOAT32
from xla_magics.fit.tracer import Tracer
from xla_magics.sharing.kernel.shared_state import SharedState

_PROGRESS_SECONDS = 0.5


Track = tuple[dict[str, Any], bool]  # the values of the --try variables, and whether with autocast


@dataclass(frozen=True)
class FitProgress:
    request: Request
    finished: tuple[Candidate, ...]
    running: tuple[tuple[str, str, float], ...]  # what, its stage, and for how many seconds
    estimate: FitResult | None  # while the compiler confirms it


@contextmanager
def open_judge(
    shell: Any, request: Request, budget: ProcessLimits, on_cores: OnCores | None = None
) -> Iterator[Judge]:
    check_installation()
    with ExitStack() as stack:
        # The processes start first: their imports take longer than the snapshot.
        partitioner = None
        if request.flags.spmd:
            partitioner = stack.enter_context(closing(Partitioner(request.cores, budget)))
        tracer = stack.enter_context(closing(Tracer(request.cores, budget, partitioner)))
        subject = make_subject(shell, request, on_cores or OnCores(SharedState(shell.user_ns)))
        stack.enter_context(closing(subject.snapshot))
        yield Judge(request, subject, tracer, partitioner)


def run(
    shell: Any,
    request: Request,
    budget: ProcessLimits,
    show: Callable[[FitProgress], None],
    on_cores: OnCores | None = None,
) -> FitResult:
    """`show` is called on this thread, which is also the one that the stop button reaches."""
    started = time.monotonic()
    with open_judge(shell, request, budget, on_cores) as judge, ExitStack() as stack:
        pool = ThreadPoolExecutor(budget.jobs + 1, "tpu_fit")
        stack.callback(pool.shutdown, cancel_futures=True)
        stack.callback(budget.cancelled.set)  # runs first, so that the shutdown is quick

        def finish(futures: Sequence[Future[Any]], estimate: FitResult | None = None) -> list[Any]:
            while True:
                now = time.monotonic()
                running = judge.running.copy().items()
                stages = tuple((what, stage, now - since) for what, (stage, since) in running)
                show(FitProgress(request, tuple(judge.finished), stages, estimate))
                done, waiting = wait(futures, _PROGRESS_SECONDS, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                if not waiting:
                    return [future.result() for future in futures]

        finish([pool.submit(judge.start)])
        own, *others = tracks = _tracks(request, judge)
        following = [pool.submit(_follow, judge, request, own)]
        check = pool.submit(judge.check_variables_matter)
        following += [pool.submit(_follow, judge, request, track) for track in others]
        _, *tried = finish([check, *following])
        timing, notes = None, list[str]()
        if request.times:
            try:
                (timing,) = finish([pool.submit(judge.time)])
            except XlaMagicsError as error:
                notes.append(f"There is no time for a step. {error}")
        estimate = _conclude(request, judge, tried, started, timing, notes)
        if not (request.compiles and has_libtpu()):
            return estimate
        version, seconds = None, list[float]()
        try:
            compiler = Compiler(request.target, request.cores, request.flags.spmd, budget)
            version, seconds = compiler.version, compiler.seconds
            confirm = functools.partial(_confirm, judge, request, compiler)
            finish([*map(functools.partial(pool.submit, confirm), tracks, tried)], estimate)
        except (KeyboardInterrupt, NoAnswer) as error:
            why = str(error) or "It was stopped."
            notes.append(f"The compiler has not confirmed the estimate. {why}")
    result = _conclude(request, judge, tried, started, timing, notes)  # and what the compiler said
    has_compiled = any(each.source == "compiler" for each in result.candidates)
    return replace(
        result,
        libtpu=version if has_compiled else None,
        compile_count=len(seconds),
        compile_seconds=sum(seconds),
    )


def _conclude(
    request: Request,
    judge: Judge,
    tracks: list[list[Candidate]],
    started: float,
    timing: Timing | None,
    notes: Sequence[str],
) -> FitResult:
    candidates = tuple(candidate for track in tracks for candidate in track)
    conclusions = Conclusions(request, judge.written, candidates, judge.batch_step)
    return FitResult(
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
        notes=(*notes, *conclusions.notes()),
        diagnosis=conclusions.diagnosis(),
        seconds=time.monotonic() - started,
        independent=request.flags.independent,
        not_reached=judge.not_reached(candidates),
        timing=timing,
    )


def _tracks(request: Request, judge: Judge) -> list[Track]:
    names = [trial.variable.spelling for trial in request.trials]
    written = {name: judge.written.values[name] for name in names}
    combinations = itertools.product(*(trial.values for trial in request.trials))
    others = [dict(zip(names, values, strict=True)) for values in combinations]
    tracks = [(written, False), *((values, False) for values in others if values != written)]
    if request.batch and request.other_precision and judge.written.precision == FLOAT32:
        tracks.append((written, True))
    return tracks


def _follow(judge: Judge, request: Request, track: Track) -> list[Candidate]:
    """Judge the cell's own batch, and search on from there."""
    first = judge.judge(judge.batch, *track)
    tried = [first]
    if judge.batch is not None and (first.fits is not None or first.as_written or track[1]):
        _search(judge, request, track, tried)
    return tried


def _confirm(
    judge: Judge, request: Request, compiler: Compiler, track: Track, tried: list[Candidate]
) -> None:
    """Compile a single verdict, the cell as written and a search's winner, in place in `tried`."""
    if tried[0].fits is not None and (tried[0].as_written or judge.batch is None):
        tried[0] = judge.confirm(tried[0], compiler)
    while judge.batch is not None and any(each.fits is not None for each in tried):
        _search(judge, request, track, tried)
        best = search.best_of(tried, judge.batch_step)
        place = next((n for n, each in enumerate(tried) if each.batch == best), None)
        if place is None or tried[place].source == "compiler":
            break
        tried[place] = judge.confirm(tried[place], compiler)


def _search(judge: Judge, request: Request, track: Track, tried: list[Candidate]) -> None:
    """Adds to `tried`."""
    assert judge.batch
    step = judge.batch_step
    while batch := search.next_batch(tried, request.limit, step):
        tried.append(judge.judge(batch, *track))
    # A slightly smaller batch that divides the cell's own keeps the global batch exactly.
    best = search.best_of(tried, step) or 0
    if best < judge.batch:
        per_update = judge.batch * judge.written.accumulation
        divisors = (size for size in range(best, best // 2, -step) if per_update % size == 0)
        if (divisor := next(divisors, None)) and divisor not in {each.batch for each in tried}:
            tried.append(judge.judge(divisor, *track))
