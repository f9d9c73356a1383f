"""Phase 2 of a step: start the cores if there are none, send them the cell, and see it through."""

import contextlib
import time
from collections.abc import Callable, Iterator

from xla_magics.cluster.kernel.interrupts import StopPresses
from xla_magics.cluster.kernel.outcome import Outcome
from xla_magics.cluster.kernel.supervisor import Supervisor
from xla_magics.cluster.messages import Run
from xla_magics.notebook.session import Session
from xla_magics.notebook.step.checks import (
    asks_the_time,
    remarks_on_older_code,
    remarks_on_shadowing,
)
from xla_magics.notebook.step.context import PreparedStep, StepContext
from xla_magics.notebook.step.observing import RunObserver
from xla_magics.sharing.kernel.sending import Sending
from xla_magics.sharing.values.random_state import RandomState
from xla_magics.sharing.values.settings import Settings
from xla_magics.source.cell import gather_sources

_ON_ACCUMULATING = (
    "With `--accumulate`, a scheduler or an EMA still ticks wherever the loop calls it. Batch norm "
    "and losses that compare samples see only the small batch. In a loss of several terms, each "
    "small batch counts alike, however many of its targets are ignored."
)


def run_on_cores(
    step: StepContext,
    prepared: PreparedStep,
    observer: RunObserver,
    presses: StopPresses,
    started: float,
) -> Outcome:
    """Runs the cell, and returns all that the cores said. The budget counts from `started`."""
    session, sending = step.session, prepared.plan.sending
    if session.pool.layout is None:
        session.pool.start(step.layout, sending.modules, presses, print)
    _show_opening_notes(step, prepared)
    run = _make_run_message(step, sending)
    session.monitor.begin_run(observer.training)
    budget = step.options.budget
    if budget:
        budget -= time.perf_counter() - started
    outcome = supervise(step, run, presses, observer.observe, budget)
    observer.observe(outcome)  # for what has come since the last poll
    return outcome


def supervise(
    step: StepContext,
    run: Run,
    presses: StopPresses,
    observe: Callable[[Outcome], bool],
    budget: float | None = None,
) -> Outcome:
    """Sends the cores a cell, the step's own or the setup, and waits until it has ended."""
    pool = step.session.pool
    assert pool.group
    may_wrap_up = budget is not None and not run.is_skipped
    supervisor = Supervisor(
        pool.group,
        run,
        step.relay,
        presses,
        timeout=step.options.timeout,
        observe=observe,
        budget=budget,
        asks_the_time=may_wrap_up and asks_the_time(run.cell, step.session.shell.user_ns),
    )
    try:
        return supervisor.supervise()
    except BaseException:  # the cores may be anywhere in the cell
        pool.stop_cores()
        raise


@contextlib.contextmanager
def cleaning_up(session: Session, sending: Sending) -> Iterator[None]:
    """However the block ends, forgets what never reached the cores and ends the watch's run."""
    try:
        yield
    finally:
        sending.scan.close()
        session.monitor.end_run()


def _show_opening_notes(step: StepContext, prepared: PreparedStep) -> None:
    session, plan = step.session, prepared.plan
    setup = session.shared_state.setup
    setup_source = setup.cell.source if setup else ""
    on_libraries = session.library_statements.before_step(
        step.cell.source, setup_source, prepared.are_cores_new
    )
    for note in (
        *plan.notes,
        *on_libraries,
        *remarks_on_shadowing(plan, step.local, session.shell.user_ns),
        *remarks_on_older_code(step.cell, step.names),
    ):
        step.relay.note(note)
    if step.options.flags.accumulate > 1 and not session.has_accumulated:
        session.has_accumulated = True
        step.relay.note(_ON_ACCUMULATING)


def _make_run_message(step: StepContext, sending: Sending) -> Run:
    options = step.options
    sources = gather_sources(step.session.shell, step.cell, sending.found.filenames)
    sources[0].install()  # for the functions that come home from this cell
    return Run(
        cell=step.cell,
        stores=frozenset(step.names.certain_stores),
        parcel=sending.parcel,
        sources=sources,
        settings=Settings.capture(),
        random_state=RandomState.capture(),
        flags=options.flags,
        out=options.out,
        show_all=options.show_all,
        has_budget=options.budget is not None,
        is_skipped=options.has_no_time,
        home_bytes=options.home_bytes,
        sends_graphs=step.reports_forecast or step.session.monitor.is_running,
    )
