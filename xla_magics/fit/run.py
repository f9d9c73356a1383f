"""Answer a request: the cell as written, then its searches and trials side by side."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from xla_magics.base.installation import check_installation
from xla_magics.fit import search
from xla_magics.fit.budget import Budget
from xla_magics.fit.compiler import Compiler
from xla_magics.fit.conclusions import Conclusions
from xla_magics.fit.judge import Judge
from xla_magics.fit.request import Request, make_subject
from xla_magics.fit.result import Candidate, FitResult
from xla_magics.fit.tracer import Tracer
from xla_magics.protocol.graphs import FLOAT32

_PROGRESS_SECONDS = 0.5


@dataclass(frozen=True)
class FitProgress:
    request: Request
    finished: tuple[Candidate, ...]
    running: tuple[tuple[str, str, float], ...]  # what, its stage, and for how many seconds


@contextlib.contextmanager
def open_judge(
    shell: Any, request: Request, core_only: Mapping[str, str], budget: Budget
) -> Iterator[Judge]:
    check_installation()
    compiler = Compiler(request.target, request.cores, request.spmd, budget)
    subject = make_subject(shell, request, core_only)
    with (
        contextlib.closing(subject.snapshot),
        contextlib.closing(Tracer(subject, budget)) as tracer,
    ):
        yield Judge(request, subject, tracer, compiler)


def run(
    shell: Any,
    request: Request,
    core_only: Mapping[str, str],
    budget: Budget,
    show: Callable[[FitProgress], None],
) -> FitResult:
    """`show` is called on this thread, which is also the one that the stop button reaches."""
    started = time.monotonic()
    with open_judge(shell, request, core_only, budget) as judge, contextlib.ExitStack() as stack:
        pool = ThreadPoolExecutor(budget.jobs + 1, "tpu_fit")
        stack.callback(pool.shutdown, cancel_futures=True)
        stack.callback(budget.cancelled.set)  # runs first, so that the shutdown is quick

        def finish(futures: Sequence[Future[Any]]) -> None:
            while True:
                done, waiting = wait(futures, _PROGRESS_SECONDS, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                if not waiting:
                    return
                now = time.monotonic()
                running = [
                    (what, stage, now - since)
                    for what, (stage, since) in judge.running.copy().items()
                ]
                show(FitProgress(request, tuple(judge.finished), tuple(running)))

        finish([pool.submit(judge.start)])
        own, *others = _tracks(request, judge)
        tracks = [pool.submit(_follow, judge, request, *own)]
        check = pool.submit(judge.check_variables_matter)
        tracks += [pool.submit(_follow, judge, request, *track) for track in others]
        finish([check, *tracks])

    candidates = tuple(candidate for track in tracks for candidate in track.result())
    conclusions = Conclusions(request, judge.written, candidates)
    return FitResult(
        target=request.target.name,
        cores=request.cores,
        capacity_bytes=request.target.capacity_bytes,
        margin=request.margin,
        libtpu=judge.libtpu,
        candidates=candidates,
        spmd=request.spmd,
        batch_name=request.batch.spelling if request.batch else None,
        best_batch=conclusions.best_batch,
        recommendations=tuple(conclusions.recommendations()),
        caveats=judge.caveats,
        notes=tuple(conclusions.notes()),
        diagnosis=conclusions.diagnosis(),
        compile_count=len(judge.compile_seconds),
        compile_seconds=sum(judge.compile_seconds),
        seconds=time.monotonic() - started,
    )


def _tracks(request: Request, judge: Judge) -> list[tuple[dict[str, Any], bool]]:
    """Each is the values of the --try variables, and whether to add autocast."""
    names = [trial.variable.spelling for trial in request.trials]
    written = {name: judge.written.values[name] for name in names}
    combinations = itertools.product(*(trial.values for trial in request.trials))
    others = [dict(zip(names, values, strict=True)) for values in combinations]
    tracks = [(written, False), *((values, False) for values in others if values != written)]
    if request.batch and request.other_precision and judge.written.precision == FLOAT32:
        tracks.append((written, True))
    return tracks


def _follow(
    judge: Judge, request: Request, values: dict[str, Any], autocast: bool
) -> list[Candidate]:
    """Judge the cell's own batch, and search on from there."""
    tried = [judge.judge(judge.batch, values, autocast)]
    if judge.batch is None or (tried[0].fits is None and not tried[0].as_written and not autocast):
        return tried
    while batch := search.next_batch(tried, request.limit):
        tried.append(judge.judge(batch, values, autocast))
    # A slightly smaller batch that divides the cell's own keeps the global batch exactly.
    best = search.best_of(tried) or 0
    per_update = judge.batch * judge.written.accumulation
    divisors = (size for size in range(best, best // 2, -1) if per_update % size == 0)
    divisor = next(divisors, None)
    known = {each.batch for each in tried}
    if best < judge.batch and divisor and divisor not in known and len(tried) < search.MAX_COMPILES:
        tried.append(judge.judge(divisor, values, autocast))
    return tried
