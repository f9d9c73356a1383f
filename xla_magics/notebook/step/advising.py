"""Shows a diagnosis at once, and again as the memory that each piece of advice needs is found."""

import contextlib
import time
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

from IPython.display import display

from xla_magics.advice.explain import diagnose
from xla_magics.base.debug_log import log_suppressed
from xla_magics.diagnose.model import Diagnosis
from xla_magics.fit.adviser import Adviser, with_spellings
from xla_magics.fit.process_limits import ProcessLimits
from xla_magics.fit.request import Request
from xla_magics.fit.run import open_judge
from xla_magics.notebook.session import Session

_POLL_SECONDS = 0.1
# No setting that a trace could try cures these causes.
_UNSIZED_CAUSES = ("growth", "many_steps", "predictions", "embeddings")


def show_sized(
    session: Session,
    diagnosis: Diagnosis,
    request: Request,
    seconds: float,
    is_stopped: Callable[[], bool],
) -> Diagnosis:
    """Shows a diagnosis, sizes its advice for up to `seconds`, and returns it as it then stands."""
    is_sizable = diagnosis.kind.startswith("hbm") and diagnosis.cause_name not in _UNSIZED_CAUSES
    if not is_sizable or seconds <= 0 or is_stopped():
        display(diagnosis)
        return diagnosis
    in_place = hasattr(session.shell, "kernel")
    deadline = time.monotonic() + seconds
    working = f"Sizing the changes, for up to {seconds:.0f} s. The stop button ends that."
    handle = display(replace(diagnosis, check=working), display_id=in_place or None)
    remark = None
    try:
        with contextlib.closing(_revisions(session, diagnosis, request)) as revisions:
            for latest in revisions:
                if in_place and latest is not diagnosis:
                    handle.update(replace(latest, check=working))
                diagnosis = latest
                if is_stopped() or time.monotonic() > deadline:
                    why = "was stopped" if is_stopped() else f"took over {seconds:.0f} s"
                    remark = f"Sizing {why}, so not every change was tried."
                    break
    except Exception as error:  # the diagnosis stands without it
        log_suppressed("sizing the advice for an out-of-memory error")
        lines = str(error).splitlines() or [type(error).__name__]
        remark = f"The changes could not be sized. {lines[0]}"
    if remark:
        diagnosis = replace(diagnosis, notes=(remark, *diagnosis.notes))
    if in_place:
        handle.update(diagnosis)
    else:
        display(diagnosis)
    return diagnosis


def _revisions(
    session: Session, diagnosis: Diagnosis, request: Request
) -> Generator[Diagnosis, None, None]:
    """Yields the diagnosis at each poll. It is the same object until something new is learnt."""
    report = diagnosis.report
    facts = diagnosis.facts
    limits = ProcessLimits(jobs=1)
    assert facts
    capacity = report.capacity_bytes or request.target.capacity_bytes
    request = replace(request, target=replace(request.target, capacity_bytes=capacity))
    request = with_spellings(request, facts)
    pool = ThreadPoolExecutor(1, "tpu_step")
    with open_judge(session.shell, request, limits, session.on_cores()) as judge:
        adviser = Adviser(judge, request, report, facts)
        work = pool.submit(adviser.run)
        try:
            while True:
                is_done = bool(wait([work], _POLL_SECONDS).done)
                if adviser.facts is not diagnosis.facts:
                    diagnosis = diagnose(report, diagnosis.message, facts=adviser.facts)
                yield diagnosis
                if is_done:
                    return work.result()
        finally:
            limits.cancelled.set()
            pool.shutdown(wait=False)
