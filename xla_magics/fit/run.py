"""Answer a request: the cell as written, then its searches and trials side by side."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from xla_magics.base.installation import check_installation
from xla_magics.fit import search
from xla_magics.fit.budget import Budget
from xla_magics.fit.compiler import Compiler
from xla_magics.fit.conclusions import Conclusions
from xla_magics.fit.judge import Judge
from xla_magics.fit.request import OnCores, Request, make_subject
from xla_magics.fit.result import Candidate, FitResult
from xla_magics.fit.tracer import Tracer
from xla_magics.protocol.graphs import FLOAT32
from xla_magics.transfer.ledger import Ledger

_PROGRESS_SECONDS = 0.5


@dataclass(frozen=True)
class FitProgress:
    request: Request
    finished: tuple[Candidate, ...]
    running: tuple[tuple[str, str, float], ...]  # what, its stage, and for how many seconds


@contextlib.contextmanager
def open_judge(
    shell: Any, request: Request, budget: Budget, on_cores: OnCores | None = None
) -> Iterator[Judge]:
    check_installation()
    compiler = Compiler(request.target, request.cores, request.spmd, budget)
    # The tracer starts first: its imports take longer than the snapshot.
    with contextlib.closing(Tracer(request.cores, request.spmd, budget, compiler)) as tracer:
        subject = make_subject(shell, request, on_cores or OnCores(Ledger(shell.user_ns)))
        with contextlib.closing(subject.snapshot):
            yield Judge(request, subject, tracer, compiler)


def run(
    shell: Any,
    request: Request,
    budget: Budget,
    show: Callable[[FitProgress], None],
    on_cores: OnCores | None = None,
) -> FitResult:
    """`show` is called on this thread, which is also the one that the stop button reaches."""
    started = time.monotonic()
    with open_judge(shell, request, budget, on_cores) as judge, contextlib.ExitStack() as stack:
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
    conclusions = Conclusions(request, judge.written, candidates, judge.batch_step)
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
        caveats=tuple(conclusions.caveats()),
        notes=tuple(conclusions.notes()),
        diagnosis=conclusions.diagnosis(),
        compile_count=len(judge.compile_seconds),
        compile_seconds=sum(judge.compile_seconds),
        seconds=time.monotonic() - started,
        independent=request.independent,
        not_reached=judge.not_reached,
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
    step = judge.batch_step
    while batch := search.next_batch(tried, request.limit, step):
        tried.append(judge.judge(batch, values, autocast))
    # A slightly smaller batch that divides the cell's own keeps the global batch exactly.
    best = search.best_of(tried, step) or 0
    if best < judge.batch:
        per_update = judge.batch * judge.written.accumulation
        divisors = (size for size in range(best, best // 2, -step) if per_update % size == 0)
        if (divisor := next(divisors, None)) and divisor not in {each.batch for each in tried}:
            tried.append(judge.judge(divisor, values, autocast))
    return tried
