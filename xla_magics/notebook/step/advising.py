"""Show a diagnosis at once, and again as its advice gets sized."""

import contextlib
import time
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

from IPython.display import display

from xla_magics.advice.explain import diagnose
from xla_magics.diagnose.model import Diagnosis
from xla_magics.fit.adviser import Adviser, with_spellings
from xla_magics.fit.process_limits import ProcessLimits
from xla_magics.fit.request import Request
from xla_magics.fit.run import open_judge
from xla_magics.notebook.session import Session

_POLL_SECONDS = 0.1
# No setting that a trace can try is their cure.
_UNSIZED_CAUSES = ("growth", "many_steps", "predictions", "embeddings")


def show_sized(
    session: Session,
    diagnosis: Diagnosis,
    request: Request,
    seconds: float,
    is_stopped: Callable[[], bool],
) -> Diagnosis:
    """Returns it as it stands in the end."""
    is_sizable = diagnosis.kind.startswith("hbm") and diagnosis.cause_name not in _UNSIZED_CAUSES
    if not is_sizable or seconds <= 0 or is_stopped():
        display(diagnosis)
        return diagnosis
    in_place, deadline = hasattr(session.shell, "kernel"), time.monotonic() + seconds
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
        lines = str(error).splitlines() or [type(error).__name__]
        remark = f"The changes could not be sized. {lines[0]}"
    if remark:
        diagnosis = replace(diagnosis, notes=(remark, *diagnosis.notes))
    (handle.update if in_place else display)(diagnosis)
    return diagnosis


def _revisions(
    session: Session, diagnosis: Diagnosis, request: Request
) -> Generator[Diagnosis, None, None]:
    """One at each poll, which is the same object until something is learnt."""
    report, facts, budget = diagnosis.report, diagnosis.facts, ProcessLimits(jobs=1)
    assert facts
    capacity = report.capacity_bytes or request.target.capacity_bytes
    request = replace(request, target=replace(request.target, capacity_bytes=capacity))
    request, pool = with_spellings(request, facts), ThreadPoolExecutor(1, "tpu_step")
    with open_judge(session.shell, request, budget, session.on_cores()) as judge:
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
            budget.cancelled.set()
            pool.shutdown(wait=False)
